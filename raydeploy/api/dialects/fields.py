"""Reads a JSON body into a struct. `null` means absent, and an error names the field at fault."""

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
_BYTE_ORDER_MARK = b"\xef\xbb\xbf"

Unsupported = Mapping[str, tuple[Any, ...]]


class Body(Struct, kw_only=True):
    """A request's body, or an object inside one."""

    unsupported: ClassVar[Unsupported] = {}
    """Fields that would change the result but are not built. Each lists its values that ask for nothing."""
    ignored: ClassVar[frozenset[str]] = frozenset()
    """Fields that cannot change the result."""
    ignores_unknown: ClassVar[bool] = False
    """Whether any other field is ignored too. If not, it is refused."""
    may_be_empty: ClassVar[bool] = False
    """Whether a request without a body stands for `{}`."""

    def is_costly(self) -> bool:
        """Whether even a short body with these values can take too long to prepare on the event loop."""
        return False


class LenientBody(Body, kw_only=True):
    ignores_unknown = True


def read_json(data: bytes | str, what: str, param: str | None = None) -> Any:
    try:
        return msgspec.json.decode(data)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        reason = str(error)
        # msgspec reports some lone surrogates as a truncated input.
        surrogate = _LONE_SURROGATE.search(data.encode() if isinstance(data, str) else data)
        if surrogate and "truncated" in reason:
            reason = f"{surrogate[0].decode()} is a lone surrogate"
        raise RequestError(f"{what} is not valid JSON in UTF-8: {reason}", param) from None


def read_body(data: bytes, kind: type[B]) -> B:
    if kind.may_be_empty and not data.strip():
        return kind()
    return convert_body(read_json(data.removeprefix(_BYTE_ORDER_MARK), "the body"), kind)


def convert_body(given: Any, kind: type[B], where: str = "") -> B:
    """Check decoded JSON. `where` is its path, such as `input[2]`, if it is only a part of the body."""
    if not isinstance(given, dict):
        raise RequestError(f"{where or 'the body'} must be a JSON object", where or None)
    prefix = f"{where}." if where else ""
    try:
        return msgspec.convert(_known_fields(given, kind, prefix), kind)
    except msgspec.ValidationError as error:
        raise _explain(str(error), prefix) from None


def _explain(message: str, prefix: str) -> RequestError:
    """Reword one of msgspec's messages, which end in " - at `$.path`" unless the fault is at the top level."""
    problem, _, location = message.rpartition(" - at `$.")
    if problem:
        path = prefix + location.removesuffix("`")
        return RequestError(f"{path} is not valid: {problem:.200}", path)
    if missing := re.search(r"missing required field `(\w+)`", message):
        return RequestError(f"{prefix}{missing[1]} is required", prefix + missing[1])
    return RequestError(message)


def _known_fields(given: Mapping[str, Any], kind: type[Body], prefix: str) -> dict[str, Any]:
    known = {}
    nested = _nested_bodies(kind)
    for name, value in given.items():
        if value is None or name in kind.ignored:
            continue
        path = prefix + name[:80]
        if name in nested and isinstance(value, dict):
            known[name] = _known_fields(value, nested[name], f"{path}.")
        elif name in kind.__struct_fields__:
            known[name] = value
        elif name in kind.unsupported:
            _check_asks_for_nothing(value, kind.unsupported[name], path)
        elif not kind.ignores_unknown:
            raise RequestError(f"unknown field {path!r}{suggest(name, kind.__struct_fields__)}", path)
    return known


def _check_asks_for_nothing(value: Any, harmless: tuple[Any, ...], path: str) -> None:
    for each in harmless:
        # In Python 0 equals False, but in JSON it does not.
        if value == each and isinstance(value, bool) == isinstance(each, bool):
            return
    alternatives = "".join(f" or set it to {msgspec.json.encode(each).decode()}" for each in harmless)
    raise RequestError(f"{path} is not supported; leave it out{alternatives}", path)


@cache
def _nested_bodies(kind: type[Body]) -> dict[str, type[Body]]:
    """The fields of `kind` that may hold another `Body`."""
    return {
        field.name: member
        for field in msgspec.structs.fields(kind)
        for member in (field.type, *typing.get_args(field.type))
        if isinstance(member, type) and issubclass(member, Body)
    }
