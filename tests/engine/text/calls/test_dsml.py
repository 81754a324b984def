"""DeepSeek-V3.2: its chat format, which no checkpoint has as a template, and tags that contain a special token."""

# ruff: noqa: RUF001  (the tags are spelt with full-width bars)

import random

import pytest

from engine.text import TextStream, Tokenizer
from engine.text.calls import Tool, ToolUse
from engine.text.chat import ChatTemplate
from tests.engine.text.history.histories import ASK, HISTORIES, OFFERED, calling, missing_marks, result, say
from tests.engine.text.replies import decoded, markup_of, parse, random_calls
from tests.engine.text.samples import DSML, TOOLS
from tests.engine.text.walker import Walker

CALLS = [("weather", {"city": "a < b </c>", "days": 2, "hours": [3]}), ("wait", {})]


@pytest.fixture(scope="module")
def folder(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    hf = Tokenizer(tiny_model).hf
    hf.chat_template = None
    hf.add_tokens(["｜DSML｜"], special_tokens=True)
    hf.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def template(folder):
    return ChatTemplate(Tokenizer(folder))


def prompt_of(template, *arguments, **options):
    tokens, thinking = template.encode(*arguments, **options)
    return template.tokenizer.decode(tokens, skip_special_tokens=False), thinking


def test_reasoning_is_kept_only_since_the_last_question(template):
    messages = [
        say("system", "Be brief."),
        say("user", "One?"),
        say("assistant", "Yes.", reasoning_content="Dropped."),
        say("user", "Two?"),
        calling("a", "b", reasoning_content="Kept."),
        result("a"),
        result("b"),
    ]
    prompt, thinking = prompt_of(template, messages, reasoning_effort="high")
    assert template.form is DSML and thinking.begun
    assert prompt == (
        "<｜begin▁of▁sentence｜>Be brief.<｜User｜>One?<｜Assistant｜></think>Yes.<｜end▁of▁sentence｜>"
        "<｜User｜>Two?<｜Assistant｜><think>Kept.</think>\n\n<｜DSML｜function_calls>\n"
        '<｜DSML｜invoke name="write">\n<｜DSML｜parameter name="path" string="true">a</｜DSML｜parameter>\n'
        '</｜DSML｜invoke>\n<｜DSML｜invoke name="write">\n'
        '<｜DSML｜parameter name="path" string="true">b</｜DSML｜parameter>\n</｜DSML｜invoke>\n'
        "</｜DSML｜function_calls><｜end▁of▁sentence｜>\n\n"
        "<function_results>\n<result>aDONE</result>\n<result>bDONE</result>\n</function_results>\n\n<think>"
    )
    assert prompt_of(template, messages)[0].endswith("</function_results>\n\n</think>")


def test_every_history_is_shown_whole(template):
    for messages in HISTORIES.values():
        assert not missing_marks(messages, OFFERED, prompt_of(template, messages, OFFERED)[0])


def test_a_rendered_reply_parses_back_wherever_it_is_cut(template):
    prompt, thinking = prompt_of(template, [ASK], OFFERED, reasoning_effort="high")
    for seed in range(15):
        calls = random_calls(random.Random(seed), markup_of(DSML))
        written = [{"function": {"name": name, "arguments": arguments}} for name, arguments in calls]
        message = say("assistant", None, reasoning_content="Let me look.", tool_calls=written)
        whole, _ = prompt_of(template, [ASK, message], OFFERED, reasoning_effort="high", add_generation_prompt=False)
        parts = parse(whole.removeprefix(prompt).removesuffix("<｜end▁of▁sentence｜>"), DSML, thinking, seed=seed)
        assert (parts.reasoning, parts.content, decoded(parts)) == ("Let me look.", "", calls)


@pytest.mark.parametrize("value", ["7", 7, "null", None, "[1]", [1]])
def test_a_parameter_of_any_type_keeps_the_one_that_it_states(value):
    calls = [("f", {"x": value})]
    assert decoded(parse(DSML.write(calls), DSML, tools={"f": Tool("f", {"type": "object"})})) == calls


@pytest.mark.parametrize("required", [True, False])
def test_a_grammar_takes_the_special_token_inside_each_tag_and_the_parser_sees_it(folder, template, tmp_path, required):
    walker = Walker(folder, tmp_path, "spelt out")
    grammar = walker.build(None, ToolUse(DSML, TOOLS, required))
    reply = DSML.write(CALLS)
    assert walker.allows(grammar, reply)
    assert walker.allows(grammar, f"If 1 < 2:\n\n{reply}") != required
    assert not walker.allows(grammar, reply.replace(">2<", ">0<"))
    assert TextStream(template.tokenizer, [1], ()).push(template.tokenizer.encode(reply), "length") == reply
