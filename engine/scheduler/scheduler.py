"""One engine's scheduler: which group takes a request, and each step's drafts, graph bucket and padding.

Only the scheduler decides the shape of a step. Ranks that decided for themselves could disagree, and hang.
"""

import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from engine.config import EngineConfig
from engine.errors import QueueFullError, RequestError
from engine.protocol import (
    SCRATCH_SLOT,
    STEPS_IN_FLIGHT,
    TRIAL_TOKENS,
    FinishReason,
    Output,
    Padding,
    PaddingMode,
    Request,
    SchedulerStats,
    Segment,
    SegmentKind,
    ShardReport,
    StepPlan,
    StepResult,
)
from engine.scheduler.acceptance import DraftJudge
from engine.scheduler.buckets import Load, RowBuckets, smallest_fit
from engine.scheduler.deadlines import Deadlines
from engine.scheduler.group import Group, ScheduledBatch
from engine.scheduler.meter import Meter
from engine.scheduler.padding import choose_padding, padded_rows
from engine.scheduler.replies import ReplyHistory
from engine.scheduler.state import RequestState
from engine.scheduler.swaps import DraftSwaps
from engine.scheduler.tuner import NO_DRAFTS, Choice, Tuner

_CACHED_TOKENS_PER_REQUEST = 256
"""When a group is chosen, this many cached tokens of the prompt make up for one more request in the group."""


class _StepInFlight(NamedTuple):
    batches: list[ScheduledBatch]  # one for each group
    choice: Choice
    is_round: bool  # no group prefills
    # It was queued behind another round, so the time between their results is its duration.
    back_to_back: bool
    planned_at: float
    had_running: bool  # requests were running already, so any time that a shard waited for this step was lost


