"""The most that one request may ask for. Each is far above real use, and checked before any costly work."""

from typing import Any

import msgspec

from engine.errors import RequestError

BODY_BYTES = 8 << 20
PROMPTS = 1024
N = 128
CHOICES = 1024
"""Prompts times `n`."""
STOP_STRINGS = 64
STOP_CHARACTERS = 1024
STOP_TOKENS = 1024
TOOLS = 512
GRAMMAR_BYTES = 512 << 10
"""Of a schema, a regex, a list of choices, or all the tools' schemas together."""
SCHEMA_DEPTH = 64
RID_CHARACTERS = 256


def check_count(param: str, count: int, most: int, unit: str) -> None:
    if count > most:
        raise RequestError(f"{param} has {count} {unit}; the limit is {most}", param)


def check_grammar(param: str, source: Any) -> None:
    check_depth(param, source)
    check_count(param, len(msgspec.json.encode(source)), GRAMMAR_BYTES, "bytes")


def check_depth(param: str, source: Any) -> None:
    """`source` is decoded JSON."""
    level = [source]
    depth = 0
    while level := [each for each in level if isinstance(each, dict | list)]:
        depth += 1
        if depth > SCHEMA_DEPTH:
            raise RequestError(f"{param} is nested too deeply; the limit is {SCHEMA_DEPTH} levels", param)
        level = [child for each in level for child in (each.values() if isinstance(each, dict) else each)]
