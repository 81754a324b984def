"""Text that arrives in pieces, for parsers that are written as if it were all there.

A method whose answer may depend on text still to come is a generator, which yields until that text has arrived. A
parser built from these with `yield from` therefore decides the same however the text is cut.
"""

import re
from collections.abc import Callable, Generator
from functools import cache
from typing import TypeVar

from engine.text.stream import start_of_partial_match

T = TypeVar("T")
Parsing = Generator[None, None, T]
Emit = Callable[[str], None]

SPACE = " \t\r\n"

_MOST_REREADS = 8
"""How many times over the text may be read again before `may_backtrack` turns false."""


class Reader:
    """Reading costs time in proportion to what is read, whether the text comes whole or a character at a time."""

    def __init__(self) -> None:
        self.stopped = False
        """Whether the model ended the text itself. Meaningful once the end has been read."""
        self._ended = False
        self._text = ""
        self._offset = 0  # the position of the first character of `_text`
        self._index = 0  # of the next character, in `_text`
        self._earlier: list[tuple[int, str]] = []  # former values of `_offset` and `_text`, for `seek`
        self._furthest = 0
        self._reread = 0

    def feed(self, text: str, final: bool, stopped: bool = False) -> None:
        if self._index:
            self._earlier.append((self._offset, self._text))
        self._text = self._text[self._index :] + text
        self._offset += self._index
        self._index = 0
        self._ended = final
        self.stopped = stopped

    @property
    def position(self) -> int:
        return self._offset + self._index

    @property
    def may_backtrack(self) -> bool:
        """Ask before a look-ahead of unbounded length. Skipping it when this is false keeps parsing linear."""
        return self._reread <= _MOST_REREADS * self._furthest

    def seek(self, position: int) -> None:
        """Go back to an earlier position."""
        self._furthest = max(self._furthest, self.position)
        self._reread += self.position - position
        if position < self._offset:
            pieces = [self._text]
            while position < self._offset:
                offset, text = self._earlier[-1]
                start = max(position, offset)
                pieces.append(text[start - offset : self._offset - offset])
                self._offset = start
                if start == offset:
                    self._earlier.pop()
            self._text = "".join(reversed(pieces))
        self._index = position - self._offset

    def read(self, count: int) -> str:
        """The next characters, which must have arrived: they were peeked at, or read before a `seek`."""
        start = self._index
        self._index += count
        return self._text[start : self._index]

    def since(self, position: int) -> str:
        """The text that has been read since an earlier position."""
        count = self.position - position
        self.seek(position)
        return self.read(count)

    def peek(self) -> Parsing[str]:
        """The next character, or "" at the end."""
        while self._index == len(self._text) and not self._ended:
            yield
        return self._text[self._index : self._index + 1]

    def at(self, *words: str) -> Parsing[str]:
        """The first of the words that comes next, or "". Reads nothing."""
        for word in words:
            while self._is_start_of(word) and not self._ended:
                yield
            if word and self._text.startswith(word, self._index):
                return word
        return ""

    def take(self, *words: str) -> Parsing[str]:
        """Read and return the first of the words that comes next, or return ""."""
        return self.read(len((yield from self.at(*words))))

    def take_after_space(self, *words: str) -> Parsing[str]:
        """As `take`, after any whitespace. If none of the words is there, the whitespace stays unread."""
        start = self.position
        yield from self.span(SPACE)
        word = yield from self.take(*words)
        if not word:
            self.seek(start)
        return word

    def drop(self, word: str) -> Parsing[bool]:
        """Read the word if it comes next, or as much of it as came before the end. Returns whether it was whole."""
        if (yield from self.take(word)):
            return True
        if self._is_start_of(word):
            self._index = len(self._text)
        return False

    def span(self, characters: str) -> Parsing[str]:
        """Read the longest run of these characters."""
        return self._run(_compile_run(characters, among=True), None)

    def span_until(self, characters: str, most: int | None = None) -> Parsing[str]:
        """Read up to one of these characters, the end, or the limit of `most` characters."""
        return self._run(_compile_run(characters, among=False), most)

    def until(self, markers: tuple[str, ...], emit: Emit) -> Parsing[str]:
        """Emit the text before the first marker. Returns that marker, unread, or "" if the text ended first."""
        pattern = _compile_markers(markers)
        while (match := pattern.search(self._text, self._index)) is None:
            unread = self._text[self._index :]
            if self._ended:
                emit(self.read(len(unread)))
                return ""
            emit(self.read(min(start_of_partial_match(unread, marker) for marker in markers)))
            yield
        emit(self.read(match.start() - self._index))
        return match[0]

    def rest(self, emit: Emit) -> Parsing[None]:
        while (yield from self.peek()):
            emit(self.read(len(self._text) - self._index))

    def _run(self, pattern: re.Pattern[str], most: int | None) -> Parsing[str]:
        pieces = []
        limit = None if most is None else self.position + most
        while self.position != limit and (yield from self.peek()):
            end = len(self._text) if limit is None else limit - self._offset
            match = pattern.match(self._text, self._index, end)
            if match is None:
                break
            pieces.append(self.read(len(match[0])))
        return "".join(pieces)

    def _is_start_of(self, word: str) -> bool:
        """Whether all of the unread text is a proper prefix of the word."""
        return len(self._text) - self._index < len(word) and word.startswith(self._text[self._index :])


class Trimmer:
    """Passes text on, but holds back trailing padding until more text shows that it was not the end."""

    def __init__(self, emit: Emit, padding: str) -> None:
        self._emit = emit
        self._padding = padding
        self._held: list[str] = []
        self.started = False
        """Whether anything but padding has come."""

    def __call__(self, text: str) -> None:
        body = text.rstrip(self._padding)
        if body:
            self.started = True
            self._emit(self.take_padding() + body)
        if len(body) < len(text):
            self._held.append(text[len(body) :])

    def take_padding(self) -> str:
        padding = "".join(self._held)
        self._held.clear()
        return padding

    def flush(self) -> None:
        self._emit(self.take_padding())


def discard(text: str) -> None:
    """An `Emit` for text that is not wanted."""


def parse_whole(text: str, parser: Callable[[Reader], Parsing[T]]) -> T:
    """Run a parser on a text that is all there."""
    reader = Reader()
    reader.feed(text, final=True)
    try:
        next(parser(reader))
    except StopIteration as finished:
        return finished.value
    raise AssertionError("a parser waited for more text after the end")


@cache
def _compile_run(characters: str, among: bool) -> re.Pattern[str]:
    return re.compile(f"[{'' if among else '^'}{re.escape(characters)}]+")


@cache
def _compile_markers(markers: tuple[str, ...]) -> re.Pattern[str]:
    """No marker may contain another, or which one is found would depend on where the text is cut."""
    return re.compile("|".join(map(re.escape, markers)))
