"""A plan's segments as one flat list of integers, and as views of its copy on the device."""

from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from torch import Tensor

from engine.protocol import SCRATCH_SLOT, Padding, StepPlan

FROM_DEVICE = -1
"""Stands for a token that only the device knows."""


class Shape(NamedTuple):
    """All that the host needs to launch a step, and so the key of its graphs."""

    segments: int
    rows: int
    draft_length: int
    prefill: bool
    needs_logits_processing: bool = False
    padding: Padding | None = None  # not in a graph, where all groups have the same shape

    @classmethod
    def of(cls, plan: StepPlan, max_requests: int) -> "Shape":
        if plan.bucket and plan.chunks:
            return cls.for_prefill(plan.bucket, max_requests, plan.needs_logits_processing)
        if plan.bucket:
            return cls.for_decode(plan.bucket, plan.draft_length, plan.needs_logits_processing)
        # An idle group runs a pad segment, and so joins every collective.
        segments, rows = max(len(plan.slots) + len(plan.chunks), 1), max(plan.rows, 1 + plan.draft_length)
        return cls(segments, rows, plan.draft_length, bool(plan.chunks), plan.needs_logits_processing, plan.padding)

    @classmethod
    def for_decode(cls, segments: int, draft_length: int, needs_logits_processing: bool = False) -> "Shape":
        return cls(segments, segments * (1 + draft_length), draft_length, False, needs_logits_processing)

    @classmethod
    def for_prefill(cls, rows: int, max_requests: int, needs_logits_processing: bool = False) -> "Shape":
        # Pad rows need a segment of their own, unless every row is a request's.
        return cls(min(rows, max_requests + 1), rows, 0, True, needs_logits_processing)


def pack(plan: StepPlan, shape: Shape) -> list[int]:
    """The inverse of `Batch.unpack`. Padding goes to the scratch slot (I6)."""
    slots = plan.slots + [chunk.slot for chunk in plan.chunks]
    spare = shape.segments - len(slots)
    slots += [SCRATCH_SLOT] * spare
    if not shape.prefill:
        return slots
    tokens = [FROM_DEVICE] * len(plan.slots)
    for chunk in plan.chunks:
        tokens += chunk.tokens
    sizes = [1] * len(plan.slots) + [len(chunk.tokens) for chunk in plan.chunks]
    cu_seqlens_q = [0, *accumulate(sizes)] + [shape.rows] * spare
    following = [FROM_DEVICE] * len(plan.slots) + [chunk.next_token for chunk in plan.chunks] + [0] * spare
    return slots + cu_seqlens_q + following + tokens + [0] * (shape.rows - len(tokens))


def scored_rows(plan: StepPlan) -> dict[int, range]:
    """The rows whose log-probabilities the plan asks for, by segment."""
    sizes = [1 + plan.draft_length] * len(plan.slots) + [len(chunk.tokens) for chunk in plan.chunks]
    cu_seqlens_q = [0, *accumulate(sizes)]
    return {
        segment: range(
            cu_seqlens_q[segment] if whole else cu_seqlens_q[segment + 1] - 1 - plan.draft_length,
            cu_seqlens_q[segment + 1],
        )
        for segment, whole in plan.logprob_segments.items()
    }


@dataclass(frozen=True)
class Batch:
    shape: Shape
    slots: Tensor  # [segments]
    # In a prefill step alone:
    cu_seqlens_q: Tensor | None = None  # [segments + 1]
    following: Tensor | None = None  # [segments]
    tokens: Tensor | None = None  # [rows]

    @classmethod
    def unpack(cls, packed: Tensor, shape: Shape) -> "Batch":
        if not shape.prefill:
            return cls(shape, packed)
        return cls(shape, *packed.split([shape.segments, shape.segments + 1, shape.segments, shape.rows]))
