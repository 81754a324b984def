"""Calls whose arguments are a JSON object, and calls that are themselves one: `{"name": ..., "arguments": ...}`."""

import json

from engine.text.calls.base import LONGEST_NAME, Tool, ToolUse, dump
from engine.text.calls.loose_json import read_json, repair
from engine.text.deltas import Sink
from engine.text.lark import Lark
from engine.text.reader import SPACE, Parsing, Reader, discard

_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
_IGNORED_KEYS = ("type", "id")


def read_arguments(reader: Reader, sink: Sink, tags: tuple[str, ...], raw_quote: str = "") -> Parsing[None]:
    """Stream the arguments of a call whose name has been emitted. One of `tags` follows them."""
    yield from reader.span(SPACE)
    if (yield from reader.peek()) == "{":
        yield from read_json(reader, sink.arguments, tags, raw_quote)
        yield from reader.span(SPACE + "}")
        return
    written = yield from _read_value(reader, tags)
    if written is not None:
        sink.arguments(_as_object(written))


def read_call_objects(reader: Reader, sink: Sink, use: ToolUse, tags: tuple[str, ...]) -> Parsing[bool]:
    """Read calls up to the first thing that is no call. They may be in a list, or in a Markdown code fence."""
    fenced = yield from reader.take_after_space("```json", "```")
    listed = yield from reader.take_after_space("[")
    tags = (*tags, "```") if fenced else tags
    found = False
    end = reader.position
    while (yield from _read_call_object(reader, sink, use, tags)):
        found = True
        yield from reader.span(SPACE + "},;")
        end = reader.position
    reader.seek(end)
    if listed:
        yield from reader.take_after_space("]")
    if fenced:
        yield from reader.take_after_space("```")
    return found


def call_object_rule(lark: Lark, tool: Tool, arguments_key: str, before: str = "", after: str = "}") -> str:
    opening = lark.text(f'{before}{{"name": {dump(tool.name)}, "{arguments_key}": ')
    closing = lark.text(after) if after else ""
    return f"{opening} {lark.json(tool.parameters, tool.strict)} {closing}"


def _read_call_object(reader: Reader, sink: Sink, use: ToolUse, tags: tuple[str, ...]) -> Parsing[bool]:
    """Arguments are streamed if they follow the name, as they nearly always do. Otherwise they are held."""
    if not (yield from reader.take_after_space("{")):
        return False
    tool = None
    held: str | None = "{}"
    while key := (yield from _read_key(reader)):
        is_object = (yield from reader.peek()) == "{"
        if key == "function" and is_object:  # the call is wrapped, as in OpenAI's messages
            continue
        if key in ("name", "function"):
            tool = use.find((yield from _read_quoted(reader)))
            if tool is None:
                return False
        elif key in _IGNORED_KEYS:
            yield from read_json(reader, discard, tags)
        elif key not in _ARGUMENT_KEYS:
            return False
        elif tool is not None and is_object:
            sink.call(tool.name)
            yield from read_json(reader, sink.arguments, tags)
            while (yield from _read_key(reader)):
                yield from read_json(reader, discard, tags)
            return True
        else:
            held = yield from _read_value(reader, tags)
    yield from reader.span(SPACE + ",")
    closed = yield from reader.at("}", *tags)
    if tool is None or held is None or not closed:
        return False
    sink.call(tool.name)
    sink.arguments(_as_object(held))
    return True


def _read_key(reader: Reader) -> Parsing[str]:
    """Read the next key with the punctuation around it. If there is none, read nothing and return ""."""
    start = reader.position
    yield from reader.span(SPACE + "{,")
    key = (yield from _read_quoted(reader)) or (yield from reader.take("name", *_ARGUMENT_KEYS))
    if key and (yield from reader.take_after_space(":")):
        yield from reader.span(SPACE)
        return key
    reader.seek(start)
    return ""


def _read_quoted(reader: Reader) -> Parsing[str]:
    quote = yield from reader.take('"', "'")
    if not quote:
        return ""
    text = yield from reader.span_until(quote + "\n", LONGEST_NAME)
    return text.replace("\\/", "/") if (yield from reader.take(quote)) else ""


def _read_value(reader: Reader, tags: tuple[str, ...]) -> Parsing[str | None]:
    """One value as valid JSON, or `None` if the text was cut short."""
    pieces: list[str] = []
    whole = yield from read_json(reader, pieces.append, tags)
    return "".join(pieces) if whole else None


def _as_object(written: str) -> str:
    """Some models write the arguments as OpenAI sends them, inside a string, and some write `null` for none."""
    if written.startswith('"'):
        # An escape may name half of a surrogate pair, which could not be sent.
        written = repair(json.loads(written).encode(errors="replace").decode()) or ""
    return written if written.startswith("{") else "{}"
