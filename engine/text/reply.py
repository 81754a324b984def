"""Splits the text of a chat reply into reasoning, content and tool calls, as it arrives."""

from dataclasses import dataclass, field

from engine.text.calls import ToolUse
from engine.text.deltas import Delta, Sink
from engine.text.reader import Parsing, Reader
from engine.text.reasoning import Thinking

__all__ = ["Call", "Delta", "Parts", "ReplyParser"]


@dataclass
class Call:
    name: str
    arguments: str = ""
    """A JSON object. It is unfinished if the reply was cut short inside the call."""


@dataclass
class Parts:
    """A reply, put together from its deltas."""

    reasoning: str = ""
    content: str = ""
    calls: list[Call] = field(default_factory=list)

    def add(self, deltas: list[Delta]) -> "Parts":
        for kind, text in deltas:
            if kind == "reasoning":
                self.reasoning += text
            elif kind == "content":
                self.content += text
            elif kind == "call":
                self.calls.append(Call(text))
            else:
                self.calls[-1].arguments += text
        return self


class ReplyParser:
    """The deltas join to the same parts however the text is cut into pushes."""

    def __init__(self, thinking: Thinking, use: ToolUse | None) -> None:
        self._reader = Reader()
        self._sink = Sink()
        self._parsing = self._parse(thinking, use)

    def push(self, text: str, final: bool, stopped: bool = False) -> list[Delta]:
        """`stopped` says that the model ended the reply itself, so a call that it left open is a slip, and is closed.

        A call that a limit cut short stays open, so that no client takes half of its arguments for the whole.
        """
        self._reader.feed(text, final, stopped)
        next(self._parsing, None)
        return self._sink.take()

    def _parse(self, thinking: Thinking, use: ToolUse | None) -> Parsing[None]:
        if thinking.form is not None:
            yield from thinking.form.read(self._reader, self._sink, thinking.begun, use)
        if use is None:
            yield from self._reader.rest(self._sink.content)
        else:
            yield from use.form.read(self._reader, self._sink, use)
