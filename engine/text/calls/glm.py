"""The format of GLM-4.5 and later. Up to GLM-4.6, a line break follows the name and each closing tag.

<tool_call>NAME<arg_key>KEY</arg_key><arg_value>VALUE</arg_value></tool_call>
"""

from collections.abc import Mapping
from typing import Any

from engine.text.calls.base import LONGEST_NAME, Tool, ToolUse
from engine.text.calls.parameter_tags import ParameterForm
from engine.text.calls.values import write_value
from engine.text.lark import Lark
from engine.text.reader import Parsing, Reader

_KEY_CLOSE = "</arg_key>"
_VALUE_OPEN = "<arg_value>"


class Glm(ParameterForm):
    names = ("glm", "glm45", "glm47")
    call_open = "<tool_call>"
    call_close = "</tool_call>"
    key_open = "<arg_key>"
    value_close = "</arg_value>"
    markers = (call_open, call_close, key_open, _KEY_CLOSE, _VALUE_OPEN, value_close)
    separator = "\n"
    forbidden_in_keys = "<\n"

    def recognises(self, template: str) -> bool:
        return self.call_open in template and self.key_open in template

    def read_name(self, reader: Reader) -> Parsing[str]:
        name = yield from reader.span_until("<", LONGEST_NAME)
        is_whole = (yield from reader.at(self.key_open, self.call_close)) or name.endswith("\n")
        return name.strip() if is_whole else ""

    def read_key(self, reader: Reader) -> Parsing[str]:
        key = yield from reader.span_until("<", LONGEST_NAME)
        # A model may forget either of the two tags.
        closed = yield from reader.take(_KEY_CLOSE)
        opened = yield from reader.take_after_space(_VALUE_OPEN)
        return key.strip() if closed or opened else ""

    def write_call(self, name: str, arguments: Mapping[str, Any]) -> str:
        return name + "".join(
            f"<arg_key>{key}</arg_key><arg_value>{write_value(value)}</arg_value>" for key, value in arguments.items()
        )

    def key_rule(self, lark: Lark, key: str) -> str:
        named = f"{lark.marker(self.key_open)} {lark.text(key)} {lark.marker(_KEY_CLOSE)}"
        return f'"\\n"? {named} "\\n"? {lark.marker(_VALUE_OPEN)}'

    def call_rule(self, lark: Lark, tool: Tool, use: ToolUse) -> str:
        return f'{lark.text(tool.name)} {self.parameters_rule(lark, tool, use)} "\\n"?'
