"""Streams the input of a custom tool, which the model writes as the one string in a function's JSON arguments."""

import json
import re

import msgspec

_OPENING = re.compile(r'\s{0,16}\{\s{0,16}"input"\s{0,16}:\s{0,16}"')
_WHOLE_CHARACTERS = re.compile(
    r"""(?:
        [^"\\]+
      | \\[^u]
      | \\u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w       # a surrogate pair
      | \\u[dD][89abAB]\w\w(?=[^\\]|\\[^u]|\\u\w{4})  # its first half, once it is known to be alone
      | \\u(?![dD][89abAB])\w{4}
    )*""",
    re.VERBOSE,
)
"""The inside of a JSON string, up to its closing quote or to an escape that is still unfinished."""


class CustomInput:
    def __init__(self) -> None:
        self._pieces: list[str] = []
        self._pending = ""
        """Arguments that have been pushed but not decoded."""
        self._opened = False

    @property
    def text(self) -> str:
        """All that `push` and `finish` have returned."""
        return "".join(self._pieces)

    def push(self, arguments: str) -> str:
        """Take more of the JSON, and return the text that it adds."""
        self._pending += arguments
        if not self._opened:
            opening = _OPENING.match(self._pending)
            if opening is None:
                return ""
            self._opened = True
            self._pending = self._pending[opening.end() :]
        ready = _WHOLE_CHARACTERS.match(self._pending)
        assert ready is not None  # the pattern also matches nothing
        self._pending = self._pending[ready.end() :]
        self._pieces.append(_unescape(ready[0]))
        return self._pieces[-1]

    def finish(self) -> str:
        """The text not yet returned. That is all of it, if the model gave its arguments another name or shape."""
        if self._opened:
            return ""
        try:
            values = list(msgspec.json.decode(self._pending, type=dict).values())
        except (msgspec.DecodeError, RecursionError):  # the call was cut short before its string began
            values = []
        if not values:
            return ""
        is_one_string = len(values) == 1 and isinstance(values[0], str)
        self._pieces.append(values[0] if is_one_string else self._pending)
        return self._pieces[-1]


def _unescape(inside: str) -> str:
    try:
        text = json.loads(f'"{inside}"', strict=False)
    except ValueError:  # an escape that JSON lacks
        return inside
    return text.encode(errors="replace").decode()  # a lone surrogate cannot be sent
