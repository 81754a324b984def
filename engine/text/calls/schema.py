"""What a tool's JSON schema says about each parameter, for formats that write `7` and "7" alike.

Pydantic, Zod and MCP servers often state a type indirectly: through `$ref`, `anyOf`, `oneOf`, `allOf`, a list of
types, `nullable`, `enum` or `const`.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeGuard
from urllib.parse import unquote

DEFINITIONS = ("$defs", "definitions")
ANNOTATIONS = frozenset(
    {"title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly", "$schema", "$comment"}
)

_TYPES = ("string", "number", "boolean", "null", "array", "object")
_OTHER_NAMES = {"integer": "number", "int": "number", "float": "number", "str": "string", "bool": "boolean"}
_OTHER_NAMES |= {"list": "array", "tuple": "array", "dict": "object"}
_IMPLIED_TYPES = {
    "string": ("pattern", "format", "minLength", "maxLength"),
    "number": ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    "array": ("items", "prefixItems"),
    "object": ("properties", "additionalProperties"),
}
_INDEX = re.compile("[0-9]{1,9}")
_OWN_TYPE = frozenset({"type", "enum", "const"})
_ROOT = "outrider-tool-parameters"
"""The definition under which a parameter's schema finds the rest of the tool's."""


@dataclass
class Value:
    """What one parameter may hold."""

    types: set[str] = field(default_factory=set)
    """JSON's types. Integers count as "number"."""
    open_types: set[str] = field(default_factory=set)
    """Those of `types` that are not limited to `options`."""
    options: list[Any] = field(default_factory=list)
    """From `enum` and `const`."""
    plain: bool = True
    """Whether the above is all that the schema asks for: it has no pattern, bounds, items and so on."""

    @property
    def is_text(self) -> bool:
        """Whether it is a string, or else null."""
        return self.types - {"null"} == {"string"}


