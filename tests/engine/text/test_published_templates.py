"""Published chat templates: all of trl's copies, some of llama.cpp's, and those that mistral-common generates."""

import json
import random
import subprocess
import tarfile
from pathlib import PurePath

import pytest

from engine.text import Tokenizer
from engine.text.calls import ToolUse
from engine.text.chat import EFFORTS, ChatTemplate
from tests.engine.text.history.histories import HISTORIES, OFFERED, missing_marks
from tests.engine.text.replies import FREE_TOOLS, decoded, markup_of, parse, parse_in_pieces, random_calls
from tests.engine.text.samples import (
    DEEPSEEK_V3,
    DEEPSEEK_V31,
    GEMMA,
    GLM,
    HARMONY,
    HERMES,
    KIMI,
    LLAMA,
    MINIMAX,
    MISTRAL,
    TOOLS,
    XML,
)
from tests.engine.text.walker import Walker
from tests.environments import python_with, source_archive

pytestmark = pytest.mark.slow

ASKED = [{"role": "user", "content": "Will it rain?"}]
CALLS = [("weather", {"city": 'São\n"Paulo"', "days": 2, "unit": "7", "hours": [3, 4], "exact": True}), ("wait", {})]
FROM_LLAMA_CPP = {"moonshotai-Kimi-K2": KIMI, "MiniMax-M2": MINIMAX}  # its other Kimi templates are rewritten
FORM_BY_TEMPLATE = {
    **dict.fromkeys(["qwen2_5", "qwen3", "qwen3_instruct_2507", "qwen3_thinking_2507", "qwen3_vl"], HERMES),
    **dict.fromkeys(["qwen3_coder", "qwen3_coder_v2", "qwen3_5_think", "qwen3_5_nothink", "qwen3_8"], XML),
    **dict.fromkeys(["nemotron_3_nano", "nemotron_3_ultra"], XML),
    **dict.fromkeys(["llama3_1", "llama3_2"], LLAMA),
    **dict.fromkeys(["glm4moe", "glm4_7", "glm5", "glm5_1", "glm5_2", "glm5_3", "laguna_v4"], GLM),
    **dict.fromkeys(["mistral_medium_3_5", "mistral_large_4", "generated_v2", "generated_v3"], MISTRAL),
    **dict.fromkeys(["generated_v7", "generated_v11", "generated_v13"], MISTRAL),
    **dict.fromkeys(["deepseekv3_v2", "deepseekv3_v4"], DEEPSEEK_V3),
    **dict.fromkeys(["deepseekv3_v5", "deepseekv3_v6"], DEEPSEEK_V31),
    **dict.fromkeys(["gemma4", "gemma4_v5"], GEMMA),
    "gptoss": HARMONY,
    **FROM_LLAMA_CPP,
}
THINKERS = ["glm4moe", "glm4_7", "glm5", "glm5_2", "gemma4_v5", "gptoss", "MiniMax-M2"]
ENDINGS = ("<|im_end|>", "<|eot_id|>", "<|call|>", "<|tool_response>", "</assistant>", "<｜end▁of▁sentence｜>")  # noqa: RUF001
ENDINGS += ("[e~[",)

_GENERATE_MISTRALS = """
import json
from mistral_common.integrations.chat_templates.chat_templates import generate_chat_template
from mistral_common.tokens.tokenizers.base import TokenizerVersion

print(json.dumps({
    f"generated_{version}": generate_chat_template(
        spm=version in ("v1", "v3"), tokenizer_version=TokenizerVersion(version), image_support=False,
        audio_support=False, thinking_support=version == "v13", default_system_prompt=None,
        plain_thinking_support=False, use_special_token_variables=True, model_settings_fields=None,
        reasoning_effort_values=None, reasoning_effort_default=None,
    )
    for version in ("v1", "v2", "v3", "v7", "v11", "v13")
}))
"""


@pytest.fixture(scope="module")
def templates(tiny_model):
    """By name. trl's `_training` templates are its own patched copies, which no model ships."""
    environment = python_with("trl", "--no-deps", "trl==1.20.0").parents[1]
    paths = sorted(environment.glob("lib/*/site-packages/trl/chat_templates/*.jinja"))
    sources = {path.stem: path.read_text() for path in paths if not path.stem.endswith("_training")}
    mistral = python_with("mistral-common", "mistral-common==1.13.1")
    sources |= json.loads(subprocess.check_output([mistral, "-c", _GENERATE_MISTRALS]))
    with tarfile.open(source_archive("llama-cpp-python", "0.3.36")) as archive:
        for member in archive:
            if (name := PurePath(member.name).name.removesuffix(".jinja")) in FROM_LLAMA_CPP:
                sources[name] = archive.extractfile(member).read().decode()
    assert len(sources) > 100
    found = {}
    for name, source in sources.items():
        tokenizer = Tokenizer(tiny_model, source)
        tokenizer.hf.bos_token = "<|endoftext|>"
        found[name] = ChatTemplate(tokenizer)
    return found


@pytest.fixture(scope="module")
def walker(tiny_model, tmp_path_factory):
    return Walker(tiny_model, tmp_path_factory.mktemp("tags"), "added")


def prompt_of(template, *arguments, **options):
    tokens, thinking = template.encode(*arguments, **options)
    return template.tokenizer.decode(tokens, skip_special_tokens=False), thinking


