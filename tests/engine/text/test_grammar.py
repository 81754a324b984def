"""What grammars allow is judged by `jsonschema` and `re`."""

import functools
import json
import re

import jsonschema
import pytest
from tokenizers import decoders

from engine.errors import RequestError
from engine.grammar.limits import MAX_REFERENCE_LEVELS
from engine.text import Tokenizer
from engine.text.calls import Tool, ToolUse
from engine.text.grammar import Constraint, Grammars
from tests.engine.text.samples import BEGUN, HERMES, LLAMA, MAYBE, NEVER, THINKING, TOOLS, WEATHER, XML, write_calls
from tests.engine.text.walker import Walker

each_form = pytest.mark.parametrize("form", [HERMES, XML, LLAMA], ids=lambda form: type(form).__name__)
LISBON = ("weather", {"city": "Lisbon", "days": 2, "unit": "celsius", "hours": [3]})


@pytest.fixture(scope="module", params=["spelt out", "added", "special"])
def walker(request, tiny_model, tmp_path_factory):
    return Walker(tiny_model, tmp_path_factory.mktemp("tags"), request.param)


@pytest.mark.parametrize("thinking", THINKING)
def test_whatever_follows_the_reasoning_meets_the_constraint(walker, thinking):
    def contents(**fields):
        grammar = walker.build(Constraint("field", **fields), thinking=thinking)
        return [walker.walk(grammar, seed, thinking=thinking).content for seed in range(25)]

    for content in contents(schema=WEATHER):
        jsonschema.validate(json.loads(content), WEATHER)
    assert all(re.fullmatch(r"\d{2}/[a-c]+\n?", each, re.ASCII) for each in contents(regex=r"\d{2}/[a-c]+\n?"))
    choices = ["yes", 'a "b"\\\n\x7f😀', "yes sir"]
    assert set(contents(choices=choices)) == set(choices)


@each_form
@pytest.mark.parametrize("thinking", [NEVER, BEGUN])
@pytest.mark.parametrize(("required", "parallel"), [(True, True), (True, False), (False, False)])
def test_every_call_that_a_grammar_allows_is_read_and_meets_its_schema(walker, form, thinking, required, parallel):
    use = ToolUse(form, TOOLS, required, parallel)
    grammar = walker.build(None, use, thinking)
    replies = [walker.walk(grammar, seed, use, thinking) for seed in range(20)]
    for call in (call for reply in replies for call in reply.calls):
        jsonschema.validate(json.loads(call.arguments), TOOLS[call.name].parameters)
    counts = {len(reply.calls) for reply in replies}
    assert (0 not in counts, max(counts) > 1) == (required, parallel)
    assert not required or {reply.content for reply in replies} == {""}


@each_form
def test_a_grammar_allows_calls_as_the_model_writes_them(walker, form):
    text = write_calls(form, [LISBON, ("wait", {})])
    required, optional = (walker.build(None, ToolUse(form, TOOLS, each), MAYBE) for each in (True, False))
    for reply in (text, f"<think>\nHm.\n</think>\n\n{text}"):
        assert walker.allows(required, reply) and walker.allows(optional, reply)
    assert walker.allows(optional, "No need.") and not walker.allows(required, "No need.")
    assert not walker.allows(optional, write_calls(form, [("weather", {"city": "Lisbon", "days": 0})]))


def test_optional_tools_and_a_schema_allow_either(walker):
    constraint = Constraint("field", schema={"type": "object"})
    grammar = walker.build(constraint, ToolUse(HERMES, TOOLS))
    assert walker.allows(grammar, write_calls(HERMES, [LISBON])) and walker.allows(grammar, '{"a": 1}')
    assert not walker.allows(grammar, "No need.")
    with pytest.raises(RequestError, match="look like content"):
        walker.build(constraint, ToolUse(LLAMA, TOOLS))


def test_json_may_be_indented_but_not_padded(walker):
    schema = {"type": "object", "x-guidance": {"whitespace_pattern": r"\s+"}}
    grammar = walker.build(Constraint("field", schema=schema))
    assert walker.allows(grammar, json.dumps({"a": [{"b": None}]}, indent=4))
    assert not any(walker.allows(grammar, '{"a":' + space + "1}") for space in ("\n\n", "  ", "\n" + " " * 40))


