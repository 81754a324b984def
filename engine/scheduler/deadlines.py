"""How long requests wait and run, and the timeouts on both."""

import math
from collections import OrderedDict
from collections.abc import Callable, Iterator
from operator import itemgetter

from engine.config import EngineConfig
from engine.scheduler.meter import Histogram
from engine.scheduler.state import RequestState


class _Timeout:
    """Deadlines in the order in which they fall."""

    def __init__(self, name: str, seconds: float | None) -> None:
        self.name, self.seconds = name, seconds
        self.deadlines: OrderedDict[RequestState, float] = OrderedDict()

    def count_from(self, state: RequestState, start: float) -> None:
        if self.seconds is None:
            return
        latest = next(reversed(self.deadlines.values()), -math.inf)
        self.deadlines[state] = start + self.seconds
        if self.deadlines[state] < latest:  # it began on another engine
            self.deadlines = OrderedDict(sorted(self.deadlines.items(), key=itemgetter(1)))


class Deadlines:
    def __init__(self, config: EngineConfig, clock: Callable[[], float], waits: Histogram) -> None:
        self._clock, self._waits = clock, waits
        self._waiting = _Timeout("waiting", config.waiting_timeout)
        self._running = _Timeout("running", config.running_timeout)

    def arrive(self, state: RequestState) -> None:
        timeout = self._waiting if state.request.earlier is None else self._running
        state.arrived = self._clock()
        timeout.count_from(state, state.arrived - state.request.age)

    def start(self, state: RequestState) -> None:
        """From here on a request counts as running, even while it is preempted."""
        self._waiting.deadlines.pop(state, None)
        self._running.count_from(state, now := self._clock())
        self._waits.add(now - state.arrived)

    def leave(self, state: RequestState) -> None:
        self._waiting.deadlines.pop(state, None)
        self._running.deadlines.pop(state, None)

    def passed(self) -> Iterator[tuple[RequestState, str]]:
        """Each overdue request, once, with what to tell it."""
        for each in (self._waiting, self._running):
            while each.deadlines and next(iter(each.deadlines.values())) <= self._clock():
                state, _ = each.deadlines.popitem(last=False)
                yield state, f"the request was still {each.name} after the --{each.name}-timeout of {each.seconds:g} s"
