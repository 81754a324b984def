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


class ContextLengthError(RequestError):
    """A prompt fills the context. Agents recover from this error by shortening their history."""

    def __init__(self, prompt_tokens: int, context_length: int) -> None:
        super().__init__(
            f"the prompt has {prompt_tokens} tokens, which leaves no room for output "
            f"in the context length of {context_length}",
            "prompt",
        )
        self.prompt_tokens = prompt_tokens
        self.context_length = context_length

    def __reduce__(self) -> tuple[type, tuple[int, int]]:
        return type(self), (self.prompt_tokens, self.context_length)


class QueueFullError(OutriderError):
    """The engine holds all the requests that it may; the same request can succeed later."""


class DeadlineError(OutriderError):
    """A request outlasted the waiting or the running timeout."""
