"""Whether a request that lost its engine may try again."""

from dataclasses import dataclass

from engine.protocol import TRIAL_TOKENS
from raydeploy.cluster.messages import Loss
from raydeploy.cluster.supervisor import EngineDownError

_TRIAL_AFTER = 2
_MAX_STRIKES = 5


class HarmfulRequestError(EngineDownError):
    """Sending the request again would only bring down another engine."""


@dataclass(slots=True)
class Attempts:
    """Counts a request's strikes: the losses that it may have caused. Gaining `TRIAL_TOKENS` tokens clears them."""

    strikes: int = 0
    tokens: int = 0
    """How many it had received at the last loss."""
    running: bool = False
    """Whether the shards are working on the current attempt, as its orchestrator last said."""

    @property
    def on_trial(self) -> bool:
        """Whether it must next run alone, so that its neighbours cannot be blamed for it, nor it for them."""
        return self.strikes >= _TRIAL_AFTER

    def record(self, loss: Loss, tokens: int) -> EngineDownError | None:
        """Note a lost attempt. Returns the error to end the request with, if it may not try again."""
        if tokens >= self.tokens + TRIAL_TOKENS:
            self.strikes = 0
        if loss.suspect and (self.running or not loss.spares_waiting):
            self.strikes += 1
        self.tokens = tokens
        self.running = False
        if loss.proven:
            return HarmfulRequestError(
                f"an engine failed again while it ran this request alone ({loss.reason}), so it is not retried"
            )
        if self.strikes >= _MAX_STRIKES:
            return EngineDownError(f"the request lost {self.strikes} engines in a row, the last as {loss.reason}")
        return None
