"""What a shard does as a standby, and what is left for the restart. The actor runs in this process, without Ray."""

import json
import shutil
from collections import Counter
from contextlib import nullcontext

import pytest

from engine import EngineConfig
from engine.errors import ConfigError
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
    count(costs.CostMeter, "measure", "costs")
    monkeypatch.setattr(actors, "this_node", lambda: Node("here", "127.0.0.1"))
    monkeypatch.setattr(actors, "log_to_stderr", lambda: None)
    monkeypatch.setattr(actors, "_freeze_heap", lambda: None)
    monkeypatch.setattr(actors, "quick_imports", nullcontext)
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


def small(model):
    return EngineConfig(model=str(model), device="cpu", max_total_tokens=4096)


@pytest.mark.parametrize("eos_token", [None, 7], ids=["the same end tokens", "another end token"])
def test_a_weight_update_keeps_the_standbys_compiler_if_it_still_fits(work, tiny_model, tmp_path, eos_token):
    tuned = shutil.copytree(tiny_model, tmp_path / "tuned")
    if eos_token is not None:
        (tuned / "generation_config.json").write_text(json.dumps({"eos_token_id": eos_token}))
    shard = actors.ShardActor()
    shard.prepare(small(tiny_model))
    work.clear()
    report = shard.load(small(tuned), ALONE, None).report
    shard._inbox.close()
    assert shard._shard.masks.compiler.eos_tokens == report.eos_token_ids
    assert work["tokenizer"] == (eos_token is not None)


@pytest.mark.parametrize("unfinished", ["config.json", "tokenizer.json"])
def test_a_standby_that_finds_the_checkpoint_half_written_can_still_load_it(work, tiny_model, tmp_path, unfinished):
    folder = shutil.copytree(tiny_model, tmp_path / "served")
    (folder / unfinished).write_text("{")
    shard = actors.ShardActor()
    shard.prepare(small(folder))
    with pytest.raises(ConfigError, match=unfinished):
        shard.load(small(folder), ALONE, None)

    shutil.copy(tiny_model / unfinished, folder)
    work.clear()
    shard.load(small(folder), ALONE, None)
    shard._inbox.close()
    assert work == {"weights": 1, "tokenizer": 1}
