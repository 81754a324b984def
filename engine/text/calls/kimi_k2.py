"""Kimi K2's format, in which a call's id holds the tool's name and the call's number in the conversation:

<|tool_call_begin|>functions.NAME:INDEX<|tool_call_argument_begin|>JSON<|tool_call_end|>
"""

import re
from collections.abc import Mapping
from typing import Any

from engine.text.calls.base import LONGEST_NAME, Tool, ToolUse, dump
from engine.text.calls.json_call import read_arguments
from engine.text.calls.tagged import TaggedForm
from engine.text.deltas import Sink
from engine.text.lark import Lark
from engine.text.reader import Parsing, Reader

_ARGUMENTS = "<|tool_call_argument_begin|>"
_INDEX = re.compile(r":[0-9]+\s*$")


class KimiK2(TaggedForm):
    names = ("kimi_k2",)
    section_open = "<|tool_calls_section_begin|>"
    section_close = "<|tool_calls_section_end|>"
    call_open = "<|tool_call_begin|>"
    call_close = "<|tool_call_end|>"
    markers = (section_open, section_close, call_open, call_close, _ARGUMENTS)
    bare_opening = call_open

    def recognises(self, template: str) -> bool:
        return self.section_open in template

    def read_call(self, reader: Reader, sink: Sink, use: ToolUse) -> Parsing[bool]:
        call_id = yield from reader.span_until("<", LONGEST_NAME)
        tool = use.find(_INDEX.sub("", call_id))
        if tool is None or not (yield from reader.take(_ARGUMENTS)):
            return False
        sink.call(tool.name)
        yield from read_arguments(reader, sink, self.markers)
        return True

    def write_call(self, name: str, arguments: Mapping[str, Any]) -> str:
        return f"{self.call_id('', name, 0)}{_ARGUMENTS}{dump(arguments)}"

    def call_rule(self, lark: Lark, tool: Tool, use: ToolUse) -> str:
        call_id = f"{lark.text(f'functions.{tool.name}:')} {lark.regex('[0-9]{1,6}')}"
        return f"{call_id} {lark.marker(_ARGUMENTS)} {lark.json(tool.parameters, tool.strict)}"

    def call_id(self, given: str, name: str, index: int) -> str:
        # The model copies the style of earlier ids, so with any other it would stop naming the tool.
        return f"functions.{name}:{index}"
