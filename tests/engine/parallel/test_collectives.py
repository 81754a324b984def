"""What a round sends between ranks. The cost model in docs/parallelism.md rests on these counts."""

import json
from collections import Counter
from functools import partial, partialmethod

import pytest

from engine.parallel import ProcessGroup
from tests.engine.parallel.split import SplitLLM
from tests.engine.support import greedy, random_prompts
from tests.tiny import VOCAB, WIDTH

TP = 2
REQUESTS = 3
FLOAT32 = INT32 = 4
INT64 = 8


def record_collectives(path, shard):
    """The first rank writes a line for each step: every collective's name, and the bytes of its result."""
    if shard.ranks.tp_group.rank:
        return
    calls = []

    def recording(group, name, collective, tensor):
        result = collective(group, tensor)
        if group.size > 1:
            calls.append((name, result.nbytes))
        return result

    def launch(plan, launch=shard.launch):
        calls.clear()
        pending = launch(plan)
        with path.open("a") as file:
            print(json.dumps(calls), file=file)
        return pending

    for name in ("all_reduce", "all_gather", "broadcast", "reduce_scatter"):
        setattr(ProcessGroup, name, partialmethod(recording, name, getattr(ProcessGroup, name)))
    shard.launch = launch


@pytest.mark.parametrize(
    ("model", "layers", "draft", "draft_length"),
    [("tiny_model", 4, "tiny_draft", 3), ("moe", 3, None, 0)],
    ids=["dense, with a draft", "experts, without"],
)
def test_a_round_has_two_all_reduces_a_layer_and_gathers_the_logits_once(
    request, tmp_path, model, layers, draft, draft_length
):
    path = tmp_path / "collectives.jsonl"
    folders = [name and request.getfixturevalue(name) for name in (model, draft)]
    fields = {"speculative_num_steps": draft_length} if draft else {}
    with SplitLLM(
        *folders, [partial(record_collectives, path)], tp_size=TP, disable_cuda_graph=True, **fields
    ) as split:
        split.generate(random_prompts(*[5] * REQUESTS), greedy(12))
    (first_round,) = split.steps[1]
    assert (len(first_round.slots), first_round.draft_length, first_round.chunks) == (REQUESTS, draft_length, [])

    rows = REQUESTS * (1 + draft_length)
    padded_vocab = VOCAB + -VOCAB % TP
    calls = json.loads(path.read_text().splitlines()[1])
    assert Counter(map(tuple, calls)) == {
        ("all_gather", TP * 5 * INT64): 1,  # the ranks compare their plans
        ("all_reduce", rows * WIDTH * FLOAT32): 1 + 2 * layers,  # the embedding, and each block's output
        ("all_gather", rows * padded_vocab * FLOAT32): 1,
        ("broadcast", rows * INT32): 2 if draft else 1,  # the drafts, and the samples
    }
