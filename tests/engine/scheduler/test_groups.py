"""Routing, padding and deadlines, over scripted shards."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine.protocol import Padding
from engine.scheduler.padding import choose_padding, padded_rows
from tests.engine.scheduler.scripted import ScriptedEngine, answer_to


@pytest.mark.parametrize(
    ("counts", "prefilling", "captured", "expected"),
    [
        ((0, 0), False, 0, None),
        ((0, 0), True, 8, None),
        ((5, 0, 0, 0), False, 8, Padding("max_len", (8, 8, 8, 8))),
        ((500, 0), True, 0, "sum_len"),
        ((500, 500, 500, 0), True, 0, "sum_len"),
        ((500, 500, 500, 1), True, 0, "max_len"),
        ((500, 4, 4, 4), True, 0, "sum_len"),
        ((7, 7, 7), False, 0, "max_len"),
        ((4, 0), False, 0, "max_len"),
        ((6, 2, 1), False, 0, "max_len"),
        ((6, 1, 1), False, 0, "sum_len"),
    ],
)
def test_the_padding_rule(counts, prefilling, captured, expected):
    expected = Padding(expected, counts) if isinstance(expected, str) else expected
    assert choose_padding(counts, prefilling, captured) == expected


@given(st.lists(st.integers(0, 40) | st.just(0), min_size=1, max_size=8).filter(any), st.booleans())
def test_padding_holds_every_row_and_at_most_doubles_them(counts, prefilling):
    padding = choose_padding(counts, prefilling)
    assert list(padding.counts) == counts
    assert sum(counts) <= padded_rows(padding) <= 2 * sum(counts)
    assert choose_padding(counts[::-1], prefilling).mode == padding.mode
    if prefilling and 0 in counts:
        assert padded_rows(padding) == sum(counts)
    elif len(counts) * max(counts) <= 2 * sum(counts):
        assert padding.mode == "max_len"


def test_requests_spread_evenly_and_the_groups_share_a_bucket_and_a_draft_length():
    engine = ScriptedEngine(running=12, groups=3, decode_buckets=(1, 2, 4))
    for number in range(7):
        engine.add(str(number), [number + 1], 5 + 9 * number)
    engine.launch()
    assert engine.scheduler.stats().running_by_group == (3, 2, 2)
    engine.drain()
    assert all(engine.tokens[str(number)] == answer_to([number + 1], 5 + 9 * number) for number in range(7))
    rounds = list(zip(*[iter(engine.plans[3:])] * 3, strict=True))
    for plans in rounds:
        bucket = next(size for size in (1, 2, 4) if size >= max(len(plan.slots) for plan in plans))
        assert {(p.bucket, p.draft_length, p.padding) for p in plans} == {
            (bucket, 3, Padding("max_len", (4 * bucket,) * 3))
        }
    stats = engine.scheduler.stats()
    assert stats.idle_steps == sum(not plan.slots for plans in rounds for plan in plans) > 0
    assert stats.pad_rows == 2 + sum(4 * (plan.bucket - len(plan.slots)) for plans in rounds for plan in plans)


@pytest.mark.parametrize(("length", "others", "cached"), [(600, 2, 596), (600, 3, 0), (100, 1, 0), (100, 0, 96)])
def test_a_prompt_returns_to_its_prefix_unless_that_group_is_too_busy(length, others, cached):
    engine = ScriptedEngine(running=16, groups=2, pages=400, chunk_size=1000)
    prompt = [7] * length
    engine.add("ahead", [1], 1)
    engine.add("first", prompt, 1)
    engine.drain()
    for number in range(2 * others):
        engine.add(str(number), [1], 1 if number % 2 == 0 else 200)
    engine.run_until(lambda: engine.scheduler.stats().running_by_group == (0, others))
    engine.add("again", prompt, 1)
    engine.drain()
    assert engine.endings["again"].cached_tokens == cached


def test_no_prefix_is_worth_waiting_for_a_slot():
    engine = ScriptedEngine(running=2, groups=2, pages=400, chunk_size=1000)
    prompt = [7] * 900
    engine.add("first", prompt, 50)
    engine.step()
    engine.add("again", prompt, 50)
    engine.step()
    assert engine.scheduler.stats().running_by_group == (1, 1)


def test_each_timeout_ends_the_requests_that_it_names_and_no_others():
    engine = ScriptedEngine(running=1, timeouts=(5, 8))
    engine.add("running", [1], 500)
    engine.add("waiting", [2], 3)
    engine.step()
    engine.now = 4.0
    engine.add("late", [3], 3)
    for engine.now, ended in ((4.9, []), (5.0, ["waiting"]), (7.9, ["waiting"]), (8.0, ["waiting", "running"])):
        engine.step()
        assert [*engine.endings] == ended
    engine.drain()
    for name, seconds in (("waiting", 5), ("running", 8)):
        assert engine.endings[name].finish_reason == "timeout"
        assert f"--{name}-timeout of {seconds} s" in engine.endings[name].error
    assert engine.tokens["late"] == answer_to([3], 3)
