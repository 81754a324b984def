"""MiniMax-M2's format:

<minimax:tool_call>
<invoke name="NAME">
<parameter name="KEY">VALUE</parameter>
</invoke>
</minimax:tool_call>
"""

from collections.abc import Mapping
from typing import Any

from engine.text.calls.base import LONGEST_NAME, Tool, ToolUse
from engine.text.calls.parameter_tags import ParameterForm
from engine.text.calls.values import write_value
from engine.text.lark import Lark
from engine.text.reader import Parsing, Reader


class MiniMaxM2(ParameterForm):
    names = ("minimax-m2",)
    section_open = "<minimax:tool_call>"
    section_close = "</minimax:tool_call>"
    call_open = "<invoke name="
    call_close = "</invoke>"
    key_open = "<parameter name="
    value_close = "</parameter>"
    markers = (section_open, section_close, call_open, call_close, key_open, value_close)
    bare_opening = call_open
    separator = "\n"
    section_margin = "\n"
    forbidden_in_keys = "<>\n\"'"

    def recognises(self, template: str) -> bool:
        return self.section_open in template

    def read_name(self, reader: Reader) -> Parsing[str]:
        return self.read_key(reader)

    def read_key(self, reader: Reader) -> Parsing[str]:
        key = yield from reader.span_until("<>\n", LONGEST_NAME)
        return key.strip().strip("\"'") if (yield from reader.take(">")) else ""

    def write_call(self, name: str, arguments: Mapping[str, Any]) -> str:
        parameters = [f'<parameter name="{key}">{write_value(value)}</parameter>\n' for key, value in arguments.items()]
        return f'"{name}">\n{"".join(parameters)}'

    def key_rule(self, lark: Lark, key: str) -> str:
        named = lark.text(f'"{key}">')
        return f'"\\n" {lark.marker(self.key_open)} {named}'

    def call_rule(self, lark: Lark, tool: Tool, use: ToolUse) -> str:
        header = lark.text(f'"{tool.name}">')
        return f'{header} {self.parameters_rule(lark, tool, use)} "\\n"'
