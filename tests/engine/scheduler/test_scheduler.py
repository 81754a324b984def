import random
from collections import Counter

import pytest

from engine.errors import QueueFullError, RequestError
from tests.engine.scheduler.scripted import ScriptedEngine, answer_to


def reasons(engine):
    return {name: output.finish_reason for name, output in engine.endings.items()}


def test_a_request_aborted_while_queued_never_runs():
    engine = ScriptedEngine(running=1)
    for name in "abc":
        engine.add(name, [ord(name)] * 5, 20)
    engine.step()
    engine.scheduler.abort("b")
    engine.step()
    assert reasons(engine) == {"b": "abort"}
    engine.drain()
    assert [chunk.tokens[0] for plan in engine.plans for chunk in plan.chunks] == [ord("a"), ord("c")]
    assert engine.tokens["c"] == answer_to([ord("c")] * 5, 20)


def test_an_abort_half_way_through_a_prompt_caches_only_the_pages_that_were_written():
    engine = ScriptedEngine()
    engine.add("first", range(100), 10)
    engine.step()
    engine.scheduler.abort("first")
    engine.drain()
    assert (reasons(engine), engine.tokens["first"], len(engine.plans)) == ({"first": "abort"}, [], 2)

    engine.add("again", range(100), 10)
    engine.drain()
    assert engine.endings["again"].cached_tokens == 2 * 16
    assert engine.tokens["again"] == answer_to(range(100), 10)


def test_an_abort_drops_the_rounds_in_flight_and_hands_the_slot_on():
    engine = ScriptedEngine(running=1)
    engine.add("first", range(10), 100)
    engine.add("next", range(50, 60), 30)
    engine.run_until(lambda: len(engine.tokens["first"]) > 10)
    engine.launch()
    assert len(engine.in_flight) == 2
    before = list(engine.tokens["first"])
    engine.scheduler.abort("first")
    engine.launch()
    assert reasons(engine) == {"first": "abort"}
    assert engine.scheduler.stats().active_pages == 0
    engine.drain()
    assert engine.tokens == {"first": before, "next": answer_to(range(50, 60), 30)}


def test_an_id_that_is_used_again_gets_nothing_of_its_aborted_request():
    engine = ScriptedEngine()
    engine.add("same", range(10), 100)
    engine.run_until(lambda: engine.tokens["same"])
    with pytest.raises(RequestError, match="already running"):
        engine.add("same", range(20, 30), 20)
    engine.launch()
    engine.scheduler.abort("same")
    engine.launch()
    engine.add("same", range(20, 30), 20)
    engine.drain()
    assert engine.tokens["same"] == answer_to(range(20, 30), 20)


def test_a_request_aborted_while_preempted_does_not_come_back():
    engine = ScriptedEngine(pages=24, context_length=88)
    engine.add("old", range(10), 70)
    engine.add("young", range(50, 60), 70)
    engine.run_until(lambda: engine.scheduler.stats().preemptions)
    assert engine.scheduler.stats().waiting == 1
    assert engine.tokens["young"]
    engine.scheduler.abort("young")
    engine.drain()
    assert reasons(engine) == {"old": "length", "young": "abort"}
    assert sum(len(plan.admissions) for plan in engine.plans) == 2
    assert engine.tokens["old"] == answer_to(range(10), 70)


def test_an_abort_that_is_repeated_late_or_unknown_changes_nothing():
    engine = ScriptedEngine()
    engine.add("twice", range(5), 50)
    engine.add("late", range(5), 1)
    engine.launch()
    for name in ("twice", "twice", "late", "unknown"):
        engine.scheduler.abort(name)
    engine.scheduler.commit(engine.in_flight.popleft())
    engine.drain()
    assert reasons(engine) == {"twice": "abort", "late": "length"}


def test_a_long_prompt_starves_no_stream():
    engine = ScriptedEngine(pages=400)
    streams = ["a", "b", "c"]
    for name in streams:
        engine.add(name, [ord(name)] * 3, 150)
    engine.step()
    engine.add("long", range(800), 5)
    steps = 0
    while not engine.tokens["long"]:
        before = [len(engine.tokens[name]) for name in streams]
        engine.step()
        assert all(len(engine.tokens[name]) > count for name, count in zip(streams, before, strict=True))
        steps += 1
    assert 800 // 16 <= steps <= 800 // 16 + 2
    assert max(sum(len(chunk.tokens) for chunk in plan.chunks) for plan in engine.plans) == 16
    engine.drain()
    assert engine.tokens["long"] == answer_to(range(800), 5)


