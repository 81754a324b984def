import pytest

from engine.scheduler.meter import BOUNDS, Histogram
from tests.engine.scheduler.scripted import ScriptedEngine


def test_a_time_on_a_bound_is_counted_under_it():
    histogram = Histogram()
    histogram.add(0.003, parts=3)
    histogram.add(1e6)
    assert (histogram.counts[BOUNDS.index(0.001)], histogram.counts[-1], sum(histogram.counts)) == (3, 1, 4)


def test_waits_rounds_and_idle_time_leave_out_the_spells_with_no_request():
    engine = ScriptedEngine(running=1, chance=0)
    engine.now = 1000.0
    engine.add("first", [1, 2], 5)
    engine.add("second", [3, 4], 1)
    while not engine.scheduler.idle:
        engine.launch()
        engine.in_flight[0][0].idle_seconds = 1000 if engine.now == 1000 else 0.25
        engine.now += 1
        engine.step()
    meter = engine.scheduler.meter
    assert (meter.rounds, meter.verified, meter.accepted) == ({3: 4}, [4, 4, 4], [0, 0, 0])
    assert (meter.round.seconds, meter.round_requests, meter.round_tokens) == (4, 4, 4)
    assert (meter.queue.seconds, sum(meter.queue.counts)) == (5, 2)
    assert meter.idle_seconds == pytest.approx(4 * 0.25)
