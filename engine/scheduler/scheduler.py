"""One engine's decisions: which group takes a request, and each step's depth, bucket and padding (I5)."""

import time
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import NamedTuple

from engine.config import EngineConfig
from engine.errors import QueueFullError, RequestError
from engine.protocol import (
    STEPS_IN_FLIGHT,
    TRIAL_TOKENS,
    FinishReason,
    Output,
    PaddingMode,
    Request,
    SchedulerStats,
    Segment,
    SegmentKind,
    ShardReport,
    StepPlan,
    StepResult,
)
from engine.scheduler.deadlines import Deadlines
from engine.scheduler.group import Group, ScheduledBatch
from engine.scheduler.meter import Meter
from engine.scheduler.padding import choose_padding, padded_rows
from engine.scheduler.state import RequestState
from engine.scheduler.tuner import Tuner

_TOKENS_A_REQUEST = 256  # a cached prefix this long is worth going to a group with one more request


class _Flight(NamedTuple):
    turns: list[ScheduledBatch]
    draft_length: int | None  # `None` if any group prefills
    follows_its_like: bool  # queued behind a round of the same depth, so the gap between their results is its cost
    planned: float
    awaited: bool  # by running requests, so a shard that waited for it was kept from work


class Scheduler:
    def __init__(
        self, config: EngineConfig, reports: Sequence[ShardReport], clock: Callable[[], float] = time.perf_counter
    ) -> None:
        self.config, self._clock, self._last_commit = config, clock, 0.0
        self.report = min(reports, key=lambda report: report.pages)
        self.tuner, self.meter = Tuner(self.report), Meter.of(self.report)
        self._deadlines = Deadlines(config, clock, self.meter.queue)
        self._groups = [Group(config, self.report, self._deadlines) for _ in range(config.groups)]
        self._marked: list[tuple[RequestState, FinishReason, str | None]] = []
        self._trial: RequestState | None = None
        self._trial_ends = 0  # at this length
        self._in_flight: deque[_Flight] = deque()
        self._padded_steps: dict[PaddingMode, int] = {"max_len": 0, "sum_len": 0}
        self._steps = self._largest_round = self._pad_rows = self._idle_steps = 0

    @property
    def idle(self) -> bool:
        return not self._in_flight and not any(group.requests for group in self._groups)

    @property
    def on_trial(self) -> str | None:
        """The request that has the engine to itself, if one does."""
        return None if self._trial is None else self._trial.id

    def add(self, request: Request) -> None:
        self.report.check(request)
        if any(request.id in group.requests for group in self._groups):
            raise RequestError(f"a request with the id {request.id!r} is already running", "id")
        running, queued = self.config.max_running_requests, self.config.max_queued_requests
        if sum(len(group.requests) for group in self._groups) >= running + queued:
            raise QueueFullError(f"the engine is full, with {running} requests running and {queued} waiting")
        state = RequestState.of(request, self.report)
        self._route(state).add(state)

    def abort(self, request_id: str) -> None:
        """Only marks the request; it ends before the next step is planned (I3)."""
        self._marked += ((state, "abort", None) for group in self._groups if (state := group.requests.get(request_id)))

    def take_outputs(self) -> list[Output]:
        outputs = []
        for group in self._groups:
            outputs += group.outputs
            group.outputs.clear()
        return outputs

    def plan(self) -> list[StepPlan]:
        """The next step of each group, or nothing if there is nothing to add to the steps in flight."""
        self._marked += ((state, "timeout", why) for state, why in self._deadlines.passed())
        while self._marked:
            ending = self._marked.pop()
            for group in self._groups:
                group.end(*ending)
        if len(self._in_flight) == STEPS_IN_FLIGHT or not self._hold_trials():
            return []
        # With no step to bring word of a grammar, the shards may as well wait for it.
        quiet = not any(group.has_work for group in self._groups)
        awaited = any(group.running for group in self._groups)
        turns = [
            group.propose(self._steps, [flight.turns[index] for flight in self._in_flight], quiet, self._trial)
            for index, group in enumerate(self._groups)
        ]
        plans = [turn.plan for turn in turns]
        if not any(turn.decode_slots or turn.plan.segments for turn in turns):
            return []

        draft_length = self._settle(turns)
        if self._trial is None:
            for group, plan in zip(self._groups, plans, strict=True):
                plan.grammars = group.take_grammars()
        follows_its_like = any(ahead.draft_length == draft_length for ahead in self._in_flight)
        self._in_flight.append(_Flight(turns, draft_length, follows_its_like, self._clock(), awaited))
        self._steps += 1
        self._largest_round = max(self._largest_round, sum(len(turn.decode_slots) for turn in turns))
        return plans

    def commit(self, results: Sequence[StepResult]) -> None:
        """Take each group's result of the oldest step in flight."""
        turns, draft_length, follows_its_like, planned, awaited = self._in_flight.popleft()
        previous, self._last_commit = self._last_commit, self._clock()
        if draft_length is not None or any(turn.speculating for turn in turns):
            hits = [sum(each) for each in zip_longest(*(result.hits for result in results), fillvalue=0)]
            speculating = sum(turn.speculating for turn in turns)
            self.tuner.observe(speculating, hits)
            self.meter.add_drafts(speculating, hits)
        if draft_length is not None:
            self.meter.add_round(draft_length, results, self._last_commit - max(previous, planned))
        if awaited:
            self.meter.idle_seconds += max(result.idle_seconds for result in results)
        if draft_length is not None and follows_its_like:
            self.tuner.observe_time(
                max(len(turn.segments) for turn in turns), draft_length, self._last_commit - previous
            )
        for group, turn, result in zip(self._groups, turns, results, strict=True):
            group.commit(turn, result)

    def stats(self) -> SchedulerStats:
        groups, running = self._groups, tuple(len(group.running) for group in self._groups)
        plans = [turn.plan for turn in self._in_flight[0].turns] if self._in_flight else []
        return SchedulerStats(
            running=sum(running),
            waiting=sum(len(group.requests) for group in groups) - sum(running),
            free_pages=sum(group.pool.free for group in groups),
            cached_pages=sum(group.pool.cached for group in groups),
            active_pages=sum(group.pool.active for group in groups),
            steps=self._steps,
            largest_round=self._largest_round,
            preemptions=sum(group.preemptions for group in groups),
            running_by_group=running,
            padded_steps=dict(self._padded_steps),
            pad_rows=self._pad_rows,
            idle_steps=self._idle_steps,
            awaited=f"step {plans[0].step}: {'; '.join(plan.summary() for plan in plans)}" if plans else None,
        )

    def _hold_trials(self) -> bool:
        """Give each suspect the engine in turn. False while the steps of others have still to drain."""
        if (state := self._trial) is not None:
            if len(state.tokens) < self._trial_ends and any(self.on_trial in group.requests for group in self._groups):
                return True
            self._trial = None
        if (state := next((each for group in self._groups for each in group.suspects.values()), None)) is None:
            return True
        if self._in_flight:
            return False
        self._trial, self._trial_ends = state, len(state.tokens) + TRIAL_TOKENS
        for group in self._groups:
            group.clear_for(state)
        return True

    def _route(self, state: RequestState) -> Group:
        """By load and by cached prefix; but no prefix is worth a wait while another group has a slot."""
        if len(self._groups) == 1:
            return self._groups[0]

        def cost(group: Group) -> tuple[bool, int]:
            load, cached = len(group.requests), len(group.cached_pages(state)) * self.config.page_size
            return load >= self.config.group_requests, load * _TOKENS_A_REQUEST - cached

        return min(self._groups, key=cost)

    def _settle(self, turns: list[ScheduledBatch]) -> int | None:
        """Fill in what the groups must agree on. Returns the draft length, unless a group prefills."""
        plans = [turn.plan for turn in turns]
        prefilling = any(plan.prefills for plan in plans)
        needs_logits_processing = any(plan.needs_logits_processing for plan in plans)
        sizes = [len(turn.decode_slots) for turn in turns if turn.decode_slots and not turn.plan.prefills]
        draft_length = 0
        if sizes:
            # The fullest group sets a round's cost.
            speculating = sum(turn.speculating for turn in turns)
            draft_length = self.tuner.choose(max(sizes), speculating * max(sizes) / sum(sizes))
        buckets = self.report.prefill_buckets if prefilling else self.report.decode_buckets
        index = bisect_left(buckets, max(len(turn.decode_slots) + turn.plan.rows for turn in turns))
        bucket = buckets[index] if index < len(buckets) else 0
        for turn, plan in zip(turns, plans, strict=True):
            plan.bucket = bucket
            plan.needs_logits_processing = needs_logits_processing
            if bucket or (turn.decode_slots and not plan.prefills):
                plan.draft_length = draft_length
            kind = SegmentKind.VERIFY if plan.draft_length else SegmentKind.DECODE
            length = 1 + plan.draft_length
            plan.segments[:0] = [Segment(kind, slot, length) for slot in turn.decode_slots]

        counts, captured_rows = [plan.rows for plan in plans], bucket * (1 + draft_length)
        if len(plans) > 1 and (padding := choose_padding(counts, prefilling, captured_rows)):
            for plan in plans:
                plan.padding = padding
            self._padded_steps[padding.mode] += 1
            self._pad_rows += padded_rows(padding) - sum(counts)
            self._idle_steps += counts.count(0)
        elif bucket:
            self._pad_rows += captured_rows - counts[0]
        return None if prefilling else draft_length
