"""Text that arrives in pieces, for parsers that are written as if it were all there.

Each method is a generator that yields whenever its answer depends on text still to come. A parser built from them with
`yield from` therefore decides the same however the text is cut.
"""

from collections.abc import Callable, Generator
from typing import TypeVar

from engine.text.stream import start_of_partial_match

T = TypeVar("T")
Parsing = Generator[None, None, T]
Emit = Callable[[str], None]

SPACE = " \t\r\n"


class Reader:
    def __init__(self) -> None:
        self._text = ""
        self._ended = False
        self._since_mark: list[str] | None = None

    def feed(self, text: str, final: bool) -> None:
        self._text += text
        self._ended = final

    def mark(self) -> None:
        self._since_mark = []

    def rewind(self) -> None:
        """Put back all that has been read since the mark."""
        self._text = "".join(self._since_mark or ()) + self._text
        self._since_mark = None

    def peek(self) -> Parsing[str]:
        """The next character, or nothing at the end."""
        while not self._text and not self._ended:
            yield
        return self._text[:1]

    def take(self, word: str) -> Parsing[bool]:
        """Read the word if it comes next."""
        while len(self._text) < len(word) and word.startswith(self._text) and not self._ended:
            yield
        if found := self._text.startswith(word):
            self._read(len(word))
        return found

    def skip(self, characters: str = SPACE) -> Parsing[None]:
        while (first := (yield from self.peek())) and first in characters:
            self._read(len(self._text) - len(self._text.lstrip(characters)))

    def take_after_space(self, word: str) -> Parsing[bool]:
        yield from self.skip()
        return (yield from self.take(word))

    def drop(self, word: str) -> Parsing[None]:
        """Read the word if it comes next, or as much of it as came before the end."""
        if not (yield from self.take(word)) and word.startswith(self._text):
            self._read(len(self._text))

    def rest(self, emit: Emit) -> Parsing[None]:
        while (yield from self.peek()):
            emit(self._read(len(self._text)))

    def until(self, marker: str, emit: Emit, padding: str = "", most: int | None = None) -> Parsing[str]:
        """Emit the text before the marker. Returns the marker, or nothing if the text ended first.

        Characters of `padding` just before the marker, `most` of them if given, count as part of it.
        """

        def before(end: int) -> int:
            start = len(self._text[:end].rstrip(padding))
            return start if most is None else max(start, end - most)

        while (found := self._text.find(marker)) < 0:
            if self._ended:
                emit(self._read(len(self._text)))
                return ""
            emit(self._read(before(start_of_partial_match(self._text, marker))))
            yield
        start = before(found)
        emit(self._read(start))
        return self._read(found - start + len(marker))

    def json_value(self, emit: Emit) -> Parsing[None]:
        """Emit one JSON value, unchecked. A tag outside a string ends it, as a model may forget a bracket."""
        draft_length, quoted, escaped = 0, False, False
        while (yield from self.peek()):
            for index, character in enumerate(self._text):
                if quoted:
                    quoted, escaped = escaped or character != '"', not escaped and character == "\\"
                elif character == "<" or (not draft_length and character in ",]}"):
                    return emit(self._read(index))
                elif character == '"':
                    quoted = True
                else:
                    draft_length += (character in "[{") - (character in "]}")
                if not draft_length and not quoted and character in '"]}':
                    return emit(self._read(index + 1))
            emit(self._read(len(self._text)))
        return None

    def _read(self, count: int) -> str:
        taken, self._text = self._text[:count], self._text[count:]
        if self._since_mark is not None:
            self._since_mark.append(taken)
        return taken
