"""Shares a step's token budget among the prompts: which get a chunk, and how long each chunk is."""

from collections.abc import Callable
from itertools import islice
from typing import NamedTuple

from engine.protocol import FROM_DEVICE, Segment, SegmentKind, ShardReport, StepPlan
from engine.scheduler.prefix_cache import PrefixCache
from engine.scheduler.state import Allocation, RequestState
from engine.scheduler.waiting import WaitingQueue

Running = tuple[RequestState, Allocation]

_QUEUE_LOOKAHEAD = 64
"""How many waiting requests are considered for a part of a long prompt's step. Each costs a prefix match."""
_CHUNK_UNIT = 1024
"""A shortened chunk is a multiple of this, which fills the GPU's waves of tiles."""
_MIN_CHUNK_UNITS = 2
"""Smaller chunks would cost throughput."""


class _Prompt(NamedTuple):
    """A request, running or waiting, and how many tokens it has left to prefill."""

    state: RequestState
    num_tokens: int

    def rank(self) -> tuple[int, int]:
        """Sorts the highest priority first, and then the shortest."""
        return -self.state.priority, self.num_tokens


class Prefills:
    def __init__(
        self,
        report: ShardReport,
        prefix_cache: PrefixCache,
        waiting: WaitingQueue,
        admit: Callable[[StepPlan, RequestState | None], Running | None],
        has_room: Callable[[RequestState], bool],
    ) -> None:
        """The group owns the slots and pages, so it gives `admit` and `has_room` for its waiting requests."""
        self.under_way: dict[RequestState, Allocation] = {}  # the running requests that have some prompt left
        self._report = report
        self._prefix_cache = prefix_cache
        self._waiting = waiting
        self._admit = admit
        self._has_room = has_room

    def next_chunk_end(self, allocation: Allocation) -> int:
        """The furthest that a prefill can get in one step."""
        return min(allocation.planned + self._report.chunk_size, allocation.prefill_end)

    def schedule(self, plan: StepPlan, may_admit: bool, only: RequestState | None) -> list[Running]:
        """Add prefill chunks up to the step's token budget. Returns their requests, those that sample first.

        Prompts go in order of arrival. One that a whole step cannot finish lends up to half of its share to others.
        """
        scheduled: list[Running] = []
        budget = self._report.chunk_size
        while budget:
            running = next(iter(self.under_way.items()), None)
            if running is None and may_admit:
                running = self._admit(plan, only or self._waiting.first())
            if running is None:
                break
            state, allocation = running
            longest = self._longest_chunk(allocation)
            if allocation.unplanned > longest:
                budget = min(budget, longest)
            if allocation.unplanned > longest and only is None:
                borrowers = self._find_borrowers(state, allocation, may_admit)
                budget -= self._lend(plan, borrowers, budget // 2, scheduled)
            budget -= self._add_chunk(plan, state, allocation, budget)
            scheduled.append(running)
        # Only now: a request that is admitted in this step cannot start from a state that this step saves.
        for _, allocation in scheduled:
            self._prefix_cache.publish_states(allocation)
        return scheduled

    def _longest_chunk(self, allocation: Allocation) -> int:
        """A token costs more the longer its context, so a long prompt's chunks shrink to keep its steps short."""
        cost = self._report.prefill_cost
        if cost is None:
            return self._report.chunk_size
        units = max(int(cost.affordable_tokens(allocation.planned)) // _CHUNK_UNIT, _MIN_CHUNK_UNITS)
        return min(units * _CHUNK_UNIT, self._report.chunk_size)

    def _find_borrowers(self, lender: RequestState, allocation: Allocation, may_admit: bool) -> list[_Prompt]:
        """The prompts that rank above the lender's, best first."""
        prompts = [_Prompt(state, other.unplanned) for state, other in self.under_way.items()]
        for state in islice(self._waiting, _QUEUE_LOOKAHEAD if may_admit else 0):
            if self.awaits_prefix(state):
                continue
            if not self._has_room(state):
                break  # those behind it would take the room that it waits for
            prompts.append(_Prompt(state, self._prefix_cache.demand(state).num_tokens))
        lender_rank = _Prompt(lender, allocation.unplanned).rank()
        return sorted([prompt for prompt in prompts if prompt.rank() < lender_rank], key=_Prompt.rank)

    def _lend(self, plan: StepPlan, borrowers: list[_Prompt], loan: int, scheduled: list[Running]) -> int:
        """Add chunks of up to `loan` tokens in all, and their requests to `scheduled`. Returns the tokens used."""
        left = loan
        for state, num_tokens in borrowers:
            if not left:
                break
            # A prompt passes others in the queue only if it ends in this step, so it cannot hold them up later.
            if state.allocation is None and (num_tokens <= left or state is self._waiting.first()):
                self._admit(plan, state)
            if state.allocation is not None:
                left -= self._add_chunk(plan, state, state.allocation, left)
                scheduled.append((state, state.allocation))
        return loan - left

    def awaits_prefix(self, state: RequestState) -> bool:
        """Whether a prefill under way is about to compute pages that this waiting request can reuse."""
        return any(self._prefix_cache.will_share(*running, state) for running in self.under_way.items())

    def _add_chunk(self, plan: StepPlan, state: RequestState, allocation: Allocation, budget: int) -> int:
        """Plan the next chunk of a request's prefill, and return its length."""
        start = allocation.planned
        end = min(start + budget, allocation.prefill_end)
        allocation.planned = end
        if not allocation.prefilling:
            del self.under_way[state]
        tokens = state.tokens[start:end].tolist()
        next_token = state.tokens[end] if allocation.prefilling else FROM_DEVICE
        plan.segments.append(Segment(SegmentKind.PREFILL, allocation.slot, len(tokens), tokens, next_token))
        # The pages can be shared before they are written: whoever finds them reads them in this step or a later one.
        num_known_tokens = end + 1 if allocation.prefilling else end
        self._prefix_cache.share(state, allocation, num_known_tokens)
        self._prefix_cache.doubt_demands()
        return len(tokens)
