"""DeepSeek-V3.2's format, DSML, in which each parameter says whether it is a string:

<｜DSML｜function_calls>
<｜DSML｜invoke name="NAME">
<｜DSML｜parameter name="KEY" string="true">VALUE</｜DSML｜parameter>
</｜DSML｜invoke>
</｜DSML｜function_calls>
"""

# ruff: noqa: RUF002  (the tags are spelt with full-width bars)

from collections.abc import Mapping
from typing import Any

from engine.text.calls.base import LONGEST_NAME, Tool, ToolUse, dump
from engine.text.calls.parameter_tags import ParameterForm
from engine.text.calls.values import write_value
from engine.text.lark import Lark
from engine.text.reader import Parsing, Reader
from engine.text.tokenizer import DSML


class Dsml(ParameterForm):
    names = ("deepseekv32", "deepseek_v32")
    section_open = f"<{DSML}function_calls>"
    section_close = f"</{DSML}function_calls>"
    call_open = f"<{DSML}invoke name="
    call_close = f"</{DSML}invoke>"
    key_open = f"<{DSML}parameter name="
    value_close = f"</{DSML}parameter>"
    markers = (section_open, section_close, call_open, call_close, key_open, value_close, DSML)
    bare_opening = call_open
    separator = "\n"
    section_margin = "\n"
    forbidden_in_keys = '<>\n"'

    def recognises(self, template: str) -> bool:
        """Templates join the tags from their parts. DeepSeek-V4's have another wrapper."""
        return DSML in template and "function_calls" in template

    def read_name(self, reader: Reader) -> Parsing[str]:
        name = yield from reader.span_until("<>\n", LONGEST_NAME)
        return name.strip().strip('"') if (yield from reader.take(">")) else ""

    def read_key(self, reader: Reader) -> Parsing[str]:
        if not (yield from reader.take('"')):
            return ""
        key = yield from reader.span_until(self.forbidden_in_keys, LONGEST_NAME)
        return key if (yield from reader.take('"')) else ""

    def read_string_flag(self, reader: Reader) -> Parsing[bool]:
        attributes = yield from reader.span_until("<>\n", LONGEST_NAME)
        yield from reader.take(">")
        return attributes.strip() == 'string="true"'

    def write_call(self, name: str, arguments: Mapping[str, Any]) -> str:
        parameters = [
            f'{self.key_open}"{key}" string="{dump(isinstance(value, str))}">{write_value(value)}{self.value_close}'
            for key, value in arguments.items()
        ]
        return f'"{name}">\n' + "\n".join(parameters) + "\n"

    def key_rule(self, lark: Lark, key: str) -> str:
        named = lark.choice(f'"{key}" string="{flag}">' for flag in ("true", "false"))
        return f'"\\n" {lark.marker(self.key_open)} {named}'

    def call_rule(self, lark: Lark, tool: Tool, use: ToolUse) -> str:
        header = lark.text(f'"{tool.name}">')
        return f'{header} {self.parameters_rule(lark, tool, use)} "\\n" "\\n"?'  # a call with none has an empty line
