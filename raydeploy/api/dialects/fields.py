"""Reads a JSON body into a struct: `null` means absent, and a field that the struct does not know is refused."""

import re
import typing
from collections.abc import Mapping
from functools import cache
from typing import Any, ClassVar, TypeVar

import msgspec
from msgspec import Struct

from engine.errors import RequestError
from raydeploy.settings import suggest

B = TypeVar("B", bound="Body")

_LONE_SURROGATE = re.compile(rb"\\ud[89ab][0-9a-f]{2}(?!\\u)", re.IGNORECASE)

Lacking = Mapping[str, tuple[Any, ...]]


class Body(Struct, kw_only=True):
    lacking: ClassVar[Lacking] = {}
    """Fields that would change the result and are not built, each with the values that ask for nothing."""
    ignored: ClassVar[frozenset[str]] = frozenset()
    """Fields that cannot change the result."""

    def is_costly(self) -> bool:
        """Whether even a short body of these fields can take long to prepare."""
        return False


def read_json(data: bytes | str, what: str, param: str | None = None) -> Any:
    try:
        return msgspec.json.decode(data)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        # msgspec calls some of these a truncated input.
        lone = _LONE_SURROGATE.search(data.encode() if isinstance(data, str) else data)
        reason = f"{lone[0].decode()} is a lone surrogate" if lone and "truncated" in str(error) else error
        raise RequestError(f"{what} is not valid JSON in UTF-8: {reason}", param) from None


def read_body(data: bytes, kind: type[B]) -> B:
    given = read_json(data.removeprefix(b"\xef\xbb\xbf"), "the body")
    if not isinstance(given, dict):
        raise RequestError("the body must be a JSON object")
    try:
        return msgspec.convert(_known_fields(given, kind, ""), kind)
    except msgspec.ValidationError as error:
        problem, _, path = str(error).rpartition(" - at `$.")
        if problem:
            raise RequestError(f"{path[:-1]} is not valid: {problem:.200}", path[:-1]) from None
        missing = re.search(r"missing required field `(\w+)`", path)
        raise RequestError(f"{missing[1]} is required" if missing else path, missing[1] if missing else None) from None


def _known_fields(given: Mapping[str, Any], kind: type[Body], within: str) -> dict[str, Any]:
    known, nested = {}, _nested_bodies(kind)
    for name, value in given.items():
        if value is None or name in kind.ignored:
            continue
        path = within + name[:80]
        if name in nested and isinstance(value, dict):
            known[name] = _known_fields(value, nested[name], f"{path}.")
        elif name in kind.__struct_fields__:
            known[name] = value
        elif name not in kind.lacking:
            raise RequestError(f"unknown field {path!r}{suggest(name, kind.__struct_fields__)}", path)
        elif not any(_same(value, neutral) for neutral in kind.lacking[name]):
            allowed = "".join(f" or set it to {msgspec.json.encode(each).decode()}" for each in kind.lacking[name])
            raise RequestError(f"{path} is not supported; leave it out{allowed}", path)
    return known


@cache
def _nested_bodies(kind: type[Body]) -> dict[str, type[Body]]:
    return {
        field.name: member
        for field in msgspec.structs.fields(kind)
        for member in (field.type, *typing.get_args(field.type))
        if isinstance(member, type) and issubclass(member, Body)
    }


def _same(value: Any, neutral: Any) -> bool:
    """In Python 0 equals False, but in JSON it does not."""
    return value == neutral and isinstance(value, bool) == isinstance(neutral, bool)
