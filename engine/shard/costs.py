"""What a round costs on this machine, for the scheduler's choice of drafts.

The rounds that are timed run made-up requests before any real one has arrived. Pad rows would not do, as they reach no
expert and have no context.
"""

import random
import time
from collections.abc import Callable, Hashable
from functools import partial
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from msgspec.structs import replace

from engine.integers import ceil_div
from engine.protocol import RoundCosts, Segment, SegmentKind, ShardReport, StepPlan, VerifyBucket, ragged_segments
from engine.shard.step import Step

_UNCAPTURED_SIZES = (1, 6)  # few and small, since a CPU is slow and its costs are linear in the batch size
_UNCAPTURED_LENGTHS = (1, 3, 7, 15, 31)
_LONG_CONTEXT = {"cuda": 4096, "cpu": 512}
_LONG_CONTEXT_REQUESTS = 16


class _Trial(NamedTuple):
    """A plan's drafting, or the rest of its round."""

    plan: StepPlan
    drafting: bool = False
    context: int = 1


class CostMeter:
    def __init__(
        self,
        step: Step,
        report: ShardReport,
        max_requests: int,
        deal: Callable[[StepPlan], None],
        run: Callable[[StepPlan], None],
    ) -> None:
        """`deal` launches a ragged plan's drafting, and `run` the rest of any plan."""
        self._step = step
        self._report = report
        self._max_requests = max_requests
        self._deal = deal
        self._run = run
        self._device = step.futures.last_tokens.device
        self._sizes = report.decode_buckets or tuple(sorted({min(size, max_requests) for size in _UNCAPTURED_SIZES}))
        self._buckets = report.verify_buckets or self._uncaptured_buckets()
        self._long_context = min(_LONG_CONTEXT[self._device.type], report.context_length)

    def measure(self) -> ShardReport:
        """The report, with its costs."""
        report = self._report
        sizes = self._sizes
        trials: dict[Hashable, _Trial] = {bucket: _Trial(self._verify_plan(bucket)) for bucket in self._buckets}
        for size in sizes:
            for length in report.draft_lengths:
                # Drafting is timed even for trees that are too many to verify, as the cost of a smaller batch's.
                trials[size, length] = _Trial(self._plan(min(size, self._most_requests(length)), length), length > 0)
        size = max(size for size in sizes if size <= _LONG_CONTEXT_REQUESTS)
        chains = [bucket for bucket in self._buckets if bucket.segments == size and not bucket.tree]
        chains = list(dict.fromkeys([chains[len(chains) // 2], chains[-1]]))
        at_long_context = [*chains, *((size, length) for length in report.draft_lengths)]
        trials |= {("long", key): trials[key]._replace(context=self._long_context) for key in at_long_context}
        seconds = self._time(trials)

        def per_token(key: Hashable) -> float:
            return max(seconds["long", key] - seconds[key], 0) / (size * self._long_context)

        seconds |= {
            (each, length): min(seconds[larger, length] for larger in sizes[n:])
            for n, each in enumerate(sizes)
            for length in report.draft_lengths
        }  # no batch costs more than a larger one
        verify: list[tuple[VerifyBucket, float]] = []
        for _, group in groupby(self._buckets, lambda bucket: (bucket.segments, bucket.tree)):
            buckets = list(group)
            # No round costs more than one with more rows.
            verify += [(bucket, min(seconds[later] for later in buckets[n:])) for n, bucket in enumerate(buckets)]
        lengths = report.draft_lengths[1:]
        by_rows = np.maximum.accumulate([per_token(key) for key in ((size, 0), *chains)]).tolist()
        costs = RoundCosts(
            draft=tuple((0.0, *(seconds[each, length] for length in lengths)) for each in sizes),
            verify=tuple(verify),
            draft_per_token=(0.0, *(per_token((size, length)) for length in lengths)),
            verify_per_token=tuple(zip((1, *(bucket.rows // size for bucket in chains)), by_rows, strict=True)),
        )
        whole = tuple(self._whole_rounds(each, seconds, verify) for each in sizes)
        return replace(report, costed_sizes=sizes, costs=whole, round_costs=costs)

    def _whole_rounds(
        self, size: int, seconds: dict[Hashable, float], verify: list[tuple[VerifyBucket, float]]
    ) -> tuple[float, ...]:
        """At each draft length, with every draft verified. Beyond the largest round timed, the cost goes by rows."""
        segments = ragged_segments(size, self._max_requests) if self._report.decode_buckets else size
        curve = [(bucket.rows, cost) for bucket, cost in verify if bucket.segments == segments and not bucket.tree]
        rows, costs = zip(*curve, strict=True)
        whole = [seconds[size, 0]]
        for length in self._report.draft_lengths[1:]:
            num_rows = size * (1 + length)
            whole.append(seconds[size, length] + float(np.interp(num_rows, rows, costs)) * max(num_rows / rows[-1], 1))
        return tuple(whole)

    def _uncaptured_buckets(self) -> tuple[VerifyBucket, ...]:
        report = self._report
        buckets = []
        for size in self._sizes:
            for longest in filter(None, (report.mixed_draft_length, report.tree_length)):
                tree = report.is_tree(longest)
                lengths = [length for length in _UNCAPTURED_LENGTHS[tree:] if length < longest] + [longest]
                buckets += [VerifyBucket(size, size * (1 + length), tree) for length in lengths]
        return tuple(buckets)

    def _most_requests(self, draft_length: int) -> int:
        tree = self._report.is_tree(draft_length)
        return max(bucket.segments for bucket in self._buckets if bucket.tree == tree)

    def _plan(self, num_requests: int, draft_length: int) -> StepPlan:
        kind = SegmentKind.VERIFY if draft_length else SegmentKind.DECODE
        return StepPlan(
            step=-1,
            segments=[Segment(kind, 1 + index, 1 + draft_length) for index in range(num_requests)],
            draft_length=draft_length,
            draft_budget=0 if draft_length else None,
            bucket=num_requests if self._report.decode_buckets else 0,
        )

    def _verify_plan(self, bucket: VerifyBucket) -> StepPlan:
        report = self._report
        plan = self._plan(bucket.segments, report.tree_length if bucket.tree else report.mixed_draft_length)
        plan.draft_budget = bucket.rows - bucket.segments
        plan.row_bucket = bucket.rows if report.decode_buckets else 0
        return plan

    def _make_up_requests(self) -> None:
        """Give each slot pages of its own as far as the pools go, and a last token. Admission overwrites all of it."""
        step = self._step
        futures = step.futures
        num_slots = 1 + self._sizes[-1]
        page_size = futures.page_tables.page_size
        width = ceil_div(self._long_context + self._report.max_round_rows, page_size)
        pages = torch.arange((num_slots - 1) * width, device=self._device).view(-1, width)
        pools = ((futures.page_tables, self._report.pages), (futures.window_tables, self._report.window_pages))
        for tables, pool_size in pools:
            if tables is not None:
                tables.page_ids[1:num_slots, :width] = 1 + pages % pool_size
        if self._device.type == "cpu":  # a GPU's pools start as zeros
            step.target.kv_pool.clear(1 + pages.numel())
            if step.drafter is not None:
                step.drafter.kv_pool.clear(1 + pages.numel())
        step.target.state_pool.clear(num_slots)
        futures.speculating[1:] = 1
        futures.last_tokens[1:] = torch.linspace(0, self._report.vocab_size - 1, len(futures.last_tokens) - 1)

    def _time(self, trials: dict[Hashable, _Trial]) -> dict[Hashable, float]:
        self._make_up_requests()
        # The largest go first, which lets the host get ahead of the device, as it is when serving.
        keys = sorted(trials, key=lambda key: -trials[key].plan.rows)
        # Noise only adds time. Two whole passes, so that one spell of it does not spoil both timings of a trial, and
        # in different orders, because another process's turns on the device come at the same places in each.
        orders = (keys, random.Random(0).sample(keys, len(keys)))
        first, second = ({key: self._start(trials[key]) for key in order} for order in orders)
        return {key: min(first[key](), second[key]()) for key in keys}

    def _start(self, trial: _Trial) -> Callable[[], float]:
        """Returns a function that waits for the trial, and gives its seconds."""
        self._step.futures.page_tables.kv_lens[1:] = trial.context
        if trial.plan.is_ragged and not trial.drafting:
            self._deal(trial.plan)
        launch = partial(self._deal if trial.drafting else self._run, trial.plan)
        if self._device.type == "cpu":
            started_at = time.perf_counter()
            launch()
            seconds = time.perf_counter() - started_at
            return lambda: seconds
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        launch()
        end.record()

        def wait() -> float:
            end.synchronize()
            return start.elapsed_time(end) / 1000

        return wait
