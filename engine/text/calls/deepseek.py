"""DeepSeek's formats. Between the tags of a call, V3.1 writes `NAME<sep>JSON`, and V3 and R1 write:

function<sep>NAME
```json
JSON
```
"""

# ruff: noqa: RUF001  (the tags are spelt with full-width bars)

from collections.abc import Mapping
from typing import Any

from engine.text.calls.base import LONGEST_NAME, Tool, ToolUse, dump
from engine.text.calls.json_call import read_arguments
from engine.text.calls.tagged import TaggedForm
from engine.text.deltas import Sink
from engine.text.lark import Lark
from engine.text.reader import Parsing, Reader

_SEPARATOR = "<｜tool▁sep｜>"


class DeepSeekV31(TaggedForm):
    names = ("deepseekv31", "deepseek_v31")
    section_open = "<｜tool▁calls▁begin｜>"
    section_close = "<｜tool▁calls▁end｜>"
    call_open = "<｜tool▁call▁begin｜>"
    call_close = "<｜tool▁call▁end｜>"
    markers = (section_open, section_close, call_open, call_close, _SEPARATOR)
    bare_opening = call_open

    def recognises(self, template: str) -> bool:
        return self.call_open in template

    def read_call(self, reader: Reader, sink: Sink, use: ToolUse) -> Parsing[bool]:
        """Reads both formats, since V3.1 sometimes falls back on its predecessor's."""
        name = yield from reader.span_until("<", LONGEST_NAME)
        if not (yield from reader.take(_SEPARATOR)):
            return False
        if name.strip() == "function":
            name = (yield from reader.span_until("\n{<", LONGEST_NAME)) or name
        tool = use.find(name)
        if tool is None:
            return False
        sink.call(tool.name)
        fenced = yield from reader.take_after_space("```json", "```")
        yield from read_arguments(reader, sink, (*self.markers, "```") if fenced else self.markers)
        yield from reader.take_after_space("```")
        return True

    def write_call(self, name: str, arguments: Mapping[str, Any]) -> str:
        return f"{name}{_SEPARATOR}{dump(arguments)}"

    def call_rule(self, lark: Lark, tool: Tool, use: ToolUse) -> str:
        return f"{lark.text(tool.name)} {lark.marker(_SEPARATOR)} {lark.json(tool.parameters, tool.strict)}"


class DeepSeekV3(DeepSeekV31):
    names = ("deepseekv3", "deepseek_v3")
    separator = "\n"

    def recognises(self, template: str) -> bool:
        return self.call_open in template and "```json" in template

    def write_call(self, name: str, arguments: Mapping[str, Any]) -> str:
        return f"function{_SEPARATOR}{name}\n```json\n{dump(arguments)}\n```"

    def call_rule(self, lark: Lark, tool: Tool, use: ToolUse) -> str:
        opening = lark.text(f"{tool.name}\n```json\n")
        return f'"function" {lark.marker(_SEPARATOR)} {opening} {lark.json(tool.parameters, tool.strict)} "\\n```"'
