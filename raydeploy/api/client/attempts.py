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
    """A strike is a loss that the request may have caused. Progress clears them all."""

    strikes: int = 0
    tokens: int = 0  # received at the last loss

    @property
    def on_trial(self) -> bool:
        """Whether it must next run alone, so that its neighbours cannot be blamed for it, nor it for them."""
        return self.strikes >= _TRIAL_AFTER

    def record(self, loss: Loss, tokens: int) -> EngineDownError | None:
        """The error to end the request with, if it may not go on."""
        if tokens >= self.tokens + TRIAL_TOKENS:
            self.strikes = 0
        self.strikes, self.tokens = self.strikes + loss.suspect, tokens
        if loss.proven:
            return HarmfulRequestError(
                f"an engine failed again while it ran this request alone ({loss.reason}), so it is not retried"
            )
        if self.strikes >= _MAX_STRIKES:
            return EngineDownError(f"the request lost {self.strikes} engines in a row, the last as {loss.reason}")
        return None
