"""Continuous batching over one KV pool. An engine has one group, or one for each DP attention group.

A step is planned while the one before it still runs, so a request's pages must cover the worst case of both.
"""

from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import NamedTuple

from engine.config import EngineConfig
from engine.integers import ceil_div
from engine.protocol import (
    SCRATCH_SLOT,
    STEPS_IN_FLIGHT,
    FinishReason,
    Output,
    ShardReport,
    StepPlan,
    StepResult,
    reserved_rows,
)
from engine.scheduler.deadlines import Deadlines
from engine.scheduler.grammars import GrammarTable
from engine.scheduler.pages import PagePool
from engine.scheduler.prefills import Prefills, Running
from engine.scheduler.prefix_cache import Demand, PrefixCache
from engine.scheduler.replies import ReplyHistory
from engine.scheduler.sharing import SharedPrefixes, is_skewed
from engine.scheduler.state import Allocation, RequestState
from engine.scheduler.waiting import WaitingQueue
from engine.scheduler.window import WindowPages

_SKEW_INTERVAL = 16
"""Contexts grow slowly, so they are compared only once in so many steps, and when a request is admitted."""


class ScheduledBatch(NamedTuple):
    """One group's part of a step."""

    plan: StepPlan
    sampling: dict[RequestState, Allocation]  # the requests that sample a token, in the order of the plan's segments
    partial_prefills: list[Running]  # the requests of the remaining segments, which leave some prompt for later
    num_speculating: int
    decode_slots: list[int]  # their segments are added to the plan once the step's draft length is chosen


