"""Continuous batching over one KV pool.

A step is planned while the one before it runs, so pages cover the worst case of both.
"""

from collections import deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from engine.config import EngineConfig
from engine.protocol import (
    FROM_DEVICE,
    SCRATCH_SLOT,
    STEPS_IN_FLIGHT,
    FinishReason,
    Output,
    Segment,
    SegmentKind,
    ShardReport,
    StepPlan,
    StepResult,
    reserved_rows,
)
from engine.scheduler.deadlines import Deadlines
from engine.scheduler.pages import PagePool
from engine.scheduler.saved import SavedStates
from engine.scheduler.state import Allocation, RequestState

_Segment = tuple[RequestState, Allocation]

_TEMPLATE_TAIL = 8
"""A chat's next turn may lack a prompt's last few tokens, such as the opening of a reasoning block."""


class ScheduledBatch(NamedTuple):
    """A group's part in a step."""

    plan: StepPlan
    segments: dict[RequestState, Allocation]  # those that draw a token, in the plan's order
    unfinished: _Segment | None  # a last chunk, which leaves some of its prompt for later
    speculating: int
    decode_slots: list[int]  # they join the plan's segments once the step's draft length is chosen


class Group:
    def __init__(self, config: EngineConfig, report: ShardReport, deadlines: Deadlines) -> None:
        self.config, self.report, self._deadlines = config, report, deadlines
        self.pool = PagePool(report.pages)
        self.states = SavedStates(SCRATCH_SLOT + config.group_requests + 1, report.saved_states)
        self.requests: dict[str, RequestState] = {}
        self.running: dict[RequestState, Allocation] = {}  # oldest first
        self.outputs: list[Output] = []
        self.suspects: dict[str, RequestState] = {}  # until their trials
        self.preemptions = 0
        self._free_slots = list(range(SCRATCH_SLOT + config.group_requests, SCRATCH_SLOT, -1))
        self._compiling: dict[str, RequestState] = {}  # not yet waiting, so that they hold up nobody
        self._new_grammars: list[tuple[str, str]] = []
        self._waiting: deque[RequestState] = deque()
        self._unusual: set[RequestState] = set()  # those that have options, or take no drafts
        self._reserved_rows = reserved_rows(report.max_round_rows)

    @property
    def has_work(self) -> bool:
        return bool(self.running or self._waiting)

    def add(self, state: RequestState) -> None:
        request = state.request
        self.requests[request.id] = state
        self._deadlines.arrive(state)
        if state.scored or state.edited or not state.speculates:
            self._unusual.add(state)
        if request.on_trial:
            self.suspects[request.id] = state
        elif request.params.grammar is None:
            self._waiting.append(state)
        else:
            self._compiling[request.id] = state
            self._new_grammars.append((request.id, request.params.grammar))

    def end(self, state: RequestState, reason: FinishReason, error: str | None) -> None:
        """Does nothing unless the request is this group's, and still open."""
        if self.requests.get(state.id) is state:
            self.outputs.append(state.ending(reason, error))
            self._retire(state)

    def clear_for(self, suspect: RequestState) -> None:
        """Preempt every request, and put the suspect first if it is this group's."""
        while self.running:
            self._retire(next(reversed(self.running)), requeue=True)
        if self.suspects.pop(suspect.id, None):
            self._waiting.appendleft(suspect)

    def cached_pages(self, state: RequestState) -> list[int]:
        """Those that the request can go on from."""
        found = self._matching_pages(state)
        while self.report.saved_states and found and state.keys[len(found) - 1] not in self.states:
            found.pop()
        return found

    def _matching_pages(self, state: RequestState) -> list[int]:
        found: list[int] = []
        page_size = self.config.page_size
        # The last token is always run, for its logits, and so is every token of a prompt that is still to be scored.
        while state.prompt_logprobs is None and len(found) < (len(state.tokens) - 1) // page_size:
            if (page := self.pool.find(state.key(len(found), page_size, self.report.kv_lookahead))) is None:
                break
            found.append(page)
        return found

    def propose(
        self, step: int, ahead: Sequence[ScheduledBatch], wait_for_grammar: bool, only: RequestState | None
    ) -> ScheduledBatch:
        """The group's segments, which may be none. The depth, the bucket and the padding are left open.

        `ahead` are its turns in flight. With `only`, no other request is admitted.
        """
        if wait_for_grammar and self._compiling:
            self._take_compiled([next(iter(self._compiling))])
        plan = StepPlan(step)
        preemptions = self.preemptions
        segments = self._reserve_round(plan, ahead)
        decode_slots = [allocation.slot for allocation in segments.values()]
        # Running requests get a row in every prefill step, so a long prompt never starves them.
        segments.update(self._plan_chunks(plan, self.preemptions == preemptions, only))
        unfinished = self._prefilling() if len(segments) < len(decode_slots) + len(plan.segments) else None
        speculating = len(segments)
        if self._unusual:
            self._plan_options(plan, [*segments, unfinished[0]] if unfinished else segments, len(decode_slots))
            speculating = sum([state.speculates for state in segments])
        return ScheduledBatch(plan, segments, unfinished, 0 if plan.prefills else speculating, decode_slots)

    def take_grammars(self) -> list[tuple[str, str]]:
        """Those that the shards have yet to be sent."""
        grammars, self._new_grammars = self._new_grammars, []
        return grammars

    def commit(self, turn: ScheduledBatch, result: StepResult) -> None:
        plan, segments, unfinished, *_ = turn
        if result.step != plan.step:
            raise RuntimeError(f"a shard answered step {result.step} when step {plan.step} was due")
        self._take_compiled(result.compiled)
        errors = result.errors
        for segment, ((state, allocation), tokens) in enumerate(zip(segments.items(), result.tokens, strict=False)):
            if state.allocation is not allocation:
                continue
            if segment in errors:
                output = state.ending("error", errors[segment])
            else:
                output = state.extend(tokens, plan.segments[segment].draft_length)
                if state.scored:
                    state.take_scores(result.logprobs[segment], output)
            self.outputs.append(output)
            if output.finish_reason:
                self._retire(state)
        if unfinished and unfinished[0].scored and unfinished[0].allocation is unfinished[1]:
            unfinished[0].take_scores(result.logprobs[len(segments)], None)

    def _reserve_round(self, plan: StepPlan, ahead: Sequence[ScheduledBatch]) -> dict[RequestState, Allocation]:
        """The requests that decode in this step, with pages for it."""
        due = [state for state, allocation in self.running.items() if len(state.tokens) >= allocation.review_at]
        resting = [state for state in due if not self._reserve(state, plan, ahead)]
        segments = self.running.copy()
        for state in resting:
            segments.pop(state, None)
        return segments

    def _reserve(self, state: RequestState, plan: StepPlan, ahead: Sequence[ScheduledBatch]) -> bool:
        """Whether the request decodes in this step. The youngest give way when pages run short."""
        allocation, length, page_size = state.allocation, len(state.tokens), self.config.page_size
        if allocation is None or allocation.prefilling:
            return False
        self._share(state, allocation, length)
        near_end = state.limit - (STEPS_IN_FLIGHT - 1)
        if length >= near_end:
            draws = sum(turn.segments.get(state) is allocation for turn in ahead)
            if length + draws >= state.limit:
                return False
        # The first length at which the `length - 1` rows written, and those of the steps in flight, do not fit.
        while (outgrown := len(allocation.pages) * page_size + 2 - self._reserved_rows) <= length:
            if self.pool.available:
                self._grow(allocation, self.pool.allocate(), plan)
            else:
                self._retire(next(reversed(self.running)), requeue=True)
                if state.allocation is None:
                    return False
        allocation.review_at = min(outgrown, near_end)
        return True

    def _plan_chunks(self, plan: StepPlan, admit: bool, only: RequestState | None) -> list[_Segment]:
        """Fill the step with prompt rows. Returns the requests whose prefill it completes, which draw a token."""
        completed, budget, reached = [], self.report.chunk_size, []
        segment = self._prefilling()
        while budget and (segment := segment or (self._admit(plan, only) if admit else None)):
            state, allocation = segment
            start = allocation.planned
            end = allocation.planned = min(start + budget, allocation.prefill_end)
            next_token = state.tokens[end] if allocation.prefilling else FROM_DEVICE
            tokens = state.tokens[start:end].tolist()
            plan.segments.append(Segment(SegmentKind.PREFILL, allocation.slot, len(tokens), tokens, next_token))
            # Whoever finds these pages runs in this step or a later one, and so after they are written.
            self._share(state, allocation, end + allocation.prefilling)
            reached += [save_point for save_point in allocation.save_points if save_point.length <= end]
            allocation.save_points = tuple(
                save_point for save_point in allocation.save_points if save_point.length > end
            )
            if not allocation.prefilling:
                completed.append(segment)
            budget, segment = budget - (end - start), None
        for save_point in reached:
            self.states.keep(save_point)
        return completed

    def _prefilling(self) -> _Segment | None:
        """Prompts are prefilled in order, so only the youngest request can be part of the way through."""
        youngest = next(reversed(self.running.items()), None)
        return youngest if youngest and youngest[1].prefilling else None

    def _plan_options(self, plan: StepPlan, states: Iterable[RequestState], num_decoding: int) -> None:
        for segment, state in enumerate(states):
            if state.scored:
                params, whole = state.request.params, segment >= num_decoding and state.prompt_logprobs is not None
                plan.logprob_segments[segment] = whole
                plan.top_logprobs = max(plan.top_logprobs, params.logprobs or 0, params.prompt_logprobs or 0)
            if state.scored or state.edited:
                plan.needs_logits_processing = True

    def _take_compiled(self, request_ids: list[str]) -> None:
        self._waiting += (self._compiling.pop(each) for each in request_ids if each in self._compiling)

    def _admit(self, plan: StepPlan, only: RequestState | None) -> _Segment | None:
        if not self._waiting or not self._free_slots or only not in (None, self._waiting[0]):
            return None
        state, pool, page_size = self._waiting[0], self.pool, self.config.page_size
        found = self.cached_pages(state)
        promised = self.states.promised
        if promised and not promised.isdisjoint(state.keys[len(found) : len(self._matching_pages(state))]):
            return None  # this step saves a state further on, which the next one can start from
        needed = -(-len(state.tokens) // page_size)
        taken = needed - sum(map(pool.is_held, found))
        # Room for everyone's next rounds, so that an admission does not force a preemption at once.
        headroom = -(-self._reserved_rows // page_size) * (1 + len(self.running))
        if self.running and taken + headroom > pool.available:
            return None

        self._waiting.popleft()
        allocation = Allocation(self._free_slots.pop(), [], len(found), len(found) * page_size, len(state.tokens))
        state.allocation = self.running[state] = allocation
        if self.report.saved_states:
            self._plan_states(state, allocation)
        for page in found:
            pool.hold(page)
            self._grow(allocation, page, plan)
        while len(allocation.pages) < needed:
            self._grow(allocation, pool.allocate(), plan)
        if state.prompt_logprobs:
            state.prompt_logprobs.clear()
        if state.cached_tokens is None:
            state.cached_tokens = allocation.planned
            self._deadlines.start(state)
        plan.admissions.append(state.admission(allocation))
        return state, allocation

    def _plan_states(self, state: RequestState, allocation: Allocation) -> None:
        """Save where others are likely to go on from: where this prompt parts from the cache, and near its end."""
        page_size, cached = self.config.page_size, allocation.shared
        if cached:
            allocation.saved_state = self.states.use(state.keys[cached - 1])
        near_end = (len(state.tokens) - _TEMPLATE_TAIL) // page_size
        for pages in sorted({min(len(self._matching_pages(state)), near_end), near_end}):
            if pages > cached:
                save_point = self.states.promise(
                    pages * page_size, state.key(pages - 1, page_size, self.report.kv_lookahead)
                )
                allocation.save_points += (save_point,) if save_point else ()

    def _grow(self, allocation: Allocation, page: int, plan: StepPlan) -> None:
        plan.new_pages.append((allocation.slot, len(allocation.pages), page))
        allocation.pages.append(page)

    def _share(self, state: RequestState, allocation: Allocation, known: int) -> None:
        """Offer the cache each full page among the first `known` tokens, the last of which has no KV yet."""
        page_size = self.config.page_size
        while allocation.shared < (known - 1) // page_size:
            key = state.key(allocation.shared, page_size, self.report.kv_lookahead)
            self.pool.share(allocation.pages[allocation.shared], key)
            allocation.shared += 1

    def _retire(self, state: RequestState, requeue: bool = False) -> None:
        """The one place where a request gives up its slot and pages (I3).

        A step in flight may still write them, but their next owner's steps come after it on the same stream.
        """
        if state.allocation is None:
            if not (self._compiling.pop(state.id, None) or self.suspects.pop(state.id, None)):
                self._waiting.remove(state)
        else:
            if not state.allocation.prefilling:
                self._share(state, state.allocation, len(state.tokens))
            self.pool.release(state.allocation.pages)
            for save_point in state.allocation.save_points:
                self.states.cancel(save_point)
            self._free_slots.append(state.allocation.slot)
            del self.running[state]
            state.allocation = None
        if requeue:
            self._waiting.appendleft(state)
            self.preemptions += 1
        else:
            del self.requests[state.id]
            self._unusual.discard(state)
            self._deadlines.leave(state)
