"""What a reply needs of its format."""

import asyncio
from abc import ABC, abstractmethod
from typing import Any

import msgspec

from engine.protocol import Logprobs
from raydeploy.api.client.generation import Generation

encode = msgspec.json.Encoder().encode

DONE = b"data: [DONE]\n\n"


def event(body: Any) -> bytes:
    return b"data: %b\n\n" % encode(body)


class Format(ABC):
    marks_drafts = False
    """Whether the text of a round's accepted drafts gets events of its own."""

    def __init__(self, name: str, choices: list[Generation], streamed: bool) -> None:
        self.name, self.choices, self.streamed = name, choices, streamed
        self.changed = asyncio.Event()
        for choice in choices:
            choice.name, choice.changed = name, self.changed

    @abstractmethod
    def whole(self) -> Any:
        """The body of a reply that is not streamed."""

    def opening(self) -> bytes:
        return b""

    @abstractmethod
    def events(self, choice: Generation, text: str, drafted: bool = False) -> bytes:
        """For the text that a choice has just given, and for its finish. This runs once a round for every stream."""

    def closing(self) -> bytes:
        return b""


def prompt_scores(choice: Generation) -> tuple[list[int], list[Logprobs | None]]:
    """Nothing predicts the first token. A request aborted in its prefill has no scores for the others."""
    scores = [None, *choice.prompt_logprobs]
    return choice.request.prompt[: len(scores)], scores
