"""What a published chat template writes for an assistant is what we read and allow. The trl package has copies."""

import json

import pytest

from engine.text.calls import ToolUse
from engine.text.chat import ChatTemplate
from engine.text.reply import Parts, ReplyParser
from tests.engine.text.samples import BEGUN, HERMES, LLAMA, MAYBE, NEVER, TOOLS, XML
from tests.engine.text.walker import Walker
from tests.environments import python_with

pytestmark = pytest.mark.slow

ASKED = [{"role": "user", "content": "Will it rain?"}]
OFFERED = [
    {"type": "function", "function": {"name": name, "parameters": each.parameters}} for name, each in TOOLS.items()
]
CALLS = [("weather", {"city": 'São\n"Paulo"', "days": 2, "unit": "7", "hours": [3, 4]}), ("wait", {})]


@pytest.fixture(scope="module")
def templates():
    environment = python_with("trl", "--no-deps", "trl==1.20.0").parents[1]
    return {path.stem: path.read_text() for path in environment.glob("lib/*/site-packages/trl/chat_templates/*.jinja")}


@pytest.fixture(scope="module")
def walker(tiny_model, tmp_path_factory):
    return Walker(tiny_model, tmp_path_factory.mktemp("tags"), "added")


@pytest.mark.parametrize(
    ("name", "form", "expected"),
    [
        ("qwen2_5", HERMES, NEVER),
        ("qwen3", HERMES, MAYBE),
        ("qwen3_thinking_2507", HERMES, BEGUN),
        ("qwen3_coder", XML, NEVER),
        ("qwen3_5_think", XML, BEGUN),
        ("qwen3_5_nothink", XML, NEVER),
        ("llama3_1", LLAMA, NEVER),
        ("llama3_2", LLAMA, NEVER),
    ],
)
def test_a_templates_own_calls_are_read_and_allowed(walker, templates, name, form, expected):
    tokenizer = walker.tokenizer
    tokenizer.hf.chat_template = templates[name]
    template = ChatTemplate(tokenizer)
    tokens, thinking = template.encode(ASKED, OFFERED)
    assert (template.form, thinking) == (form, expected)

    calls = CALLS[:1] if form is LLAMA else CALLS  # Llama's templates take one call a message
    reasoning = "" if thinking is NEVER else "Let me look."
    message = {"role": "assistant", "content": "", "reasoning_content": reasoning}
    message["tool_calls"] = [{"type": "function", "function": {"name": n, "arguments": a}} for n, a in calls]
    prompt = tokenizer.decode(tokens, skip_special_tokens=False)
    whole = tokenizer.hf.apply_chat_template([*ASKED, message], tools=OFFERED, tokenize=False)
    assert whole.startswith(prompt)
    reply = whole.removeprefix(prompt).partition("<|")[0]

    for required in (True, False):
        use = ToolUse(form, TOOLS, required)
        parts = Parts().add(ReplyParser(thinking, use).push(reply, final=True))
        assert (parts.reasoning, parts.content) == (reasoning, "")
        assert [(call.name, json.loads(call.arguments)) for call in parts.calls] == calls
        assert walker.allows(walker.build(None, use, thinking), reply)
