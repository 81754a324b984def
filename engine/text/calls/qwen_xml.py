"""The format of Qwen3-Coder, Qwen3.5 and Nemotron 3:

<tool_call>
<function=NAME>
<parameter=KEY>
VALUE
</parameter>
</function>
</tool_call>
"""

from collections.abc import Mapping
from typing import Any

from engine.text.calls.base import LONGEST_NAME, Tool, ToolUse
from engine.text.calls.parameter_tags import ParameterForm
from engine.text.calls.values import write_value
from engine.text.lark import Lark
from engine.text.reader import Parsing, Reader


class QwenXml(ParameterForm):
    names = ("qwen3_coder", "qwen3_xml")
    call_open = "<tool_call>"
    call_close = "</tool_call>"
    bare_opening = "<function="
    body_close = "</function>"
    key_open = "<parameter="
    value_close = "</parameter>"
    markers = (call_open, call_close, bare_opening, body_close, key_open, value_close)
    separator = "\n"
    margin = "\n"
    forbidden_in_keys = "<>\n\"'"

    def recognises(self, template: str) -> bool:
        return self.bare_opening in template and self.key_open in template

    def read_name(self, reader: Reader) -> Parsing[str]:
        if not (yield from reader.take_after_space(self.bare_opening)):
            return ""
        return (yield from self.read_key(reader))

    def read_key(self, reader: Reader) -> Parsing[str]:
        key = yield from reader.span_until("<>\n", LONGEST_NAME)
        # A model that forgets the `>` still ends the line.
        if (yield from reader.take(">")) or (yield from reader.at("\n")):
            return key.strip().strip("\"'")
        return ""

    def write_call(self, name: str, arguments: Mapping[str, Any]) -> str:
        parameters = [f"<parameter={key}>\n{write_value(value)}\n</parameter>\n" for key, value in arguments.items()]
        return f"\n<function={name}>\n{''.join(parameters)}</function>\n"

    def key_rule(self, lark: Lark, key: str) -> str:
        named = lark.text(f"{key}>\n")
        return f"{lark.marker(self.key_open)} {named}"

    def call_rule(self, lark: Lark, tool: Tool, use: ToolUse) -> str:
        return f'"\\n" {lark.marker(self.bare_opening)} {self.bare_call_rule(lark, tool, use)}'

    def bare_call_rule(self, lark: Lark, tool: Tool, use: ToolUse) -> str:
        header = lark.text(f"{tool.name}>\n")
        return f'{header} {self.parameters_rule(lark, tool, use)} {lark.marker(self.body_close)} "\\n"'