class Scheduler:
    """Call `plan` until it returns nothing, send the plans to the shards, and `commit` each step's results in order."""

    def __init__(
        self, config: EngineConfig, reports: Sequence[ShardReport], clock: Callable[[], float] = time.perf_counter
    ) -> None:
        self.report = min(reports, key=lambda report: report.pages)  # every rank must have every page
        if self.report.max_running_requests is not None:
            config = replace(config, max_running_requests=self.report.max_running_requests)
        self.config = config
        self.tuner = Tuner(self.report)
        self.meter = Meter.of(self.report)
        self.swaps = DraftSwaps()
        self.paused = False
        """While set, no step is planned. Requests still join the queue, time out and can be aborted."""
        self._clock = clock
        self._row_buckets = RowBuckets(self.report)
        self._judge = DraftJudge(self.report, config.speculative_learn)
        self._deadlines = Deadlines(config, clock, self.meter.queue)
        self._replies = ReplyHistory(config.speculative_suffix_history)
        self._groups = [Group(config, self.report, self._deadlines, self._replies) for _ in range(config.groups)]
        self._to_end: list[tuple[RequestState, FinishReason, str | None]] = []
        self._trial: RequestState | None = None
        self._trial_end_length = 0
        self._in_flight: deque[_StepInFlight] = deque()
        self._last_commit_at = 0.0
        self._steps = 0
        self._largest_round = 0
        self._padded_steps: dict[PaddingMode, int] = {"max_len": 0, "sum_len": 0}
        self._pad_rows = 0
        self._idle_steps = 0

    @property
    def idle(self) -> bool:
        return not self._in_flight and not any(group.requests for group in self._groups)

    @property
    def on_trial(self) -> str | None:
        """The id of the request that has the engine to itself, if one does."""
        return None if self._trial is None else self._trial.id

    def in_shards(self) -> set[str]:
        """The ids of the requests that the shards are working on, and that could therefore crash one."""
        request_ids: set[str] = set()
        for group in self._groups:
            request_ids.update(group.running_ids, group.grammars.in_shards())
        return request_ids

    def add(self, request: Request) -> None:
        """Queue a request, or raise `RequestError` or `QueueFullError`."""
        self.report.check(request)
        priority = self._priority(request)
        if self._find(request.id) is not None:
            raise RequestError(f"a request with the id {request.id!r} is already running", "id")
        if sum(len(group.requests) for group in self._groups) >= self.config.capacity:
            raise QueueFullError(
                f"the engine is full, with {self.config.max_running_requests} requests running "
                f"and {self.config.max_queued_requests} waiting"
            )
        state = RequestState.of(request, self.report, priority)
        self._choose_group(state).add(state)

    def abort(self, request_id: str) -> None:
        """Mark a request as aborted. It ends, and frees its pages, before the next step is planned."""
        state = self._find(request_id)
        if state is not None:
            self._to_end.append((state, "abort", None))

    def preempt_all(self) -> None:
        """Put every running request back in the queue."""
        for group in self._groups:
            group.preempt_all()

    def flush_cache(self) -> bool:
        """Empty the prefix cache and the reply history. Does nothing and returns false while requests hold pages."""
        if any(group.running for group in self._groups):
            return False
        for group in self._groups:
            group.prefix_cache.flush()
        self._replies.clear()
        return True

    def take_outputs(self) -> list[Output]:
        outputs = []
        for group in self._groups:
            outputs += group.outputs
            group.outputs.clear()
        return outputs

    def plan(self) -> list[StepPlan]:
        """The next step, as a plan for each group. Empty if there is nothing to add to the steps in flight."""
        self._end_aborted_and_overdue()
        if self.paused and self.swaps.due and not self._in_flight:
            return self._poll_for_swap()
        if self.paused or len(self._in_flight) == STEPS_IN_FLIGHT or not self._advance_trials():
            return []
        had_running = any(group.running for group in self._groups)
        batches = []
        for index, group in enumerate(self._groups):
            in_flight = [step.batches[index] for step in self._in_flight]
            batches.append(group.schedule(self._steps, in_flight, self._trial))
        choice = NO_DRAFTS
        is_round = False
        if any(batch.decode_slots or batch.plan.segments for batch in batches):
            is_round = not any(batch.plan.prefills for batch in batches)
            choice = self._shape_step(batches)
        elif not self._in_flight and self._needs_poll():
            for batch in batches:
                batch.plan.is_poll = True
        else:
            return []

        for group, batch in zip(self._groups, batches, strict=True):
            # During a trial, another request's grammar could crash the engine, and the suspect would be blamed.
            group.grammars.add_to_plan(batch.plan, self._trial)
        if self.swaps.due:
            self.swaps.add_to(batch.plan for batch in batches)
        back_to_back = any(step.is_round for step in self._in_flight)
        self._in_flight.append(_StepInFlight(batches, choice, is_round, back_to_back, self._clock(), had_running))
        self._steps += 1
        self._largest_round = max(self._largest_round, sum(len(batch.decode_slots) for batch in batches))
        return [batch.plan for batch in batches]

    def commit(self, results: Sequence[StepResult]) -> None:
        """Apply the results of the oldest step in flight, one for each group."""
        step = self._in_flight.popleft()
        self._measure(step, results)
        for group, batch, result in zip(self._groups, step.batches, results, strict=True):
            group.commit(batch, result)

    def stats(self) -> SchedulerStats:
        groups = self._groups
        running_by_group = tuple(len(group.running) for group in groups)
        waiting_by_group = tuple(len(group.requests) - len(group.running) for group in groups)
        return SchedulerStats(
            running=sum(running_by_group),
            waiting=sum(waiting_by_group),
            free_pages=sum(group.pool.free for group in groups),
            cached_pages=sum(group.pool.cached for group in groups),
            active_pages=sum(group.pool.active for group in groups),
            active_window_pages=sum(group.window.pool.active for group in groups if group.window),
            available_window_pages=sum(group.window.pool.available for group in groups if group.window),
            steps=self._steps,
            largest_round=self._largest_round,
            preemptions=sum(group.preemptions for group in groups),
            running_by_group=running_by_group,
            waiting_by_group=waiting_by_group,
            paused=self.paused,
            padded_steps=dict(self._padded_steps),
            pad_rows=self._pad_rows,
            idle_steps=self._idle_steps,
            awaited=self._describe_oldest_step(),
            draft=self.swaps.status,
        )

    def _poll_for_swap(self) -> list[StepPlan]:
        plans = [StepPlan(self._steps, is_poll=True) for _ in self._groups]
        self.swaps.add_to(plans)
        batches = [ScheduledBatch(plan, {}, [], 0, []) for plan in plans]
        self._in_flight.append(_StepInFlight(batches, NO_DRAFTS, False, False, self._clock(), False))
        self._steps += 1
        return plans

    def _needs_poll(self) -> bool:
        """Only a step swaps the draft, and only a step's result says that a grammar is compiled."""
        return bool(self.swaps.due) or any(group.grammars.any_waiting(self._trial) for group in self._groups)

    def _find(self, request_id: str) -> RequestState | None:
        for group in self._groups:
            if request_id in group.requests:
                return group.requests[request_id]
        return None

    def _priority(self, request: Request) -> int:
        """The request's priority, signed so that higher runs first."""
        if request.priority and not self.config.enable_priority_scheduling:
            raise RequestError(
                "priority needs a server started with --enable-priority-scheduling; leave it out, or send 0", "priority"
            )
        return -request.priority if self.config.schedule_low_priority_values_first else request.priority

    def _choose_group(self, state: RequestState) -> Group:
        """Weigh each group's load against its cached prefix. A group with a free slot always beats one without."""
        if len(self._groups) == 1:
            return self._groups[0]

        def cost(group: Group) -> tuple[bool, int]:
            load = len(group.requests)
            is_full = load >= self.config.group_requests
            cached_tokens = len(group.prefix_cache.reusable_pages(state)) * self.config.page_size
            return is_full, load * _CACHED_TOKENS_PER_REQUEST - cached_tokens

        return min(self._groups, key=cost)

    def _end_aborted_and_overdue(self) -> None:
        for state, message in self._deadlines.overdue():
            self._to_end.append((state, "timeout", message))
        while self._to_end:
            state, reason, error = self._to_end.pop()
            for group in self._groups:
                group.end(state, reason, error)

    def _advance_trials(self) -> bool:
        """Run the suspects alone, one after another. Returns false while a trial waits for the steps in flight."""
        if self._trial is not None:
            is_open = self._find(self._trial.id) is not None
            if is_open and len(self._trial.tokens) < self._trial_end_length:
                return True
            self._trial = None
        suspects = (state for group in self._groups for state in group.suspects.values())
        suspect = next(suspects, None)
        if suspect is None:
            return True
        if self._in_flight:
            return False
        self._trial = suspect
        self._trial_end_length = len(suspect.tokens) + TRIAL_TOKENS
        for group in self._groups:
            group.begin_trial(suspect)
        return True

    def _shape_step(self, batches: list[ScheduledBatch]) -> Choice:
        """Fill in what the groups must agree on, and add the running requests' segments."""
        load = self._load(batches)
        # When steps are CPU-bound, verifying drafts costs no time, so the tuner would use even a blank draft.
        is_blank = self.report.starts_blank and not self.swaps.version
        choice = NO_DRAFTS if is_blank and self.report.adaptive else self.tuner.choose(load)
        draft_length = choice.draft_length
        bucket, row_bucket = self._choose_buckets(load, choice)
        # Of the even rounds' graphs, only those that process logits have planned attention, which saves a third set.
        is_even = self._is_even_round(load, choice)
        plans_attention = is_even and any(group.wants_planned_attention for group in self._groups)
        row_counts = []
        for batch in batches:
            plan = batch.plan
            plan.bucket = bucket
            plan.row_bucket = row_bucket
            plan.needs_logits_processing = load.needs_logits_processing or plans_attention
            num_requests = len(batch.decode_slots)
            other_rows = num_requests + plan.rows
            # All groups replay the same graph. Without one, a group that has no running request does not draft.
            if bucket or num_requests:
                plan.draft_length = draft_length
            num_drafts = num_requests * plan.draft_length
            if plan.draft_length and (self.report.adaptive or plan.prefills):
                # A graph's spare rows are free, so they verify drafts too.
                room = row_bucket - other_rows if row_bucket else choice.budget * num_requests // load.num_requests
                num_drafts = min(num_drafts, room)
                plan.draft_budget = num_drafts
            row_counts.append(other_rows + num_drafts)
            by_slot = _decode_segments(self.config.group_requests, plan.draft_length)
            plan.segments[:0] = [by_slot[slot] for slot in batch.decode_slots]
        plans = [batch.plan for batch in batches]
        graph_rows = bucket * (1 + draft_length) if is_even else row_bucket
        self._pad(plans, row_counts, load.prefill_rows > 0, graph_rows)
        return choice

    def _load(self, batches: list[ScheduledBatch]) -> Load:
        """The fullest group sets a step's cost."""
        sizes = [len(batch.decode_slots) for batch in batches]
        num_speculating = sum([batch.num_speculating for batch in batches])
        return Load(
            num_requests=max(sizes),
            num_speculating=num_speculating * max(sizes) / max(sum(sizes), 1),
            context_tokens=max([group.pool.active for group in self._groups]) * self.config.page_size,
            prefill_rows=max([batch.plan.rows for batch in batches]),
            needs_logits_processing=any(batch.plan.needs_logits_processing for batch in batches),
        )

    def _is_even_round(self, load: Load, choice: Choice) -> bool:
        """Whether all segments have one length, as in a round without drafts or at a pinned length."""
        return not load.prefill_rows and not (choice.draft_length and self.report.adaptive)

    def _choose_buckets(self, load: Load, choice: Choice) -> tuple[int, int]:
        """The smallest CUDA graphs that hold the fullest group's step: the plan's `bucket` and `row_bucket`."""
        bucket = smallest_fit(self.report.decode_buckets, load.num_requests)
        if self._is_even_round(load, choice):
            return bucket, 0
        num_rows = load.num_requests + choice.budget + load.prefill_rows
        row_bucket = smallest_fit(self._row_buckets.find(load, choice.draft_length), num_rows)
        # Drafting keeps its graph even if the target has none, unless other groups draft for other numbers of requests.
        drafts_in_graph = choice.draft_length and (row_bucket or len(self._groups) == 1)
        return bucket if drafts_in_graph else 0, row_bucket

    def _pad(self, plans: list[StepPlan], row_counts: list[int], prefilling: bool, graph_rows: int) -> None:
        """Choose the padding under DP attention, and count the pad rows."""
        padding = choose_padding(row_counts, prefilling, graph_rows) if len(plans) > 1 else None
        if padding is not None:
            draft_length = max(plan.draft_length for plan in plans)
            if draft_length and not graph_rows:  # in a graph, every group drafts for as many
                draft_counts = tuple(len(plan.slots) if plan.draft_length else 0 for plan in plans)
                padding = Padding(padding.mode, padding.counts, draft_length, draft_counts)
            for plan in plans:
                plan.padding = padding
            self._padded_steps[padding.mode] += 1
            self._pad_rows += padded_rows(padding) - sum(row_counts)
            self._idle_steps += row_counts.count(0)
        elif graph_rows:
            self._pad_rows += graph_rows - row_counts[0]

    def _measure(self, step: _StepInFlight, results: Sequence[StepResult]) -> None:
        """Give a finished step's acceptance and timing to the tuner and the metrics."""
        previous_commit_at = self._last_commit_at
        now = self._clock()
        self._last_commit_at = now
        if step.had_running:
            self.meter.idle_seconds += max(result.idle_seconds for result in results)
        if not any(batch.decode_slots for batch in step.batches):
            return
        self.meter.rounds[step.choice.draft_length] += 1
        verifications = 0
        for batch, result in zip(step.batches, results, strict=True):
            draft_length = batch.plan.draft_length
            lengths = Counter(result.num_drafts) if result.num_drafts else {draft_length: batch.num_speculating}
            verifications += sum([count for length, count in lengths.items() if length])
            self.meter.add_requests(len(batch.decode_slots), lengths, result)
            self.tuner.observe(draft_length, result)
        num_speculating = sum([batch.num_speculating for batch in step.batches])
        self._judge.observe(num_speculating, verifications, sum([sum(result.hits) for result in results]))
        if step.is_round:
            self.meter.round.add(now - max(previous_commit_at, step.planned_at))
            if step.back_to_back:
                self.tuner.observe_time(step.choice, now - previous_commit_at)
        if step.planned_at < previous_commit_at and self._in_flight:
            # Since the last result, the host has planned and launched the next step, and then waited for this one.
            next_plan = self._in_flight[0].batches[0].plan
            if next_plan.has_graph and not next_plan.needs_logits_processing:
                slack_seconds = min([result.slack_seconds for result in results])
                self.tuner.host_time.observe_host(now - previous_commit_at - slack_seconds)

    def _describe_oldest_step(self) -> str | None:
        if not self._in_flight:
            return None
        plans = [batch.plan for batch in self._in_flight[0].batches]
        summaries = "; ".join(plan.summary() for plan in plans)
        return f"step {plans[0].step}: {summaries}"


@cache
def _decode_segments(num_slots: int, draft_length: int) -> tuple[Segment, ...]:
    """Each slot's segment in a round. All plans share these, so nothing may change one."""
    kind = SegmentKind.VERIFY if draft_length else SegmentKind.DECODE
    return tuple(Segment(kind, slot, 1 + draft_length) for slot in range(SCRATCH_SLOT + 1 + num_slots))
