"""Mistral's format. Models up to tokenizer version 7 write the first line, and later ones the second:

[TOOL_CALLS][{"name": "NAME", "arguments": {"KEY": "VALUE"}, "id": "ID"}]
[TOOL_CALLS]NAME[ARGS]{"KEY": "VALUE"}

Version 11 puts `[CALL_ID]ID` after the name.
"""

import re
from collections.abc import Mapping
from hashlib import blake2b
from typing import Any

from engine.text.calls.base import LONGEST_NAME, Tool, ToolUse, dump
from engine.text.calls.json_call import call_object_rule, read_arguments, read_call_objects
from engine.text.calls.tagged import TaggedForm
from engine.text.deltas import Sink
from engine.text.lark import Lark
from engine.text.reader import SPACE, Parsing, Reader

_ID = "[A-Za-z0-9]{9}"
"""Mistral's templates refuse any other id."""


class Mistral(TaggedForm):
    names = ("mistral",)
    call_open = "[TOOL_CALLS]"
    markers = (call_open, "[CALL_ID]", "[ARGS]")

    def recognises(self, template: str) -> bool:
        return self.call_open in template

    def read_call(self, reader: Reader, sink: Sink, use: ToolUse) -> Parsing[bool]:
        yield from reader.span(SPACE)
        if (yield from reader.at("[", "{")):
            return (yield from read_call_objects(reader, sink, use, (self.call_open,)))
        tool = use.find((yield from reader.span_until("[{\n", LONGEST_NAME)))
        if tool is None:
            return False
        if (yield from reader.take("[CALL_ID]")):
            yield from reader.span_until("[{", LONGEST_NAME)
        if not (yield from reader.take("[ARGS]")) and not (yield from reader.at("{")):
            return False
        sink.call(tool.name)
        yield from read_arguments(reader, sink, (self.call_open,))
        return True

    def write_call(self, name: str, arguments: Mapping[str, Any]) -> str:
        return f"{name}[ARGS]{dump(arguments)}"

    def call_rule(self, lark: Lark, tool: Tool, use: ToolUse) -> str:
        call_id = f"({lark.marker('[CALL_ID]')} {lark.regex(_ID)})?"
        return f"{lark.text(tool.name)} {call_id} {lark.marker('[ARGS]')} {lark.json(tool.parameters, tool.strict)}"

    def rule(self, lark: Lark, use: ToolUse, with_text: bool) -> str:
        """Both spellings are allowed, and the model picks the one that it knows."""
        objects = [call_object_rule(lark, tool, "arguments", after="") for tool in use.tools.values()]
        ending = lark.regex(f'(, "id": "{_ID}")?\\}}')
        call = f"{lark.one_of(objects)} {ending}"
        more = f'(", " {call})*' if use.parallel else ""
        named = lark.one_of(self.call_rule(lark, tool, use) for tool in use.tools.values())
        more_named = f"({lark.marker(self.call_open)} {named})*" if use.parallel else ""
        calls = lark.one_of([f'(" [" | "[") {call} {more} "]"', f"{named} {more_named}"])
        if with_text:
            return lark.one_of([lark.without(self.opening), f"{lark.through(self.opening)} {calls}"])
        return f"{lark.marker(self.opening)} {calls}"

    def call_id(self, given: str, name: str, index: int) -> str:
        if re.fullmatch(_ID, given):
            return given
        return blake2b(f"{index} {given!a}".encode()).hexdigest()[:9]
