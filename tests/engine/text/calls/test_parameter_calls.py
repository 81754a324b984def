"""Calls whose parameters lie between tags: slips, values that hold the tags, and types that only the schema gives."""

import enum
import json
from typing import Literal

import pydantic
import pytest

from engine.text.calls import Tool
from tests.engine.text.replies import decoded, parse
from tests.engine.text.samples import GLM, XML

BOTH = {"path": "a.txt", "text": "hi"}
WHOLE = XML.write([("write", BOTH)])


@pytest.mark.parametrize(
    "text",
    [
        WHOLE.replace("hi\n</parameter>", "hi"),
        WHOLE.replace("a.txt\n</parameter>", "a.txt"),
        WHOLE.replace("\n</parameter>", ""),
        WHOLE.replace("\n</parameter>\n</function>", ""),
        WHOLE.replace("\n</parameter>\n</function>\n</tool_call>", ""),
        WHOLE.replace("</function>\n", ""),
        WHOLE.replace("\n</tool_call>", ""),
        WHOLE.replace("\n</function>\n</tool_call>", ""),
        WHOLE.replace("<tool_call>\n", ""),
        WHOLE.replace("<tool_call>\n", "").replace("\n</tool_call>", ""),
        WHOLE.replace("\n", ""),
        WHOLE.replace("\n", "").replace("</parameter>", "", 1),
        WHOLE.replace("\n</parameter>", "</parameter>"),
        WHOLE.replace("a.txt\n</parameter>\n", "a.txt</parameter>"),
        WHOLE.replace("=write>", "=write").replace("=text>", '="text">'),
    ],
)
def test_a_call_with_a_missing_tag_keeps_its_parameters_apart(text):
    parts = parse(f"Ok.\n\n{text}", XML)
    assert (decoded(parts), parts.content) == ([("write", BOTH)], "Ok.")


def test_a_slip_does_not_swallow_the_next_call_or_the_content_after_it():
    slipped = WHOLE.replace("\n</parameter>", "")
    parts = parse(f"{slipped}\n{WHOLE}\n{slipped}\nDone.", XML)
    assert (decoded(parts), parts.content) == ([("write", BOTH)] * 3, "Done.")


@pytest.mark.parametrize("lost", ["</arg_value>", "</arg_key>", "<arg_value>", "</tool_call>"])
def test_glm_may_lose_a_tag_too(lost):
    assert decoded(parse(GLM.write([("write", BOTH)]).replace(lost, "", 1), GLM)) == [("write", BOTH)]


@pytest.mark.parametrize("form", [XML, GLM], ids=["qwen", "glm"])
@pytest.mark.parametrize("last", [True, False])
@pytest.mark.parametrize(
    "value",
    [
        "Close it with {close}, please",
        "{close}",
        "one\n{close}\ntwo",
        "End with </function> and </tool_call>\n</function>\n</tool_call>\nlike that",
        "A call looks like this:\n{call}\nand that is all.",
        "{call}",
        "{call}\n{call}\n",
        "\n\n  padded  \n\n",
    ],
)
def test_a_value_may_hold_the_formats_own_markup(form, value, last):
    value = value.format(close=form.value_close, call=form.write([("write", {"path": "b", "count": 2})]))
    arguments = {"path": "a", "text": value} if last else {"text": value, "path": "a"}
    calls = [("write", arguments), ("wait", {})]
    parts = parse(form.write(calls) + "\nDone.", form)
    assert (decoded(parts), parts.content) == (calls, "Done.")


def test_a_value_may_quote_a_parameter_that_is_given_later():
    calls = [("write", {"text": "Start with\n<parameter=path>\nand go on", "path": "a"})]
    assert decoded(parse(XML.write(calls), XML)) == calls


def read(schema, written):
    """The arguments, given the text of each parameter."""
    (call,) = parse(XML.write([("f", written)]), XML, tools={"f": Tool("f", schema)}).calls
    return json.loads(call.arguments)


STRING = {"type": "string"}
INTEGER = {"type": "integer"}
NULL = {"type": "null"}