class Parameters:
    def __init__(self, schema: Mapping[str, Any]) -> None:
        self._root = schema
        self._values: dict[str | None, Value] = {}
        self.properties: dict[str, list[Any]] = {}
        """Each parameter's schemas: several if the tool takes a union of objects."""
        self._others: list[Any] = []
        for part, _ in self._walk([schema], stop_at_types=False):
            if not isinstance(part, Mapping):
                continue
            if isinstance(properties := part.get("properties"), Mapping):
                for key, each in properties.items():
                    self.properties.setdefault(key, []).append(each)
            if isinstance(patterns := part.get("patternProperties"), Mapping):
                self._others += patterns.values()
            if isinstance(additional := part.get("additionalProperties"), Mapping):
                self._others.append(additional)

    @property
    def top(self) -> Mapping[str, Any]:
        """The object's own schema. Pydantic puts that of a recursive model behind a reference."""
        target = self._resolve(self._root.get("$ref"))
        beside = set(self._root) - ANNOTATIONS - {"$ref", "type", *DEFINITIONS}
        return target if isinstance(target, Mapping) and not beside else self._root

    def value(self, key: str) -> Value:
        known = key if key in self.properties else None
        if known not in self._values:
            self._values[known] = self._describe(self._schemas(key))
        return self._values[known]

    def standalone(self, key: str) -> dict[str, Any]:
        """A parameter's schema, together with whatever it refers to."""
        schemas = self._schemas(key)
        is_single = len(schemas) == 1 and isinstance(schemas[0], Mapping)
        references: list[str] = []
        schema = _redirect(schemas[0] if is_single else {"anyOf": schemas}, references)
        if not references:
            return schema
        definitions = {
            name: _redirect(self._root[name], references)
            for name in DEFINITIONS
            if isinstance(self._root.get(name), Mapping)
        }
        if not all(map(_is_definition, references)):
            rest = {name: each for name, each in self._root.items() if name not in DEFINITIONS}
            definitions.setdefault("$defs", {})[_ROOT] = _redirect(rest, references)
        return definitions | schema

    def _schemas(self, key: str) -> list[Any]:
        return self.properties.get(key) or self._others or [True]

    def _describe(self, schemas: list[Any]) -> Value:
        value = Value()
        for part, in_all_of in self._walk(schemas, stop_at_types=True):
            if part is False or part == {"not": {}}:  # Zod's way of writing `undefined`
                continue
            schema = part if isinstance(part, Mapping) else {}
            has_children = bool(self._children(schema))
            keywords = set(schema) - ANNOTATIONS - {"nullable"}
            if has_children:
                value.plain &= keywords in ({"$ref"}, {"anyOf"}) or (
                    keywords == {"allOf"} and len(schema["allOf"]) == 1
                )
            else:
                value.plain &= keywords <= _OWN_TYPE

            types = _named_types(schema.get("type"))
            options = [schema["const"]] if "const" in schema else schema.get("enum")
            if isinstance(options, list) and options:
                options = [each for each in options if not types or type_of(each) in types]
                value.options += options
                value.types.update(map(type_of, options))
            elif types or not has_children:
                implied = {name for name, words in _IMPLIED_TYPES.items() if not keywords.isdisjoint(words)}
                value.open_types.update(types or implied or (() if in_all_of else _TYPES))
            if schema.get("nullable") is True:
                value.open_types.add("null")
        if not value.types and not value.open_types:
            value.open_types.update(_TYPES)
        value.types |= value.open_types
        return value

    def _walk(self, schemas: list[Any], stop_at_types: bool) -> Iterator[tuple[Any, bool]]:
        """The schemas and their alternatives, once each, and whether each is a member of an `allOf`."""
        pending = [(each, False) for each in reversed(schemas)]
        seen = set()
        while pending:
            part, in_all_of = pending.pop()
            if id(part) in seen:
                continue
            seen.add(id(part))
            yield part, in_all_of
            if isinstance(part, Mapping) and not (stop_at_types and _OWN_TYPE.intersection(part)):
                pending += reversed(self._children(part))

    def _children(self, schema: Mapping[str, Any]) -> list[tuple[Any, bool]]:
        children = []
        if (target := self._resolve(schema.get("$ref"))) is not None:
            children.append((target, False))
        for keyword in ("anyOf", "oneOf", "allOf"):
            if isinstance(members := schema.get(keyword), list):
                children += [(each, keyword == "allOf") for each in members]
        return children

    def _resolve(self, reference: Any) -> Any:
        """The target of a JSON pointer into this schema, or `None`."""
        if not _is_pointer(reference):
            return None
        target: Any = self._root
        for step in unquote(reference).split("/")[1:]:
            step = step.replace("~1", "/").replace("~0", "~")
            if isinstance(target, Mapping):
                target = target.get(step)
            elif isinstance(target, list) and _INDEX.fullmatch(step) and int(step) < len(target):
                target = target[int(step)]
            else:
                return None
        return target


def type_of(value: Any) -> str:
    if isinstance(value, bool):
        return "boolean"
    if isinstance(value, int | float):
        return "number"
    return "null" if value is None else _OTHER_NAMES.get(type(value).__name__, "object")


def _named_types(given: Any) -> set[str]:
    """Hand-written schemas also use Python's names for types, and Gemini's use capitals."""
    names = [each.lower() for each in (given if isinstance(given, list) else [given]) if isinstance(each, str)]
    return {_OTHER_NAMES.get(name, name) for name in names}.intersection(_TYPES)


def _is_pointer(reference: Any) -> TypeGuard[str]:
    return isinstance(reference, str) and (reference == "#" or reference.startswith("#/"))


def _is_definition(reference: str) -> bool:
    return reference.startswith(tuple(f"#/{name}/" for name in DEFINITIONS))


def _redirect(part: Any, references: list[str]) -> Any:
    """A copy in which pointers such as Zod's `#/properties/a` go through `_ROOT`. Adds all pointers to `references`."""
    if isinstance(part, list):
        return [_redirect(each, references) for each in part]
    if not isinstance(part, Mapping):
        return part
    copy = {key: _redirect(each, references) for key, each in part.items()}
    reference = part.get("$ref")
    if _is_pointer(reference):
        references.append(reference)
        if not _is_definition(reference):
            copy["$ref"] = f"#/$defs/{_ROOT}{reference[1:]}"
    return copy
