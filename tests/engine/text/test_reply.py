import itertools
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from engine.text.calls import ToolUse
from engine.text.reply import Call, Delta, Parts, ReplyParser
from tests.engine.text.samples import BEGUN, HERMES, LLAMA, MAYBE, NEVER, THINKING, TOOLS, XML, write_calls

each_form = pytest.mark.parametrize("form", [HERMES, XML, LLAMA], ids=lambda form: type(form).__name__)

FRAGMENTS = [
    *("<think>", "</think>", "<tool_call>", "</tool_call>", "<function=weather>", "<function=", "</function>"),
    *("<parameter=city>", "<parameter=days>", "</parameter>", '{"name": "weather"', ', "arguments": ', '"name":'),
    *('"parameters":', '"wait"', '{"name": "wait", "arguments": {', "</", "7", "é", *' \n\\"{}[],:;<>a'),
]
SIZES = st.lists(st.integers(1, 16), min_size=1, max_size=5)
ARGUMENTS = st.fixed_dictionaries(
    {"city": st.text('a é😀"\\{}<>\n7', max_size=12), "days": st.integers(1, 9)},
    optional={"unit": st.just("7"), "code": st.just("12"), "note": st.none(), "hours": st.lists(st.integers(0, 23))},
)
CALLS = st.lists(st.tuples(st.just("weather"), ARGUMENTS) | st.just(("wait", {})), min_size=1, max_size=3)


def parse(text, form=None, thinking=NEVER, sizes=None):
    parser, parts = ReplyParser(thinking, form and ToolUse(form, TOOLS)), Parts()
    for size in itertools.cycle(sizes) if sizes else ():
        if not text:
            break
        parts.add(parser.push(text[:size], final=False))
        text = text[size:]
    return parts.add(parser.push(text, final=True))


@each_form
@settings(max_examples=500, deadline=None)
@given(st.lists(st.sampled_from(FRAGMENTS), max_size=25), st.sampled_from(THINKING), SIZES)
def test_any_text_parses_the_same_however_it_is_cut(form, fragments, thinking, sizes):
    text = "".join(fragments)
    assert parse(text, form, thinking, sizes) == parse(text, form, thinking, [1]) == parse(text, form, thinking)


@each_form
@settings(deadline=None)
@given(CALLS, SIZES, st.data())
def test_reasoning_and_calls_come_back_as_they_were_written(form, calls, sizes, data):
    content = "" if form is LLAMA else "Let me look."
    text = f"<think>\nIs 1 <2?\n\nYes\n</think>\n\n{content}\n{write_calls(form, calls)}"
    parts = parse(text, form, MAYBE, sizes)
    assert (parts.reasoning, parts.content) == ("Is 1 <2?\n\nYes", content)
    assert [(call.name, json.loads(call.arguments)) for call in parts.calls] == calls
    cut = text[: data.draw(st.integers(0, len(text)))]
    assert parse(cut, form, MAYBE, sizes) == parse(cut, form, MAYBE)


@each_form
def test_arguments_are_sent_before_the_call_ends(form):
    text = write_calls(form, [("weather", {"city": "Lisbon", "days": 2})])
    deltas = ReplyParser(NEVER, ToolUse(form, TOOLS)).push(text[: text.index("bon")], final=False)
    assert deltas == [Delta("call", "weather"), Delta("arguments", '{"city": "Lis')]


@pytest.mark.parametrize(
    ("form", "text"),
    [
        (HERMES, "Use the \n<tool_call> tag. \n"),
        (HERMES, '<tool_call>\n{"name": "unknown", "arguments": {}}\n</tool_call>'),
        (HERMES, '<tool_call>\n{"name": "wea'),
        (XML, "<tool_call>\n<function=unknown>\n</function>\n</tool_call>"),
        (LLAMA, ' {"name": "Ada", "born": 1815}'),
        (LLAMA, '{"name": "wait", "born": 1815}'),
        (LLAMA, "Plain words"),
        (None, '<think>a</think><tool_call>{"name": "wait"}</tool_call>'),
    ],
)
def test_what_is_not_a_call_stays_content(form, text):
    assert parse(text, form) == parse(text, form, sizes=[1]) == Parts(content=text)


@pytest.mark.parametrize(
    ("form", "text", "arguments"),
    [
        (HERMES, '<tool_call>{"arguments": {"days": 1}, "name": "weather"}</tool_call>', '{"days": 1}'),
        (HERMES, '<tool_call>{"name": "weather", "arguments": "{\\"days\\": 1}"}</tool_call>', '{"days": 1}'),
        (HERMES, '<tool_call>{"name": "weather", "arguments": {"days": 1}</tool_call>', '{"days": 1}'),
        (HERMES, '<tool_call>{"name": "weather"}', "{}"),
        (HERMES, '<tool_call>{"name": "weather"}\n</tool_', "{}"),
        (LLAMA, '{"type": "function", "name": "weather", "parameters": {"days": 1}}', '{"days": 1}'),
        (XML, "<tool_call><function=weather><parameter=exact>True</parameter></function>", '{"exact": true}'),
        (XML, "<tool_call><function=weather><parameter=days>two</parameter></function>", '{"days": "two"}'),
        (XML, "<tool_call><function=weather><parameter=note>12</parameter></tool_call>", '{"note": "12"}'),
    ],
)
def test_the_slips_that_models_make_still_give_a_call(form, text, arguments):
    assert parse(text, form) == Parts(calls=[Call("weather", arguments)])


@pytest.mark.parametrize(
    ("thinking", "text", "expected"),
    [
        (BEGUN, "So\n</think>\n\nYes </think>", Parts("So", "Yes </think>")),
        (BEGUN, "Cut short </thi", Parts("Cut short </thi")),
        (MAYBE, "\n<think>\n\n</think>\n\n  code", Parts("", "  code")),
        (MAYBE, " No <think>", Parts("", " No <think>")),
    ],
)
def test_reasoning_is_only_what_opens_the_reply(thinking, text, expected):
    assert parse(text, thinking=thinking) == expected


@each_form
def test_the_first_word_of_content_is_not_held_back(form):
    assert ReplyParser(MAYBE, ToolUse(form, TOOLS)).push("Hi", final=False) == [Delta("content", "Hi")]
