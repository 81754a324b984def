"""Streams valid JSON from what a model wrote for JSON. Valid JSON passes through unchanged.

The slips that it mends: raw line breaks and unescaped quotes in strings, escapes that JSON lacks, Python's quotes,
words and tuples, unquoted keys, doubled braces, comments, and commas or closing brackets that are missing or spare.
"""

import re
import string
from enum import Enum, auto

from engine.text.calls.base import LONGEST_NAME, dump
from engine.text.reader import SPACE, Emit, Parsing, Reader, Trimmer, discard, parse_whole

WORDS = {"true": "true", "false": "false", "null": "null", "True": "true", "False": "false", "None": "null"}
NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")

_QUOTES = ('"', "'")
_IDENTIFIER = string.ascii_letters + string.digits + "_$-"


class _Expect(Enum):
    KEY = auto()
    COLON = auto()
    VALUE = auto()
    COMMA = auto()


def read_json(reader: Reader, emit: Emit, tags: tuple[str, ...] = (), raw_quote: str = "") -> Parsing[bool]:
    """Emit one value. Returns false if the text was cut short inside it, which leaves the JSON unfinished.

    `tags` are those that may follow the value: one of them outside a string closes whatever is open. `raw_quote` is a
    further kind of quote, around strings that have no escapes.
    """
    return _Repair(reader, emit, tags, raw_quote).run()


def repair(text: str) -> str | None:
    """The whole text as valid JSON, or `None` if it is not one value."""
    pieces: list[str] = []

    def parser(reader: Reader) -> Parsing[bool]:
        whole = yield from read_json(reader, pieces.append)
        return whole and not (yield from reader.peek())

    return "".join(pieces) if parse_whole(text.strip(), parser) else None


def escape(text: str) -> str:
    """The text as it is written inside a JSON string."""
    return dump(text)[1:-1]


