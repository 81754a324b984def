"""Histories under small templates, each with one of the limits that published templates have."""

import copy

import pytest

from engine.errors import RequestError
from engine.text import Tokenizer
from engine.text.chat import ChatTemplate
from tests.engine.text.history.histories import (
    AGAIN,
    ASK,
    HISTORIES,
    OFFERED,
    call,
    calling,
    missing_marks,
    result,
    say,
)

SHOW_TOOLS = "{% if tools %}Use <tool_call>: {{ tools | tojson }}\n{% endif %}"
SHOW_CALLS = "{% for c in m.tool_calls %}({{ c.function.arguments | tojson }}){% endfor %}"


def template(check="false", tools=SHOW_TOOLS, content="{{ m.content }}", calls=SHOW_CALLS):
    """`check` is the condition under which it refuses the message `m`."""
    refusal = f"{{% if {check} %}}{{{{ raise_exception('refused') }}}}{{% endif %}}"
    return f"{tools}{{% for m in messages %}}{refusal}{{{{ m.role }}}}: {content}{calls}|{{% endfor %}}"


ANYTHING = template()
SYSTEM_FIRST = template("m.role == 'system' and not loop.first")
ONE_CALL = template(calls="{% if m.tool_calls %}({{ m.tool_calls[0].function.arguments | tojson }}){% endif %}")
LIMITED = {
    "system first": SYSTEM_FIRST,
    "drops system messages": template(content="{% if m.role != 'system' %}{{ m.content }}{% endif %}"),
    "alternating roles": template("m.role != ['user', 'assistant'][loop.index0 % 2]", tools="", calls=""),
    "needs a user": template("'user' not in messages | map(attribute='role')"),
    "drops a lone system message": template(
        content="{% if loop.length > 1 or m.role == 'user' %}{{ m.content }}{% endif %}"
    ),
    "no empty message": template("not m.content and not m.tool_calls"),
    "one call a message": ONE_CALL,
    "string arguments": template(calls="{% for c in m.tool_calls %}{{ '(' + c.function.arguments }}{% endfor %}"),
    "named results": template("m.role == 'tool' and not m.name"),
    "content or calls": template("m.content and m.tool_calls"),
    "no user after a result": template("m.role == 'user' and not loop.first and loop.previtem.role == 'tool'"),
    "content in parts": template(content="{% for part in m.content %}{{ part.text }}{% endfor %}"),
    "Mistral's ids": template("m.role == 'tool' and m.tool_call_id | length != 9", "[TOOL_CALLS]{{ tools | tojson }}"),
    "simple schemas": template(
        tools="<tool_call>{% for t in tools or [] %}{{ '' + t.function.description }}"
        "{% for p in t.function.parameters.properties.values() %}{{ '' + p.type }}{% endfor %}{% endfor %}"
    ),
}


@pytest.fixture(scope="module")
def prompt(tiny_model):
    tokenizer = Tokenizer(tiny_model)
    templates = {}

    def render(source, messages, tools=()):
        tokenizer.hf.chat_template = source
        if source not in templates:
            templates[source] = ChatTemplate(tokenizer)
        return tokenizer.decode(templates[source].encode(messages, tools)[0])

    return render


@pytest.mark.parametrize("limit", LIMITED)
def test_every_history_reaches_the_prompt_whole(prompt, limit):
    for name, messages in HISTORIES.items():
        before = copy.deepcopy(messages)
        assert not missing_marks(messages, OFFERED, prompt(LIMITED[limit], messages, OFFERED)), name
        assert messages == before


def test_system_messages_are_merged_or_moved_only_if_the_template_needs_it(prompt):
    messages = [say("system", "a"), say("developer", "b"), say("user", "c"), say("system", "d")]
    assert prompt(ANYTHING, messages) == "system: a|system: b|user: c|system: d|"
    assert prompt(SYSTEM_FIRST, messages) == "system: a\n\nb|user: c|user: d|"


@pytest.mark.parametrize("arguments", ['{"text": "milk and', "null", "[]", "", None, "7", '{"a": "\\ud800"}'])
def test_earlier_arguments_that_are_no_object_are_shown_as_an_empty_one(prompt, arguments):
    messages = [say("user", "a"), say("assistant", None, tool_calls=[call("c1", arguments)])]
    assert prompt(ANYTHING, messages) == "user: a|assistant: ({})|"


def test_results_follow_their_calls_in_order(prompt):
    messages = [ASK, calling("A", "B"), result("B"), AGAIN, result("A")]
    first = '({"path": "A"})'
    second = '({"path": "B"})'
    assert f"assistant: {first}{second}|tool: ADONE|tool: BDONE|user" in prompt(ANYTHING, messages)
    assert f"assistant: {first}|tool: ADONE|assistant: {second}|tool: BDONE|user" in prompt(ONE_CALL, messages)


def test_an_id_that_every_turn_uses_again_belongs_to_the_latest_call(prompt):
    turn = say("assistant", None, tool_calls=[call("call_0", "{}")])
    messages = [say("user", "a"), turn, say("user", "b"), turn, say("tool", "c", tool_call_id="call_0")]
    assert prompt(ANYTHING, messages) == "user: a|assistant: ({})|user: b|assistant: ({})|tool: c|"


@pytest.mark.parametrize(
    "fields",
    [{"reasoning": "So"}, {"reasoning_content": "So"}, {"content": [{"type": "thinking", "thinking": "So"}]}],
)
def test_reasoning_reaches_the_template_under_any_of_its_names(prompt, fields):
    source = template(content="{{ m.content }}{{ m.reasoning_content }}")
    assert prompt(source, [say("user", "a"), {"role": "assistant", **fields}]) == "user: a|assistant: So|"


@pytest.mark.parametrize(
    ("message", "error"),
    [
        ("Hello", r"messages\[0\] must be an object with a role"),
        ({"role": "user"}, "has no content"),
        (say("user", 7), "must be a string or a list"),
        (say("user", [{"type": "image_url"}]), "'image_url' is not supported"),
        (say("user", "a", tool_calls=[call("c1", "{}")]), "only an assistant"),
        (say("assistant", "a", tool_calls=[{"id": "c1"}]), "must have a function with a name"),
    ],
)
def test_what_is_no_message_is_refused_by_name(prompt, message, error):
    with pytest.raises(RequestError, match=error):
        prompt(ANYTHING, [message])
