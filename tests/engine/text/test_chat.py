import pytest

from engine.errors import RequestError
from engine.text import Tokenizer
from engine.text.chat import ChatTemplate
from tests.engine.text.samples import BEGUN, HERMES, LLAMA, MAYBE, NEVER, THINKING_TEMPLATE, XML
from tests.tiny import TEMPLATE

HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture
def tokenizer(tiny_model):
    return Tokenizer(tiny_model)


@pytest.mark.parametrize(
    ("source", "form"),
    [
        (THINKING_TEMPLATE, HERMES),
        ({"default": TEMPLATE, "tool_use": THINKING_TEMPLATE}, HERMES),
        ("<tool_call>\n<function={{ name }}>\n<parameter={{ key }}>", XML),
        ('Environment: ipython. Respond as {"name": function name, "parameters": its arguments}', LLAMA),
    ],
)
def test_the_template_says_how_the_model_writes_calls(tokenizer, source, form):
    tokenizer.hf.chat_template = source
    assert ChatTemplate(tokenizer).form is form


def test_the_end_of_the_prompt_says_whether_the_model_thinks(tokenizer):
    assert ChatTemplate(tokenizer).encode([{"role": "user", "content": "<think>"}])[1] is NEVER
    tokenizer.hf.chat_template = THINKING_TEMPLATE
    found = [ChatTemplate(tokenizer).encode(HELLO, (), {"enable_thinking": each})[1] for each in (True, None, False)]
    assert found == [BEGUN, MAYBE, NEVER]


def test_a_template_without_tools_is_told_of_them_in_plain_messages(tokenizer):
    call = {"function": {"name": "wait", "arguments": {}}}
    messages = [
        {"role": "system", "content": "Be brief."},
        *HELLO,
        {"role": "assistant", "content": "", "tool_calls": [call, call]},
        *({"role": "tool", "content": result} for result in "ab"),
    ]
    text = tokenizer.decode(ChatTemplate(tokenizer).encode(messages, [{"function": {"name": "wait"}}])[0])
    assert text.startswith('system\nBe brief.\n\nYou can call these functions:\n<tools>\n{"name": "wait"}\n</tools>')
    written = '<tool_call>\n{"name": "wait", "arguments": {}}\n</tool_call>'
    results = "<tool_response>\na\n</tool_response>\n<tool_response>\nb\n</tool_response>"
    assert text.endswith(f"user\nHello\nassistant\n{written}\n{written}\nuser\n{results}\nassistant\n")


@pytest.mark.parametrize("name", ["chat_template", "tokenize", "messages", "tools"])
def test_a_variable_cannot_steer_transformers(tokenizer, name):
    with pytest.raises(RequestError, match=f"cannot set {name}"):
        ChatTemplate(tokenizer).encode(HELLO, (), {name: "x"})
