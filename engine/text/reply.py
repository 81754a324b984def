"""Splits the text of a chat reply into reasoning, content and tool calls, as it arrives."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from engine.text.calls import ToolUse
from engine.text.reader import Parsing, Reader
from engine.text.reasoning import Thinking

Kind = Literal["reasoning", "content", "call", "arguments"]


class Delta(NamedTuple):
    kind: Kind
    text: str
    """Of a "call", the tool's name. The "arguments" that follow are its own."""


@dataclass
class Call:
    name: str
    arguments: str = ""


@dataclass
class Parts:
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
        self._sink = _Deltas()
        self._parsing = self._parse(thinking, use)

    def push(self, text: str, final: bool) -> list[Delta]:
        self._reader.feed(text, final)
        next(self._parsing, None)
        deltas, self._sink.deltas = self._sink.deltas, []
        return deltas

    def _parse(self, thinking: Thinking, use: ToolUse | None) -> Parsing[None]:
        reader, sink = self._reader, self._sink
        if thinking.form is not None:
            yield from thinking.form.read(reader, sink, thinking.begun, use)
        if use is None:
            yield from reader.rest(sink.content)
        else:
            yield from use.form.read(reader, sink, use.tools)


class _Deltas:
    def __init__(self) -> None:
        self.deltas: list[Delta] = []

    def reasoning(self, text: str) -> None:
        self._extend("reasoning", text)

    def content(self, text: str) -> None:
        self._extend("content", text)

    def call(self, name: str) -> None:
        self.deltas.append(Delta("call", name))

    def arguments(self, text: str) -> None:
        self._extend("arguments", text)

    def _extend(self, kind: Kind, text: str) -> None:
        if self.deltas and self.deltas[-1].kind == kind:
            text = self.deltas.pop().text + text
        if text:
            self.deltas.append(Delta(kind, text))