class _Repair:
    def __init__(self, reader: Reader, emit: Emit, tags: tuple[str, ...], raw_quote: str) -> None:
        self._reader = reader
        self._emit = emit
        self._tags = tags
        self._raw_quote = raw_quote
        self._open: list[str] = []  # the brackets that are open, outermost first
        self._expect = _Expect.VALUE
        self._gap: list[str] = []  # whitespace and a comma, held until it is known that an item follows

    def run(self) -> Parsing[bool]:
        reader = self._reader
        while self._open or self._expect is not _Expect.COMMA:
            self._gap.append((yield from reader.span(SPACE)))
            character = yield from reader.peek()
            if not character and not reader.stopped:
                return False
            if not character or (yield from reader.at(*self._tags)):
                self._close_all()
            elif character in "}])":
                if self._open:
                    reader.read(1)
                self._close()
            elif character in ",:":
                self._separate(reader.read(1))
            elif (yield from reader.take("//")):
                yield from reader.span_until("\n")
            elif not (yield from self._item(character)):
                return False
        return True

    def _separate(self, character: str) -> None:
        if character == ":":
            if self._expect is _Expect.COLON:
                self._write(":", _Expect.VALUE)
            return
        self._supply_missing_value()
        if self._expect is _Expect.COMMA and self._open:
            self._gap.append(",")
            self._expect = _Expect.KEY if self._open[-1] == "{" else _Expect.VALUE

    def _supply_missing_value(self) -> None:
        if self._expect is _Expect.COLON:
            self._write(":", _Expect.VALUE)
        if self._expect is _Expect.VALUE and self._open[-1:] in ([], ["{"]):
            self._write("null", _Expect.COMMA)

    def _close(self) -> None:
        self._supply_missing_value()
        if self._open:
            self._gap = [each for each in self._gap if each != ","]
            self._write("}" if self._open.pop() == "{" else "]", _Expect.COMMA)

    def _close_all(self) -> None:
        self._gap.clear()
        self._close()
        while self._open:
            self._close()

    def _write(self, text: str, then: _Expect) -> None:
        self._emit("".join(self._gap) + text)
        self._gap.clear()
        self._expect = then

    def _item(self, character: str) -> Parsing[bool]:
        """Read a key, a scalar or an opening bracket. Returns false if the text was cut short inside it."""
        reader = self._reader
        if self._expect is _Expect.COMMA:
            self._separate(",")
        elif self._expect is _Expect.COLON:
            self._separate(":")
        is_key = self._expect is _Expect.KEY
        then = _Expect.COLON if is_key else _Expect.COMMA

        if quote := (yield from reader.take(*_QUOTES, self._raw_quote)):
            self._write('"', then)
            if not (yield from self._string(quote, is_key)):
                return False
            self._emit('"')
        elif character in "{[(":
            reader.read(1)
            if not is_key:  # otherwise the brace is doubled, as in a format string
                self._open.append(character)
                if character == "{":
                    self._write("{", _Expect.KEY)
                else:
                    self._write("[", _Expect.VALUE)
        else:
            endings = ',}]"<\n' + (":" if is_key else "") + (")" if self._open[-1:] == ["("] else "")
            written = reader.read(1) + (yield from reader.span_until(endings))
            if not (yield from reader.peek()) and not reader.stopped:
                self._write(written, then)
                return False
            word = written.rstrip(SPACE)
            is_scalar = not is_key and (word in WORDS or NUMBER.fullmatch(word))
            self._write(WORDS.get(word, word) if is_scalar else dump(word), then)
            self._gap.append(written[len(word) :])
        return True

    def _string(self, quote: str, is_key: bool) -> Parsing[bool]:
        """Emit the inside of a string, and read its closing quote. Returns false if the text was cut short."""
        reader = self._reader
        # If the closing quote turns out to be missing, the brackets that end the call are no part of the string.
        text = Trimmer(lambda piece: self._emit(escape(piece)), SPACE + "}]")
        markers = (quote, *self._tags) if quote == self._raw_quote else (quote, "\\", *self._tags)
        while marker := (yield from reader.until(markers, text)):
            start = reader.position
            reader.read(len(marker))
            if marker == "\\":
                text.flush()
                self._emit((yield from self._escape()))
                continue
            if marker == quote:
                closes = is_key or (yield from self._is_end_of_value())
                reader.seek(start + len(marker))
                if closes:
                    text.flush()
                    return True
            else:
                yield from reader.span(SPACE)
                ends_reply = not (yield from reader.peek()) and reader.stopped
                reader.seek(start)
                if ends_reply:
                    return True
                reader.read(len(marker))
            text(marker)
        if not reader.stopped:
            text.flush()
        return reader.stopped

    def _escape(self) -> Parsing[str]:
        """What follows a backslash, as JSON. A backslash that starts no escape stands for itself, as in `\\d`."""
        reader = self._reader
        if letter := (yield from reader.take(*'"\\/bfnrt')):
            return "\\" + letter
        if (yield from reader.take("'")):
            return "'"
        if (yield from reader.take("u")):
            digits = yield from reader.span(string.hexdigits)
            return ("\\u" if len(digits) >= 4 else "\\\\u") + digits
        return "\\\\" if (yield from reader.peek()) or reader.stopped else "\\"

    def _is_end_of_value(self) -> Parsing[bool]:
        """Whether what follows a quote can follow a value. If not, the model forgot to escape it. Moves the reader."""
        reader = self._reader
        if not self._open:
            return True
        in_object = self._open[-1] == "{"
        space = yield from reader.span(SPACE)
        following = yield from reader.peek()
        if following in ("", "}") or (yield from reader.at(*self._tags)):
            return True
        if space and (yield from reader.at("//")):
            return True
        if following in "])":
            return following == {"[": "]", "(": ")"}.get(self._open[-1])
        if following == ",":
            reader.read(1)
            return not in_object or (yield from self._is_next_member())
        comma_is_missing = bool(space) and following in _QUOTES
        return comma_is_missing and (not in_object or (yield from self._is_next_member()))

    def _is_next_member(self) -> Parsing[bool]:
        """Whether a key and its colon come next, or else the end of the object. Moves the reader."""
        reader = self._reader
        yield from reader.span(SPACE)
        if (yield from reader.at("}", "//", *self._tags)):
            return True
        if quote := (yield from reader.take(*_QUOTES, self._raw_quote)):
            while (yield from reader.until((quote, "\\"), discard)) == "\\":
                reader.read(1)
                yield from reader.take(quote, "\\")
            yield from reader.take(quote)
        elif self._raw_quote:  # such a format never quotes its keys
            yield from reader.span_until(":<\n", LONGEST_NAME)
        else:
            yield from reader.span(_IDENTIFIER)
        yield from reader.span(SPACE)
        return (yield from reader.peek()) in (":", "")
