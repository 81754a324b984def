"""What a round sends between ranks. The cost model in docs/parallelism.md rests on these counts."""

import json
from collections import Counter
from functools import partial, partialmethod

import pytest

from engine.parallel import ProcessGroup
from tests.engine.parallel.split import SplitLLM
from tests.engine.support import greedy, make_llm, random_prompts, tokens_of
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
def test_a_round_has_two_all_reduces_a_layer_and_gathers_the_logits_only_for_a_filter(
    request, tmp_path, model, layers, draft, draft_length
):
    path = tmp_path / "collectives.jsonl"
    folders = [name and request.getfixturevalue(name) for name in (model, draft)]
    fields = {"speculative_num_steps": draft_length} if draft else {}
    prompts = random_prompts(*[5] * REQUESTS)
    unfiltered = [greedy(12), greedy(12, temperature=1, seed=1), greedy(12, top_p=0.5)]  # greedy ignores a filter
    filtered = [greedy(12, temperature=2, seed=2, **each) for each in ({"top_k": 3}, {"top_p": 0.3}, {"min_p": 0.5})]
    one_rank = make_llm(folders[0])
    first_rounds = []
    with SplitLLM(
        *folders, [partial(record_collectives, path)], tp_size=TP, disable_cuda_graph=True, **fields
    ) as split:
        for params in (unfiltered, *([greedy(12), greedy(12), each] for each in filtered)):
            first_rounds.append(len(split.steps) + 1)
            assert tokens_of(split.generate(prompts, params)) == tokens_of(one_rank.generate(prompts, params))
    for index in first_rounds:
        (plan,) = split.steps[index]
        assert (len(plan.slots), plan.draft_length, plan.chunks) == (REQUESTS, draft_length, [])

    rows = REQUESTS * (1 + draft_length)
    padded_vocab = VOCAB + -VOCAB % TP
    always = Counter(
        {
            ("all_gather", TP * 5 * INT64): 1,  # the ranks compare their plans
            ("all_reduce", rows * WIDTH * FLOAT32): 1 + 2 * layers,  # the embedding, and each block's output
            ("broadcast", rows * INT32): 1 if draft else 0,  # the drafts
        }
    )
    candidates = Counter([("all_gather", TP * rows * 3 * FLOAT32)])
    logits_and_samples = Counter([("all_gather", rows * padded_vocab * FLOAT32), ("broadcast", rows * INT32)])
    lines = path.read_text().splitlines()
    calls = [Counter(map(tuple, json.loads(lines[index]))) for index in first_rounds]
    assert calls == [always + candidates] + [always + logits_and_samples] * len(filtered)
