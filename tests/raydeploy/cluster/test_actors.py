"""What a shard does as a standby, and what is left for the restart. The actor runs in this process, without Ray."""

from collections import Counter

import pytest

from engine import EngineConfig
from engine.sampling import grammar
from engine.shard import costs, startup
from raydeploy.cluster import actors
from raydeploy.cluster.placement import RankInfo
from raydeploy.cluster.sockets import Node

ALONE = RankInfo(rank=0, store=None, shards_on_node=1, shares_gpu=False)


@pytest.fixture
def work(monkeypatch):
    """Counts the slow parts of a start."""
    counts = Counter()

    def count(module, name, label):
        original = getattr(module, name)

        def counted(*args, **kwargs):
            counts[label] += 1
            return original(*args, **kwargs)

        monkeypatch.setattr(module, name, counted)

    count(grammar, "Tokenizer", "tokenizer")
    count(startup, "load_models", "weights")
    count(costs, "measure", "costs")
    monkeypatch.setattr(actors, "this_node", lambda: Node("here", "127.0.0.1"))
    monkeypatch.setattr(actors, "log_to_stderr", lambda: None)
    monkeypatch.setattr(actors, "_freeze_heap", lambda: None)
    monkeypatch.setattr(actors.ray, "get_gpu_ids", list)
    monkeypatch.setattr(actors.os, "environ", {**actors.os.environ, "OMP_NUM_THREADS": "1,1"})
    return counts


def test_a_standby_reads_no_weights_and_a_restart_reads_nothing_else(work, tiny_model, tiny_draft):
    config = EngineConfig(
        model=str(tiny_model), speculative_draft_model_path=str(tiny_draft), device="cpu", max_total_tokens=4096
    )
    reports = [None]
    for left_to_do in ({"weights": 1, "costs": 1}, {"weights": 1}):
        shard = actors.ShardActor()
        shard.prepare(config)
        assert work == {"tokenizer": 1}
        work.clear()
        reports.append(shard.load(config, ALONE, reports[-1]).report)
        shard._shard.masks.compiler.load_tokenizer()
        shard._inbox.close()
        assert work == left_to_do
        work.clear()
    _, first, restarted = reports
    assert first.costs and restarted == first
