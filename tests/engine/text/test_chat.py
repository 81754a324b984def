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
        ("{# <tool_call><function=f><parameter=k> #}{{ tools }}" + TEMPLATE, XML),
        ('ipython. Respond as {"name": its name, "parameters": its arguments}: {{ tools }}' + TEMPLATE, LLAMA),
    ],
)
def test_the_template_says_how_the_model_writes_calls(tokenizer, source, form):
    tokenizer.hf.chat_template = source
    assert ChatTemplate(tokenizer).form is form


def test_a_template_that_only_mentions_a_format_and_shows_no_tools_gets_hermes(tokenizer):
    tokenizer.hf.chat_template = "{# [TOOL_CALLS] #}" + TEMPLATE
    assert ChatTemplate(tokenizer).form is HERMES


def test_named_parsers_win_and_the_model_is_taught_that_format(tokenizer):
    template = ChatTemplate(tokenizer, "QWEN3-CODER", "deepseek_r1")
    tokens, thinking = template.encode(HELLO, [{"function": {"name": "wait"}}])
    assert (template.form, thinking) == (XML, MAYBE)
    assert "<function=the function's name>" in tokenizer.decode(tokens)


def test_a_formats_special_tokens_keep_their_text_only_in_chats(tokenizer, tmp_path):
    tokenizer.hf.add_tokens(["[TOOL_CALLS]"], special_tokens=True)
    tokenizer.hf.save_pretrained(tmp_path)
    plain = Tokenizer(tmp_path)
    (token,) = plain.encode("[TOOL_CALLS]")
    assert ChatTemplate(plain, "mistral").tokenizer.token_bytes(token) == b"[TOOL_CALLS]"
    assert plain.token_bytes(token) == b""


def prompt_of(tokenizer, source, messages=HELLO, variables=None, **options):
    tokenizer.hf.chat_template = source
    tokens, thinking = ChatTemplate(tokenizer).encode(messages, (), variables, **options)
    return tokenizer.decode(tokens), thinking


def test_reasoning_effort_turns_thinking_on_or_off_unless_a_variable_does(tokenizer):
    assert prompt_of(tokenizer, THINKING_TEMPLATE, reasoning_effort="low")[1] == BEGUN
    assert prompt_of(tokenizer, THINKING_TEMPLATE, reasoning_effort="none")[1] is NEVER
    assert (
        prompt_of(tokenizer, THINKING_TEMPLATE, HELLO, {"enable_thinking": True}, reasoning_effort="none")[1] == BEGUN
    )
    text, thinking = prompt_of(tokenizer, TEMPLATE + "{{ '<think>\\n' }}", reasoning_effort="none")
    assert text.endswith("assistant\n<think>\n\n</think>\n\n") and thinking is NEVER


@pytest.mark.parametrize(("asked", "given"), [("low", "low"), ("minimal", "low"), ("medium", "high"), ("max", "high")])
def test_reasoning_effort_becomes_the_nearest_level_that_the_template_knows(tokenizer, asked, given):
    check = "{% if reasoning_effort | default('low') not in ('low', 'high') %}{{ raise_exception('no') }}{% endif %}"
    assert prompt_of(tokenizer, check + TEMPLATE + "{{ reasoning_effort }}", reasoning_effort=asked)[0].endswith(given)


@pytest.mark.parametrize(("prefill", "state"), [("It will", NEVER), ("<think>So", BEGUN), ("<think>a</think>b", NEVER)])
def test_a_final_message_is_continued(tokenizer, prefill, state):
    messages = [*HELLO, {"role": "assistant", "content": prefill}]
    expected = (f"user\nHello\nassistant\n{prefill}", state)
    assert prompt_of(tokenizer, THINKING_TEMPLATE, messages, continue_final_message=True) == expected


def test_the_opening_of_the_reply_can_be_left_out(tokenizer):
    assert prompt_of(tokenizer, TEMPLATE, add_generation_prompt=False)[0] == "user\nHello\n"


@pytest.mark.parametrize(
    ("messages", "options", "error"),
    [
        (HELLO, {"reasoning_effort": "extreme"}, "reasoning_effort must be one of none, minimal"),
        (HELLO, {"continue_final_message": True, "add_generation_prompt": True}, "cannot both be true"),
        ([*HELLO, {"role": "tool", "content": "a"}], {"continue_final_message": True}, "continues text"),
    ],
)
def test_options_that_cannot_be_met_are_refused(tokenizer, messages, options, error):
    with pytest.raises(RequestError, match=error):
        prompt_of(tokenizer, TEMPLATE, messages, **options)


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
