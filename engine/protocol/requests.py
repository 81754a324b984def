"""What a caller sends to the scheduler, and what comes back."""

from typing import Literal

from msgspec import Struct

from engine.sampling_params import SamplingParams

TRIAL_TOKENS = 16
"""How many tokens a request on trial must generate before it is cleared."""

FinishReason = Literal["stop", "length", "abort", "error", "timeout"]


class Logprobs(Struct, array_like=True):
    """The logprobs at one position, from the model's raw logits: before temperature, penalties and masks."""

    chosen: float
    """The logprob of the token that stands at this position."""
    top: list[tuple[int, float]]
    """(token, logprob), most likely first."""


class Output(Struct, array_like=True, gc=False):
    """The tokens that one step gave one request, including a stop token. The counters are totals so far."""

    id: str
    offset: int
    """How many output tokens were sent before these."""
    tokens: list[int]
    finish_reason: FinishReason | None
    cached_tokens: int
    """Prompt tokens that were found in the prefix cache."""
    rounds: int
    """Steps that it decoded in, if it speculates. Together they gave `rounds + accepted` tokens."""
    drafted: int
    accepted: int
    logprobs: list[Logprobs] | None = None
    """One for each of `tokens`, if asked for."""
    prompt_logprobs: list[Logprobs] | None = None
    """In the first output, if asked for: one for each prompt token but the first."""
    error: str | None = None
    """Why this request failed, if its finish reason is "error" or "timeout". Other requests are unaffected."""


class Request(Struct, frozen=True):
    """One sequence to generate."""

    id: str
    prompt: list[int]
    params: SamplingParams
    choice: int = 0
    """Its index among the `n` choices of a prompt. Each choice samples with different noise from the same seed."""
    earlier: Output | None = None
    """After a failover: all the tokens and counters from the engines that were lost. Generation resumes there."""
    age: float = 0.0
    """Seconds that already count against a timeout: the running one if there is `earlier` output, else the waiting."""
    on_trial: bool = False
    """It may have crashed an engine, so it runs alone until it has generated `TRIAL_TOKENS`."""
    cache_salt: str | None = None
    """The prefix cache's namespace. Requests share KV pages and recurrent states only if their salts are equal."""
    priority: int = 0
    """Higher values run first, unless the engine is set the other way. Anything but 0 needs priority scheduling."""

    def __repr__(self) -> str:
        """Leaves out the prompt and the salt, which are the user's secrets and must not reach a log."""
        return f"Request(id={self.id!r}, {len(self.prompt)} prompt tokens)"