@pytest.mark.parametrize(
    ("schema", "text", "expected"),
    [
        ({"$ref": "#/$defs/Version"}, "2", "2"),
        ({"allOf": [{"$ref": "#/definitions/a~1b"}], "description": "Pydantic 1"}, "true", "true"),
        ({"$ref": "#/properties/other"}, "7", "7"),
        ({"$ref": "#/$defs/Loop"}, "7", "7"),
        ({"$ref": "#/$defs/Loop/anyOf/1"}, "7", "7"),
        ({"anyOf": [STRING, NULL]}, '"red fox"', '"red fox"'),
        ({"anyOf": [STRING, NULL]}, "12", "12"),
        ({"anyOf": [STRING, NULL]}, "None", None),
        ({"anyOf": [STRING, NULL]}, "", ""),
        ({"anyOf": [{"not": {}}, STRING]}, "12", "12"),
        ({"oneOf": [{"const": "1"}, {"const": 2}]}, "1", "1"),
        ({"oneOf": [{"const": "1"}, {"const": 2}]}, "2", 2),
        ({"type": ["string", "null"]}, '{"a": 1}', '{"a": 1}'),
        ({"type": "string", "nullable": True}, "null", None),
        ({"type": "STRING"}, "null", "null"),
        ({"type": "string", "format": "date"}, "2024", "2024"),
        ({"enum": ["1", "None", None]}, "None", "None"),
        ({"pattern": "^[0-9]+$"}, "12", "12"),
        ({"anyOf": [STRING, {"type": "array"}]}, "['a']", ["a"]),
        ({"anyOf": [STRING, {"type": "array"}]}, "[draft] title]", "[draft] title]"),
        ({"type": "array", "items": STRING}, "['a', 'b']", ["a", "b"]),
        ({"type": "array"}, r'"[\"a\"]"', ["a"]),
        ({"type": "object"}, "{'a': None, 'b': [True,]}", {"a": None, "b": [True]}),
        ({"type": "boolean"}, "True", True),
        ({"type": "boolean"}, "FALSE", False),
        (INTEGER, " 7 ", 7),
        (INTEGER, '"7"', 7),
        (INTEGER, "two", "two"),
        ({"anyOf": [INTEGER, NULL]}, "", None),
        ({}, "7", 7),
        (True, '"quoted"', '"quoted"'),
        ({"$ref": "#/absent", "type": 3, "anyOf": 4, "enum": 5}, "7", 7),
    ],
)
def test_the_schema_gives_a_value_its_type(schema, text, expected):
    whole = {
        "properties": {"value": schema, "other": STRING},
        "$defs": {
            "Version": {"type": "string", "enum": ["1", "2"]},
            "Loop": {"anyOf": [{"$ref": "#/$defs/Loop"}, STRING]},
        },
        "definitions": {"a/b": STRING},
    }
    assert read(whole, {"value": text}) == {"value": expected}


def test_an_empty_value_that_cannot_be_a_string_is_left_out():
    schema = {"properties": {"limit": INTEGER, "query": STRING}}
    assert read(schema, {"limit": "", "query": ""}) == read(schema, {"query": "", "limit": ""}) == {"query": ""}


def test_parameters_may_be_in_a_union_or_have_no_fixed_names():
    union = {"anyOf": [{"properties": {"a": STRING}}, {"properties": {"b": INTEGER}}], "additionalProperties": STRING}
    assert read(union, {"a": "1", "b": "2", "c": "3"}) == {"a": "1", "b": 2, "c": "3"}


def test_a_recursive_pydantic_model_gets_back_what_it_wrote():
    class Version(enum.StrEnum):
        TWO = "2"

    class Task(pydantic.BaseModel):
        version: Version
        code: str | None
        size: Literal["1", "2"]
        parts: list["Task"] = []

    task = Task(version="2", code="007", size="1", parts=[Task(version="2", code=None, size="2")])
    arguments = task.model_dump(mode="json")
    assert read(Task.model_json_schema(), arguments) == arguments
