"""The queue of requests that wait for admission."""

from bisect import insort
from collections import OrderedDict
from collections.abc import Iterator

from engine.scheduler.state import RequestState


class WaitingQueue:
    """Highest priority first, and first come, first served within a priority."""

    def __init__(self) -> None:
        self._queues: dict[int, OrderedDict[RequestState, None]] = {}  # by priority; none is empty
        self._priorities: list[int] = []  # the keys of `_queues`, ascending

    def __bool__(self) -> bool:
        return bool(self._queues)

    def __contains__(self, state: RequestState) -> bool:
        return state in self._queues.get(state.priority, ())

    def __iter__(self) -> Iterator[RequestState]:
        for priority in reversed(self._priorities):
            yield from self._queues[priority]

    def first(self) -> RequestState | None:
        if not self._priorities:
            return None
        return next(iter(self._queues[self._priorities[-1]]))

    def append(self, state: RequestState) -> None:
        if state.priority not in self._queues:
            self._queues[state.priority] = OrderedDict()
            insort(self._priorities, state.priority)
        self._queues[state.priority][state] = None

    def prepend(self, state: RequestState) -> None:
        """Put a request ahead of the others of its priority."""
        self.append(state)
        self._queues[state.priority].move_to_end(state, last=False)

    def remove(self, state: RequestState) -> None:
        queue = self._queues[state.priority]
        del queue[state]
        if not queue:
            del self._queues[state.priority]
            self._priorities.remove(state.priority)
