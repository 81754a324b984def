"""A plan's segments as one flat list of integers, and as views of that list's copy on the device."""

from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from torch import Tensor

from engine.metadata import DECODE_KINDS, PREFILL_KINDS, VERIFY_KINDS, Kinds
from engine.protocol import FROM_DEVICE, SCRATCH_SLOT, Padding, SegmentKind, StepPlan


class Shape(NamedTuple):
    """All that the host needs in order to launch a step, and so the key of its graphs. Sizes include padding."""

    kinds: Kinds
    num_segments: int
    num_rows: int
    draft_length: int
    needs_logits_processing: bool = False
    padding: Padding | None = None  # never in a graph, where all groups have the same shape

    @classmethod
    def of(cls, plan: StepPlan, max_requests: int) -> "Shape":
        if plan.bucket and plan.prefills:
            return cls.for_prefill(plan.bucket, max_requests, plan.needs_logits_processing)
        if plan.bucket:
            return cls.for_decode(plan.bucket, plan.draft_length, plan.needs_logits_processing)
        if plan.prefills:
            return cls(PREFILL_KINDS, len(plan.segments), plan.rows, 0, plan.needs_logits_processing, plan.padding)
        # An idle group runs one pad segment, so that it joins every collective.
        shape = cls.for_decode(max(len(plan.segments), 1), plan.draft_length, plan.needs_logits_processing)
        return shape._replace(padding=plan.padding)

    @classmethod
    def for_decode(cls, num_segments: int, draft_length: int, needs_logits_processing: bool = False) -> "Shape":
        kinds = VERIFY_KINDS if draft_length else DECODE_KINDS
        return cls(kinds, num_segments, num_segments * (1 + draft_length), draft_length, needs_logits_processing)

    @classmethod
    def for_prefill(cls, num_rows: int, max_requests: int, needs_logits_processing: bool = False) -> "Shape":
        # Pad rows need a segment of their own, unless every row is a request's.
        return cls(PREFILL_KINDS, min(num_rows, max_requests + 1), num_rows, 0, needs_logits_processing)

    @property
    def prefills(self) -> bool:
        return SegmentKind.PREFILL in self.kinds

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
        if kind not in shape.kinds or (kind is not SegmentKind.PREFILL and length != 1 + shape.draft_length):
            raise ValueError(f"a {kind.name} segment of {length} rows cannot run in a step of shape {shape}")
    num_pads = shape.num_segments - len(segments)
    slots = [segment.slot for segment in segments] + [SCRATCH_SLOT] * num_pads
    if not shape.prefills:
        return slots
    cu_seqlens_q = [0, *accumulate(segment.length for segment in segments)] + [shape.num_rows] * num_pads
    next_tokens = [segment.next_token for segment in segments] + [0] * num_pads
    tokens: list[int] = []
    for segment in segments:
        tokens += segment.tokens if segment.kind is SegmentKind.PREFILL else [FROM_DEVICE] * segment.length
    return slots + cu_seqlens_q + next_tokens + tokens + [0] * (shape.num_rows - len(tokens))


def logprob_rows(plan: StepPlan) -> dict[int, range]:
    """For each segment that wants logprobs, its rows that need them."""
    ends = list(accumulate(segment.length for segment in plan.segments))
    rows = {}
    for index, every_row in plan.logprob_segments.items():
        segment = plan.segments[index]
        count = segment.length if every_row else 1 + segment.draft_length
        rows[index] = range(ends[index] - count, ends[index])
    return rows


@dataclass(frozen=True)
class Batch:
    shape: Shape
    slots: Tensor  # [segments]
    # Only in a step that prefills. Otherwise the segments are equal, and their tokens are on the device.
    cu_seqlens_q: Tensor | None = None  # [segments + 1]
    next_tokens: Tensor | None = None  # [segments]
    tokens: Tensor | None = None  # [rows]

    @classmethod
    def unpack(cls, packed: Tensor, shape: Shape) -> "Batch":
        if not shape.prefills:
            return cls(shape, packed)
        sizes = [shape.num_segments, shape.num_segments + 1, shape.num_segments, shape.num_rows]
        return cls(shape, *packed.split(sizes))