def test_only_a_strict_tool_needs_a_grammar_or_is_refused_for_its_keywords(walker):
    schema = {"type": "object", "properties": {"a": {"type": "array", "uniqueItems": True}}}
    assert walker.build(None, ToolUse(HERMES, {"f": Tool("f", schema)})) is None
    grammar = walker.build(None, ToolUse(HERMES, {"f": Tool("f", schema)}, required=True))
    assert walker.allows(grammar, write_calls(HERMES, [("f", {"a": [1]})]))
    with pytest.raises(RequestError, match=r"tools cannot be enforced.*uniqueItems"):
        walker.build(None, ToolUse(HERMES, {"f": Tool("f", schema, strict=True)}))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"schema": {"type": "integer", "minimum": 3, "maximum": 2}}, "minimum"),
        ({"schema": {"$ref": "#"}}, "nothing satisfies"),
        ({"schema": {"$ref": "#/absent"}}, "absent"),
        ({"schema": {"type": "colour"}}, "colour"),
        ({"regex": "("}, "unclosed group"),
        ({"regex": r"[^\s\S]"}, "nothing satisfies"),
    ],
)
def test_an_impossible_constraint_is_refused_even_behind_reasoning(walker, fields, message):
    with pytest.raises(RequestError, match=f"field cannot be enforced.*{message}"):
        walker.build(Constraint("field", **fields), thinking=BEGUN)


@pytest.mark.parametrize("tag", ["</think>", "<tool_call>"])
def test_a_tag_spelt_letter_by_letter_does_not_slip_past_the_grammar(walker, tag):
    use = ToolUse(HERMES, TOOLS)
    thinking = BEGUN if tag == "</think>" else NEVER
    grammar = walker.build(Constraint("field", regex="7") if tag == "</think>" else None, use, thinking)
    for text, allowed in ((f"a {tag[:-1]} b", True), (f"a {tag} b", False)):
        letters = [token for letter in text for token in walker.tokenizer.encode(letter)]
        assert walker.matcher(grammar).consume_tokens(letters) == allowed


def chain_of_references(length, link):
    definitions = {str(index): link({"$ref": f"#/$defs/{index + 1}"}) for index in range(length)}
    return {"$ref": "#/$defs/0", "$defs": definitions | {str(length): {"type": "null"}}}


@pytest.mark.parametrize(
    ("link", "depth"),
    [
        (lambda target: target, 3),
        (lambda target: {"properties": {"a": target}}, 5),
        (lambda target: functools.reduce(lambda inner, _: {"items": inner}, range(58), target), 61),
        (lambda target: functools.reduce(lambda inner, _: {"additionalProperties": inner}, range(58), target), 61),
        (lambda target: functools.reduce(lambda inner, _: {"properties": {"a": inner}}, range(29), target), 61),
    ],
)
def test_references_compile_up_to_their_limit_and_are_refused_past_it(walker, link, depth):
    length = (MAX_REFERENCE_LEVELS - 1) // depth
    assert walker.allows(walker.build(Constraint("field", schema=chain_of_references(length, link))), "null")
    beyond = chain_of_references(length + 1, link)
    with pytest.raises(RequestError, match=f"field has references.*the limit is {MAX_REFERENCE_LEVELS}"):
        walker.build(Constraint("field", schema=beyond))
    with pytest.raises(RequestError, match="tools has references"):
        walker.build(None, ToolUse(HERMES, {"f": Tool("f", beyond, strict=True)}))


def test_a_tokenizer_that_llguidance_cannot_read_refuses_only_grammars(tiny_model):
    tokenizer = Tokenizer(tiny_model)
    tokenizer.hf.backend_tokenizer.decoder = decoders.WordPiece()
    grammars = Grammars(tokenizer)
    assert grammars.build(None) is None
    with pytest.raises(RequestError, match="this model's tokenizer"):
        grammars.build(Constraint("field", regex="a"))
