"""The messages between callers, the scheduler and the shards. All are msgspec structs, so they cross ZeroMQ as is."""

from engine.protocol.reports import SchedulerStats, ShardReport
from engine.protocol.requests import TRIAL_TOKENS, FinishReason, Logprobs, Output, Request
from engine.protocol.steps import (
    FROM_DEVICE,
    MAX_SAVE_POINTS,
    SCRATCH_PAGE,
    SCRATCH_SLOT,
    STEPS_IN_FLIGHT,
    Admission,
    LogitsParams,
    Padding,
    PaddingMode,
    Segment,
    SegmentKind,
    SharedPrefix,
    StepPlan,
    StepResult,
    reserved_rows,
    window_span,
)

__all__ = [
    "FROM_DEVICE",
    "MAX_SAVE_POINTS",
    "SCRATCH_PAGE",
    "SCRATCH_SLOT",
    "STEPS_IN_FLIGHT",
    "TRIAL_TOKENS",
    "Admission",
    "FinishReason",
    "LogitsParams",
    "Logprobs",
    "Output",
    "Padding",
    "PaddingMode",
    "Request",
    "SchedulerStats",
    "Segment",
    "SegmentKind",
    "ShardReport",
    "SharedPrefix",
    "StepPlan",
    "StepResult",
    "reserved_rows",
    "window_span",
]
