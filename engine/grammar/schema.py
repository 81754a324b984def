"""From a JSON schema as clients write it to one that llguidance enforces faithfully."""

import contextlib
import copy
import json
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

from engine.grammar import numeric
from engine.grammar.errors import UnenforceableError
from engine.grammar.regex import check_regex, from_javascript
from engine.grammar.vocabulary import Vocabulary

Schema = dict[str, Any]

_WHITESPACE = r"\x20|\n[\x20\t]{0,32}"
"""Enough to indent with. A small model that may write any whitespace often writes nothing else."""

_HOLD_SCHEMAS = ("items", "prefixItems", "additionalItems", "additionalProperties", "allOf", "anyOf", "oneOf")
"""Keywords whose value is a schema, or a list of them."""
_HOLD_NAMED_SCHEMAS = ("properties", "patternProperties")
_DEFINITIONS = ("$defs", "definitions")
_ANNOTATIONS = ("title", "description", "default", "examples", "$comment")

_SAY_NOTHING: dict[str, tuple[Any, ...]] = {
    "uniqueItems": (False,),
    "propertyNames": (True, {}, {"type": "string"}),
    "unevaluatedProperties": (True, {}),
    "unevaluatedItems": (True, {}),
    "dependencies": ({},),
    "dependentRequired": ({},),
    "minProperties": (0,),
    "deprecated": (True, False),
    "format": ("path", "file-path", "directory-path", "binary", "password", "textarea"),
    "required": (False, None),
    "properties": (None,),
}
"""Keywords that llguidance would refuse, with the values at which they allow everything."""
_KNOWN_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
_UUID = "^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$"
_BASE64 = {"pattern": "^([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?$"}
_OTHER_FORMATS: dict[str, Schema] = {
    "base64": _BASE64,
    "byte": _BASE64,
    "url": {"format": "uri"},
    "ipvanyaddress": {"anyOf": [{"format": "ipv4"}, {"format": "ipv6"}]},
    **{f"uuid{version}": {"format": "uuid", "pattern": f"^.{{14}}{version}.{{4}}[89ab]"} for version in range(1, 9)},
}


class Schemas:
    """Prepares the schemas of one grammar.

    A strict schema is enforced whole, or refused. Any other loses the keywords that cannot be enforced. Finding all of
    those takes a compile for each part of the schema, so that is done only if `thorough`.
    """

    def __init__(self, vocabulary: Vocabulary, thorough: bool = False) -> None:
        self._vocabulary = vocabulary
        self._thorough = thorough
        self._verdicts: dict[str, bool] = {}

    def prepare(self, schema: Mapping[str, Any], strict: bool) -> tuple[Schema, int]:
        """The schema for llguidance, and the pairs of optional items in its patterns."""
        root: Schema = json.loads(json.dumps(schema))
        if "json-schema.org/draft" not in str(root.get("$schema")):
            root.pop("$schema", None)  # llguidance would try to fetch it
        optional_pairs = 0
        for part in _reachable_parts(root):
            _respell(part, root)
            optional_pairs += self._check(part, strict)
            if self._thorough and not strict:
                self._drop_what_fails(part, root)
        if self._thorough and not strict and not self._compiles(root):
            root = {"type": "object"} if schema.get("type") == "object" else {}
        return _with_options(root, strict), optional_pairs

    def _check(self, part: Schema, strict: bool) -> int:
        """Find what llguidance would accept and then get wrong. Returns the part's pairs of optional items."""

        @contextlib.contextmanager
        def enforcing(*keywords: str) -> Iterator[None]:
            try:
                yield
            except UnenforceableError:
                if strict:
                    raise
                for keyword in keywords:
                    part.pop(keyword, None)

        optional_pairs = 0
        for keyword in part.keys() & {"const", "enum"}:
            with enforcing(keyword):
                numeric.check_constants(part[keyword], part.get("type"), self._accepts)
        if "multipleOf" in part:
            with enforcing("multipleOf"):
                numeric.check_multiple(part["multipleOf"])
        if not part.keys().isdisjoint(numeric.BOUND_KEYWORDS):
            with enforcing(*numeric.BOUND_KEYWORDS):
                numeric.tighten_bounds(part, self._accepts)
        if isinstance(part.get("pattern"), str):
            with enforcing("pattern"):
                optional_pairs += check_regex(part["pattern"])
        if isinstance(part.get("patternProperties"), dict):
            with enforcing("patternProperties", "additionalProperties"):
                optional_pairs += sum(map(check_regex, part["patternProperties"]))
        return optional_pairs

    def _drop_what_fails(self, part: Schema, root: Schema) -> None:
        """Keep each keyword, `type` first, that compiles together with those before it."""
        if "$ref" in part and _resolve(part["$ref"], root) is None:
            del part["$ref"]
        outline = _outline(part)
        if self._compiles(outline):
            return
        kept: Schema = {}
        for keyword in sorted(outline, key=lambda keyword: keyword != "type"):
            if self._compiles(kept | {keyword: outline[keyword]}):
                kept[keyword] = outline[keyword]
                continue
            part.pop(keyword, None)
            if keyword == "patternProperties":
                part.pop("additionalProperties", None)  # it would now apply to the names that the patterns matched

    def _compiles(self, schema: Schema) -> bool:
        grammar = _as_grammar(schema, strict=False)
        if grammar not in self._verdicts:
            self._verdicts[grammar] = self._vocabulary.problem(grammar) is None
        return self._verdicts[grammar]

    def _accepts(self, schema: Schema, text: str) -> bool:
        return self._vocabulary.accepts(_as_grammar(schema, strict=True), text)


