from types import SimpleNamespace

import pytest

from engine import LLM
from engine.train import TrainConfig, conversations, corpus, fit
from engine.train.trainer import train_draft


class Clock:
    """Time passes only with work: 1/64 s for each step of an engine, and a second for each update."""

    def __init__(self):
        self.now = 0.0
        self.updates = 0
        self._alarms = []

    def at(self, seconds, action):
        """Call `action` once, when so many more seconds have passed."""
        self._alarms.append((self.now + seconds, action))

    def spend(self, seconds):
        self.now += seconds
        for alarm in [each for each in self._alarms if each[0] <= self.now]:
            self._alarms.remove(alarm)
            alarm[1]()


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    step = LLM.step
    learn = fit.Fit._learn

    def timed_step(llm):
        if llm.shard.report.algorithm == "none":  # Measuring the finished draft is outside the budget.
            clock.spend(1 / 64)
        return step(llm)

    def timed_learn(*args):
        clock.spend(1)
        clock.updates += 1
        return learn(*args)

    monkeypatch.setattr(LLM, "step", timed_step)
    monkeypatch.setattr(fit.Fit, "_learn", timed_learn)
    for module in (corpus, fit):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


@pytest.fixture
def out(tmp_path):
    return tmp_path / "my draft"


@pytest.fixture
def train(tiny_model, out, clock, monkeypatch):
    """Trains into `out` for so many seconds of the clock, on short conversations."""
    monkeypatch.setattr(conversations, "MESSAGE_TOKENS", 24)
    monkeypatch.setattr(conversations, "REPLY_TOKENS", 40)

    def run(seconds=8, **fields):
        settings = {"model": str(tiny_model), "out": str(out), "device": "cpu", "minutes": seconds / 60}
        return train_draft(TrainConfig(**settings | fields))

    return run