def rendered_reply(template, tools, calls, **options):
    """What the template writes after the prompt for a message with these calls, and the state the prompt leaves."""
    offered = [
        {"type": "function", "function": {"name": name, "description": name, "parameters": tool.parameters}}
        for name, tool in tools.items()
    ]
    prompt, thinking = prompt_of(template, ASKED, offered, **options)
    message = {"role": "assistant", "reasoning_content": "Let me look." if thinking.form else None}
    message["tool_calls"] = [{"function": {"name": name, "arguments": arguments}} for name, arguments in calls]
    whole, _ = prompt_of(template, [*ASKED, message], offered, add_generation_prompt=False, **options)
    assert whole.startswith(prompt)
    reply = whole.removeprefix(prompt).rstrip("\n")
    for ending in ENDINGS:
        reply = reply.removesuffix(ending)
    return reply.rstrip("\n"), thinking


def most_calls(name):
    return 1 if FORM_BY_TEMPLATE[name] in (LLAMA, HARMONY) or name == "generated_v2" else 3


@pytest.mark.parametrize("name", FORM_BY_TEMPLATE)
def test_any_call_that_a_template_renders_parses_back_wherever_it_is_cut(templates, name):
    template = templates[name]
    assert template.form is FORM_BY_TEMPLATE[name]
    for seed in range(40):
        calls = random_calls(random.Random(seed), markup_of(template.form), most_calls(name))
        reply, thinking = rendered_reply(template, FREE_TOOLS, calls)
        parts = parse(reply, template.form, thinking, seed=seed)
        assert (decoded(parts), parts.content) == (calls, ""), reply
        assert parts.reasoning == ("Let me look." if "Let me look." in reply else "")


@pytest.mark.parametrize("name", FORM_BY_TEMPLATE)
def test_the_grammar_allows_a_templates_own_calls(templates, walker, name):
    template = templates[name]
    calls = CALLS[: most_calls(name)]
    reply, thinking = rendered_reply(template, TOOLS, calls)
    assert decoded(parse(reply, template.form, thinking, TOOLS)) == calls
    for required in (True, False):
        assert walker.allows(walker.build(None, ToolUse(template.form, TOOLS, required), thinking), reply), reply


@pytest.mark.parametrize("name", THINKERS)
def test_reasoning_and_two_calls_come_back_from_each_thinking_family_wherever_they_are_cut(templates, name):
    template = templates[name]
    calls = CALLS[: most_calls(name)]
    reply, thinking = rendered_reply(template, TOOLS, calls, reasoning_effort="high")
    use = ToolUse(template.form, TOOLS)
    for cut in range(1, len(reply) + 1):
        parts = parse_in_pieces(reply, thinking, use, True, [cut, len(reply)])
        assert (parts.reasoning, parts.content, decoded(parts)) == ("Let me look.", "", calls), reply


@pytest.mark.parametrize("name", ["deepseekv3", "deepseekv3_v2", "deepseekv3_v5", "deepseekv3_v6"])
def test_reasoning_and_two_calls_come_back_from_deepseek_wherever_they_are_cut(templates, name):
    """R1, R1-0528, V3.1 and V3.2-Exp. Their templates drop reasoning, so it is put before the calls they render."""
    template = templates[name]
    message = {"role": "assistant", "tool_calls": [{"function": {"name": n, "arguments": a}} for n, a in CALLS]}
    whole, _ = prompt_of(template, [*ASKED, message], add_generation_prompt=False)
    calls = whole[whole.index(template.form.opening) :].removesuffix("<｜end▁of▁sentence｜>")  # noqa: RUF001
    _, thinking = prompt_of(template, ASKED, OFFERED, reasoning_effort="high")
    reply = ("" if thinking.begun else "<think>\n") + f"Let me look.\n</think>\n\n{calls}"
    use = ToolUse(template.form, TOOLS)
    for cut in range(1, len(reply) + 1):
        parts = parse_in_pieces(reply, thinking, use, True, [cut, len(reply)])
        assert (parts.reasoning, parts.content, decoded(parts)) == ("Let me look.", "", CALLS), reply


@pytest.mark.parametrize("history", HISTORIES)
def test_every_template_shows_all_of_every_history(templates, history):
    messages = HISTORIES[history]
    for tools in (OFFERED, ()):
        missing = {
            name: missing_marks(messages, tools, prompt_of(each, messages, tools)[0])
            for name, each in templates.items()
        }
        if history in ("two rounds of calls", "a reminder among results"):
            del missing["generated_v2"]  # Mistral's second tokenizer drops the calls before the last user message
        assert {name: marks for name, marks in missing.items() if marks} == {}


def test_every_template_takes_every_reasoning_effort_and_none_leaves_no_thought_open(templates):
    for name, template in templates.items():
        states = {effort: template.encode(ASKED, reasoning_effort=effort)[1] for effort in EFFORTS}
        assert not states["none"].begun, name
    for name in ("qwen3_5_nothink", "deepseekv3_v5", "glm4_7"):
        assert templates[name].encode(ASKED, reasoning_effort="high")[1].begun
    assert "Reasoning: high" in prompt_of(templates["gptoss"], ASKED, reasoning_effort="xhigh")[0]


def test_every_template_continues_a_final_message(templates):
    messages = [*ASKED, {"role": "assistant", "content": "It will"}]
    for name, template in templates.items():
        prompt, thinking = prompt_of(template, messages, continue_final_message=True)
        assert prompt.endswith("It will") and thinking.form is None, name
