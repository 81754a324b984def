"""What holds for every format of tool calls, and how reasoning is told from the answer."""

import json
import random
import sys

import pytest

from engine.text.calls import ToolUse
from engine.text.reasoning import Thinking
from engine.text.reply import Call, Delta, Parts, ReplyParser
from engine.text.settings import reasoning_form
from tests.engine.text.replies import FREE_TOOLS, decoded, markup_of, parse, parse_in_pieces, random_calls
from tests.engine.text.samples import BEGUN, HARMONY, HERMES, LLAMA, MAYBE, NEVER, THINKING, TOOLS, XML, each_form

A_TXT = [("write", {"path": "a.txt"})]
ANALYSIS = Thinking(reasoning_form("gpt-oss"))


@each_form
def test_any_call_parses_back_to_its_arguments_wherever_it_is_cut(form):
    for seed in range(40):
        calls = random_calls(random.Random(seed), markup_of(form))
        parts = parse(form.write(calls), form, seed=seed)
        assert (decoded(parts), parts.content) == (calls, "")


@each_form
def test_damaged_calls_parse_the_same_however_they_are_cut_and_give_json_objects(form):
    for seed in range(60):
        rng = random.Random(seed)
        text = form.write(random_calls(rng, most=2))
        for _ in range(rng.randint(1, 4)):
            start = rng.randrange(len(text) + 1)
            inserted = rng.choice(["", "", *markup_of(form), *"\"'\\{}[],:\n"])
            text = text[:start] + inserted + text[start + rng.choice([0, 1, 2, 12, 1000]) :]
        tools = FREE_TOOLS if seed % 4 else FREE_TOOLS | TOOLS
        parts = parse(text, form, rng.choice(THINKING), tools, stopped=seed % 3 > 0, seed=seed)
        if seed % 3 and seed % 4:  # the model stopped by itself, and no grammar vouches for the text
            assert all(isinstance(arguments, dict) for _, arguments in decoded(parts))


@each_form
def test_a_call_that_a_limit_cuts_short_is_never_valid_with_half_its_arguments(form):
    calls = [("write", {"path": "a.txt", "count": 123, "text": "two\nlines"})]
    text = form.write(calls)
    for length in range(len(text)):
        parts = parse_in_pieces(text[:length], NEVER, ToolUse(form, FREE_TOOLS), False, [5])
        try:
            found = decoded(parts)
        except json.JSONDecodeError:
            continue
        assert found in ([], calls), text[:length]


@each_form
def test_arguments_are_sent_before_the_call_ends(form):
    text = form.write([("write", {"note": "Lisbon, Portugal"})])
    deltas = ReplyParser(NEVER, ToolUse(form, FREE_TOOLS)).push(text[: text.index("ugal")], final=False)
    assert deltas[0] == Delta("call", "write")
    assert deltas[1].kind == "arguments" and deltas[1].text.endswith('"Lisbon, Port')


@each_form
def test_the_first_word_of_content_is_not_held_back(form):
    assert ReplyParser(MAYBE, ToolUse(form, FREE_TOOLS)).push("Hi", final=False) == [Delta("content", "Hi")]


@each_form
def test_a_call_to_a_tool_that_is_not_on_offer_stays_content(form):
    text = form.write([("unknown", {"path": "a"})])
    assert parse(text, form) == Parts(content='{"path": "a"}' if form is HARMONY else text)


@pytest.mark.parametrize("form", [HERMES, XML])
def test_content_may_stand_before_and_after_calls(form):
    parts = parse(f"<think>\nIs 1 <2?\n\nYes\n</think>\n\nFirst.\n{form.write(A_TXT)}\nThen.\n", form, MAYBE)
    assert (parts.reasoning, parts.content, decoded(parts)) == ("Is 1 <2?\n\nYes", "First.\nThen.\n", A_TXT)


def count_steps(function):
    """Python's function calls and generator resumptions: a measure of work that does not depend on the machine."""
    steps = 0

    def count(frame, event, argument):
        nonlocal steps
        steps += 1

    sys.setprofile(count)
    try:
        function()
    finally:
        sys.setprofile(None)
    return steps


