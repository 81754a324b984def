"""Schemas as Pydantic, Zod and MCP servers write them."""

import datetime
import decimal
import enum
import json
import pathlib
import re
import uuid
from typing import Annotated, Literal

import pydantic
import pytest

from engine.errors import RequestError
from engine.grammar.regex import from_javascript
from tests.engine.grammar.support import meets
from tests.engine.text.samples import HERMES, write_calls

ZOD_EMAIL = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Leaf(pydantic.BaseModel, extra="forbid"):
    kind: Literal["leaf"] = "leaf"
    size: Annotated[int, pydantic.Field(gt=0, lt=2**63)]


class Branch(pydantic.BaseModel, extra="forbid"):
    kind: Literal["branch", "twig"] = "branch"
    child: Annotated["Leaf | Branch", pydantic.Field(discriminator="kind")]


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        (Branch, {"kind": "twig", "child": {"kind": "branch", "child": {"kind": "leaf", "size": 3}}}),
        (Annotated[Leaf | Branch, pydantic.Field(discriminator="kind")], {"kind": "leaf", "size": 3}),
        (dict[Colour, bool], {"red": True}),
        (dict[uuid.UUID, None], {str(uuid.UUID(int=7)): None}),
        (tuple[bool, Colour | None], [True, None]),
        (Annotated[float, pydantic.Field(gt=0, le=0.5)], 0.25),
        (pydantic.UUID4, "f47ac10b-58cc-4372-a567-0e02b2c3d479"),
        (pydantic.Base64Bytes, "aGk="),
        (pydantic.IPvAnyAddress, "10.0.0.1"),
        (pydantic.SecretStr, "hush"),
        (pathlib.Path, "a/b.txt"),
        (bytes, "abc"),
        (datetime.time, "12:00:00Z"),
    ],
    ids=lambda each: str(each)[:30],
)
def test_a_pydantic_type_is_enforced(checker, kind, value):
    schema = pydantic.TypeAdapter(kind).json_schema()
    grammar = checker.build(schema=schema)
    assert checker.allows(grammar, json.dumps(value))
    for text in checker.texts(grammar, 6):
        assert meets(text, schema)
        if kind is not datetime.time:  # Pydantic knows no leap second
            pydantic.TypeAdapter(kind).validate_json(text)


@pytest.mark.parametrize(
    ("schema", "allowed", "forbidden"),
    [
        ({"type": "string", "format": "email", "pattern": ZOD_EMAIL}, "a.b@c.org", "a..b@c.org"),
        ({"type": "string", "format": "cuid2", "pattern": "^[0-9a-z]+$"}, "k3", "K3"),
        ({"type": "string", "pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"}, "-.5", "-."),
        ({"type": "string", "pattern": r"^{[^[\]]+\>[^]}$"}, "{a>\n}", "{[>\n}"),
        ({"type": "string", "pattern": "^[a&&b]$"}, "&", "c"),
        ({"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": {"type": "null"}}, {}, [1]),
        ({"type": "object", "propertyNames": {"type": "string", "pattern": "^x"}}, {"xy": 1}, {"y": 1}),
        ({"anyOf": [{"not": {}}, {"type": "string"}]}, "a", 1),
        ({"type": "string", "nullable": True, "deprecated": True}, None, 1),
        ({"type": "array", "uniqueItems": False}, [1, 1], 1),
        ({"type": "integer", "minimum": -9007199254740991, "maximum": 9007199254740991}, 2**53 - 1, 2**53),
        ({"type": "integer", "format": "int32", "minimum": 0, "exclusiveMinimum": True}, 1, 0),
        ({"$schema": "http://json-schema.org/draft-07/schema#", "items": [{"type": "null"}]}, [None], [1]),
        ({"$schema": "https://example.com/dialect", "type": "null"}, None, 1),
        ({"properties": {"a": {"type": "null"}, "b": {"$ref": "#/properties/a"}}}, {"b": None}, {"b": 1}),
    ],
)
def test_the_habits_of_zod_and_openapi_are_enforced(checker, schema, allowed, forbidden):
    grammar = checker.build(schema=schema)
    assert checker.allows(grammar, json.dumps(allowed))
    assert not checker.allows(grammar, json.dumps(forbidden))


@pytest.mark.parametrize(("pattern", "alphabet"), [(ZOD_EMAIL, "a.'"), (r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$", "-.01")])
def test_a_pattern_means_the_same_without_its_lookahead(pattern, alphabet):
    texts = [""]
    for _ in range(5):
        texts += [text + letter for text in texts for letter in alphabet]
    texts = {text + ending for text in texts for ending in ("", "@b.cc")}
    matching = {text for text in texts if re.search(pattern, text)}
    assert matching and "(?!" not in from_javascript(pattern)
    assert {text for text in texts if re.search(from_javascript(pattern), text)} == matching
    assert all("@" in text or decimal.Decimal(text).is_finite() for text in matching)


def test_options_that_overlap_are_not_taken_for_a_tagged_union(checker):
    option = {"type": "object", "properties": {"kind": {"enum": ["a", "b"]}}, "required": ["kind"]}
    with pytest.raises(RequestError, match="oneOf"):
        checker.build(schema={"oneOf": [{"$ref": "#/$defs/a"}, option], "$defs": {"a": option}})


@pytest.mark.parametrize(
    ("unenforceable", "value"),
    [
        ({"type": "string", "format": "email", "pattern": r"^(?!\.)[a-z.]+@[a-z]+\.[a-z]{2,}$"}, "a@b.org"),
        ({"type": "string", "pattern": r"(a)\1"}, "aa"),
        ({"type": "string", "pattern": "a\\"}, "b"),
        ({"type": "string", "pattern": "a?" * 2000}, "a"),
        ({"type": "string", "format": "colour"}, "red"),
        ({"type": "integer", "const": 1234567890123456789}, 1234567890123456789),
        ({"type": "integer", "minimum": 10**19}, 10**19),
        ({"type": "integer", "minimum": "1"}, 1),
        ({"type": "int"}, 1),
        ({"type": "object", "required": True}, {}),
        ({"type": "object", "patternProperties": {"^(?!x)": {}}, "additionalProperties": False}, {"y": 1}),
        ({"type": "array", "items": "string"}, ["a"]),
        ({"type": "array", "uniqueItems": True}, [1]),
        ({"$ref": "#/$defs/absent"}, 1),
        ({"$ref": "other.json"}, 1),
    ],
    ids=lambda each: str(each)[:50],
)
def test_a_tool_that_is_not_strict_loses_only_what_cannot_be_enforced(checker, unenforceable, value):
    code = {"type": "string", "pattern": "^[A-Z]{2}$"}
    schema = {"type": "object", "properties": {"a": unenforceable, "code": code}, "required": ["a", "code"]}
    grammar = checker.build_tool(schema, strict=False)
    assert checker.allows(grammar, write_calls(HERMES, [("f", {"a": value, "code": "PT"})]))
    assert not checker.allows(grammar, write_calls(HERMES, [("f", {"a": value, "code": "pt"})]))
    with pytest.raises(RequestError, match="tools cannot be enforced"):
        checker.build_tool(schema, strict=True)
