"""The format of Hermes, Qwen2.5 and Qwen3, and of any model whose chat template has no format that we read:

<tool_call>
{"name": "NAME", "arguments": {"KEY": "VALUE"}}
</tool_call>
"""

from collections.abc import Mapping
from typing import Any

from engine.text.calls.base import Tool, ToolUse, dump
from engine.text.calls.json_call import call_object_rule, read_call_objects
from engine.text.calls.tagged import TaggedForm
from engine.text.deltas import Sink
from engine.text.lark import Lark
from engine.text.reader import Parsing, Reader


class Hermes(TaggedForm):
    names = ("hermes", "qwen", "qwen25")
    call_open = "<tool_call>"
    call_close = "</tool_call>"
    markers = (call_open, call_close)
    separator = "\n"
    bare_opening = '{"name"'
    bare_is_content = True

    def recognises(self, template: str) -> bool:
        return self.call_open in template

    def read_call(self, reader: Reader, sink: Sink, use: ToolUse) -> Parsing[bool]:
        return read_call_objects(reader, sink, use, self.markers)

    def write_call(self, name: str, arguments: Mapping[str, Any]) -> str:
        return f"\n{dump({'name': name, 'arguments': arguments})}\n"

    def call_rule(self, lark: Lark, tool: Tool, use: ToolUse) -> str:
        return call_object_rule(lark, tool, "arguments", before="\n", after="}\n")
