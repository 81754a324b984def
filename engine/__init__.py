"""Outrider's engine: the scheduler and the shard, without Ray or HTTP."""

from typing import TYPE_CHECKING, Any

from engine.config import EngineConfig
from engine.sampling_params import SamplingParams

if TYPE_CHECKING:
    from engine.llm import LLM, Completion

__all__ = ["LLM", "Completion", "EngineConfig", "SamplingParams"]


def __getattr__(name: str) -> Any:
    # The orchestrator imports this package too, and must not pay for torch.
    if name in ("LLM", "Completion"):
        from engine import llm

        return getattr(llm, name)
    raise AttributeError(f"module 'engine' has no attribute {name!r}")
