"""Errors whose message is meant for the user, and is shown without a traceback."""


class OutriderError(Exception):
    """The message names the cause and, where there is one, the fix."""


class ConfigError(OutriderError, ValueError):
    """The settings, the checkpoint or the machine cannot give a working engine."""


class RequestError(OutriderError, ValueError):
    """One request cannot be served. `param` names the field at fault."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class QueueFullError(OutriderError):
    """The engine holds all the requests that it may; the same request can succeed later."""


class DeadlineError(OutriderError):
    """A request outlasted the waiting or the running timeout."""
