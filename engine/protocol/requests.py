"""What a caller sends to the scheduler, and what comes back."""

from typing import Literal

from msgspec import Struct

from engine.sampling_params import SamplingParams

TRIAL_TOKENS = 16

FinishReason = Literal["stop", "length", "abort", "error", "timeout"]


class Logprobs(Struct, array_like=True):
    """At one place in the text, under the model's own distribution: before temperature, penalties and masks."""

    chosen: float
    top: list[tuple[int, float]]
    """(token, log-probability), likeliest first."""


class Output(Struct, array_like=True, gc=False):
    """What one round gave one request. A stop token is included. The counters are totals so far."""

    id: str
    offset: int
    """Output tokens sent before these."""
    tokens: list[int]
    finish_reason: FinishReason | None
    cached_tokens: int
    rounds: int
    """Rounds that verified drafts. Together they gave `rounds + accepted` tokens."""
    drafted: int
    accepted: int
    logprobs: list[Logprobs] | None = None
    """One for each of `tokens`, if asked for."""
    prompt_logprobs: list[Logprobs] | None = None
    """In the first output, if asked for: one for each prompt token but the first."""
    error: str | None = None
    """Why the request alone failed, if its finish reason is "error" or "timeout"."""


class Request(Struct, frozen=True):
    id: str
    prompt: list[int]
    params: SamplingParams
    choice: int = 0
    """Requests that differ only in this draw with different noise."""
    earlier: Output | None = None
    """All the tokens and the counters of runs on engines that were lost. The request goes on from there."""
    age: float = 0.0
    """Seconds already spent: running if there is `earlier` output, else waiting."""
    on_trial: bool = False
    """It may have killed an engine, so it runs alone for its first `TRIAL_TOKENS`."""
