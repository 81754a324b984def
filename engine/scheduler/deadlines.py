"""The waiting and running timeouts."""

from collections import OrderedDict
from collections.abc import Callable, Iterator

from engine.config import EngineConfig
from engine.scheduler.state import RequestState


class Deadlines:
    """Every request is allowed the same time, so each list is in the order in which its deadlines fall."""

    def __init__(self, config: EngineConfig, clock: Callable[[], float]) -> None:
        self._config, self._clock = config, clock
        self._waiting: OrderedDict[RequestState, float] = OrderedDict()
        self._running: OrderedDict[RequestState, float] = OrderedDict()

    def arrive(self, state: RequestState) -> None:
        if self._config.waiting_timeout:
            self._waiting[state] = self._clock() + self._config.waiting_timeout

    def start(self, state: RequestState) -> None:
        """From here on a request counts as running, even while it is preempted."""
        self._waiting.pop(state, None)
        if self._config.running_timeout:
            self._running[state] = self._clock() + self._config.running_timeout

    def leave(self, state: RequestState) -> None:
        self._waiting.pop(state, None)
        self._running.pop(state, None)

    def passed(self) -> Iterator[tuple[RequestState, str]]:
        """Each overdue request, once, with what to tell it."""
        for name, deadlines, seconds in (
            ("waiting", self._waiting, self._config.waiting_timeout),
            ("running", self._running, self._config.running_timeout),
        ):
            while deadlines and next(iter(deadlines.values())) <= self._clock():
                state, _ = deadlines.popitem(last=False)
                yield state, f"the request was still {name} after the --{name}-timeout of {seconds:g} seconds"
