"""Each format's grammar allows the calls that its models write, and its parser reads whatever the grammar allows."""

import json
import random

import jsonschema
import pytest

from engine.text import TextStream, Tokenizer
from engine.text.calls import FORMS, Tool, ToolUse
from engine.text.grammar import Constraint
from engine.text.reasoning import Thinking
from engine.text.settings import reasoning_form
from tests.engine.text.replies import decoded, parse
from tests.engine.text.samples import GEMMA, GLM, HARMONY, MISTRAL, NEVER, TOOLS, XML, each_form
from tests.engine.text.walker import Walker

LISBON = ("weather", {"city": "Lisbon", "days": 2, "unit": "celsius", "hours": [3]})
REASONING = {GEMMA: "gemma4", HARMONY: "gpt-oss", MISTRAL: "mistral"}
each_parameter_form = pytest.mark.parametrize("form", [XML, GLM, GEMMA], ids=lambda form: type(form).__name__)


@pytest.fixture(scope="module", params=["spelt out", "special"])
def walker(request, tiny_model, tmp_path_factory):
    # Qwen's vocabularies spell out two of its tags, which lets a value mention them.
    tags = [tag for form in FORMS for tag in form.markers if tag not in (XML.key_open, XML.value_close)]
    tags += [tag for name in ("qwen3", *REASONING.values()) for tag in reasoning_form(name).markers]
    folder = tmp_path_factory.mktemp("vocabulary")
    hf = Tokenizer(tiny_model).hf
    if request.param == "special":
        hf.add_tokens(list(dict.fromkeys(tags)), special_tokens=True)
    hf.save_pretrained(folder)
    return Walker(folder, tmp_path_factory.mktemp("tags"), "spelt out")


def random_reply(walker, use, thinking, seed):
    """A reply drawn from the grammar. Where it allows free text, that is mostly made of the format's tags."""
    rng = random.Random(seed)
    markers = [*use.form.markers, *(thinking.form.markers if thinking.form else ())]
    tokenizer = walker.tokenizer.with_markers(markers)
    runs = [tokenizer.encode(each) for each in (*markers, "\n", '"')]
    matcher = walker.matcher(walker.build(None, use, thinking))
    tokens = []
    while not matcher.is_stopped():
        run = rng.choice(runs)
        if matcher.validate_tokens(run) < len(run):
            run = [rng.choice([token for token, bias in enumerate(matcher.compute_logit_bias()) if bias])]
        assert matcher.consume_tokens(run), matcher.get_error()
        tokens += run
    return TextStream(tokenizer, [1], ()).push(tokens, "length")


def allowed_and_read(walker, form, schema, text):
    tools = {"f": Tool("f", schema, strict=True)}
    if not walker.allows(walker.build(None, ToolUse(form, tools, required=True)), text):
        return None
    ((_, arguments),) = decoded(parse(text, form, tools=tools))
    return arguments


@each_form
@pytest.mark.parametrize("required", [True, False])
def test_a_grammar_allows_good_calls_and_only_those(walker, form, required):
    calls = [LISBON] if form is HARMONY else [LISBON, ("wait", {})]
    grammar = walker.build(None, ToolUse(form, TOOLS, required))
    assert walker.allows(grammar, form.write(calls))
    assert decoded(parse(form.write(calls), form, tools=TOOLS)) == calls
    for wrong in ({"city": "Lisbon", "days": 0}, {"city": "Lisbon"}, {"city": "Lisbon", "days": 1, "other": 1}):
        assert not walker.allows(grammar, form.write([("weather", wrong)]))
    words = "<|channel|>final<|message|>No need." if form is HARMONY else "No need."
    assert walker.allows(grammar, words) != required


@each_form
def test_every_reply_that_a_grammar_allows_gives_one_valid_call(walker, form):
    use = ToolUse(form, TOOLS, required=True, parallel=False)
    for seed in range(6):
        thinking = Thinking(reasoning_form(REASONING.get(form, "qwen3"))) if seed % 2 else NEVER
        reply = parse(random_reply(walker, use, thinking, seed), form, thinking, TOOLS)
        (call,) = reply.calls
        jsonschema.validate(json.loads(call.arguments), TOOLS[call.name].parameters)
        assert reply.content == ""


@each_parameter_form
@pytest.mark.parametrize("count", [3, 70])
def test_optional_parameters_may_come_before_required_ones(walker, form, count):
    schema = {"properties": {f"p{index}": {"type": "integer"} for index in range(count)}, "required": ["p0"]}
    arguments = {"p2": 2, "p0": 0, "p1": 1}
    assert allowed_and_read(walker, form, schema, form.write([("f", arguments)])) == arguments
    assert allowed_and_read(walker, form, schema, form.write([("f", {"p1": 1})])) is None


@each_parameter_form
def test_parameters_may_come_in_any_order_but_only_once(walker, form):
    schema = {"properties": {"aa": {"type": "string"}, "bb": {"type": "string"}}, "required": ["aa", "bb"]}
    arguments = {"bb": "1", "aa": "2"}
    assert allowed_and_read(walker, form, schema, form.write([("f", arguments)])) == arguments
    twice = form.write([("f", arguments | {"cc": "3"})]).replace("cc", "bb")
    assert allowed_and_read(walker, form, schema, twice) is None


@pytest.mark.parametrize(
    ("schema", "text", "expected"),
    [
        ({"type": "boolean"}, "True", {"value": True}),
        ({"type": "boolean"}, "false", {"value": False}),
        ({"const": True}, "False", None),
        ({"anyOf": [{"type": "integer"}, {"type": "null"}]}, "None", {"value": None}),
        ({"type": "integer"}, "None", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, 'a "b"\nc', {"value": 'a "b"\nc'}),
        ({"$ref": "#/$defs/Version"}, "2", {"value": "2"}),
        ({"$ref": "#/$defs/Version"}, "3", None),
        ({"type": "array", "items": {"$ref": "#/properties/other"}}, "[1]", {"value": [1]}),
        ({"type": "array", "items": {"$ref": "#/properties/other"}}, '["a"]', None),
        (
            {"type": "string"},
            "a </parameter> b\n<parameter=other>\n",
            {"value": "a </parameter> b\n<parameter=other>\n"},
        ),
    ],
)
def test_a_value_is_allowed_as_qwens_templates_write_it(walker, schema, text, expected):
    whole = {
        "properties": {"value": schema, "other": {"type": "integer"}},
        "$defs": {"Version": {"type": "string", "enum": ["1", "2"]}},
    }
    assert allowed_and_read(walker, XML, whole, XML.write([("f", {"value": text})])) == expected


def test_a_strict_call_without_its_opening_tag_is_still_enforced(walker):
    grammar = walker.build(None, ToolUse(XML, TOOLS))
    good, bad = (XML.write([each]).replace("<tool_call>", "Ok.") for each in (LISBON, ("weather", {"days": 0})))
    assert walker.allows(grammar, good) and not walker.allows(grammar, bad)
    assert decoded(parse(good, XML, tools=TOOLS)) == [LISBON]


def test_beside_structured_output_a_string_with_limits_is_not_forced_into_quotes(walker):
    tools = {"f": Tool("f", {"properties": {"code": {"type": "string", "minLength": 1}}})}
    text = XML.write([("f", {"code": "12"})])
    assert walker.allows(walker.build(Constraint("field", schema={"type": "object"}), ToolUse(XML, tools)), text)
    assert decoded(parse(text, XML, tools=tools)) == [("f", {"code": "12"})]
