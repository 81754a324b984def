"""What the parsers of a reply produce."""

from typing import Literal, NamedTuple

Kind = Literal["reasoning", "content", "call", "arguments"]


class Delta(NamedTuple):
    kind: Kind
    text: str
    """For a "call", the tool's name. The "arguments" that follow belong to that call."""


class Sink:
    """Collects deltas, and joins neighbours of the same kind."""

    def __init__(self) -> None:
        self._runs: list[tuple[Kind, list[str]]] = []

    def reasoning(self, text: str) -> None:
        self.add("reasoning", text)

    def content(self, text: str) -> None:
        self.add("content", text)

    def call(self, name: str) -> None:
        self.add("call", name)

    def arguments(self, text: str) -> None:
        self.add("arguments", text)

    def add(self, kind: Kind, text: str) -> None:
        if not text:
            return
        if kind != "call" and self._runs and self._runs[-1][0] == kind:
            self._runs[-1][1].append(text)
        else:
            self._runs.append((kind, [text]))

    def take(self) -> list[Delta]:
        """The deltas since the last `take`."""
        deltas = [Delta(kind, "".join(pieces)) for kind, pieces in self._runs]
        self._runs = []
        return deltas

    def move_to(self, other: "Sink") -> None:
        for kind, text in self.take():
            other.add(kind, text)