class Group:
    def __init__(self, config: EngineConfig, report: ShardReport, deadlines: Deadlines, replies: ReplyHistory) -> None:
        self.config = config
        self.report = report
        self.pool = PagePool(report.pages)
        self.window = WindowPages(report, config.page_size) if report.window else None
        self.prefix_cache = PrefixCache(config, report, self.pool, self.window)
        self.requests: dict[str, RequestState] = {}  # every open request, wherever it is
        self.running: dict[RequestState, Allocation] = {}  # in order of admission
        self.running_ids: set[str] = set()
        self.suspects: dict[str, RequestState] = {}  # kept out of the queue until their trials
        self.grammars = GrammarTable()  # a request is kept out of the queue until its grammar is compiled
        self.outputs: list[Output] = []
        self.preemptions = 0
        self._deadlines = deadlines
        self._replies = replies
        self._waiting = WaitingQueue()
        self._prefills = Prefills(report, self.prefix_cache, self._waiting, self._admit, self._has_room)
        self._shared_prefixes = SharedPrefixes(config.page_size)
        self._is_skewed = False
        # Requests that want logprobs, logits processing or no drafts. Without any, planning skips those checks.
        self._with_options: set[RequestState] = set()
        self._free_slots = list(range(SCRATCH_SLOT + config.group_requests, SCRATCH_SLOT, -1))
        self._reserved_rows = reserved_rows(report.max_round_rows)

    @property
    def wants_planned_attention(self) -> bool:
        """Whether a round gains from attention that reads shared prefixes once, and splits keys by their number."""
        return self._shared_prefixes.worthwhile or self._is_skewed

    def add(self, state: RequestState) -> None:
        request = state.request
        self.requests[request.id] = state
        self._deadlines.arrive(state)
        if self._needs_whole_logits(state) or not state.speculates:
            self._with_options.add(state)
        if request.on_trial:
            self.suspects[request.id] = state
        elif self.grammars.hold(state):
            self._waiting.append(state)

    def end(self, state: RequestState, reason: FinishReason, error: str | None) -> None:
        """End a request early. Does nothing if it is another group's, or has ended already."""
        if self.requests.get(state.id) is state:
            self.outputs.append(state.final_output(reason, error))
            self._finish(state)

    def preempt_all(self) -> None:
        for state in reversed(list(self.running)):
            self._preempt(state)

    def begin_trial(self, suspect: RequestState) -> None:
        """Preempt every request, and queue the suspect if it is this group's."""
        self.preempt_all()
        if self.suspects.pop(suspect.id, None) and self.grammars.hold(suspect):
            self._waiting.prepend(suspect)

    def schedule(self, step: int, in_flight: Sequence[ScheduledBatch], only: RequestState | None) -> ScheduledBatch:
        """Choose the group's requests for a step. The caller adds the drafts, the bucket and the padding.

        With `only`, no other request is admitted.
        """
        if self.config.enable_priority_scheduling and only is None:
            self._preempt_for_priority()

        # Running requests decode in every step, prefill steps too, so a long prompt never starves them.
        plan = StepPlan(step)
        preemptions_before = self.preemptions
        sampling = self._schedule_decodes(plan, in_flight)
        decode_slots = [allocation.slot for allocation in sampling.values()]
        ran_out_of_pages = self.preemptions > preemptions_before
        partial_prefills = []
        for state, allocation in self._prefills.schedule(plan, not ran_out_of_pages, only):
            if allocation.prefilling:
                partial_prefills.append((state, allocation))
            else:
                sampling[state] = allocation
        if sampling or partial_prefills:  # an empty plan may never be sent
            plan.shared_prefixes = self._shared_prefixes.take_changes()
        if plan.admissions or step % _SKEW_INTERVAL == 0:
            self._is_skewed = is_skewed(
                [len(allocation.pages) for allocation in self.running.values()], self.config.page_size
            )

        num_speculating = len(decode_slots)
        if self._with_options:
            states = [*sampling, *(state for state, _ in partial_prefills)]
            self._plan_options(plan, states, len(decode_slots))
            num_speculating = sum([state.speculates for state in states[: len(decode_slots)]])
        return ScheduledBatch(plan, sampling, partial_prefills, num_speculating, decode_slots)

    def commit(self, batch: ScheduledBatch, result: StepResult) -> None:
        """Apply a step's result to the requests that were in it."""
        plan = batch.plan
        if result.step != plan.step:
            raise RuntimeError(f"a shard answered step {result.step} when step {plan.step} was due")
        for state in self.grammars.take_compiled(result.compiled):
            has_run = state.cached_tokens is not None
            (self._waiting.prepend if has_run else self._waiting.append)(state)
        if result.errors:
            self._fail(batch, result.errors)
        num_drafts: list[int | None] = [None] * len(batch.sampling)
        if self.report.draft_length:
            num_running = len(batch.decode_slots)
            num_drafts[:num_running] = result.num_drafts or [plan.draft_length] * num_running
        logprobs = result.logprobs
        outputs = self.outputs
        for index, (state, allocation) in enumerate(batch.sampling.items()):
            if state.allocation is not allocation:
                continue  # it failed, or it ended or was preempted while the step ran
            output = state.extend(result.tokens[index], num_drafts[index])
            if logprobs and state.wants_logprobs:
                state.take_logprobs(logprobs[index], output)
            outputs.append(output)
            if output.finish_reason:
                self._finish(state)
        for index, (state, allocation) in enumerate(batch.partial_prefills, len(batch.sampling)):
            if state.wants_logprobs and state.allocation is allocation:
                state.take_logprobs(result.logprobs[index], None)

    def _fail(self, batch: ScheduledBatch, errors: dict[int, str]) -> None:
        for index, (state, allocation) in enumerate(batch.sampling.items()):
            if index not in errors or state.allocation is not allocation:
                continue
            if self.grammars.isolate(state):
                self._release(state, allocation)  # as a preemption, which ends when its own grammar is compiled
            else:
                self.end(state, "error", errors[index])

    def _schedule_decodes(self, plan: StepPlan, in_flight: Sequence[ScheduledBatch]) -> dict[RequestState, Allocation]:
        """The requests that decode in this step. Each has the pages that it needs."""
        to_check = [
            state for state, allocation in self.running.items() if len(state.tokens) >= allocation.next_check_length
        ]
        skipped = [state for state in to_check if not self._prepare_decode(state, plan, in_flight)]
        decoding = self.running.copy()
        for state in skipped:
            decoding.pop(state, None)
        return decoding

    def _prepare_decode(self, state: RequestState, plan: StepPlan, in_flight: Sequence[ScheduledBatch]) -> bool:
        """Give a request the pages for this step, preempting if they run short. Returns whether it decodes."""
        allocation = state.allocation
        if allocation is None:
            return False
        if state in self._prefills.under_way:
            chunk_end = self._prefills.next_chunk_end(allocation)
            self._slide_window(state, allocation, allocation.planned, chunk_end, plan)
            return False
        length = len(state.tokens)
        self.prefix_cache.share(state, allocation, length)

        # Each step in flight adds at least one token, so those may be enough to finish the request.
        near_end = state.max_length - (STEPS_IN_FLIGHT - 1)
        if length >= near_end:
            steps_ahead = sum(batch.sampling.get(state) is allocation for batch in in_flight)
            if length + steps_ahead >= state.max_length:
                return False

        # The last token has no KV yet. The pages must hold all the others, and what the steps in flight may write.
        num_rows = length - 1 + self._reserved_rows
        page_size = self.config.page_size
        if not self._slide_window(state, allocation, length - 1, num_rows, plan):
            return False
        spare_rows = len(allocation.pages) * page_size - num_rows
        while spare_rows < 0:
            if self.pool.available:
                self._append_page(allocation, self.pool.allocate(), plan)
                spare_rows += page_size
            else:
                self._preempt(self._next_victim())
                if state.allocation is None:
                    return False
        allocation.next_check_length = min(length + spare_rows + 1, near_end)
        return True

    def _slide_window(self, state: RequestState, allocation: Allocation, start: int, end: int, plan: StepPlan) -> bool:
        """Move the windowed layers' pages on to the rows from `start` to `end`. Returns false if that preempts it."""
        if self.window is None:
            return True
        self.window.free_passed(allocation, start)
        while not self.window.extend(allocation, end, plan):
            self._preempt(self._next_victim())
            if state.allocation is None:
                return False
        return True

    def _plan_options(self, plan: StepPlan, states: Iterable[RequestState], num_decoding: int) -> None:
        """Note in the plan which segments want logprobs, and whether any needs the logits processor."""
        for index, state in enumerate(states):
            if state.wants_logprobs:
                params = state.request.params
                is_prefill = index >= num_decoding
                plan.logprob_segments[index] = is_prefill and state.prompt_logprobs is not None
                plan.top_logprobs = max(plan.top_logprobs, params.logprobs or 0, params.prompt_logprobs or 0)
            if self._needs_whole_logits(state):
                plan.needs_logits_processing = True

    def _needs_whole_logits(self, state: RequestState) -> bool:
        """Steps with no such request skip the logits processor, and their ranks exchange only their best candidates."""
        if state.wants_logprobs or state.needs_logits_processing:
            return True
        params = state.request.params
        has_filter = params.top_k > 0 or params.top_p < 1 or params.min_p > 0
        return has_filter and params.temperature > 0 and self.config.group_size > 1

    def _admit(self, plan: StepPlan, state: RequestState | None) -> Running | None:
        """Give a waiting request a slot and the pages for its prompt, if there is room."""
        if state is None or state not in self._waiting or self._prefills.awaits_prefix(state):
            return None
        reused = self._find_room(state)
        if reused is None or self.prefix_cache.will_reach_further(state, len(reused)):
            return None

        self._waiting.remove(state)
        self.prefix_cache.forget(state)
        page_size = self.config.page_size
        allocation = Allocation(
            slot=self._free_slots.pop(),
            pages=[],
            shared=len(reused),
            planned=len(reused) * page_size,
            prefill_end=len(state.tokens),
        )
        state.allocation = allocation
        self.running[state] = allocation
        self.running_ids.add(state.id)
        self._prefills.under_way[state] = allocation
        self.prefix_cache.plan_states(state, allocation)
        for page in reused:
            self.pool.hold(page)
            self._append_page(allocation, page, plan)
        for _ in range(ceil_div(len(state.tokens), page_size) - len(reused)):
            self._append_page(allocation, self.pool.allocate(), plan)
        self._shared_prefixes.add(allocation)
        if self.window:
            self.prefix_cache.plan_windows(state, allocation)
            self.window.admit(allocation, state.page_hashes[: len(reused)], plan)
            self.window.extend(allocation, self._prefills.next_chunk_end(allocation), plan)
        if state.prompt_logprobs:
            state.prompt_logprobs.clear()  # it was preempted during its prefill, which now starts again
        if state.cached_tokens is None:
            state.cached_tokens = allocation.planned
            self._deadlines.start(state)
        plan.admissions.append(state.admission(allocation, self._replies.recall(state.request.cache_salt)))
        return state, allocation

    def _find_room(self, state: RequestState) -> list[int] | None:
        """The cached pages that a waiting request would reuse, or `None` if there is no slot or too few pages."""
        if not self._free_slots:
            return None
        remembered = self.prefix_cache.remembered_demand(state)
        if remembered is not None and not self._can_spare(remembered):
            return None
        reused, demand = self.prefix_cache.match(state)
        return reused if self._can_spare(demand) else None

    def _has_room(self, state: RequestState) -> bool:
        """An estimate of whether `_find_room` would succeed, which does not match the prefix again."""
        return bool(self._free_slots) and self._can_spare(self.prefix_cache.demand(state))

    def _can_spare(self, demand: Demand) -> bool:
        """Whether an admission leaves room for everyone's next rounds, so that it forces no preemption at once."""
        if not self.running:
            return True
        headroom = ceil_div(self._reserved_rows, self.config.page_size) * (len(self.running) + 1)
        if self.window and demand.num_window_pages + headroom > self.window.pool.available:
            return False
        return demand.num_pages + headroom <= self.pool.available

    def _append_page(self, allocation: Allocation, page: int, plan: StepPlan) -> None:
        plan.new_pages.append((allocation.slot, len(allocation.pages), page))
        allocation.pages.append(page)

    def _preempt_for_priority(self) -> None:
        """Preempt requests of lower priority until the first waiting request has room."""
        first = self._waiting.first()
        if first is None:
            return
        while self.running:
            victim = self._next_victim()
            if victim.priority >= first.priority or self._has_room(first):
                return
            self._preempt(victim)

    def _next_victim(self) -> RequestState:
        """The newest of the running requests with the lowest priority."""
        return min(reversed(self.running), key=attrgetter("priority"))

    def _preempt(self, state: RequestState) -> None:
        self._release(state, self.running[state])
        self._waiting.prepend(state)
        self.preemptions += 1

    def _finish(self, state: RequestState) -> None:
        if state.allocation is not None:
            self._release(state, state.allocation)
        elif state.id in self.suspects:
            del self.suspects[state.id]
        elif not self.grammars.is_waiting(state):
            self._waiting.remove(state)
        self.grammars.release(state)
        self.prefix_cache.forget(state)
        del self.requests[state.id]
        self._with_options.discard(state)
        self._deadlines.leave(state)
        self._replies.remember(state.request.cache_salt, state.tokens[len(state.request.prompt) :])

    def _release(self, state: RequestState, allocation: Allocation) -> None:
        """Free a request's slot and pages. Nothing else does, whether it finishes, is aborted or is preempted.

        A step in flight may still write them, but their next owner's steps come after it on the same stream.
        """
        if not allocation.prefilling:
            self.prefix_cache.share(state, allocation, len(state.tokens))
        self._shared_prefixes.remove(allocation)
        self.pool.release(allocation.pages)
        if self.window:
            self.window.release(allocation)
        for save_point in allocation.save_points:
            self.prefix_cache.states.cancel(save_point)
        self._free_slots.append(allocation.slot)
        del self.running[state]
        self.running_ids.remove(state.id)
        self._prefills.under_way.pop(state, None)
        state.allocation = None
