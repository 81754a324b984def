"""Predicts a step's time from what the shard measured at start-up."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable

import numpy as np

from engine.protocol import RoundCosts, ShardReport, ragged_segments
from engine.scheduler.buckets import Load


class CostModel:
    """A round costs its drafting, the target's pass over its rows, and attention over its requests' contexts."""

    def __init__(self, report: ShardReport, costs: RoundCosts) -> None:
        self._report = report
        self._costs = costs
        self._context_rows, self._context_seconds = np.array(costs.verify_per_token).T
        points = defaultdict(list)
        fastest: dict[int, float] = {}
        for bucket, seconds in costs.verify:
            points[bucket.segments, bucket.tree].append((bucket.rows, seconds))
            fastest[bucket.rows] = min(seconds, fastest.get(bucket.rows, seconds))
        # For each number of segments, and chains or trees: [2, points], the rows and their seconds.
        self._curves = {key: np.array(curve).T for key, curve in points.items()}
        self._all_rows = np.array(sorted(fastest))
        self._all_seconds = np.maximum.accumulate([fastest[rows] for rows in self._all_rows])
        # Beyond the largest round that was timed, each row costs what those of its second half did.
        half = self._all_rows[-1] / 2
        second_half = self._all_seconds[-1] - np.interp(half, self._all_rows, self._all_seconds)
        self._seconds_per_untimed_row = second_half / half

    def plain(self, load: Load) -> float:
        """A round without drafts."""
        seconds = self._at_size(load, lambda index: self._report.costs[index][0])
        return float(seconds + self._attention(load, 0))

    def drafting(self, load: Load, draft_length: int) -> float:
        column = self._report.draft_lengths.index(draft_length)
        seconds = self._at_size(load, lambda index: self._costs.draft[index][column])
        return float(seconds + load.context_tokens * self._costs.draft_per_token[column])

    def verifying(self, load: Load, draft_length: int, rows: np.ndarray) -> np.ndarray:
        """The target's part of a round, for each of these row counts."""
        report = self._report
        tree = report.is_tree(draft_length)
        rows_per_request = rows / load.num_requests
        if report.decode_buckets:
            segments = ragged_segments(load.num_requests, report.decode_buckets[-1])
            seconds = np.interp(rows, *self._curves[segments, tree])
        else:
            sizes = report.costed_sizes
            seconds = self._at_size(
                load, lambda index: np.interp(rows_per_request * sizes[index], *self._curves[sizes[index], tree])
            )
        return seconds + self._attention(load, rows_per_request - 1)

    def beside_prefill(self, load: Load, rows: np.ndarray) -> np.ndarray:
        """The target's part of a step that prefills, if drafts bring it to each of these row counts."""
        drafts_per_request = (rows - load.num_requests - load.prefill_rows) / load.num_requests
        untimed_rows = np.maximum(rows - self._all_rows[-1], 0)
        seconds = np.interp(rows, self._all_rows, self._all_seconds) + untimed_rows * self._seconds_per_untimed_row
        return seconds + self._attention(load, drafts_per_request)

    def _attention(self, load: Load, drafts_per_request: np.ndarray | int) -> np.ndarray:
        per_token = np.interp(1 + drafts_per_request, self._context_rows, self._context_seconds)
        return np.asarray(load.context_tokens * per_token)

    def _at_size(self, load: Load, cost: Callable[[int], np.ndarray | float]) -> np.ndarray:
        """`cost` takes an index into the timed sizes. Uses the round's own graph, or interpolates if there are none."""
        sizes = self._report.costed_sizes
        upper = min(bisect_left(sizes, load.num_requests), len(sizes) - 1)
        if upper == 0 or self._report.decode_buckets:
            return np.asarray(cost(upper))
        fraction = (load.num_requests - sizes[upper - 1]) / (sizes[upper] - sizes[upper - 1])
        low = cost(upper - 1)
        return low + fraction * np.maximum(cost(upper) - low, 0)
