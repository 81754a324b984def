import random

import pytest

from engine.errors import RequestError
from tests.engine.scheduler.scripted import ScriptedEngine, answer_to

PRIORITIES = {"enable_priority_scheduling": True}


def test_a_priority_needs_the_flag():
    engine = ScriptedEngine()
    with pytest.raises(RequestError, match="--enable-priority-scheduling") as raised:
        engine.add("urgent", [1], 5, priority=1)
    assert raised.value.param == "priority"
    assert engine.scheduler.idle


@pytest.mark.parametrize(("low_first", "order"), [(False, "bdac"), (True, "cabd")])
def test_the_queue_is_ordered_by_priority_and_then_by_arrival(low_first, order):
    engine = ScriptedEngine(running=1, flags=PRIORITIES | {"schedule_low_priority_values_first": low_first})
    for name, priority in zip("abcd", (0, 5, -2, 5), strict=True):
        engine.add(name, [ord(name)], 5, priority=priority)
    engine.drain()
    assert "".join(engine.endings) == order


@pytest.mark.parametrize("room", [{"running": 2}, {"pages": 30, "context_length": 110}], ids=["slots", "pages"])
@pytest.mark.parametrize(("priority", "preempted"), [(1, True), (0, False)])
def test_only_a_higher_priority_takes_the_place_of_a_running_request(room, priority, preempted):
    engine = ScriptedEngine(chance=0, chunk_size=100, flags=PRIORITIES, **room)
    engine.add("low", [1] * 30, 20)
    engine.add("high", [2] * 30, 20, priority=2)
    engine.step()
    engine.add("new", [3] * 50, 2, priority=priority)
    engine.drain()
    assert (next(iter(engine.endings)) == "new") == preempted
    assert engine.scheduler.stats().preemptions == preempted
    assert engine.tokens["low"] == answer_to([1] * 30, 20)


def test_when_pages_run_short_the_lowest_priority_gives_way_although_it_is_the_oldest():
    engine = ScriptedEngine(pages=24, context_length=88, flags=PRIORITIES)
    engine.add("old", range(10), 70)
    engine.step()
    engine.add("young", range(50, 60), 70, priority=1)
    engine.drain()
    assert [*engine.endings] == ["young", "old"]
    assert engine.tokens["old"] == answer_to(range(10), 70)


@pytest.mark.parametrize("saved_states", [0, 3])
def test_under_random_priorities_pauses_and_flushes_every_answer_is_right(saved_states):
    rng = random.Random(saved_states)
    engine = ScriptedEngine(
        running=6, queued=200, groups=2, pages=32, context_length=120, saved_states=saved_states, flags=PRIORITIES
    )
    answers = {}
    for name in map(str, range(200)):
        prompt = [rng.randrange(2)] * rng.randint(1, 60)
        answers[name] = answer_to(prompt, rng.randint(1, 50))
        engine.add(name, prompt, len(answers[name]), priority=rng.randrange(4), on_trial=rng.random() < 0.03)
        engine.scheduler.paused = rng.random() < 0.1
        if rng.random() < 0.05:
            engine.scheduler.preempt_all()
            assert engine.scheduler.flush_cache()
        planned = len(engine.plans)
        for _ in range(rng.randrange(10)):
            rng.choice([engine.launch, engine.step])()
        assert len(engine.plans) == planned or not engine.scheduler.paused
    engine.scheduler.paused = False
    engine.drain()
    assert engine.tokens == answers
    assert engine.scheduler.stats().preemptions > 50