def _with_options(schema: Schema, strict: bool) -> Schema:
    options = {"whitespace_pattern": _WHITESPACE, "lenient": not strict, "coerce_one_of": not strict}
    return {**schema, "x-guidance": options}


def _as_grammar(schema: Schema, strict: bool) -> str:
    return json.dumps({"grammars": [{"json_schema": _with_options(schema, strict)}]})


def _reachable_parts(root: Schema) -> Iterator[Schema]:
    """Each subschema that applies to some value, once. The caller may change a part before its children are found."""
    seen: set[int] = set()
    pending: list[Any] = [root]
    definitions: list[Any] = []
    follows_all_references = True
    while pending:
        part = pending.pop()
        if isinstance(part, list):
            pending += part
        elif isinstance(part, dict) and id(part) not in seen:
            seen.add(id(part))
            yield part
            pending += [part[keyword] for keyword in _HOLD_SCHEMAS if keyword in part]
            pending += _named_schemas(part, _HOLD_NAMED_SCHEMAS)
            definitions += _named_schemas(part, _DEFINITIONS)
            if "$ref" in part:
                pending.append(_resolve(part["$ref"], root))
                follows_all_references &= pending[-1] is not None
            if part is not root and isinstance(part.get("$id", part.get("id")), str):
                follows_all_references = False
        if not follows_all_references:
            # A reference by anchor or by id may lead to any definition.
            pending += definitions
            definitions = []


def _named_schemas(part: Schema, keywords: tuple[str, ...]) -> list[Any]:
    return [each for keyword in keywords if isinstance(part.get(keyword), dict) for each in part[keyword].values()]


def _resolve(reference: Any, root: Schema) -> Any:
    """The target of a JSON pointer into this schema, or `None`."""
    if not isinstance(reference, str) or not (reference == "#" or reference.startswith("#/")):
        return None
    target: Any = root
    for step in unquote(reference).split("/")[1:]:
        name = step.replace("~1", "/").replace("~0", "~")
        try:
            target = target[int(name) if isinstance(target, list) else name]
        except (LookupError, TypeError, ValueError):
            return None
    return target


def _outline(part: Schema) -> Schema:
    """A part's own rules: every subschema is replaced by one that allows anything."""

    def blank(value: Any) -> Any:
        return {} if isinstance(value, dict) else value

    outline = {key: value for key, value in part.items() if key not in ("$ref", *_DEFINITIONS, *_ANNOTATIONS)}
    for keyword in outline.keys() & set(_HOLD_SCHEMAS):
        value = outline[keyword]
        outline[keyword] = [blank(each) for each in value] if isinstance(value, list) else blank(value)
    for keyword in outline.keys() & set(_HOLD_NAMED_SCHEMAS):
        if isinstance(outline[keyword], dict):
            outline[keyword] = {name: blank(each) for name, each in outline[keyword].items()}
    return outline


