"""The pacer, on a clock and a timer that the test moves."""

import asyncio
from types import SimpleNamespace

import pytest

from raydeploy.api.client import pacer as pacer_module
from raydeploy.api.client.pacer import Pacer

RATE = 1000


class Clock:
    def __init__(self):
        self.now = 0.0
        self.timers = []

    def call_later(self, seconds, callback):
        self.timers.append((self.now + seconds, callback))
        return self.timers[-1]

    def run_until(self, end):
        while self.timers and self.timers[0][0] <= end:
            self.now, callback = self.timers.pop(0)
            callback()
        self.now = end


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(pacer_module, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(pacer_module, "asyncio", SimpleNamespace(get_running_loop=lambda: clock))
    return clock


def count_chunks(clock, streams, round_seconds, rounds):
    pacer = Pacer(RATE)
    readers = [asyncio.Event() for _ in range(streams)]
    chunks = [0] * streams
    for _ in range(rounds):
        for reader in readers:
            pacer.add(reader)
        pacer.wake()
        clock.run_until(clock.now + round_seconds)
        for index, reader in enumerate(readers):
            chunks[index] += reader.is_set()
            reader.clear()
    return chunks


@pytest.mark.parametrize(("streams", "round_seconds"), [(1, 0.0011), (16, 0.02), (80, 0.1)])
def test_below_the_rate_each_round_is_a_chunk(clock, streams, round_seconds):
    assert count_chunks(clock, streams, round_seconds, 200) == [200] * streams


def test_above_the_rate_streams_share_it_evenly(clock):
    chunks = count_chunks(clock, streams=50, round_seconds=0.002, rounds=1000)
    assert sum(chunks) == pytest.approx(2 * RATE, rel=0.05)
    assert min(chunks) > 0.9 * max(chunks)


def test_a_crowd_of_streams_still_gets_about_ten_chunks_a_second_each(clock):
    assert min(count_chunks(clock, streams=1000, round_seconds=0.01, rounds=100)) >= 9
