"""Qwen's XML form, in which only the tool's schema says whether `7` is a number or a string:

<function=NAME>
<parameter=KEY>
VALUE
</parameter>
</function>
"""

import json
from collections.abc import Mapping
from typing import Any

import msgspec

from engine.errors import RequestError
from engine.text.calls.base import Sink, TaggedForm, Tool
from engine.text.lark import Lark
from engine.text.reader import Parsing, Reader

_END = "</parameter>"
_DEFINITIONS = ("$defs", "definitions")
_ANNOTATIONS = {"title", "description", "default", "examples", "$schema", "$comment"}
_OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties", *_DEFINITIONS, *_ANNOTATIONS}
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_TYPE_BY_OPENING = {'"': "string", "{": "object", "[": "array", "t": "boolean", "f": "boolean", "n": "null"}


class QwenXml(TaggedForm):
    names = ("qwen3_coder", "qwen3_xml")

    def recognises(self, template: str) -> bool:
        return "<function=" in template and "<parameter=" in template

    def read_call(self, reader: Reader, sink: Sink, tools: Mapping[str, Tool]) -> Parsing[bool]:
        name = yield from _read_tag(reader, "<function=")
        if name is None or name not in tools:
            return False
        sink.call(name)
        sink.arguments("{")
        properties, separator = _properties(tools[name]), ""
        while (key := (yield from _read_tag(reader, "<parameter="))) is not None:
            sink.arguments(f"{separator}{_quote(key)}: ")
            separator = ", "
            yield from reader.take("\n")
            if not (yield from _read_value(reader, sink, properties.get(key))):
                return True  # cut short, which the unclosed JSON shows
        if (yield from reader.take("</function>")) or (yield from reader.take("</tool_call>")):
            sink.arguments("}")
        return True

    def call_rule(self, lark: Lark, tool: Tool) -> str:
        schema, properties = tool.parameters, _properties(tool)
        required = schema.get("required", [])
        if not isinstance(required, list) or not all(isinstance(key, str) for key in required):
            raise RequestError(f"`required` in the parameters of {tool.name} must be a list of names", "tools")
        if tool.strict and (others := sorted(set(schema) - _OBJECT_KEYWORDS)):
            raise RequestError(
                f"this model writes parameters one by one, so {others[0]!r:.40} cannot be enforced on {tool.name}",
                "tools",
            )
        definitions = {key: schema[key] for key in _DEFINITIONS if key in schema}
        parts = [lark.text(f"\n<function={tool.name}>\n")]
        for key in dict.fromkeys([*properties, *required]):
            if ">" in key:
                raise RequestError(f"this model cannot write the parameter name {key!r:.40}, which holds >", "tools")
            value = _value_rule(lark, properties.get(key, True), definitions, tool.strict)
            parameter = lark.text(f"<parameter={key}>\n") + f' {value} "\\n"'
            parts.append(parameter if key in required else f"({parameter})?")
        return " ".join([*parts, lark.text("</function>\n")])


def _value_rule(lark: Lark, schema: Any, definitions: dict[str, Any], strict: bool) -> str:
    end = f'"\\n" {lark.marker(_END)}'
    if not _is_bare_string(schema):
        whole = schema if isinstance(schema, dict) else {"allOf": [schema]}
        return f"{lark.json(definitions | whole, strict)} {end}"
    if "enum" in schema:
        # One piece with the line break, so that no option is the start of another.
        return lark.one_of(lark.text(each + "\n") for each in schema["enum"]) + " " + lark.marker(_END)
    return lark.through(_END)


def _properties(tool: Tool) -> dict[str, Any]:
    properties = tool.parameters.get("properties")
    return properties if isinstance(properties, dict) else {}


def _is_bare_string(schema: Any) -> bool:
    """A string under any other rule, such as a pattern, can be enforced only in its JSON form."""
    if not isinstance(schema, dict) or schema.get("type") != "string" or set(schema) - _ANNOTATIONS - {"type", "enum"}:
        return False
    options = schema.get("enum", [""])
    return isinstance(options, list) and bool(options) and all(isinstance(each, str) for each in options)


def _read_tag(reader: Reader, opening: str) -> Parsing[str | None]:
    pieces: list[str] = []
    if (yield from reader.take_after_space(opening)) and (yield from reader.until(">", pieces.append)):
        return "".join(pieces)
    return None


def _read_value(reader: Reader, sink: Sink, schema: Any) -> Parsing[bool]:
    if _is_bare_string(schema):
        sink.arguments('"')
        if closed := (yield from reader.until(_END, lambda text: sink.arguments(_quote(text)[1:-1]), "\n", most=1)):
            sink.arguments('"')
    else:
        pieces: list[str] = []
        if closed := (yield from reader.until(_END, pieces.append, "\n", most=1)):
            sink.arguments(_as_json("".join(pieces), schema))
    return bool(closed)


def _as_json(text: str, schema: Any) -> str:
    """The text itself if it is JSON, unless the schema wants a string and not that type."""
    value = _PYTHON_WORDS.get(text.strip(), text.strip())
    try:
        msgspec.json.decode(value, type=msgspec.Raw)
    except (msgspec.DecodeError, RecursionError):
        return _quote(text)
    types = _types(schema)
    written = {_TYPE_BY_OPENING[value[0]]} if value[0] in _TYPE_BY_OPENING else {"number", "integer"}
    return _quote(text) if "string" in types and None not in types and written.isdisjoint(types) else value


def _types(schema: Any) -> list[Any]:
    """The types that a schema names. `None` stands for a part that names none."""
    if not isinstance(schema, dict):
        return [None]
    if isinstance(options := schema.get("anyOf", schema.get("oneOf")), list):
        return [each for option in options for each in _types(option)]
    named = schema.get("type")
    return [each if isinstance(each, str) else None for each in (named if isinstance(named, list) else [named])]


def _quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
