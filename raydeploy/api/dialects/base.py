"""What a dialect must provide: a body that converts to a neutral request, a format for replies, and an error body."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from raydeploy.api.client.generation import Generation
from raydeploy.api.dialects.errors import Problem
from raydeploy.api.dialects.fields import Body
from raydeploy.api.dialects.neutral import NeutralRequest, Plan

MAX_CACHE_SALT_CHARACTERS = 1024

CacheSalt = Annotated[str, Meta(min_length=1, max_length=MAX_CACHE_SALT_CHARACTERS)]
Priority = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]

encode = msgspec.json.Encoder().encode


def event(body: Any) -> bytes:
    """A server-sent event with no name."""
    return b"data: %b\n\n" % encode(body)


def named_event(name: str, body: Any) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (name.encode(), encode(body))


class Format(ABC):
    """Writes one reply, either whole or as server-sent events.

    A stream is `opening()`, then `events()` for each round of each choice, then `closing()` or `failure()`.
    """

    marks_drafts = False
    """Whether the text of a round's accepted drafts gets events of its own."""
    keep_alive = b": waiting for an engine\n\n"
    """Sent while a stream that has begun has no engine."""

    def __init__(self, name: str, plan: Plan, streamed: bool) -> None:
        self.name = name
        """The reply's id, by which a client may abort it."""
        self.plan = plan
        self.choices = plan.choices
        self.streamed = streamed
        self.changed = asyncio.Event()
        """Set when any choice has something to read."""
        for choice in self.choices:
            choice.name = name
            choice.changed = self.changed

    @abstractmethod
    def whole(self) -> Any:
        """The body of a reply that is not streamed. Every choice must have been read to its finish."""

    def opening(self) -> bytes:
        return b""

    @abstractmethod
    def events(self, choice: Generation, text: str, drafted: bool = False) -> bytes:
        """The events for the text that a choice has just given, and for its finish. This is the hot path."""

    @abstractmethod
    def closing(self) -> bytes:
        """The last events of a stream, including its terminator."""

    @abstractmethod
    def failure(self, problem: Problem) -> bytes:
        """The last events of a stream that has failed."""

    def fails_in_stream(self, problem: Problem) -> bool:
        """Whether clients expect this failure as an event, even if it comes in time to have an HTTP status."""
        return False


@dataclass(frozen=True, kw_only=True)
class Dialect:
    """One route that generates text."""

    name: str
    path: str
    summary: str
    body: type[Body]
    convert: Callable[[Any, Mapping[str, Any]], NeutralRequest]
    """Takes the body and the model's sampling defaults."""
    format: Callable[[Any, Plan], Format]
    """Takes the body and its plan."""
    error_body: Callable[[Problem], Any]

    # The types, and the example, that the OpenAPI page shows.
    reply: Any
    events: tuple[Any, ...]
    error: Any
    example: Mapping[str, Any]
