"""Checks a regex for what llguidance would misread or could not afford, and translates JSON Schema's dialect."""

import re
from dataclasses import dataclass
from functools import reduce

from engine.grammar import limits
from engine.grammar.errors import UnenforceableError

_ESCAPE = r"\\(?:[pPxuU]\{[^{}]{0,64}\}|x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|[pP].|.)"
_REPEAT = r"\{\s*(?P<least>[0-9]+)\s*(?:,\s*[0-9]*\s*)?\}"
_TOKEN = re.compile(
    rf"(?P<escape>{_ESCAPE})"
    r"|(?P<flags>\(\?[a-zA-Z-]*\))"
    r"|(?P<open>\((?:\?(?:[a-zA-Z-]*:|P?<[\w.\[\]]{1,256}>))?)"
    rf"|(?P<repeat>(?:[?*+]|{_REPEAT})\??)"
    r"|(?P<set>\[\^?\]?)"
    r"|.",
    re.DOTALL,
)
_SET_TOKEN = re.compile(r"\\.|\[\^?\]?|.", re.DOTALL)
_VERBOSE_FLAG = re.compile(r"\(\?[a-zA-Z]*x")

_JAVASCRIPT_TOKEN = re.compile(rf"{_ESCAPE}|\[:\^?[a-z]{{1,8}}:\]|\[\^\](?!\])|\{{[0-9,]+\}}|.", re.DOTALL)
_JAVASCRIPT_ESCAPES = {r"\<": "<", r"\>": ">", r"\0": r"\x00"}
_JAVASCRIPT_IN_SET = {"[": r"\[", "&": r"\&", "~": r"\~", r"\b": r"\x08", "[^]": r"\[\^]"}
_JAVASCRIPT_OUTSIDE_SET = {"{": r"\{"}

_WITHOUT_LOOKAHEAD = {
    # Pydantic's Decimal
    r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$": r"^[+-]?(\d+\.?\d*|\.\d+)$",
    # Zod's email
    r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$": (
        r"^([A-Za-z0-9_'+\-]+\.)*[A-Za-z0-9_'+\-]*[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
    ),
}
"""llguidance has no lookahead. These patterns, which schema libraries write unasked, mean the same without it."""


@dataclass(frozen=True)
class Chain:
    """How many optional items follow one another in a regex, as in `a?b*(c|)`.

    llguidance checks its work budget only between two bytes of input. At a run of n optional items, one byte costs
    time and memory in proportion to the n * (n - 1) / 2 pairs of them, so long runs must be refused beforehand.
    """

    optional: bool = False
    """Whether the whole matches the empty string."""
    leading: int = 0
    """The length of the run at its start."""
    trailing: int = 0
    pairs: int = 0

    def then(self, other: "Chain") -> "Chain":
        return Chain(
            optional=self.optional and other.optional,
            leading=self.leading + (other.leading if self.optional else 0),
            trailing=other.trailing + (self.trailing if other.optional else 0),
            pairs=self.pairs + other.pairs + self.trailing * other.leading,
        )

    def either(self, other: "Chain") -> "Chain":
        optional = self.optional or other.optional
        return Chain(
            optional=optional,
            leading=max(self.leading, other.leading, int(optional)),
            trailing=max(self.trailing, other.trailing, int(optional)),
            pairs=self.pairs + other.pairs,
        )


CHARACTER = Chain()
EMPTY = Chain(optional=True)


def check_regex(pattern: str) -> int:
    """Refuse a regex that llguidance would take for another. Returns its pairs of optional items.

    Every other syntax error is left for llguidance to describe.
    """
    backslashes = len(pattern) - len(pattern.rstrip("\\"))
    if backslashes % 2:
        raise UnenforceableError("the regex ends in a lone backslash; write two to match one")
    if ("\n" in pattern or "\r" in pattern) and _VERBOSE_FLAG.search(pattern):
        raise UnenforceableError("a regex with the flag x must be written on one line")
    pairs = _measure(pattern).pairs
    check_optional_pairs(pairs)
    return pairs


def check_optional_pairs(pairs: int) -> None:
    if pairs > limits.MAX_OPTIONAL_PAIRS:
        raise UnenforceableError(
            f"too many optional items follow one another, as in a?a?a?; the limit is {limits.MAX_OPTIONAL_PAIRS} "
            "pairs of them. Write a{0,3} instead"
        )


def from_javascript(pattern: str) -> str:
    """A schema's `pattern` is JavaScript's, in which some characters are plain that are operators to llguidance."""
    pattern = _WITHOUT_LOOKAHEAD.get(pattern, pattern)
    pieces: list[str] = []
    in_set = False
    for match in _JAVASCRIPT_TOKEN.finditer(pattern):
        token = match[0]
        if in_set:
            piece = _JAVASCRIPT_IN_SET.get(token, token)
            if token == "-" and pieces[-1] == "-":
                piece = r"\-"
            # As in Python, a bracket that comes first is a member of the set.
            is_first = pieces[-1] == "[" or pieces[-2:] == ["[", "^"]
            in_set = token not in ("]", "[^]") or (token == "]" and is_first)
        else:
            piece = r"[\s\S]" if token == "[^]" else _JAVASCRIPT_OUTSIDE_SET.get(token, token)
            in_set = token == "["
        pieces.append(_JAVASCRIPT_ESCAPES.get(token, piece))
    return "".join(pieces)


def _measure(pattern: str) -> Chain:
    verbose = _VERBOSE_FLAG.search(pattern) is not None
    groups: list[list[list[Chain]]] = [[[]]]  # each open group's alternatives, and each alternative's items
    position = 0
    while match := _TOKEN.match(pattern, position):
        token = match[0]
        position = match.end()
        items = groups[-1][-1]
        if match["open"]:
            groups.append([[]])
        elif token == ")" and len(groups) > 1:
            closed = _combine(groups.pop())
            groups[-1][-1].append(closed)
        elif token == "|":
            groups[-1].append([])
        elif match["repeat"]:
            may_be_absent = token[0] in "?*" or not (match["least"] or "1").strip("0")
            if items and may_be_absent:
                items[-1] = items[-1].either(EMPTY)
        elif match["set"]:
            position = _end_of_set(pattern, position)
            items.append(CHARACTER)
        elif not match["flags"] and not (verbose and token.isspace()):
            items.append(CHARACTER)
    return _combine(groups[0])


def _combine(alternatives: list[list[Chain]]) -> Chain:
    return reduce(Chain.either, (reduce(Chain.then, items, EMPTY) for items in alternatives))


def _end_of_set(pattern: str, position: int) -> int:
    """Sets nest in Rust's syntax."""
    depth = 1
    while depth and (match := _SET_TOKEN.match(pattern, position)):
        position = match.end()
        if match[0] == "]":
            depth -= 1
        elif match[0].startswith("["):
            depth += 1
    return position
