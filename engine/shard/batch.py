"""A plan's segments as one flat list of integers, and as views of that list's copy on the device."""

from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from engine.metadata import DECODE_KINDS, MIXED_KINDS, PREFILL_KINDS, VERIFY_KINDS, Kinds
from engine.protocol import (
    FROM_DEVICE,
    SCRATCH_SLOT,
    Padding,
    SegmentKind,
    ShardReport,
    StepPlan,
    VerifyBucket,
    ragged_segments,
)
from engine.transfer import upload


class Shape(NamedTuple):
    """All that the host needs in order to launch a step, and so the key of its graphs. Sizes include padding."""

    kinds: Kinds
    num_segments: int
    num_rows: int
    draft_length: int  # in a ragged step, the most that a segment may have
    needs_logits_processing: bool = False
    padding: Padding | None = None  # never in a graph, where all groups have the same shape
    num_ragged_nodes: int = 0  # in a ragged step, the rows that have logits

    @classmethod
    def of(cls, plan: StepPlan, report: ShardReport, max_requests: int) -> "Shape":
        processes = plan.needs_logits_processing
        if plan.row_bucket and not plan.draft_length:
            return cls.for_prefill(plan.row_bucket, max_requests)
        if plan.row_bucket and plan.prefills:
            return cls.for_mixed(plan.row_bucket, report, max_requests)
        if plan.row_bucket:
            segments = ragged_segments(plan.bucket, max_requests)
            bucket = VerifyBucket(segments, plan.row_bucket, report.is_tree(plan.draft_length))
            return cls.for_ragged_round(bucket, report, processes)
        if plan.draft_budget is not None:
            kinds = MIXED_KINDS if plan.prefills else VERIFY_KINDS
            num_nodes = len(plan.segments) + plan.draft_budget
            return cls(kinds, len(plan.segments), plan.rows, plan.draft_length, processes, plan.padding, num_nodes)
        if plan.bucket:
            return cls.for_decode(plan.bucket, plan.draft_length, processes)
        if plan.prefills:
            return cls(PREFILL_KINDS, len(plan.segments), plan.rows, 0, processes, plan.padding)
        # An idle group runs one pad segment, so that it joins every collective.
        return cls.for_decode(max(len(plan.segments), 1), plan.draft_length, processes)._replace(padding=plan.padding)

    @classmethod
    def for_decode(cls, num_segments: int, draft_length: int, needs_logits_processing: bool = False) -> "Shape":
        kinds = VERIFY_KINDS if draft_length else DECODE_KINDS
        return cls(kinds, num_segments, num_segments * (1 + draft_length), draft_length, needs_logits_processing)

    @classmethod
    def for_ragged_round(cls, bucket: VerifyBucket, report: ShardReport, needs_logits_processing: bool) -> "Shape":
        # Pad rows need a segment of their own. A lone request always fills its bucket.
        num_segments = bucket.segments + (bucket.segments > 1)
        draft_length = report.tree_length if bucket.tree else report.mixed_draft_length
        return cls(VERIFY_KINDS, num_segments, bucket.rows, draft_length, needs_logits_processing, None, bucket.rows)

    @classmethod
    def for_prefill(cls, num_rows: int, max_requests: int) -> "Shape":
        """It always processes logits. That costs a prefill next to nothing, and saves a second set of graphs."""
        # Pad rows need a segment of their own, unless every row is a request's.
        return cls(PREFILL_KINDS, min(num_rows, max_requests + 1), num_rows, 0, needs_logits_processing=True)

    @classmethod
    def for_mixed(cls, num_rows: int, report: ShardReport, max_requests: int) -> "Shape":
        draft_length = report.mixed_draft_length
        num_nodes = min(num_rows, max_requests * (1 + draft_length))
        shape = cls.for_prefill(num_rows, max_requests)
        return shape._replace(kinds=MIXED_KINDS, draft_length=draft_length, num_ragged_nodes=num_nodes)

    @property
    def prefills(self) -> bool:
        return SegmentKind.PREFILL in self.kinds

    @property
    def is_ragged(self) -> bool:
        """Whether the device decides how many drafts each request verifies."""
        return self.num_ragged_nodes > 0

    @property
    def draft_padding(self) -> Padding | None:
        """For a draft that is split over the groups: their roots, end to end. `None` if no group drafts."""
        if self.padding is None or not self.padding.draft_length:
            return None
        return Padding("sum_len", self.padding.draft_counts)


