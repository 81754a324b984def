"""Reading a shared prefix once changes no token, whatever happens to those that share it."""

import random
from collections import defaultdict

import pytest

from engine import SamplingParams
from engine.protocol import Request
from engine.scheduler import sharing
from tests.engine.conftest import METHODS
from tests.engine.drafts.variants import save_draft
from tests.engine.support import assert_pool_is_whole, make_llm, random_prompts


def serve(llm, requests):
    """Requests arrive over time, and every fourth is aborted. Returns their tokens, and each step's plan."""
    waiting = list(requests)
    tokens = defaultdict(list)
    plans = []
    launch = llm.shard.launch
    llm.shard.launch = lambda plan: plans.append(plan) or launch(plan)
    while waiting or not llm.scheduler.idle:
        if waiting:
            llm.scheduler.add(waiting.pop(0))
        for output in llm.step():
            tokens[output.id] += output.tokens
            if int(output.id) % 4 == 0 and len(tokens[output.id]) > 6:
                llm.scheduler.abort(output.id)
    llm.shard.launch = launch
    assert_pool_is_whole(llm)
    return tokens, plans


@pytest.mark.parametrize(
    "method", [None, *(pytest.param(name, marks=pytest.mark.slow) for name in ("eagle3", "eagle3 tree", "dflash"))]
)
def test_tokens_are_the_same_while_sharers_arrive_finish_abort_and_are_preempted(
    method, plain, tiny_model, tmp_path, monkeypatch
):
    monkeypatch.setattr(sharing, "MIN_PREFIX_TOKENS", 32)
    monkeypatch.setattr(sharing, "MIN_SAVED_TOKENS", 32)
    rng = random.Random(0)
    first, second, branch = random_prompts(70, 100, 70, seed=1)
    stems = [first, second, first + branch, []]
    tails = random_prompts(*[rng.randrange(1, 20) for _ in range(14)])
    requests = []
    for number, tail in enumerate(tails):
        params = SamplingParams(max_tokens=rng.randrange(30, 80), temperature=number % 2, seed=number, ignore_eos=True)
        requests.append(Request(str(number), stems[number % 7 % 4] + tail, params))

    algorithm, options = METHODS[method] if method else (None, {})
    draft = algorithm and save_draft(tmp_path, tiny_model, algorithm)
    llm = make_llm(tiny_model, draft, max_total_tokens=512, page_size=4, chunked_prefill_size=48, **options)
    actual, plans = serve(llm, requests)
    assert llm.scheduler.stats().preemptions

    table = {}
    most_groups = 0
    for plan in plans:
        table |= {slot: key for slot, key, _ in plan.shared_prefixes}
        if plan.needs_logits_processing and not plan.prefills:
            most_groups = max(most_groups, len({table.get(slot, 0) for slot in plan.slots} - {0}))
    assert most_groups >= 2

    monkeypatch.setattr(sharing.SharedPrefixes, "add", lambda *_: None)
    expected, plans = serve(plain, requests)
    assert not any(plan.shared_prefixes for plan in plans)
    for name, tokens in expected.items():
        end = 7 if int(name) % 4 == 0 else None
        assert actual[name][:end] == tokens[:end]
