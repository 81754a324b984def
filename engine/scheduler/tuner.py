"""Chooses what each step drafts and how many drafts it verifies, for the most tokens per second.

It goes by the confidences of earlier steps, so it never waits for the device. The device then deals the rows out among
the requests by the present ones.
"""

from typing import NamedTuple

import numpy as np

from engine.integers import ceil_div, next_power_of_2
from engine.protocol import ShardReport, StepResult
from engine.scheduler.acceptance import Acceptance, Forecast
from engine.scheduler.buckets import Load, RowBuckets, smallest_fit
from engine.scheduler.costs import CostModel
from engine.scheduler.host_time import HostTime

_STEPS_BETWEEN_FORECASTS = 8
_SIZES_PER_DOUBLING = 8
"""Batch sizes are rounded up to so many, so that a choice need not be made again whenever a request comes or goes."""
_DRAFTS_PER_REQUEST = np.array([0.25, 0.5, 0.75, 1, 1.5, 2, 2.5, 3, 4, 5, 6, 8, 11, 15, 23, 31, 47, 63])
"""The budgets to choose among in a step without a graph."""


class Choice(NamedTuple):
    draft_length: int
    """How many drafts each request proposes."""
    budget: int
    """How many of them the fullest group verifies."""
    seconds: float = 0.0
    """The time predicted for a round."""


NO_DRAFTS = Choice(0, 0)


class _Candidates(NamedTuple):
    """The ways to verify one draft length."""

    rows: np.ndarray
    budgets: np.ndarray
    accepted: np.ndarray


class _BestRound(NamedTuple):
    choice: Choice
    tokens_per_second: float
    chain_length: int
    """Of the best round among those with chains, or 0 if there is none."""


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
        self._best_rounds: dict[tuple[int, float, bool], _BestRound] = {}  # for those forecasts
        self.host_time = HostTime()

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
        size = self._round_up(load.num_requests)
        key = (size, load.num_speculating / load.num_requests, load.needs_logits_processing)
        if key not in self._best_rounds:
            rounded = load._replace(num_requests=size, num_speculating=size * key[1], prefill_rows=0)
            self._best_rounds[key] = self._best_round(self._costs, rounded)
        best = self._best_rounds[key]
        if load.prefill_rows:
            return self._best_beside_prefill(self._costs, load, best)
        return best.choice._replace(budget=min(best.choice.budget, load.num_requests * best.choice.draft_length))

    def observe(self, draft_length: int, result: StepResult) -> None:
        """Learn from one group's ratings of its drafts."""
        if not result.ratings:
            return
        if self._acceptance[self._report.is_tree(draft_length)].observe(self._steps, draft_length, result):
            self._forecasts = {}

    def observe_time(self, choice: Choice, seconds: float) -> None:
        """Learn the part of a round's time that its prediction left out."""
        if choice.seconds:
            self.host_time.observe_round(choice.seconds, seconds)

    def _round_up(self, num_requests: int) -> int:
        """Never beyond the graphs that hold `num_requests`."""
        most = smallest_fit(self._report.decode_buckets, num_requests) or num_requests
        unit = ceil_div(next_power_of_2(num_requests), 2 * _SIZES_PER_DOUBLING)
        return min(ceil_div(num_requests, unit) * unit, most)

    def _paced(self, load: Load, device_seconds: np.ndarray) -> np.ndarray:
        return self.host_time.paced(device_seconds, overlaps=not load.needs_logits_processing)

    def _best_round(self, costs: CostModel, load: Load) -> _BestRound:
        added = self.host_time.added
        plain = Choice(0, 0, float(self._paced(load, np.array(costs.plain(load)))))
        rates = {plain: load.num_requests / (plain.seconds + added)}
        for draft_length in self._report.draft_lengths[1:]:
            rows, budgets, accepted = self._candidates(load, draft_length)
            if len(rows):
                device_seconds = costs.drafting(load, draft_length) + costs.verifying(load, draft_length, rows)
                seconds = self._paced(load, device_seconds)
                own_rates = (load.num_requests + accepted) / (seconds + added)
                index = own_rates.argmax()
                rates[Choice(draft_length, int(budgets[index]), float(seconds[index]))] = float(own_rates[index])
        best = max(rates, key=rates.__getitem__)
        chains = [each for each in rates if each.draft_length and not self._report.is_tree(each.draft_length)]
        return _BestRound(best, rates[best], max(chains, key=rates.__getitem__, default=NO_DRAFTS).draft_length)

    def _best_beside_prefill(self, costs: CostModel, load: Load, best: _BestRound) -> Choice:
        """An accepted draft saves the time that a later round would take for a token. Rows are too dear for a tree."""
        if not best.chain_length:
            return NO_DRAFTS
        rows, budgets, accepted = self._candidates(load, best.chain_length)
        # The first entry is for the step without drafts.
        device_seconds = costs.beside_prefill(load, np.concatenate([[load.num_requests + load.prefill_rows], rows]))
        device_seconds[1:] += costs.drafting(load, best.chain_length)
        seconds = self._paced(load, device_seconds)
        savings = accepted / best.tokens_per_second - (seconds[1:] - seconds[0])
        index = savings.argmax()
        return Choice(best.chain_length, int(budgets[index])) if savings[index] > 0 else NO_DRAFTS

    def _candidates(self, load: Load, draft_length: int) -> _Candidates:
        """A step that can have a graph keeps to those, since a small model's step takes far longer without one."""
        other_rows = load.num_requests + load.prefill_rows
        proposed = load.num_requests * draft_length
        buckets = self._buckets.find(load, draft_length)
        enough = smallest_fit(buckets, other_rows + proposed) or other_rows + proposed
        rows = np.array([size for size in buckets if other_rows < size <= enough])
        if not len(rows) and (load.prefill_rows or not self._report.decode_buckets):
            rows = other_rows + np.ceil(load.num_requests * np.minimum(_DRAFTS_PER_REQUEST, draft_length))
        budgets = np.minimum(rows - other_rows, proposed)
        forecast = self._forecasts[self._report.is_tree(draft_length)]
        return _Candidates(rows, budgets, forecast.accepted(draft_length, load.num_speculating, budgets))
