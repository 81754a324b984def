"""Finds the smallest CUDA graph that holds a step."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from engine.protocol import ShardReport, ragged_segments


class Load(NamedTuple):
    """The fullest group's part of a step, before any drafts."""

    num_requests: int
    """Those that decode."""
    num_speculating: float
    """Those of them that take drafts, at the share that all groups have together."""
    context_tokens: int = 0
    prefill_rows: int = 0
    needs_logits_processing: bool = False


def smallest_fit(buckets: Sequence[int], size: int) -> int:
    """0 if none of the ascending `buckets` is large enough."""
    index = bisect_left(buckets, size)
    return buckets[index] if index < len(buckets) else 0


class RowBuckets:
    def __init__(self, report: ShardReport) -> None:
        self._report = report
        self._of_rounds: dict[tuple[int, bool, bool], list[int]] = defaultdict(list)
        for bucket in report.verify_buckets:
            self._of_rounds[bucket.segments, bucket.tree, False].append(bucket.rows)
            if bucket.processes_logits:
                self._of_rounds[bucket.segments, bucket.tree, True].append(bucket.rows)

    def find(self, load: Load, draft_length: int) -> Sequence[int]:
        """The row counts that have graphs, ascending, for a step that prefills or a ragged round."""
        report = self._report
        if load.prefill_rows:
            has_graphs = report.is_tree(draft_length) == report.is_tree(report.mixed_draft_length)
            return report.prefill_buckets if not draft_length else report.mixed_buckets if has_graphs else ()
        if not report.decode_buckets:
            return ()
        segments = ragged_segments(load.num_requests, report.decode_buckets[-1])
        return self._of_rounds[segments, report.is_tree(draft_length), load.needs_logits_processing]
