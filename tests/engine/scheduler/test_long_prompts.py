"""How a long prompt shares its prefill steps with later prompts. Time is counted in steps."""

import itertools
import random

import pytest

from engine.protocol import STEPS_IN_FLIGHT, PrefillCost
from engine.scheduler import prefills
from engine.scheduler.prefix_cache import PrefixCache
from tests.engine.scheduler.scripted import ScriptedEngine, answer_to

CHUNK = 32
LONG = list(range(100, 100 + 20 * CHUNK))

both_kinds = pytest.mark.parametrize("saved_states", [0, 16], ids=["attention", "recurrent"])


def engine_with_a_long_prompt(**fields):
    engine = ScriptedEngine(**{"pages": 1000, "chunk_size": CHUNK} | fields)
    engine.add("long", LONG, 3)
    engine.step()
    return engine


def steps_to_first_token(engine, name):
    for steps in range(200):
        if engine.tokens[name]:
            return steps
        engine.step()
    raise AssertionError(f"{name} starves")


def prefilled_tokens(engine):
    return sum(chunk.length for plan in engine.plans for chunk in plan.chunks)


@both_kinds
@pytest.mark.parametrize(("length", "own_steps"), [(1, 1), (CHUNK // 2, 1), (2 * CHUNK, 4)])
def test_a_later_prompt_gets_half_of_each_step_from_the_next_one_on(saved_states, length, own_steps):
    engine = engine_with_a_long_prompt(saved_states=saved_states)
    engine.launch()
    engine.add("short", [7] * length, 3)
    assert steps_to_first_token(engine, "short") == STEPS_IN_FLIGHT + own_steps
    engine.drain()
    assert engine.tokens == {"long": answer_to(LONG, 3), "short": answer_to([7] * length, 3)}
    step_sizes = [sum(chunk.length for chunk in plan.chunks) for plan in engine.plans if plan.chunks]
    assert set(step_sizes[:-1]) == {CHUNK}


def test_a_short_prompt_passes_long_ones_in_the_queue_and_a_medium_one_waits_for_their_turn():
    engine = engine_with_a_long_prompt()
    engine.add("longer", [1] * 700, 3)
    engine.add("medium", [2] * 100, 3)
    engine.add("short", [3] * 10, 3)
    assert steps_to_first_token(engine, "short") == STEPS_IN_FLIGHT
    engine.run_until(lambda: engine.tokens["long"])
    assert [plan.step for plan in engine.plans if plan.admissions] == [0, 2, len(LONG) // CHUNK]
    engine.drain()
    assert [*engine.endings] == ["short", "long", "medium", "longer"]


def test_prompts_of_one_length_are_not_interleaved():
    engine = engine_with_a_long_prompt()
    engine.add("second", [1] * len(LONG), 3)
    assert 1 + steps_to_first_token(engine, "long") == len(LONG) // CHUNK


@pytest.mark.parametrize("lengths", [[CHUNK // 2], [1, 5, 40, 200]], ids=["short", "mixed"])
def test_a_flood_of_shorter_prompts_at_most_doubles_the_steps_of_long_ones(lengths):
    engine = engine_with_a_long_prompt(running=64, queued=500, pages=4000)
    engine.add("second", [1] * len(LONG), 3)
    for steps, length in enumerate(itertools.cycle(lengths), 1):
        if engine.tokens["second"]:
            break
        assert steps <= 2 * 2 * len(LONG) // CHUNK
        assert steps <= 2 * len(LONG) // CHUNK or engine.tokens["long"]
        engine.add(str(steps), [steps + 1] * length, 1)
        engine.step()
    assert len(engine.endings) > 20


def test_nothing_passes_a_request_that_waits_for_pages():
    engine = engine_with_a_long_prompt(pages=200, context_length=700)
    engine.add("blocked", [1] * 300, 3)
    engine.add("short", [2], 3)
    engine.run_until(lambda: engine.tokens["long"])
    assert sum(len(plan.admissions) for plan in engine.plans) == 1
    engine.drain()


@both_kinds
def test_the_choices_of_a_long_prompt_wait_for_its_pages_and_hold_nobody_up(saved_states):
    engine = engine_with_a_long_prompt(saved_states=saved_states)
    for name in "abc":
        engine.add(name, LONG, 3)
    engine.add("short", [7], 3)
    assert steps_to_first_token(engine, "short") == STEPS_IN_FLIGHT
    engine.drain()
    assert [engine.endings[name].cached_tokens for name in "abc"] == [len(LONG) - (8 if saved_states else 4)] * 3
    assert all(engine.tokens[name] == answer_to(LONG, 3) for name in "abc")


def test_a_shorter_prompt_waits_for_the_prefix_that_it_shares_and_no_longer():
    engine = engine_with_a_long_prompt()
    prompt = [*LONG[: 5 * CHUNK + 1], 7]
    engine.add("branch", prompt, 3)
    assert 1 + steps_to_first_token(engine, "branch") == 5 + 1
    engine.drain()
    assert engine.tokens["branch"] == answer_to(prompt, 3)
    assert prefilled_tokens(engine) == len(LONG) + 2


@pytest.mark.parametrize(("flags", "salt"), [({"disable_radix_cache": True}, None), ({}, "other")])
def test_a_prompt_does_not_wait_for_a_prefix_that_it_may_not_reuse(flags, salt):
    engine = ScriptedEngine(pages=1000, chunk_size=CHUNK, flags=flags)
    engine.add("long", LONG, 3)
    engine.add("short", LONG[:10], 3, salt=salt)
    assert steps_to_first_token(engine, "short") == 1


def test_prefills_that_run_side_by_side_each_save_their_recurrent_state():
    engine = engine_with_a_long_prompt(saved_states=4)
    medium = list(range(80))
    engine.add("medium", medium, 3)
    engine.drain()
    assert [*engine.endings] == ["medium", "long"]
    for prompt in (LONG, medium):
        engine.add("again", [*prompt, 7], 3)
        engine.drain()
        assert engine.endings["again"].cached_tokens == len(prompt) - 8
        assert engine.tokens["again"] == answer_to([*prompt, 7], 3)


@pytest.mark.parametrize(("priority", "length", "first"), [(-1, 1, "long"), (0, 1, "later"), (1, 700, "long")])
def test_priority_counts_before_length(priority, length, first):
    engine = engine_with_a_long_prompt(flags={"enable_priority_scheduling": True})
    engine.add("later", [7] * length, 3, priority=priority)
    engine.step()
    assert len(engine.plans[-1].admissions) == (priority >= 0)
    engine.run_until(lambda: any(engine.tokens.values()))
    assert engine.tokens[first]


@pytest.mark.parametrize("seed", range(5))
def test_whatever_the_order_of_arrival_no_shared_page_is_computed_twice(seed):
    rng = random.Random(seed)
    engine = ScriptedEngine(running=32, pages=4000, chunk_size=CHUNK)
    stems = [[rng.randrange(100, 1000) for _ in range(300)] for _ in range(3)]
    prompts = [[*rng.choice(stems)[: rng.randrange(300)], number] for number in range(24)]
    for number, prompt in enumerate(prompts):
        engine.add(str(number), prompt, 1)
        for _ in range(rng.randrange(2)):
            engine.step()
    engine.drain()
    assert all(engine.tokens[str(number)] == answer_to(prompt, 1) for number, prompt in enumerate(prompts))
    # A page's key covers the token after it, so what follows a prompt's last key is always computed.
    page_keys = [[tuple(prompt[: end + 1]) for end in range(4, len(prompt), 4)] for prompt in prompts]
    tails = sum(len(prompt) - 4 * len(keys) for prompt, keys in zip(prompts, page_keys, strict=True))
    assert prefilled_tokens(engine) == 4 * len(set().union(*page_keys)) + tails
    assert any(sum(not chunk.samples for chunk in plan.chunks) == 2 for plan in engine.plans)


@both_kinds
def test_waiting_prefixes_are_not_matched_again_in_each_step_of_a_long_prefill(saved_states, monkeypatch):
    engine = ScriptedEngine(pages=400, chunk_size=CHUNK, saved_states=saved_states)
    engine.add("earlier", [1] * 200, 1)
    engine.drain()
    engine.add("long", LONG, 3)
    engine.step()
    engine.add("has room", [1] * 200 + [2] * 700, 3)
    engine.add("blocked", [1] * 200 + [3] * 1200, 3)
    matched = []
    matching_pages = PrefixCache._matching_pages
    monkeypatch.setattr(
        PrefixCache, "_matching_pages", lambda *args: matched.append(args[1].id) or matching_pages(*args)
    )
    for _ in range(15):
        engine.step()
    assert matched == ["has room", "blocked"]
    engine.drain()
    assert engine.tokens["blocked"] == answer_to([1] * 200 + [3] * 1200, 3)


def test_a_blocked_request_starts_once_it_can_share_enough_pages():
    engine = ScriptedEngine(pages=200, chunk_size=CHUNK, context_length=700)
    engine.add("long", LONG, 50)
    engine.step()
    engine.add("branch", [*LONG[:600], 7], 3)
    (only_group,) = engine.scheduler._groups
    assert not only_group._has_room(only_group.requests["branch"])
    engine.run_until(lambda: "branch" in engine.endings)
    assert "long" not in engine.endings


def test_a_long_prompts_chunks_shrink_with_its_context_and_short_prompts_keep_whole_steps(monkeypatch):
    monkeypatch.setattr(prefills, "_CHUNK_UNIT", 4)
    monkeypatch.setattr(prefills, "_MIN_CHUNK_UNITS", 1)
    cost = PrefillCost(per_token=1 / 28, per_key=1 / 28 / 200)
    engine = engine_with_a_long_prompt(prefill_cost=cost, running=16)
    engine.drain()
    lengths = [chunk.length for plan in engine.plans for chunk in plan.chunks]
    for start, length in zip(itertools.accumulate([0, *lengths]), lengths[:-1], strict=False):
        work, with_more = (n * (cost.per_token + cost.per_key * (start + n / 2)) for n in (length, length + 4))
        assert work <= 1 < with_more + 1e-9
    assert (lengths[0], lengths[-2]) == (24, 4)

    for number in range(8):
        engine.add(str(number), [number + 1] * 10, 1)
    planned = len(engine.plans)
    engine.drain()
    assert engine.plans[planned].rows == CHUNK


def test_a_short_prompt_joins_the_shortened_steps_at_a_long_prompts_end(monkeypatch):
    monkeypatch.setattr(prefills, "_CHUNK_UNIT", 4)
    monkeypatch.setattr(prefills, "_MIN_CHUNK_UNITS", 1)
    engine = engine_with_a_long_prompt(prefill_cost=PrefillCost(per_token=1, per_key=0))
    engine.run_until(lambda: prefilled_tokens(engine) >= len(LONG) - CHUNK + 4)
    engine.launch()
    engine.add("short", [7, 8], 3)
    assert steps_to_first_token(engine, "short") == STEPS_IN_FLIGHT + 1
    assert not engine.tokens["long"]
