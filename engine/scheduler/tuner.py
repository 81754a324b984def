"""Chooses what each step drafts and how many drafts it verifies, for the most tokens per second.

It goes by the confidences of earlier steps, so it never waits for the device. The device then deals the rows out among
the requests by the present ones.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from engine.protocol import ShardReport, StepResult
from engine.scheduler.acceptance import Acceptance, Forecast
from engine.scheduler.buckets import Load, RowBuckets, smallest_fit
from engine.scheduler.costs import CostModel

_OVERHEAD_SMOOTHING = 0.05
_STEPS_BETWEEN_FORECASTS = 8
_DRAFTS_PER_REQUEST = np.array([0.25, 0.5, 0.75, 1, 1.5, 2, 2.5, 3, 4, 5, 6, 8, 11, 15, 23, 31, 47, 63])
"""The budgets to choose among in a step without a graph."""


class Choice(NamedTuple):
    draft_length: int
    """How many drafts each request proposes."""
    budget: int
    """How many of them the fullest group verifies."""
    seconds: float = 0.0
    """What the start-up's timings predict for a round."""


NO_DRAFTS = Choice(0, 0)


class _Candidates(NamedTuple):
    """The ways to verify one draft length."""

    draft_length: int
    rows: np.ndarray
    budgets: np.ndarray
    accepted: np.ndarray


class Tuner:
    """Weighs the times that the shard measured at start-up against the acceptance seen lately."""

    def __init__(self, report: ShardReport) -> None:
        self._report = report
        self._buckets = RowBuckets(report)
        self._costs = CostModel(report, report.round_costs) if report.adaptive and report.round_costs else None
        self._acceptance = {tree: Acceptance(report.draft_length) for tree in {False, report.tree_length > 0}}
        self._steps = 0
        self._forecast_at = 0
        self._forecasts: dict[bool, Forecast] = {}
        self._best_rounds: dict[tuple[int, float, bool], tuple[Choice, float]] = {}  # for those forecasts
        self._overhead_seconds = 0.0

    def choose(self, load: Load) -> Choice:
        if not load.num_requests:
            return NO_DRAFTS
        if self._costs is None:
            return Choice(self._report.draft_length, load.num_requests * self._report.draft_length)
        if not load.num_speculating:
            return NO_DRAFTS
        self._steps += 1
        if not self._forecasts or self._steps >= self._forecast_at + _STEPS_BETWEEN_FORECASTS:
            self._forecast_at = self._steps
            self._forecasts = {tree: counts.forecast(self._steps) for tree, counts in self._acceptance.items()}
            self._best_rounds.clear()
        key = (load.num_requests, load.num_speculating, load.needs_logits_processing)
        if key not in self._best_rounds:
            self._best_rounds[key] = self._best_round(self._costs, load._replace(prefill_rows=0))
        choice, tokens_per_second = self._best_rounds[key]
        return self._best_beside_prefill(self._costs, load, tokens_per_second) if load.prefill_rows else choice

    def observe(self, draft_length: int, result: StepResult) -> None:
        """Learn from one group's ratings of its drafts."""
        if not result.ratings:
            return
        if self._acceptance[self._report.is_tree(draft_length)].observe(self._steps, draft_length, result):
            self._forecasts = {}

    def observe_time(self, choice: Choice, seconds: float) -> None:
        """Learn the time that start-up's measurements leave out, such as the host's work."""
        if not choice.seconds:
            return
        overhead = max(seconds - choice.seconds, 0)
        overhead = min(overhead, choice.seconds + 2 * self._overhead_seconds)  # so that one stall cannot move it far
        self._overhead_seconds += _OVERHEAD_SMOOTHING * (overhead - self._overhead_seconds)

    def _best_round(self, costs: CostModel, load: Load) -> tuple[Choice, float]:
        """Also returns its tokens per second."""
        best = Choice(0, 0, costs.plain(load))
        best_rate = load.num_requests / (best.seconds + self._overhead_seconds)
        for draft_length, rows, budgets, accepted in self._candidates(load, self._report.draft_lengths[1:]):
            seconds = costs.drafting(load, draft_length) + costs.verifying(load, draft_length, rows)
            rates = (load.num_requests + accepted) / (seconds + self._overhead_seconds)
            index = rates.argmax()
            if rates[index] > best_rate:
                best = Choice(draft_length, int(budgets[index]), float(seconds[index]))
                best_rate = float(rates[index])
        return best, best_rate

    def _best_beside_prefill(self, costs: CostModel, load: Load, tokens_per_second: float) -> Choice:
        """An accepted draft saves the time that a later round would take for a token. Rows are too dear for a tree."""
        report = self._report
        chains = [length for length in report.draft_lengths[1:] if not report.is_tree(length)]
        best = NO_DRAFTS
        best_saving = 0.0
        for draft_length, rows, budgets, accepted in self._candidates(load, chains):
            seconds = costs.drafting(load, draft_length) + costs.adding_rows(load, rows)
            savings = accepted / tokens_per_second - seconds
            index = savings.argmax()
            if savings[index] > best_saving:
                best = Choice(draft_length, int(budgets[index]))
                best_saving = savings[index]
        return best

    def _candidates(self, load: Load, draft_lengths: Sequence[int]) -> Iterator[_Candidates]:
        """A step that can have a graph keeps to those, since a small model's step takes far longer without one."""
        other_rows = load.num_requests + load.prefill_rows
        for draft_length in draft_lengths:
            proposed = load.num_requests * draft_length
            buckets = self._buckets.find(load, draft_length)
            enough = smallest_fit(buckets, other_rows + proposed) or other_rows + proposed
            rows = np.array([size for size in buckets if other_rows < size <= enough])
            if not len(rows):
                if self._report.decode_buckets and not load.prefill_rows:
                    continue
                rows = other_rows + np.ceil(load.num_requests * np.minimum(_DRAFTS_PER_REQUEST, draft_length))
            budgets = np.minimum(rows - other_rows, proposed)
            forecast = self._forecasts[self._report.is_tree(draft_length)]
            yield _Candidates(
                draft_length, rows, budgets, forecast.accepted(draft_length, load.num_speculating, budgets)
            )
