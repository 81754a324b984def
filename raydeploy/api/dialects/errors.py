"""A failure in neutral terms, from which each dialect writes its error body."""

from dataclasses import dataclass

from engine.errors import RequestError

CONTEXT_LENGTH_EXCEEDED = "context_length_exceeded"


class UnknownModelError(RequestError):
    """The request names a model that is not served here."""


@dataclass(frozen=True)
class Problem:
    error: Exception
    status: int
    """The HTTP status code."""
    message: str
    """Safe to show to the client."""
    code: str | None = None

    @property
    def param(self) -> str | None:
        """The field at fault, if there is one."""
        return self.error.param if isinstance(self.error, RequestError) else None