def pack(plan: StepPlan, shape: Shape) -> list[int]:
    """The inverse of `Batch.unpack`. Padding goes to the dummy request in the scratch slot."""
    segments = plan.segments
    for kind, length in {(segment.kind, segment.length) for segment in segments}:
        if kind not in shape.kinds or (kind is not SegmentKind.PREFILL and length != 1 + plan.draft_length):
            raise ValueError(f"a {kind.name} segment of {length} rows cannot run in a step of shape {shape}")
    num_pads = shape.num_segments - len(segments)
    packed = [segment.slot for segment in segments] + [SCRATCH_SLOT] * num_pads
    if not shape.prefills and not shape.is_ragged:
        return packed

    chunks = plan.chunks if plan.prefills else []
    num_running = len(segments) - len(chunks)
    running_rows = num_running + (plan.draft_budget or 0)
    # In a ragged step the device replaces these first offsets.
    cu_seqlens_q = [*range(num_running), *accumulate((chunk.length for chunk in chunks), initial=running_rows)]
    real_rows = cu_seqlens_q[-1]
    # Spread over the pad segments, as a recurrent layer runs a round's segment one row at a time.
    cu_seqlens_q += [real_rows - (real_rows - shape.num_rows) * (1 + pad) // num_pads for pad in range(num_pads)]
    packed += cu_seqlens_q
    if shape.prefills:
        packed += [segment.next_token for segment in segments] + [0] * num_pads
        packed += [FROM_DEVICE] * running_rows
        for chunk in chunks:
            packed += chunk.tokens
        packed += [0] * (shape.num_rows - real_rows)
    if shape.is_ragged:
        packed += [num_running, len(segments)]
    return packed


def logprob_offsets(plan: StepPlan) -> dict[int, range]:
    """For each segment that wants logprobs, those of its rows that may need them."""
    offsets = {}
    for index, every_row in plan.logprob_segments.items():
        segment = plan.segments[index]
        count = segment.length if every_row else 1 + segment.draft_length
        offsets[index] = range(segment.length - count, segment.length)
    return offsets


def rows_at(offsets: dict[int, range], cu_seqlens_q: Tensor) -> Tensor:
    """A ragged segment may be shorter than the host knows. Its last row then stands in for those that it lacks."""
    pairs = [(segment, offset) for segment, own_offsets in offsets.items() for offset in own_offsets]
    segments, row_offsets = upload(pairs, cu_seqlens_q.device).unbind(1)
    return torch.minimum(cu_seqlens_q[segments] + row_offsets, cu_seqlens_q[segments + 1] - 1)


@dataclass(frozen=True)
class Batch:
    shape: Shape
    slots: Tensor  # [segments]
    cu_seqlens_q: Tensor | None = None  # [segments + 1], unless the segments are equal
    next_tokens: Tensor | None = None  # [segments], if the step prefills
    tokens: Tensor | None = None  # [rows], if the step prefills
    counts: Tensor | None = None  # [2], in a ragged step: the segments that verify, and all that are not padding

    @classmethod
    def unpack(cls, packed: Tensor, shape: Shape) -> "Batch":
        sizes = {"slots": shape.num_segments}
        if shape.prefills or shape.is_ragged:
            sizes["cu_seqlens_q"] = shape.num_segments + 1
        if shape.prefills:
            sizes |= {"next_tokens": shape.num_segments, "tokens": shape.num_rows}
        if shape.is_ragged:
            sizes["counts"] = 2
        return cls(shape, **dict(zip(sizes, packed.split(list(sizes.values())), strict=True)))