def test_short_requests_do_not_overtake_a_long_prompt_that_waits_for_pages():
    engine = ScriptedEngine(pages=32, context_length=120)
    engine.add("running", range(40), 30)
    engine.step()
    engine.add("long", range(100, 200), 5)
    engine.add("short", [7], 5)
    engine.drain()
    admitted = [
        next(chunk.tokens[0] for chunk in plan.chunks if chunk.slot == admission.slot)
        for plan in engine.plans
        for admission in plan.admissions
    ]
    assert admitted == [0, 100, 7]
    assert next(iter(engine.endings)) == "running"


@pytest.mark.parametrize("queued", [0, 3])
def test_a_full_queue_refuses_a_request_until_one_ends(queued):
    engine = ScriptedEngine(running=2, queued=queued)
    for number in range(2 + queued):
        engine.add(str(number), [number], 10 + 10 * number)
    engine.step()
    stats = engine.scheduler.stats()
    assert (stats.running, stats.waiting) == (2, queued)
    with pytest.raises(QueueFullError, match=f"2 requests running and {queued} waiting"):
        engine.add("more", [9], 10)
    engine.run_until(lambda: engine.endings)
    engine.add("more", [9], 10)
    engine.drain()
    assert engine.tokens["more"] == answer_to([9], 10)


def test_steps_are_padded_to_the_smallest_bucket_that_holds_them():
    engine = ScriptedEngine(chance=0, decode_buckets=(1, 2, 4), prefill_buckets=(4, 8), mixed_buckets=(8, 24))
    for number in range(6):
        engine.add(str(number), [number] * 3, 5 + 3 * number)
    engine.drain()
    assert {(len(plan.slots), plan.bucket) for plan in engine.plans if not plan.chunks} == {
        (1, 1),
        (2, 2),
        (3, 4),
        (4, 4),
        (5, 0),
        (6, 0),
    }
    # Five requests with four rows each, and two rows of the last prompt.
    assert [plan.row_bucket for plan in engine.plans if plan.chunks] == [0, 24]


@pytest.mark.parametrize("page_size", [1, 4, 16])
def test_under_random_arrivals_aborts_and_preemptions_every_answer_is_right(page_size):
    rng = random.Random(page_size)
    asked = {}
    engine = ScriptedEngine(running=6, queued=300, page_size=page_size, pages=128 // page_size, context_length=120)
    stems = [[rng.randrange(1000) for _ in range(70)] for _ in range(3)]
    for name in map(str, range(300)):
        prompt = [*rng.choice(stems)[: rng.randrange(70)], rng.randrange(3)]
        asked[name] = answer_to(prompt, rng.randint(1, 50))
        engine.add(name, prompt, len(asked[name]), speculate=rng.random() < 0.8)
        for _ in range(rng.randrange(14)):
            rng.choice([engine.launch, engine.step, engine.step])()
        if rng.random() < 0.3:
            engine.scheduler.abort(rng.choice([name, *(each for each in asked if each not in engine.endings)][:5]))
    engine.drain()

    for name, answer in asked.items():
        tokens = engine.tokens[name]
        assert tokens == (answer[: len(tokens)] if engine.endings[name].finish_reason == "abort" else answer)
    endings = engine.endings.values()
    assert min(Counter(reasons(engine).values())[reason] for reason in ("abort", "length")) > 40
    assert sum(each.cached_tokens > 0 for each in endings) > 20
    assert sum(each.accepted for each in endings) > 0
    assert engine.scheduler.stats().preemptions > 20


def test_a_request_that_has_outgrown_this_engine_elsewhere_is_refused():
    engine = ScriptedEngine(context_length=64)
    with pytest.raises(RequestError, match=r"64 tokens.*context of 64"):
        engine.add("long", [1] * 10, 99, done=[2] * 54)
    engine.add("fits", [1] * 10, 99, done=[2] * 53)
    engine.drain()
    assert (len(engine.tokens["fits"]), engine.endings["fits"].finish_reason) == (54, "length")
