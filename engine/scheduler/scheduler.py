"""Continuous batching. A step is planned while the one before it runs, so pages cover the worst case of both."""

import time
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from engine.config import EngineConfig
from engine.errors import QueueFullError, RequestError
from engine.protocol import (
    SCRATCH_SLOT,
    STEPS_IN_FLIGHT,
    Chunk,
    Output,
    Request,
    SchedulerStats,
    ShardReport,
    StepPlan,
    StepResult,
    lookahead_rows,
)
from engine.scheduler.pages import PagePool
from engine.scheduler.state import RequestState, Residence
from engine.scheduler.tuner import Tuner

_Segment = tuple[RequestState, Residence]


class _Flight(NamedTuple):
    plan: StepPlan
    segments: list[_Segment]  # those that draw a token
    unfinished: _Segment | None  # a last chunk, which leaves some of its prompt for later
    speculating: int
    follows_its_like: bool  # queued behind a round of the same depth, so the gap between their results is its cost


class Scheduler:
    def __init__(
        self, config: EngineConfig, reports: Sequence[ShardReport], clock: Callable[[], float] = time.perf_counter
    ) -> None:
        self.config, self._clock, self._last_commit = config, clock, 0.0
        self.report = min(reports, key=lambda report: report.pages)
        self.tuner = Tuner(self.report)
        self._pool = PagePool(self.report.pages)
        self._free_slots = list(range(SCRATCH_SLOT + config.max_running_requests, SCRATCH_SLOT, -1))
        self._requests: dict[str, RequestState] = {}
        self._compiling: dict[str, RequestState] = {}  # not yet waiting, so that they hold up nobody
        self._new_grammars: list[tuple[str, str]] = []
        self._waiting: deque[RequestState] = deque()
        self._running: dict[RequestState, Residence] = {}  # oldest first
        self._aborted: list[RequestState] = []
        self._in_flight: deque[_Flight] = deque()
        self._outputs: list[Output] = []
        self._steps = self._largest_round = self._preemptions = 0

    @property
    def idle(self) -> bool:
        return not self._requests and not self._in_flight

    def add(self, request: Request) -> None:
        self.report.check(request)
        if request.id in self._requests:
            raise RequestError(f"a request with the id {request.id!r} is already running", "id")
        running, queued = self.config.max_running_requests, self.config.max_queued_requests
        if len(self._requests) >= running + queued:
            raise QueueFullError(f"the engine is full, with {running} requests running and {queued} waiting")
        state = self._requests[request.id] = RequestState.of(request, self.report)
        if (grammar := request.params.grammar) is None:
            self._waiting.append(state)
        else:
            self._compiling[request.id] = state
            self._new_grammars.append((request.id, grammar))

    def abort(self, request_id: str) -> None:
        """Only marks the request; it ends before the next step is planned (I3)."""
        if state := self._requests.get(request_id):
            self._aborted.append(state)

    def take_outputs(self) -> list[Output]:
        outputs, self._outputs = self._outputs, []
        return outputs

    def plan(self) -> StepPlan | None:
        """The next step, or `None` if there is nothing to add to those in flight."""
        while self._aborted:
            state = self._aborted.pop()
            if self._requests.get(state.request.id) is state:
                self._outputs.append(state.output([], "abort"))
                self._retire(state)
        if len(self._in_flight) == STEPS_IN_FLIGHT:
            return None
        if self._compiling and not self._running and not self._waiting:
            # With no step to bring word of a grammar, the shard may as well wait for it.
            self._take_compiled([next(iter(self._compiling))])

        plan = StepPlan(self._steps, slots=[], depth=0, chunks=[], bucket=0, admissions=[], new_pages=[])
        preemptions = self._preemptions
        segments = self._reserve_round(plan)
        plan.slots = [residence.slot for _, residence in segments]
        # Running requests get a row in every prefill step, so a long prompt never starves them.
        segments += self._plan_chunks(plan, admit=self._preemptions == preemptions)
        if not plan.slots and not plan.chunks:
            return None
        unfinished = self._prefilling() if len(segments) < len(plan.slots) + len(plan.chunks) else None
        self._plan_options(plan, [*segments, unfinished] if unfinished else segments)
        speculating = sum(state.request.params.speculate for state, _ in segments)
        if plan.chunks:
            size, buckets = len(plan.slots) + sum(len(c.tokens) for c in plan.chunks), self.report.prefill_buckets
        else:
            size, buckets = len(plan.slots), self.report.decode_buckets
            plan.depth = self.tuner.choose(size, speculating)
        plan.bucket = buckets[index] if (index := bisect_left(buckets, size)) < len(buckets) else 0

        for _, residence in segments:
            residence.rows_in_flight += 1 + plan.depth
            residence.draws_in_flight += 1
        alike = any(not ahead.plan.chunks and ahead.plan.depth == plan.depth for ahead in self._in_flight)
        self._in_flight.append(_Flight(plan, segments, unfinished, speculating, alike))
        self._steps += 1
        self._largest_round = max(self._largest_round, len(plan.slots))
        return plan

    def commit(self, result: StepResult) -> None:
        """Take the result of the oldest step in flight."""
        plan, segments, unfinished, speculating, follows_its_like = self._in_flight.popleft()
        if result.step != plan.step:
            raise RuntimeError(f"a shard answered step {result.step} when step {plan.step} was due")
        previous, self._last_commit = self._last_commit, self._clock()
        if not plan.chunks:
            self.tuner.observe(speculating, result.hits)
            if follows_its_like:
                self.tuner.observe_time(len(segments), plan.depth, self._last_commit - previous)
        self._take_compiled(result.compiled)
        for segment, ((state, residence), tokens) in enumerate(zip(segments, result.tokens, strict=False)):
            residence.rows_in_flight -= 1 + plan.depth
            residence.draws_in_flight -= 1
            if state.residence is not residence:
                continue
            if segment in result.errors:
                output = state.output([], "error", result.errors[segment])
            else:
                output = state.extend(tokens, plan.depth)
                self._share(state, residence, len(state.tokens))
                if state.scored:
                    state.take_scores(result.logprobs[segment], output)
            self._outputs.append(output)
            if output.finish_reason:
                self._retire(state)
        if unfinished and unfinished[0].scored and unfinished[0].residence is unfinished[1]:
            unfinished[0].take_scores(result.logprobs[len(segments)], None)

    def stats(self) -> SchedulerStats:
        return SchedulerStats(
            running=len(self._running),
            waiting=len(self._waiting) + len(self._compiling),
            free_pages=self._pool.free,
            cached_pages=self._pool.cached,
            active_pages=self._pool.active,
            steps=self._steps,
            largest_round=self._largest_round,
            preemptions=self._preemptions,
        )

    def _reserve_round(self, plan: StepPlan) -> list[_Segment]:
        """The requests that decode in this step, with pages for it. The youngest give way when pages run short."""
        segments, page_size, reach = [], self.config.page_size, self.report.reach
        for state, residence in list(self._running.items()):
            if residence.prefilling or len(state.tokens) + residence.draws_in_flight >= state.limit:
                continue
            rows = len(state.tokens) - 1 + residence.rows_in_flight + reach
            while state.residence is residence and len(residence.pages) * page_size < rows:
                if self._pool.available:
                    self._grow(residence, self._pool.allocate(), plan)
                else:
                    self._retire(next(reversed(self._running)), requeue=True)
            if state.residence is residence:
                segments.append((state, residence))
        return segments

    def _plan_chunks(self, plan: StepPlan, admit: bool) -> list[_Segment]:
        """Fill the step with prompt rows. Returns the requests whose prefill it completes, which draw a token."""
        completed, budget = [], self.report.chunk_size
        segment = self._prefilling()
        while budget and (segment := segment or (self._admit(plan) if admit else None)):
            state, residence = segment
            start = residence.planned
            end = residence.planned = min(start + budget, residence.prefill_end)
            following = state.tokens[end] if residence.prefilling else -1
            plan.chunks.append(Chunk(residence.slot, state.tokens[start:end], following))
            # Whoever finds these pages runs in this step or a later one, and so after they are written.
            self._share(state, residence, end + residence.prefilling)
            if not residence.prefilling:
                completed.append(segment)
            budget, segment = budget - (end - start), None
        return completed

    def _prefilling(self) -> _Segment | None:
        """Prompts are prefilled in order, so only the youngest request can be part of the way through."""
        youngest = next(reversed(self._running.items()), None)
        return youngest if youngest and youngest[1].prefilling else None

    def _plan_options(self, plan: StepPlan, segments: list[_Segment]) -> None:
        plan.grammars, self._new_grammars = self._new_grammars, []
        for segment, (state, _) in enumerate(segments):
            if state.scored:
                params, whole = state.request.params, segment >= len(plan.slots) and state.prompt_logprobs is not None
                plan.scored[segment] = whole
                plan.top = max(plan.top, params.logprobs or 0, params.prompt_logprobs or 0)
            if state.scored or state.edited:
                plan.options = True

    def _take_compiled(self, request_ids: list[str]) -> None:
        self._waiting += (self._compiling.pop(each) for each in request_ids if each in self._compiling)

    def _admit(self, plan: StepPlan) -> _Segment | None:
        if not self._waiting or not self._free_slots:
            return None
        state, pool, page_size = self._waiting[0], self._pool, self.config.page_size
        found: list[int] = []
        # The last token is always run, for its logits, and so is every token of a prompt that is still to be scored.
        while state.prompt_logprobs is None and len(found) < (len(state.tokens) - 1) // page_size:
            if (page := pool.find(state.key(len(found), page_size, self.report.lookahead))) is None:
                break
            found.append(page)
        needed = -(-len(state.tokens) // page_size)
        taken = needed - sum(map(pool.is_held, found))
        # Room for everyone's next rounds, so that an admission does not force a preemption at once.
        headroom = -(-lookahead_rows(self.report.reach) // page_size) * (1 + len(self._running))
        if self._running and taken + headroom > pool.available:
            return None

        self._waiting.popleft()
        residence = Residence(self._free_slots.pop(), [], len(found), len(found) * page_size, len(state.tokens))
        state.residence = self._running[state] = residence
        for page in found:
            pool.hold(page)
            self._grow(residence, page, plan)
        while len(residence.pages) < needed:
            self._grow(residence, pool.allocate(), plan)
        if state.prompt_logprobs:
            state.prompt_logprobs.clear()
        if state.cached_tokens is None:
            state.cached_tokens = residence.planned
        plan.admissions.append(state.admission(residence))
        return state, residence

    def _grow(self, residence: Residence, page: int, plan: StepPlan) -> None:
        plan.new_pages.append((residence.slot, len(residence.pages), page))
        residence.pages.append(page)

    def _share(self, state: RequestState, residence: Residence, known: int) -> None:
        """Offer the cache each full page among the first `known` tokens, the last of which has no KV yet."""
        page_size = self.config.page_size
        while residence.shared < (known - 1) // page_size:
            key = state.key(residence.shared, page_size, self.report.lookahead)
            self._pool.share(residence.pages[residence.shared], key)
            residence.shared += 1

    def _retire(self, state: RequestState, requeue: bool = False) -> None:
        """The one place where a request gives up its slot and pages (I3).

        A step in flight may still write them, but their next owner's steps come after it on the same stream.
        """
        if state.residence is None:
            if self._compiling.pop(state.request.id, None) is None:
                self._waiting.remove(state)
        else:
            self._pool.release(state.residence.pages)
            self._free_slots.append(state.residence.slot)
            del self._running[state]
            state.residence = None
        if requeue:
            self._waiting.appendleft(state)
            self._preemptions += 1
        else:
            del self._requests[state.request.id]
