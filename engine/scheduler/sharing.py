"""Finds the running requests that start with the same pages, so that attention can read those pages once."""

from bisect import bisect_left
from dataclasses import dataclass
from operator import attrgetter
from typing import NamedTuple

from engine.integers import ceil_div
from engine.protocol import SharedPrefix
from engine.scheduler.state import Allocation

MIN_PREFIX_TOKENS = 256
"""A shorter prefix costs less to read again than to merge."""
MIN_SAVED_TOKENS = 8192
"""A round must save reading so many tokens to make up for the kernels that sharing adds."""
MIN_SKEW_TOKENS = 1024
"""A context must exceed twice the mean by this much to make up for those kernels."""


class _Run(NamedTuple):
    """Neighbours in the sorted list, from `first` to `last` inclusive, that have `num_pages` in common."""

    first: int
    last: int
    num_pages: int

    @property
    def saved_pages(self) -> int:
        return (self.last - self.first) * self.num_pages


@dataclass(slots=True)
class _Branch:
    """A node in the trie of page tables, with the best runs among those of its children that have been seen."""

    first: int
    num_pages: int
    runs: list[_Run]


class SharedPrefixes:
    """Each request is in one group at most. Where prefixes nest, the groups are those that save the most reads."""

    def __init__(self, page_size: int) -> None:
        self.worthwhile = False
        """Whether a round gains from the groups of the last `take_changes`."""
        self._page_size = page_size
        self._min_pages = ceil_div(MIN_PREFIX_TOKENS, page_size)
        self._sorted: list[Allocation] = []  # by their pages, so that those with a common prefix are neighbours
        self._common: list[int] = []  # the pages that each has in common with the next, or 0 if too few
        self._sent: dict[int, SharedPrefix] = {}  # by slot
        self._stale = False

    def add(self, allocation: Allocation) -> None:
        """Call this once the allocation has its prompt's pages."""
        if len(allocation.pages) <= self._min_pages:
            return
        index = bisect_left(self._sorted, allocation.pages, key=attrgetter("pages"))
        # Sharers may differ in early pages that one computed again, so a stranger can come between them.
        self._stale |= index > 0 and self._common[index - 1] > 0
        self._sorted.insert(index, allocation)
        self._common.insert(index, 0)
        for left in range(max(index - 1, 0), min(index + 1, len(self._sorted) - 1)):
            common = _common_pages(self._sorted[left].pages, self._sorted[left + 1].pages)
            self._common[left] = common if common >= self._min_pages else 0
            self._stale |= common >= self._min_pages

    def remove(self, allocation: Allocation) -> None:
        self._stale |= allocation.slot in self._sent  # the slot's next request must not inherit its group
        if len(allocation.pages) <= self._min_pages or allocation not in self._sorted:
            return
        index = self._sorted.index(allocation)
        del self._sorted[index]
        with_next = self._common.pop(index)
        self._stale |= with_next > 0
        if index:
            self._stale |= self._common[index - 1] > 0
            self._common[index - 1] = min(self._common[index - 1], with_next)

    def take_changes(self) -> list[SharedPrefix]:
        """What the shard's table needs in order to hold the present groups."""
        if not self._stale:
            return []
        self._stale = False
        runs = _best_runs(self._common)
        self.worthwhile = sum(run.saved_pages for run in runs) * self._page_size >= MIN_SAVED_TOKENS
        wanted = {}
        for run in runs:
            last_page = self._sorted[run.first].pages[run.num_pages - 1]
            length = run.num_pages * self._page_size
            for allocation in self._sorted[run.first : run.last + 1]:
                wanted[allocation.slot] = (allocation.slot, last_page, length)
        changes = [(slot, 0, 0) for slot in self._sent if slot not in wanted]
        changes += [entry for slot, entry in wanted.items() if self._sent.get(slot) != entry]
        self._sent = wanted
        return changes


def is_skewed(page_counts: list[int], page_size: int) -> bool:
    """Whether one context would hold a round up, if every request's keys were split over as many programs."""
    if not page_counts:
        return False
    return (max(page_counts) - 2 * sum(page_counts) / len(page_counts)) * page_size >= MIN_SKEW_TOKENS


def _common_pages(one: list[int], other: list[int]) -> int:
    """A page's hash covers all before it, so two requests that hold the same page have the same tokens up to there."""
    return bisect_left(range(min(len(one), len(other))), True, key=lambda index: one[index] != other[index])


def _best_runs(common: list[int]) -> list[_Run]:
    """Walk the trie from its leaves. Each node becomes one group, unless its children's groups save more."""
    path = [_Branch(0, 0, [])]
    for index, with_next in enumerate(common):
        first = index
        runs: list[_Run] = []
        while path[-1].num_pages > with_next:
            branch = path.pop()
            first = branch.first
            runs += branch.runs
            whole = _Run(first, index, branch.num_pages)
            if whole.saved_pages >= sum(run.saved_pages for run in runs):
                runs = [whole]
        if path[-1].num_pages == with_next:
            path[-1].runs += runs
        else:
            path.append(_Branch(first, with_next, runs))
    return path[0].runs
