"""The pages of windowed layers, which have a pool of their own so that a request can free those that it has passed.

A request's page at an index holds the same tokens in both pools, and the prefix cache finds it by the same hash.
"""

from collections.abc import Sequence

from engine.integers import ceil_div
from engine.protocol import ShardReport, StepPlan, window_span
from engine.scheduler.pages import PagePool
from engine.scheduler.state import Allocation


class WindowPages:
    def __init__(self, report: ShardReport, page_size: int) -> None:
        self.pool = PagePool(report.window_pages)
        self._page_size = page_size
        self._lookback = ceil_div(report.window - 1, page_size)
        self._prefill_span = window_span(report.window, report.chunk_size, page_size)

    def before(self, index: int) -> range:
        """The indices of the earlier pages that the rows of the page at `index` read."""
        return range(max(index - self._lookback, 0), index)

    def longest_prefix(self, hashes: Sequence[bytes]) -> int:
        """How many of these leading pages a request can skip: the pool must have the window before their end."""
        length = len(hashes)
        index = length
        while index > self.before(length).start:
            index -= 1
            if self.pool.find(hashes[index]) is None:
                length = index
        return length

    def cost(self, reused_hashes: Sequence[bytes], num_tokens: int) -> int:
        """The most pages that a prefill takes from those available, at its admission or later."""
        window = self.before(len(reused_hashes))
        num_pages = ceil_div(num_tokens, self._page_size) - window.start
        if num_pages > self._prefill_span:
            return self._prefill_span  # it passes the pages that it shares, and others may go on holding them
        return num_pages - sum(map(self.pool.is_held, self._cached(reused_hashes)))

    def admit(self, allocation: Allocation, reused_hashes: Sequence[bytes], plan: StepPlan) -> None:
        """Give a new allocation the cached window before its first row."""
        allocation.window_start = self.before(len(reused_hashes)).start
        for page in self._cached(reused_hashes):
            self.pool.hold(page)
            self._append(allocation, page, plan)

    def free_passed(self, allocation: Allocation, position: int) -> None:
        """Free the pages that no row from `position` on reads.

        A step in flight may still read them, but their next owner's steps come after it on the same stream.
        """
        while allocation.window_start < self.before(position // self._page_size).start:
            # Later prompts resume at few places. Pages elsewhere go first, or a long prompt would empty the cache.
            is_wanted = any(allocation.window_start in window for window in allocation.wanted_windows)
            self.pool.release([allocation.window_pages.popleft()], evict_first=not is_wanted)
            allocation.window_start += 1

    def extend(self, allocation: Allocation, num_tokens: int, plan: StepPlan) -> bool:
        """Add pages until they reach `num_tokens`. Returns false if the pool runs out first."""
        while (allocation.window_start + len(allocation.window_pages)) * self._page_size < num_tokens:
            if not self.pool.available:
                return False
            self._append(allocation, self.pool.allocate(), plan)
        return True

    def share(self, allocation: Allocation, index: int, prefix_hash: bytes) -> None:
        self.pool.share(allocation.window_pages[index - allocation.window_start], prefix_hash)

    def release(self, allocation: Allocation) -> None:
        self.pool.release(list(allocation.window_pages))

    def _cached(self, reused_hashes: Sequence[bytes]) -> list[int]:
        found = (self.pool.find(reused_hashes[index]) for index in self.before(len(reused_hashes)))
        return [page for page in found if page is not None]

    def _append(self, allocation: Allocation, page: int, plan: StepPlan) -> None:
        plan.new_window_pages.append((allocation.slot, allocation.window_start + len(allocation.window_pages), page))
        allocation.window_pages.append(page)
