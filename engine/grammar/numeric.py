"""Keeps a schema's numbers exact. llguidance holds each as a double, and parses long ones a little wrongly."""

import math
from collections.abc import Callable, Iterator
from decimal import Context, Decimal
from typing import Any

from engine.grammar.errors import UnenforceableError

Accepts = Callable[[dict[str, Any], str], bool]
"""Whether llguidance's grammar for a schema accepts a text."""

_EXACT_INTEGERS = 2**53
_EXACT_DIGITS = 15
_EXACT_EXPONENT = 22
_LARGEST_BOUND = 2**63 - 1024
"""The largest double that fits the 64-bit integers in which llguidance counts."""
_SMALLEST_BOUND = 1e-50
"""llguidance nests a group for each zero after the point, and has a limit on nesting."""
_BESIDE_ZERO = 1e-20

BOUND_KEYWORDS = ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum")
_BOUNDS = (("minimum", "exclusiveMinimum", 1), ("maximum", "exclusiveMaximum", -1))
"""The inclusive keyword, the exclusive one, and the direction in which the allowed numbers lie."""


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def check_constants(value: Any, types: Any, accepts: Accepts) -> None:
    """Refuse a `const` or an `enum` that holds a number for which the grammar would write another."""
    for number in _numbers_in(value):
        as_integer = "integer" in str(types) and abs(number) > _LARGEST_BOUND
        if as_integer or not _is_read_exactly(number, accepts):
            raise UnenforceableError(
                f"the number {_shorten(number)} cannot be matched exactly; give it {_EXACT_DIGITS} digits at most, "
                "or make it a string"
            )


def check_multiple(value: Any) -> None:
    """llguidance tracks the remainder in 32 bits, and does not notice when that overflows."""
    if not is_number(value) or not 0 < value < 2**32:
        raise UnenforceableError(f"multipleOf must be a number between 0 and 2^32, not {value!r:.40}")
    exact = Decimal(repr(value)).normalize()
    scale = 10 ** max(0, -int(exact.as_tuple().exponent))
    divisor = int(exact * scale)
    if divisor > 1 and 10 * (divisor + scale) >= 2**32:
        raise UnenforceableError(f"multipleOf {value!r} has too many digits")


def tighten_bounds(schema: dict[str, Any], accepts: Accepts) -> None:
    """Move each bound that llguidance would get wrong inwards, to the nearest one that it gets right.

    So every number that the grammar allows meets the schema, and the limits of an int64 or a double are no error.
    """
    for inclusive, exclusive, inwards in _BOUNDS:
        if isinstance(schema.get(exclusive), bool) and schema.pop(exclusive) and inclusive in schema:
            schema[exclusive] = schema.pop(inclusive)  # draft 4's spelling
        if is_number(schema.get(inclusive)):
            schema[inclusive] = _tighten(schema[inclusive], inwards, accepts)
        bound = schema.get(exclusive)
        if not is_number(bound):
            continue
        bound = _tighten(schema.pop(exclusive), inwards, accepts)
        if abs(bound) >= _EXACT_INTEGERS:
            # llguidance would add 1, which changes no double of this size.
            first_allowed = _tighten(int(bound) + inwards, inwards, accepts)
        elif bound % 1 == 0 and 0 <= inwards * bound < 10 ** (_EXACT_DIGITS - 1) and schema.get("type") != "integer":
            # It lets a whole number through if the other bound is less than 1 further from zero.
            first_allowed = _step(bound, inwards) if bound else inwards * _BESIDE_ZERO
        else:
            schema[exclusive] = bound
            continue
        if not is_number(schema.get(inclusive)) or inwards * first_allowed > inwards * schema[inclusive]:
            schema[inclusive] = first_allowed


def _tighten(bound: float, inwards: int, accepts: Accepts) -> float:
    if bound != bound or inwards * bound > _LARGEST_BOUND:
        raise UnenforceableError(f"the bound {_shorten(bound)} is outside the range of a 64-bit integer")
    if abs(bound) > _LARGEST_BOUND:
        return -inwards * _LARGEST_BOUND
    if abs(bound) > _EXACT_INTEGERS:
        # llguidance uses a double's exact value for an integer, and its shortest decimal for any other number.
        nearest = float(bound)
        while any(inwards * each < inwards * Decimal(repr(bound)) for each in (int(nearest), Decimal(repr(nearest)))):
            nearest = math.nextafter(nearest, inwards * math.inf)
        return int(nearest)
    if 0 < abs(bound) < _SMALLEST_BOUND:
        if inwards * bound < 0:
            return 0
        bound = inwards * _SMALLEST_BOUND
    while not _is_read_exactly(bound, accepts):
        bound = _step(bound, inwards)
    return bound


def _step(number: float, direction: int) -> float:
    """The next number that has no more digits than a double always holds."""
    return float(Decimal(repr(number)).next_toward(direction * Decimal("inf"), Context(prec=_EXACT_DIGITS)))


def _is_read_exactly(number: float, accepts: Accepts) -> bool:
    if isinstance(number, int) and abs(number) <= _EXACT_INTEGERS:
        return True
    if abs(number) < 2**64 and abs(float(number)) == 2**63:
        return False  # llguidance would recurse for ever on the negative one
    written = Decimal(number if isinstance(number, int) else repr(number))
    if not written.is_finite() or written.adjusted() > 308:
        return False
    _, digits, exponent = written.as_tuple()
    if len(digits) <= _EXACT_DIGITS and -_EXACT_EXPONENT <= int(exponent) <= 0:
        return True
    return accepts({"const": number}, f"{written:f}".removesuffix(".0"))


def _numbers_in(value: Any) -> Iterator[float]:
    if is_number(value):
        yield value
    elif isinstance(value, list | dict):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _numbers_in(each)


def _shorten(number: float) -> str:
    return repr(number) if abs(number) < 10**40 else f"{Decimal(number):.6g}"
