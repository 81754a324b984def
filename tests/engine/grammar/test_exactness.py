"""A constraint is enforced or refused. It is never changed into another."""

import json
import re

import pytest
from tokenizers import normalizers

from engine.errors import RequestError
from engine.grammar import limits
from engine.text import Tokenizer
from tests.engine.grammar.support import Checker, meets


@pytest.mark.parametrize(
    "number", [1234567890123456789, 2**53 + 1, 2**63, 1 - 2**63, -(2**64) - 1, 10**400, 0.9304755626486247]
)
@pytest.mark.parametrize(
    "place",
    [
        lambda number: {"const": number},
        lambda number: {"enum": [1, number]},
        lambda number: {"const": {"a": [number]}},
        lambda number: {"$ref": "#/components/id", "components": {"id": {"const": number}}},
        lambda number: {"$ref": "#id", "$defs": {"id": {"$anchor": "id", "const": number}}},
    ],
)
def test_a_number_that_would_be_rounded_is_refused(checker, place, number):
    with pytest.raises(RequestError, match=r"field cannot be enforced: the number .* cannot be matched exactly"):
        checker.build(schema=place(number))


@pytest.mark.parametrize("number", [2**53, 2**60, 10**18, -7, 0.1, 1e-7, 0.30000000000000004, 3.141592653589793, 1e21])
def test_other_numbers_are_written_exactly(checker, number):
    assert {json.loads(text) for text in checker.texts(checker.build(schema={"const": number}))} == {number}


def test_numbers_that_constrain_nothing_are_not_refused(checker):
    big = {"const": 2**63 + 1}
    schema = {"properties": {"const": {"default": big, "examples": [big]}}, "$defs": {"unused": big}}
    assert checker.allows(checker.build(schema=schema), '{"const": 1}')


@pytest.mark.parametrize(
    ("schema", "allowed", "forbidden"),
    [
        ({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}, "1234567890123456789", str(2**63)),
        ({"type": "integer", "minimum": 0, "maximum": 2**64 - 1}, "1234567890123456789", "-1"),
        ({"type": "number", "minimum": -1.7976931348623157e308, "maximum": 1.7976931348623157e308}, "-2.5", "2e308"),
        ({"type": "integer", "minimum": 2**53 + 1, "maximum": 2**53 + 7}, str(2**53 + 2), str(2**53)),
        ({"type": "integer", "minimum": 2**53 + 1, "maximum": 2**53 + 7}, str(2**53 + 6), str(2**53 + 8)),
        ({"type": "integer", "exclusiveMinimum": 2**53, "maximum": 2**53 + 2}, str(2**53 + 2), str(2**53)),
        ({"type": "number", "exclusiveMinimum": 0, "maximum": 0.5}, "0.0001", "0"),
        ({"type": "number", "exclusiveMinimum": 1, "maximum": 1.5}, "1.01", "1"),
        ({"type": "number", "minimum": -0.5, "exclusiveMaximum": 0}, "-0.25", "-0"),
        ({"type": "number", "minimum": 0, "maximum": 0.9304755626486247}, "0.93046", "0.9304755626486249"),
        ({"type": "number", "minimum": 5e-324}, "0.001", "0"),
    ],
)
def test_bounds_hold_at_their_edges(checker, schema, allowed, forbidden):
    grammar = checker.build(schema=schema)
    assert checker.allows(grammar, allowed)
    assert not checker.allows(grammar, forbidden)
    assert all(meets(text, schema) for text in checker.texts(grammar))


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"regex": "a\\"}, "lone backslash"),
        ({"regex": "a\\\\\\"}, "lone backslash"),
        ({"schema": {"type": "string", "pattern": "a\\"}}, "lone backslash"),
        ({"schema": {"patternProperties": {"a\\": {}}}}, "lone backslash"),
        ({"regex": "(?x) a # first\n b"}, "one line"),
        ({"schema": {"type": "integer", "minimum": 10**19, "maximum": 10**20}}, "64-bit"),
        ({"schema": {"type": "integer", "const": 10**22}}, "exactly"),
        ({"schema": {"type": "integer", "multipleOf": 4e9}}, "too many digits"),
        ({"schema": {"type": "integer", "multipleOf": -3}}, "multipleOf must be"),
        ({"schema": {"const": float("nan")}}, "exactly"),
        ({"schema": {"type": "string", "format": "colour"}}, "colour"),
        ({"choices": ["\ud800"]}, ""),
    ],
)
def test_what_would_be_misread_is_refused(checker, fields, reason):
    with pytest.raises(RequestError, match=f"field cannot be enforced.*{reason}"):
        checker.build(**fields)


def test_the_name_of_a_special_token_is_spelt_out(checker, tokenizer):
    for name in tokenizer.hf.all_special_tokens:
        for text in (name, f"a{name}b"):
            assert set(checker.texts(checker.build(choices=[text]))) == {text}
            assert set(checker.texts(checker.build(regex=re.escape(text)))) == {text}
            assert set(checker.texts(checker.build(ebnf=f'root ::= "{text}"'))) == {text}
            assert set(map(json.loads, checker.texts(checker.build(schema={"const": text})))) == {text}


def test_text_is_not_normalized_as_the_tokenizer_would(tiny_model):
    tokenizer = Tokenizer(tiny_model)
    tokenizer.hf.backend_tokenizer.normalizer = normalizers.NFC()
    checker = Checker(tokenizer)
    decomposed = "cafe\u0301"
    assert set(checker.texts(checker.build(choices=[decomposed]))) == {decomposed}


def test_there_may_be_more_choices_than_a_mask_has_parser_items(checker):
    choices = [f"{number * 7919:x}" for number in range(2 * limits.PARSER_ITEMS_PER_ROW)]
    assert set(checker.texts(checker.build(choices=choices), 3)) <= set(choices)


@pytest.mark.parametrize(
    "regex",
    [
        "a?" * 1500,
        "a*?" * 1500,
        "(a|)" * 1500,
        "[]a]{0,2}" * 1500,
        "(?:a?b?)" * 750,
        "(?x)" + "a? " * 1500,
        r"\x{61}?" * 1500,
        "|".join(f"{number}" + "a?" * 500 for number in range(10)),
        "(" + "a?" * 500 + "(" + "a?" * 500 + "(" + "a?" * 500 + "b)))",
    ],
    ids=lambda regex: regex[:12],
)
def test_a_long_run_of_optional_items_is_refused(checker, regex):
    for fields in ({"regex": regex}, {"schema": {"pattern": regex}}):
        with pytest.raises(RequestError, match=f"the limit is {limits.MAX_OPTIONAL_PAIRS}"):
            checker.build(**fields)


def test_runs_add_up_over_a_schema_and_through_rules(checker):
    schema = {"anyOf": [{"pattern": f"^{number}" + "a?" * 1000} for number in range(3)]}
    doubling = "".join(f"r{level} ::= r{level + 1} r{level + 1}\n" for level in range(30))
    for fields in ({"schema": schema}, {"ebnf": f'root ::= "x" r0\n{doubling}r30 ::= "a"?'}):
        with pytest.raises(RequestError, match=f"the limit is {limits.MAX_OPTIONAL_PAIRS}"):
            checker.build(**fields)


@pytest.mark.parametrize(("item", "text"), [(" ?a", "a"), (r"\?", "?"), ("[?*]", "*")])
def test_many_optional_items_apart_are_served(checker, item, text):
    assert checker.vocabulary.problem(checker.build(regex=item * 2000)) is None
    assert checker.allows(checker.build(regex=item * 20), text * 20)
