"""Calls written as a JSON object with a name and arguments: Hermes and Qwen's in tags, and Llama 3's bare."""

import json
from collections.abc import Mapping

import msgspec

from engine.text.calls.base import OPEN_CALL, CallForm, Sink, TaggedForm, Tool, ToolUse
from engine.text.lark import Lark
from engine.text.reader import SPACE, Parsing, Reader

_ARGUMENT_KEYS = ("arguments", "parameters")
_IDLE_KEYS = ("type", "id")


class Hermes(TaggedForm):
    names = ("hermes", "qwen", "qwen25")

    def recognises(self, template: str) -> bool:
        return OPEN_CALL in template and "<arg_key>" not in template

    def read_call(self, reader: Reader, sink: Sink, tools: Mapping[str, Tool]) -> Parsing[bool]:
        return _read_object(reader, sink, tools)

    def call_rule(self, lark: Lark, tool: Tool) -> str:
        return _object_rule(lark, tool, "arguments", margin="\n")


class Llama3(CallForm):
    """Calls open the reply. The `<|python_tag|>` that may come first is a special token, and so has no text."""

    names = ("llama3", "llama3_json")

    def recognises(self, template: str) -> bool:
        return "ipython" in template and '"parameters"' in template

    def read(self, reader: Reader, sink: Sink, tools: Mapping[str, Tool]) -> Parsing[None]:
        reader.mark()
        while (yield from _read_object(reader, sink, tools)):
            yield from reader.skip(SPACE + ";,")
            reader.mark()
        reader.rewind()
        yield from reader.rest(sink.content)

    def rule(self, lark: Lark, use: ToolUse, with_text: bool) -> str:
        call = lark.one_of(_object_rule(lark, tool, "parameters") for tool in use.tools.values())
        calls = f'{call} ("; " {call})*' if use.parallel else call
        return lark.one_of([calls, lark.regex(r"[^{\s](?s:.*)")]) if with_text else calls


def _object_rule(lark: Lark, tool: Tool, key: str, margin: str = "") -> str:
    opening = f'{margin}{{"name": {json.dumps(tool.name)}, "{key}": '
    return f"{lark.text(opening)} {lark.json(tool.parameters, tool.strict)} {lark.text('}' + margin)}"


def _read_object(reader: Reader, sink: Sink, tools: Mapping[str, Tool]) -> Parsing[bool]:
    """Arguments are streamed if they follow the name, as they nearly always do."""
    name, held, streamed = None, "{}", False
    more = yield from reader.take_after_space("{")
    while more:
        key = yield from _read_string(reader)
        if key is None or not (yield from reader.take_after_space(":")):
            return streamed
        yield from reader.skip()
        if streamed or key in _IDLE_KEYS:
            yield from _read_value(reader)
        elif key == "name":
            if (name := (yield from _read_string(reader))) not in tools:
                return False
        elif key not in _ARGUMENT_KEYS:
            return False
        elif name is not None and (yield from reader.peek()) == "{":
            sink.call(name)
            streamed = True
            yield from reader.json_value(sink.arguments)
        else:
            held = yield from _read_value(reader)
        more = yield from reader.take_after_space(",")
    closed = yield from reader.take("}")
    if streamed or not closed or name is None:
        return streamed
    sink.call(name)
    # Some models write the arguments as OpenAI sends them: JSON inside a string.
    sink.arguments(held if held.startswith("{") else _unquote(held) or "{}")
    return True


def _read_value(reader: Reader) -> Parsing[str]:
    pieces: list[str] = []
    yield from reader.json_value(pieces.append)
    return "".join(pieces)


def _read_string(reader: Reader) -> Parsing[str | None]:
    yield from reader.skip()
    return _unquote((yield from _read_value(reader))) if (yield from reader.peek()) == '"' else None


def _unquote(text: str) -> str | None:
    try:
        return msgspec.json.decode(text, type=str)
    except msgspec.DecodeError:
        return None