@pytest.mark.parametrize("thinking", [NEVER, BEGUN], ids=["content", "reasoning"])
@pytest.mark.parametrize(
    ("form", "opening", "repeated"),
    [
        (HERMES, "", '<tool_call>{"arguments": {"a": "'),
        (HERMES, "", '{"name": "write", "arguments": {"path": '),
        (HERMES, '<tool_call>{"name": "write", "arguments": {"path": "', '", "x'),
        (HERMES, "a", "\n   "),
        (XML, "", "<tool_call>\n<function=write>\n<parameter=path>\na\n</function>\n"),
        (XML, "<function=write><parameter=path>", "</parameter> and "),
        (XML, "", "<function="),
    ],
)
def test_parsing_takes_work_in_proportion_to_the_text(form, opening, repeated, thinking):
    use = ToolUse(form, FREE_TOOLS)
    short, long = (
        count_steps(lambda count=count: parse_in_pieces(opening + repeated * count, thinking, use, True, [16]))
        for count in (40, 160)
    )
    assert long < 6 * short  # it would be 16 times if the work were quadratic


@pytest.mark.parametrize(
    ("thinking", "text", "expected"),
    [
        (BEGUN, "So\n</think>\n\nYes </think>", Parts("So", "Yes </think>")),
        (BEGUN, "Cut short </thi", Parts("Cut short </thi")),
        (MAYBE, "\n<think>\n\n</think>\n\n  code", Parts("", "  code")),
        (MAYBE, " No <think>", Parts("", " No <think>")),
        (
            NEVER,
            '<think>a</think><tool_call>{"name": "wait"}',
            Parts("", '<think>a</think><tool_call>{"name": "wait"}'),
        ),
        (Thinking(reasoning_form("mistral")), "[THINK]So[/THINK]Yes", Parts("So", "Yes")),
        (Thinking(reasoning_form("gemma4")), "<|channel>thought\nSo\n<channel|>Yes", Parts("So", "Yes")),
        (
            ANALYSIS,
            "<|channel|>analysis<|message|>So<|end|><|start|>assistant<|channel|>final<|message|>Use <|end|> here",
            Parts("So", "Use <|end|> here"),
        ),
        (ANALYSIS, "<|channel|>analysis<|message|>So<|end|><|start|>assistant<|channel|>fi", Parts("So")),
    ],
)
def test_reasoning_is_only_what_opens_the_reply(thinking, text, expected):
    assert parse(text, thinking=thinking) == expected


@pytest.mark.parametrize("form", [HERMES, XML])
@pytest.mark.parametrize("ending", ["", "\n</think>\n\n"])
@pytest.mark.parametrize("count", [1, 2])
def test_a_whole_call_ends_the_reasoning(form, ending, count):
    parts = parse(f"I will write it.\n{form.write(A_TXT * count)}{ending}", form, BEGUN)
    assert (parts.reasoning, parts.content, decoded(parts)) == ("I will write it.", "", A_TXT * count)


@pytest.mark.parametrize(
    ("form", "mention"),
    [
        (HERMES, "I should use <tool_call> tags"),
        (HERMES, 'Perhaps <tool_call>{"name": "write", "arguments": {"path": "'),
        (XML, "Perhaps <tool_call>\n<function=write>\n<parameter=path>\nand so on"),
    ],
)
def test_reasoning_that_only_mentions_a_call_goes_on(form, mention):
    parts = parse(f"{mention}\n</think>\n\n{form.write(A_TXT)}", form, BEGUN)
    assert (parts.reasoning, parts.content, decoded(parts)) == (mention, "", A_TXT)


def test_under_a_grammar_a_call_in_the_reasoning_is_not_returned_unchecked():
    draft = HERMES.write([("weather", {"days": "many"})])
    assert parse(f"{draft}</think>No.", HERMES, BEGUN, TOOLS) == Parts(draft, "No.")


def test_harmony_may_announce_a_call_and_name_its_recipient_in_either_place():
    opening = "<|channel|>analysis<|message|>So<|end|><|start|>assistant<|channel|>commentary<|message|>On it.<|end|>"
    for header in (
        "<|channel|>commentary to=functions.wait <|constrain|>json",
        " to=functions.wait<|channel|>commentary json",
        "<|channel|>analysis to=functions.wait code",
    ):
        parts = parse(f"{opening}<|start|>assistant{header}<|message|>{{}}", HARMONY, ANALYSIS)
        assert parts == Parts("So", "On it.", [Call("wait", "{}")])


@pytest.mark.parametrize("text", [' {"name": "Ada", "born": 1815}', '{"name": "wait", "born": 1815}', "[1, 2]", "```"])
def test_json_that_is_no_call_stays_llamas_content(text):
    assert parse(text, LLAMA) == Parts(content=text)
