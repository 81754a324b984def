"""How long requests wait and run, and the timeouts on both."""

import math
from collections import OrderedDict
from collections.abc import Callable, Iterator
from operator import itemgetter

from engine.config import EngineConfig
from engine.scheduler.meter import Histogram
from engine.scheduler.state import RequestState


class _Timeout:
    """The deadlines of one timeout, earliest first."""

    def __init__(self, name: str, seconds: float | None) -> None:
        self._name = name
        self._seconds = seconds
        self._deadlines: OrderedDict[RequestState, float] = OrderedDict()

    def start(self, state: RequestState, started_at: float) -> None:
        if self._seconds is None:
            return
        latest = next(reversed(self._deadlines.values()), -math.inf)
        deadline = started_at + self._seconds
        self._deadlines[state] = deadline
        if deadline < latest:  # only a request that began on another engine arrives out of order
            self._deadlines = OrderedDict(sorted(self._deadlines.items(), key=itemgetter(1)))

    def cancel(self, state: RequestState) -> None:
        self._deadlines.pop(state, None)

    def pop_overdue(self, clock: Callable[[], float]) -> Iterator[tuple[RequestState, str]]:
        while self._deadlines and next(iter(self._deadlines.values())) <= clock():
            state, _ = self._deadlines.popitem(last=False)
            yield state, f"the request was still {self._name} after the --{self._name}-timeout of {self._seconds:g} s"


class Deadlines:
    def __init__(self, config: EngineConfig, clock: Callable[[], float], queue_times: Histogram) -> None:
        self._clock = clock
        self._queue_times = queue_times
        self._waiting = _Timeout("waiting", config.waiting_timeout)
        self._running = _Timeout("running", config.running_timeout)

    def arrive(self, state: RequestState) -> None:
        timeout = self._waiting if state.request.earlier is None else self._running
        state.arrived = self._clock()
        timeout.start(state, state.arrived - state.request.age)

    def start(self, state: RequestState) -> None:
        """From its first admission a request counts as running, even while it is preempted."""
        now = self._clock()
        self._waiting.cancel(state)
        self._running.start(state, now)
        self._queue_times.add(now - state.arrived)

    def leave(self, state: RequestState) -> None:
        self._waiting.cancel(state)
        self._running.cancel(state)

    def overdue(self) -> Iterator[tuple[RequestState, str]]:
        """Each request that has passed its deadline, once, with its error message."""
        yield from self._waiting.pop_overdue(self._clock)
        yield from self._running.pop_overdue(self._clock)
