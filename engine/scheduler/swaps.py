"""Chooses the step before which the draft is replaced, so that all ranks replace it at the same one."""

from collections import deque
from collections.abc import Iterable

from engine.protocol import LEARNED, DraftStatus, StepPlan


class DraftSwaps:
    def __init__(self) -> None:
        self.status: DraftStatus | None = None
        self.due: deque[str] = deque()
        self._ordered_version = 0

    @property
    def version(self) -> int:
        """Of the draft that the shards run, as far as they have said."""
        return 0 if self.status is None else self.status.version

    def hear(self, status: DraftStatus) -> None:
        self.status = status
        if status.best_version > max(status.version, self._ordered_version):
            self._ordered_version = status.best_version
            if LEARNED not in self.due:
                self.due.append(LEARNED)

    def add_to(self, plans: Iterable[StepPlan]) -> None:
        swap = self.due.popleft()
        for plan in plans:
            plan.draft_swap = swap
