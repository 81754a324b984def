"""Parameters that are written one by one, with strings unquoted: their JSON, and their grammar."""

from collections.abc import Callable
from typing import Any

import msgspec

from engine.errors import RequestError
from engine.text.calls.base import LONGEST_NAME, Tool, dump
from engine.text.calls.loose_json import NUMBER, WORDS, escape, repair
from engine.text.calls.schema import ANNOTATIONS, DEFINITIONS, Value
from engine.text.lark import Lark
from engine.text.reader import Emit

NULL_WORDS = ("null", "None")
_PYTHON_WORDS = {"True": True, "False": False, "None": None}
_OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties", *DEFINITIONS, *ANNOTATIONS}
_TYPE_BY_OPENING = {'"': "string", "{": "object", "[": "array", "t": "boolean", "f": "boolean", "n": "null"}


class ValueWriter:
    """Takes a value's text in pieces and emits its JSON. A string is streamed, and anything else is sent when whole."""

    def __init__(self, emit: Emit, prefix: str, value: Value) -> None:
        """`prefix` is the JSON before the value, which is emitted only if the value is."""
        self._emit = emit
        self._prefix = prefix
        self._value = value
        self._held: list[str] = []
        self._length = 0
        self._streaming = False

    def __call__(self, text: str) -> None:
        if self._streaming:
            self._emit(escape(text))
            return
        self._held.append(text)
        self._length += len(text)
        may_be_null = "null" in self._value.types and self._length <= len("null")
        if self._value.is_text and not may_be_null:
            self._streaming = True
            self._emit(f'{self._prefix}"{escape("".join(self._held))}')

    def finish(self) -> bool:
        """Returns false if the parameter is left out, as is one that is empty and cannot be a string."""
        self("")
        if self._streaming:
            self._emit('"')
            return True
        written = _to_json("".join(self._held), self._value)
        if written is not None:
            self._emit(self._prefix + written)
        return written is not None


def write_value(value: Any) -> str:
    return value if isinstance(value, str) else dump(value)


def is_unquoted(value: Value) -> bool:
    """Whether it is bare text under a grammar. A string with a pattern or a length can be enforced only as JSON."""
    return value.is_text and value.plain


def python_words(value: Value) -> list[str]:
    """Those of `True`, `False` and `None` that the parameter may hold. Several chat templates write them so."""
    if not value.plain:
        return []
    return [
        word
        for word, meaning in _PYTHON_WORDS.items()
        if ("null" if meaning is None else "boolean") in value.open_types
        or any(option is meaning for option in value.options)
    ]


def parameter_rules(tool: Tool, forbidden: str, rule: Callable[[str], str]) -> tuple[list[str], list[str]]:
    """The rules of the required parameters and of the optional ones. No name may hold a character of `forbidden`."""
    top = tool.schema.top
    required = top.get("required", [])
    if not isinstance(required, list) or not all(isinstance(key, str) for key in required):
        raise RequestError(f"`required` in the parameters of {tool.name} must be a list of names", "tools")
    if tool.strict and (others := sorted(set(top) - _OBJECT_KEYWORDS)):
        raise RequestError(
            f"this model writes parameters one by one, so {others[0]!r:.40} cannot be enforced on {tool.name}", "tools"
        )
    rules = {}
    for key in dict.fromkeys([*tool.schema.properties, *required]):
        if not 0 < len(key) <= LONGEST_NAME or key != key.strip() or not set(key).isdisjoint(forbidden):
            raise RequestError(f"this model cannot write the parameter name {key!r:.40} of {tool.name}", "tools")
        rules[key] = rule(key)
    needed = [rules.pop(key) for key in dict.fromkeys(required)]
    return needed, list(rules.values())


def json_rule(lark: Lark, tool: Tool, key: str) -> str:
    words = python_words(tool.schema.value(key))
    return lark.one_of([lark.json(tool.schema.standalone(key), tool.strict), *map(lark.text, words)])


def _to_json(text: str, value: Value) -> str | None:
    """The reading of the text that the schema allows. If it allows none, the most literal one."""
    if value.is_text:
        return "null" if text in NULL_WORDS and text not in value.options else dump(text)
    stripped = text.strip()
    if "string" in value.types:
        written = None if text in value.options else _literal(stripped, value)
        is_other_type = written is not None and _type_of_json(written) in value.types - {"string"}
        return written if is_other_type else dump(text)
    if not stripped:
        return "null" if "null" in value.types else None
    written = _literal(stripped, value) or WORDS.get(stripped.capitalize())
    if written is not None and _type_of_json(written) == "string":  # the model quoted what is no string
        inside = _literal(written[1:-1].replace('\\"', '"'), value)
        if inside is not None and _type_of_json(inside) in value.types:
            return inside
    return written or dump(text)


def _literal(text: str, value: Value) -> str | None:
    """The JSON of a value written in JSON or in Python, or `None`."""
    if text in WORDS or NUMBER.fullmatch(text):
        return WORDS.get(text, text)
    try:
        msgspec.json.decode(text, type=msgspec.Raw)
    except (msgspec.DecodeError, RecursionError):
        # Prose can start with a bracket too, so where a string would do, only Python's quotes call for mending.
        is_container = text.startswith(("['", "{'", "[{'") if "string" in value.types else ("[", "{", "("))
        return repair(text) if is_container else None
    return text


def _type_of_json(written: str) -> str:
    return _TYPE_BY_OPENING.get(written[0], "number")
