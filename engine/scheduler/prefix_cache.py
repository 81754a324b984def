"""The prefix cache as requests use it: which pages and recurrent state one can start from, and what it adds."""

from itertools import takewhile
from typing import NamedTuple

from engine.config import EngineConfig
from engine.integers import ceil_div
from engine.protocol import SCRATCH_SLOT, ShardReport
from engine.scheduler.pages import PagePool, namespace_hash, page_hash
from engine.scheduler.saved import SavedStates
from engine.scheduler.state import Allocation, RequestState
from engine.scheduler.window import WindowPages

_TEMPLATE_TAIL = 8
"""A chat's next turn may lack the last few tokens of this prompt, such as the opening of a reasoning block. So the
recurrent state is saved at least this many tokens before the end."""


class Demand(NamedTuple):
    """What a waiting request would take if it were admitted."""

    num_tokens: int  # to prefill
    num_pages: int  # of those available
    num_window_pages: int
    # The leading pages that the pool had, and that running requests held, when the rest was worked out.
    num_matching: int
    num_held: int


class PrefixCache:
    def __init__(self, config: EngineConfig, report: ShardReport, pool: PagePool, window: WindowPages | None) -> None:
        # In the state pool, the saved states come after the slots of running requests.
        first_entry = SCRATCH_SLOT + config.group_requests + 1
        self.states = SavedStates(first_entry, report.saved_states)
        self._pool = pool
        self._window = window
        self._enabled = not config.disable_radix_cache
        self._page_size = config.page_size
        self._kv_lookahead = report.kv_lookahead
        self._recurrent = report.saved_states > 0
        self._demands: dict[RequestState, Demand] = {}
        self._checked: set[RequestState] = set()  # those whose demand was right after the last prefill chunk

    def demand(self, state: RequestState) -> Demand:
        """An estimate. Matching a long prefix takes as long as a round, so it is repeated only if its ends move."""
        return self.remembered_demand(state) or self.match(state)[1]

    def remembered_demand(self, state: RequestState) -> Demand | None:
        demand = self._demands.get(state)
        if demand is None or not (state in self._checked or self._ends_are_unchanged(state, demand)):
            return None
        self._checked.add(state)
        return demand

    def doubt_demands(self) -> None:
        """Call this after planning a prefill chunk, whose pages a waiting request may be able to share."""
        self._checked.clear()

    def match(self, state: RequestState) -> tuple[list[int], Demand]:
        """A waiting request's reusable pages, and its exact demand, which is remembered until `forget`."""
        matching = self._matching_pages(state)
        reused = self._reusable(state, matching.copy())
        length = len(state.tokens)
        demand = Demand(
            num_tokens=length - len(reused) * self._page_size,
            num_pages=ceil_div(length, self._page_size) - sum(map(self._pool.is_held, reused)),
            num_window_pages=self._window.cost(state.page_hashes[: len(reused)], length) if self._window else 0,
            num_matching=len(matching),
            num_held=len(list(takewhile(self._pool.is_held, matching))),
        )
        self._demands[state] = demand
        self._checked.add(state)
        return reused, demand

    def forget(self, state: RequestState) -> None:
        self._demands.pop(state, None)
        self._checked.discard(state)

    def reusable_pages(self, state: RequestState) -> list[int]:
        """The cached pages that a request can start from.

        Where they end, a recurrent model needs a saved state, and windowed layers need the pages of one window.
        """
        return self._reusable(state, self._matching_pages(state))

    def _reusable(self, state: RequestState, pages: list[int]) -> list[int]:
        if self._window:
            del pages[self._window.longest_prefix(state.page_hashes[: len(pages)]) :]
        while self._recurrent and pages and state.page_hashes[len(pages) - 1] not in self.states:
            pages.pop()
        return pages

    def will_share(self, writer: RequestState, allocation: Allocation, reader: RequestState) -> bool:
        """Whether the next page that the writer's prefill adds to the cache is one that the reader can reuse."""
        if not self._may_reuse(reader):
            return False
        index = allocation.shared
        num_full_pages = (min(allocation.prefill_end, len(reader.tokens)) - 1) // self._page_size
        return index < num_full_pages and self._hash(writer, index) == self._hash(reader, index)

    def will_reach_further(self, state: RequestState, num_reusable: int) -> bool:
        """Whether a prefill under way saves a recurrent state that lets this request reuse a longer prefix."""
        if not self.states.reserved:
            return False
        further_hashes = state.page_hashes[num_reusable : self.demand(state).num_matching]
        return not self.states.reserved.isdisjoint(further_hashes)

    def plan_states(self, state: RequestState, allocation: Allocation) -> None:
        """Choose the recurrent state that a new allocation starts from, and where its prefill saves states.

        It saves where later prompts are likely to resume: where this one leaves the cached pages, and near its end.
        """
        if not (self._recurrent and self._enabled):
            return
        num_reused = allocation.shared
        if num_reused:
            allocation.saved_state = self.states.use(state.page_hashes[num_reused - 1])
        near_end = (len(state.tokens) - _TEMPLATE_TAIL) // self._page_size
        branch_point = min(len(self._matching_pages(state)), near_end)
        for num_pages in sorted({branch_point, near_end}):
            if num_pages <= num_reused:
                continue
            save_point = self.states.reserve(num_pages * self._page_size, self._hash(state, num_pages - 1))
            if save_point is not None:
                allocation.save_points += (save_point,)

    def plan_windows(self, state: RequestState, allocation: Allocation) -> None:
        """Choose the windows that stay cached once a new allocation has passed them: where states would be saved."""
        if self._window is None:
            return
        near_end = (len(state.tokens) - _TEMPLATE_TAIL) // self._page_size
        at_end = range(self._window.before(near_end).start, len(state.tokens) // self._page_size)
        branch_point = len(self._matching_pages(state))
        allocation.wanted_windows = (self._window.before(allocation.shared), self._window.before(branch_point), at_end)

    def publish_states(self, allocation: Allocation) -> None:
        """Let later steps start from the recurrent states that the chunks planned so far save."""
        for save_point in allocation.save_points:
            if save_point.length <= allocation.planned:
                self.states.publish(save_point)
        allocation.save_points = tuple(each for each in allocation.save_points if each.length > allocation.planned)

    def share(self, state: RequestState, allocation: Allocation, num_tokens: int) -> None:
        """Add the full pages among a request's first `num_tokens` tokens, the last of which has no KV yet."""
        if not self._enabled:
            return
        num_full_pages = (num_tokens - 1) // self._page_size
        while allocation.shared < num_full_pages:
            prefix_hash = self._hash(state, allocation.shared)
            self._pool.share(allocation.pages[allocation.shared], prefix_hash)
            if self._window:
                self._window.share(allocation, allocation.shared, prefix_hash)
            allocation.shared += 1

    def flush(self) -> None:
        self._pool.flush()
        if self._window:
            self._window.pool.flush()
        self.states.flush()

    def _may_reuse(self, state: RequestState) -> bool:
        return self._enabled and state.prompt_logprobs is None  # prompt logprobs need every token to be computed

    def _ends_are_unchanged(self, state: RequestState, demand: Demand) -> bool:
        """Prefixes enter the cache, leave it and are released at their ends, so four pages tell."""
        if not self._may_reuse(state):
            return True
        num_full_pages = (len(state.tokens) - 1) // self._page_size

        def is_matching(index: int) -> bool:
            return index < num_full_pages and self._pool.find(self._hash(state, index)) is not None

        def is_held(index: int) -> bool:
            page = self._pool.find(self._hash(state, index)) if index < demand.num_matching else None
            return page is not None and self._pool.is_held(page)

        ends = ((is_matching, demand.num_matching), (is_held, demand.num_held))
        return all((not count or holds(count - 1)) and not holds(count) for holds, count in ends)

    def _matching_pages(self, state: RequestState) -> list[int]:
        """The longest run of the request's leading pages that the pool has."""
        if not self._may_reuse(state):
            return []
        pages = []
        # The last token is always computed, because its logits give the first output token.
        for index in range((len(state.tokens) - 1) // self._page_size):
            page = self._pool.find(self._hash(state, index))
            if page is None:
                break
            pages.append(page)
        return pages

    def _hash(self, state: RequestState, index: int) -> bytes:
        """The hash of the request's page at `index`."""
        hashes = state.page_hashes
        while len(hashes) <= index:
            parent = hashes[-1] if hashes else namespace_hash(state.request.cache_salt)
            start = len(hashes) * self._page_size
            end = start + self._page_size + self._kv_lookahead
            hashes.append(page_hash(parent, state.tokens[start:end]))
        return hashes[index]
