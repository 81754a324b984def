"""Which running requests the scheduler groups by a shared prefix."""

import random
from collections import defaultdict

import pytest

from engine.scheduler import sharing
from engine.scheduler.state import Allocation
from tests.engine.scheduler.scripted import ScriptedEngine, answer_to


@pytest.fixture(autouse=True)
def short_prefixes_count(monkeypatch):
    monkeypatch.setattr(sharing, "MIN_PREFIX_TOKENS", 8)
    monkeypatch.setattr(sharing, "MIN_SAVED_TOKENS", 32)


def groups_of(engine, group=0):
    """The shard's table after all plans so far, as {the names of a group's requests: its length}."""
    plans = engine.plans[group :: len(engine.shards)]
    table = {slot: (key, length) for plan in plans if not plan.is_poll for slot, key, length in plan.shared_prefixes}
    members = defaultdict(list)
    for state, allocation in engine.scheduler._groups[group].running.items():
        key, length = table.get(allocation.slot, (0, 0))
        if length:
            members[key, length].append(state.id)
    assert len({key for key, _ in members}) == len(members)
    return {tuple(sorted(names)): length for (_, length), names in members.items()}


def start(prompts, **fields):
    engine = ScriptedEngine(running=16, pages=400, chunk_size=256, **fields)
    for name, prompt in prompts.items():
        engine.add(name, [*prompt, 0, ord(name)], 200)
    engine.run_until(lambda: all(engine.tokens[name] for name in prompts))
    return engine


def test_several_groups_are_found_at_once_and_follow_their_members():
    engine = start({"a": [1] * 40, "x": [2] * 20, "b": [1] * 40, "y": [2] * 20, "c": [1] * 40, "z": [3] * 40})
    assert groups_of(engine) == {("a", "b", "c"): 40, ("x", "y"): 20}
    assert engine.plans[-1].needs_logits_processing

    engine.scheduler.abort("a")
    engine.scheduler.abort("y")
    engine.step()
    assert groups_of(engine) == {("b", "c"): 40}
    engine.step()
    assert engine.plans[-1].shared_prefixes == []

    engine.scheduler.abort("b")
    engine.step()
    assert groups_of(engine) == {}
    assert not engine.plans[-1].needs_logits_processing


def test_of_nested_prefixes_those_that_save_the_most_are_chosen():
    system = [1] * 17  # a page's key also covers the token after it
    long_branches = {"a": system + [2] * 40, "b": system + [2] * 40, "c": system + [3] * 40, "d": system + [3] * 40}
    assert groups_of(start(long_branches | {"e": system})) == {("a", "b"): 56, ("c", "d"): 56}
    short_branches = {name: prompt[:21] for name, prompt in long_branches.items()}
    assert groups_of(start(short_branches | {"e": system})) == {("a", "b", "c", "d", "e"): 16}


def test_rounds_stay_plain_where_sharing_saves_little():
    engine = start({"a": [1] * 12, "b": [1] * 12, "x": [2] * 4, "y": [2] * 4})
    assert groups_of(engine) == {("a", "b"): 12}
    assert not any(plan.needs_logits_processing for plan in engine.plans)


def test_nothing_is_shared_without_the_prefix_cache():
    assert groups_of(start({"a": [1] * 40, "b": [1] * 40}, flags={"disable_radix_cache": True})) == {}


@pytest.mark.parametrize("groups", [1, 2])
def test_a_group_always_starts_with_the_same_tokens(groups):
    rng = random.Random(groups)
    engine = ScriptedEngine(running=8, queued=999, groups=groups, pages=30)
    prompts = {}
    groups_seen = 0
    for number in range(600):
        if rng.random() < 0.3:
            branches = [token for _ in range(rng.randrange(1, 5)) for token in [rng.randrange(2)] * 9]
            prompts[str(number)] = branches
            engine.add(str(number), branches, rng.randrange(1, 40))
        if prompts and rng.random() < 0.1:
            engine.scheduler.abort(rng.choice(list(prompts)))
        planned = len(engine.plans)
        engine.launch()
        for group, plan in enumerate(engine.plans[planned:][-groups:]):
            for names, length in groups_of(engine, group).items() if plan.segments else ():
                texts = {tuple((prompts[name] + engine.tokens[name])[:length]) for name in names}
                assert [len(text) for text in texts] == [length]
                groups_seen += 1
        if engine.in_flight:
            engine.scheduler.commit(engine.in_flight.popleft())
    engine.drain()
    assert groups_seen > 100
    assert engine.scheduler.stats().preemptions
    assert all(tokens == answer_to(prompts[name], len(tokens)) for name, tokens in engine.tokens.items())


def test_rounds_plan_their_attention_while_one_context_is_far_longer_than_the_rest(monkeypatch):
    monkeypatch.setattr(sharing, "MIN_SKEW_TOKENS", 32)
    assert not start({name: [ord(name)] * 150 for name in "abcd"}).plans[-1].needs_logits_processing

    engine = start({"a": [1] * 200, "b": [2] * 4, "c": [3] * 4, "d": [4] * 4})
    engine.step()
    assert engine.plans[-1].needs_logits_processing
    engine.scheduler.abort("a")
    for _ in range(20):
        engine.step()
    assert len(engine.plans[-1].slots) == 3
    assert not engine.plans[-1].needs_logits_processing


def test_a_slot_keeps_no_group_of_its_last_request_when_sharers_are_not_neighbours():
    """A request that computes cached pages again, as for prompt logprobs, starts with other pages than its sharers."""
    rng = random.Random(0)
    prefixes = sharing.SharedPrefixes(page_size=4)
    running = {}
    table = {}
    groups_seen = 0
    for _ in range(2000):
        for slot in rng.sample(range(1, 6), rng.randint(1, 2)):
            if slot in running:
                prefixes.remove(running.pop(slot))
            else:
                stem = 100 * rng.randrange(1, 4)
                pages = [rng.randrange(20), *range(stem, stem + 6), slot]
                running[slot] = Allocation(slot, pages, shared=0, planned=0, prefill_end=32)
                prefixes.add(running[slot])
        table |= {slot: (last_page, length) for slot, last_page, length in prefixes.take_changes()}
        for slot, (last_page, length) in table.items():
            if length:
                assert running[slot].pages[length // 4 - 1] == last_page
                groups_seen += 1
    assert groups_seen > 100
