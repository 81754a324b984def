"""Tool definitions as Kimi's models were trained to see them. Their checkpoints do this in code, which is never run.

That code sorts every key, and from K2.5 on also gives the chat template a TypeScript declaration of the tools.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any

Schema = Mapping[str, Any]

_INDENT = "  "
_ROOT = "parameters"
"""The name of a tool's parameters, where they refer to themselves."""
_BOUNDS = {
    "string": ("maxLength", "minLength", "pattern"),
    "number": ("maximum", "minimum"),
    "integer": ("maximum", "minimum"),
    "array": ("maxItems", "minItems"),
}
_IN_UNION = {"integer": "number", "object": "{}", "array": "Array<any>"}


def prepare_tools(tools: Sequence[Schema]) -> tuple[list[Schema], dict[str, str]]:
    """The tools, and the template's variable for their declaration. Without it, the template shows their JSON."""
    ordered = json.loads(json.dumps(tools, sort_keys=True))
    try:
        functions = "\n".join(_Function(tool["function"]).declare() for tool in ordered)
    except (KeyError, TypeError, AttributeError, RecursionError):  # a schema that the declarations cannot express
        return ordered, {}
    return ordered, {"tools_ts_str": f"# Tools\n\n## functions\nnamespace functions {{\n{functions}\n}}\n"}


def _comment(text: str, indent: str = "") -> str:
    return "".join(f"{indent}// {line}\n" if line else "\n" for line in text.split("\n")) if text else ""


def _notes(schema: Schema | bool, indent: str) -> str:
    """The comments above a value: its description, and its bounds."""
    if isinstance(schema, bool):
        return ""
    kind = None if schema.keys() & {"$ref", "anyOf", "enum"} else schema.get("type")
    keys = _BOUNDS.get(kind, ()) if isinstance(kind, str) else ()
    bounds = ", ".join(f"{key}: {schema[key]}" for key in keys if key in schema)
    return _comment(schema.get("description", ""), indent) + (f"{indent}// {bounds}\n" if bounds else "")


class _Function:
    def __init__(self, function: Schema) -> None:
        self._function = function
        self._definitions: dict[str, Schema] = {}
        self._is_recursive = False

    def declare(self) -> str:
        parameters = self._function.get("parameters") or {}
        argument = self._object(parameters, "")
        interfaces = ""
        if self._is_recursive:
            argument = _ROOT
            fields = [self._field(parameters, name, _INDENT) for name in parameters.get("properties", ())]
            interfaces = f"interface {_ROOT} {_braces(fields, '')}\n"
        for name, schema in list(self._definitions.items()):
            interfaces += f"{_comment(schema.get('description', ''))}interface {name} {self._type(schema, '')}\n"
        description = _comment(self._function.get("description") or "")
        return f"{interfaces}{description}type {self._function['name']} = (_: {argument}) => any;"

    def _type(self, schema: Schema | bool, indent: str) -> str:
        if isinstance(schema, bool) or not schema:
            return "null" if schema is False else "any"
        if "$ref" in schema:
            return self._reference(schema["$ref"])
        if "anyOf" in schema:
            return " | ".join(self._type(each, indent) for each in schema["anyOf"])
        if "enum" in schema:
            return " | ".join(f'"{each}"' if isinstance(each, str) else str(each) for each in schema["enum"])
        kind = schema["type"]
        if isinstance(kind, list):
            return " | ".join(_IN_UNION.get(each) or each for each in kind)
        if kind == "object":
            return self._object(schema, indent)
        if kind == "array":
            return self._array(schema.get("items") or True, indent)
        return "number" if kind == "integer" else f"{kind}"

    def _reference(self, target: str) -> str:
        if target == "#":
            self._is_recursive = True
            return _ROOT
        name = target.removeprefix("#/$defs/")
        if name not in self._definitions:
            raise KeyError(target)
        return name

    def _array(self, item: Schema | bool, indent: str) -> str:
        inner = indent + _INDENT
        if notes := _notes(item, inner):
            return f"Array<\n{notes}{inner}{self._type(item, inner)}\n{indent}>"
        return f"Array<{self._type(item, indent)}>"

    def _object(self, schema: Schema, indent: str) -> str:
        """Required fields come first."""
        self._definitions |= schema.get("$defs") or {}
        inner = indent + _INDENT
        required = set(schema.get("required", ()))
        names = sorted(schema.get("properties", ()), key=lambda name: name not in required)
        fields = [self._field(schema, name, inner) for name in names]
        if (others := schema.get("additionalProperties")) is not None:
            fields.append(f"{inner}[k: string]: {'never' if others is False else self._type(others, inner)}")
        return _braces(fields, indent)

    def _field(self, parent: Schema, name: str, indent: str) -> str:
        schema = parent["properties"][name]
        notes = _notes(schema, indent)
        default = None if isinstance(schema, bool) else schema.get("default")
        if default is not None:
            written = repr(default) if isinstance(default, int | float) else json.dumps(default, ensure_ascii=False)
            notes += f"{indent}// Default: {written}\n"
        mark = "" if name in parent.get("required", ()) else "?"
        return f"{notes}{indent}{name}{mark}: {self._type(schema, indent)}"


def _braces(fields: Sequence[str], indent: str) -> str:
    return "{\n" + ",\n".join(fields) + f"\n{indent}}}" if fields else "{}"
