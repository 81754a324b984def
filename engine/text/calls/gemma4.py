"""Gemma 4's format. Keys are bare, and strings lie unescaped between two `<|"|>` tokens:

<|tool_call>call:NAME{KEY:<|"|>VALUE<|"|>,OTHER:7}<tool_call|>
"""

from collections.abc import Mapping
from typing import Any

from engine.text.calls.base import LONGEST_NAME, Tool, ToolUse, dump
from engine.text.calls.json_call import read_arguments
from engine.text.calls.tagged import TaggedForm
from engine.text.calls.values import NULL_WORDS, is_unquoted, json_rule, parameter_rules
from engine.text.deltas import Sink
from engine.text.lark import Lark
from engine.text.reader import Parsing, Reader

_QUOTE = '<|"|>'


class Gemma4(TaggedForm):
    names = ("gemma4",)
    call_open = "<|tool_call>"
    call_close = "<tool_call|>"
    markers = (call_open, call_close, _QUOTE)

    def recognises(self, template: str) -> bool:
        return self.call_open in template

    def read_call(self, reader: Reader, sink: Sink, use: ToolUse) -> Parsing[bool]:
        yield from reader.take_after_space("call:")
        tool = use.find((yield from reader.span_until("{<\n", LONGEST_NAME)))
        if tool is None or not (yield from reader.at("{", self.call_close)):
            return False
        sink.call(tool.name)
        yield from read_arguments(reader, sink, (self.call_open, self.call_close), _QUOTE)
        return True

    def write_call(self, name: str, arguments: Mapping[str, Any]) -> str:
        return f"call:{name}{_write(arguments)}"

    def call_rule(self, lark: Lark, tool: Tool, use: ToolUse) -> str:
        def rule(key: str) -> str:
            return f"{lark.text(key + ':')} {_value_rule(lark, tool, key)}"

        required, optional = parameter_rules(tool, ":,{}[]()<\"'/\n", rule)
        parameters = lark.any_order(required, optional, separator='","')
        return f'{lark.text(f"call:{tool.name}{{")} {parameters} "}}"'


def _value_rule(lark: Lark, tool: Tool, key: str) -> str:
    """Whatever is more than a plain string is enforced as JSON, which the parser reads as well."""
    value = tool.schema.value(key)
    if not is_unquoted(value):
        return json_rule(lark, tool, key)
    quote = lark.marker(_QUOTE)
    if "string" in value.open_types:
        text = f"{quote} {lark.through(_QUOTE)}"
    else:
        text = f"{quote} {lark.one_of(lark.text(each) for each in value.options if each is not None)} {quote}"
    return lark.one_of([text, *map(lark.text, NULL_WORDS if "null" in value.types else ())])


def _write(value: Any) -> str:
    if isinstance(value, str):
        return f"{_QUOTE}{value}{_QUOTE}"
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{key}:{_write(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_write, value)) + "]"
    return dump(value)