def _respell(part: Schema, root: Schema) -> None:
    """Rewrite the habits of Pydantic, Zod and OpenAPI in keywords that llguidance knows, with the same meaning."""
    for keyword in part.keys() & _SAY_NOTHING.keys():
        if part[keyword] in _SAY_NOTHING[keyword]:
            del part[keyword]
    for annotation in ("contentSchema", "discriminator"):
        part.pop(annotation, None)
    if part.get("not") in (True, {}):  # Zod's undefined and never
        del part["not"]
        part["allOf"] = [False]
    if part.get("nullable") is True and isinstance(part.get("type"), str):
        part["type"] = [part["type"], "null"]
    _respell_strings(part)
    _respell_property_names(part, root)
    if isinstance(part.get("oneOf"), list) and "anyOf" not in part:
        _respell_tagged_union(part, root)


def _respell_strings(part: Schema) -> None:
    name = part.get("format")
    if isinstance(part.get("pattern"), str):
        part["pattern"] = from_javascript(part["pattern"])
        if name not in _KNOWN_FORMATS:
            part.pop("format", None)  # Zod gives each of its own formats with the pattern that defines it
    elif isinstance(name, str) and name in _OTHER_FORMATS and "anyOf" not in part:
        del part["format"]
        part.update(copy.deepcopy(_OTHER_FORMATS[name]))
    if isinstance(part.get("patternProperties"), dict):
        patterns = part["patternProperties"]
        translated = {from_javascript(pattern): each for pattern, each in patterns.items()}
        if len(translated) == len(patterns):
            part["patternProperties"] = translated


def _respell_property_names(part: Schema, root: Schema) -> None:
    """A dictionary whose keys are an enum, or match a pattern."""
    names = _dereference(part.get("propertyNames"), root)
    if not isinstance(names, dict) or not part.keys().isdisjoint(_HOLD_NAMED_SCHEMAS):
        return
    rules = {
        key: value for key, value in names.items() if key not in _ANNOTATIONS and (key, value) != ("type", "string")
    }
    values = part.get("additionalProperties", True)
    if rules.keys() == {"pattern"} and isinstance(rules["pattern"], str):
        part["patternProperties"] = {from_javascript(rules["pattern"]): values}
    elif rules == {"format": "uuid"}:
        part["patternProperties"] = {_UUID: values}
    elif rules.keys() == {"enum"} and isinstance(rules["enum"], list):
        part["properties"] = {name: values for name in rules["enum"] if isinstance(name, str)}
    else:
        return
    del part["propertyNames"]
    part["additionalProperties"] = False


def _respell_tagged_union(part: Schema, root: Schema) -> None:
    """`oneOf` is `anyOf` if a property tells the options apart. llguidance does not see that through references."""
    options = [_dereference(each, root) for each in part["oneOf"]]
    if not options or not all(isinstance(each, dict) and each.get("type") == "object" for each in options):
        return
    first_properties = options[0].get("properties")
    for name in first_properties if isinstance(first_properties, dict) else ():
        tags = [_tags(option, name, root) for option in options]
        if all(tags) and len(set().union(*tags)) == sum(map(len, tags)):
            part["anyOf"] = part.pop("oneOf")
            for option in options:
                # A tag that has a default is not required, but without it a value could match two options.
                required = option.setdefault("required", [])
                if isinstance(required, list) and name not in required:
                    required.append(name)
            return


def _tags(option: Schema, name: str, root: Schema) -> set[Any]:
    """The strings or integers that a property must be one of. Empty if it may be anything else."""
    properties = option.get("properties")
    schema = _dereference(properties.get(name), root) if isinstance(properties, dict) else None
    if not isinstance(schema, dict):
        return set()
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    if isinstance(values, list) and all(isinstance(each, str | int) for each in values):
        return set(values)
    return set()


def _dereference(schema: Any, root: Schema) -> Any:
    """The target of a schema that is only a reference. Any other schema is returned as it is."""
    if isinstance(schema, dict) and schema.keys() - set(_ANNOTATIONS) == {"$ref"}:
        return _resolve(schema["$ref"], root)
    return schema
