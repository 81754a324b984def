"""Tools, chat templates and replies in the forms that models write."""

import json
import shutil

import pytest

from engine.text.calls import FORMS, Tool
from engine.text.reasoning import Thinking
from engine.text.settings import call_form, reasoning_form

XML = call_form("qwen3_coder")
HERMES = call_form("hermes")
LLAMA = call_form("llama3")
MISTRAL = call_form("mistral")
GLM = call_form("glm47")
DEEPSEEK_V3 = call_form("deepseekv3")
DEEPSEEK_V31 = call_form("deepseekv31")
DSML = call_form("deepseekv32")
KIMI = call_form("kimi_k2")
MINIMAX = call_form("minimax-m2")
GEMMA = call_form("gemma4")
HARMONY = call_form("gpt-oss")

each_form = pytest.mark.parametrize("form", FORMS, ids=lambda form: type(form).__name__)

NEVER = Thinking.NEVER
MAYBE = Thinking(reasoning_form("qwen3"))
BEGUN = Thinking(reasoning_form("qwen3"), begun=True)
THINKING = [NEVER, MAYBE, BEGUN]

WEATHER = {
    "type": "object",
    "properties": {
        "city": {"type": "string"},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
        "unit": {"type": "string", "enum": ["c", "celsius", "7"]},
        "code": {"type": "string", "pattern": "^[0-9]{2}$"},
        "note": {"anyOf": [{"type": "string", "maxLength": 3}, {"type": "null"}]},
        "hours": {"type": "array", "items": {"$ref": "#/$defs/hour"}, "maxItems": 2},
        "exact": {"type": "boolean"},
    },
    "required": ["city", "days"],
    "additionalProperties": False,
    "$defs": {"hour": {"type": "integer", "minimum": 0, "maximum": 23}},
}
PERSON = {
    "type": "object",
    "properties": {"name": {"type": "string", "pattern": "^[a-z]{3,20}$"}, "adult": {"type": "boolean"}},
    "required": ["name", "adult"],
    "additionalProperties": False,
}
"""Every value is short, so that a random model comes to the end."""
NOTHING = {"type": "object", "properties": {}, "additionalProperties": False}
TOOLS = {"weather": Tool("weather", WEATHER, strict=True), "wait": Tool("wait", NOTHING, strict=True)}

THINKING_TEMPLATE = (
    "{% if tools %}<|im_start|>system\nCall these in <tool_call> tags: {{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
    "{% if enable_thinking %}<think>\n{% elif enable_thinking is not none %}<think>\n\n</think>\n\n{% endif %}"
)
"""It thinks if `enable_thinking` is true, leaves that to the model if it is null, and otherwise does not."""
END_OF_THOUGHT = 0


def save_thinker(model, folder):
    """A copy of a tiny model with the template above. As in Qwen's vocabulary, `</think>` is one ordinary token."""
    shutil.copytree(model, folder, dirs_exist_ok=True)
    (folder / "chat_template.jinja").write_text(THINKING_TEMPLATE)
    tokenizer = json.loads((folder / "tokenizer.json").read_text().replace("<|endoftext|>", "</think>"))
    tokenizer["added_tokens"][END_OF_THOUGHT]["special"] = False
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return folder


def write_calls(form, calls):
    """`calls` are names with their arguments."""
    if form is LLAMA:
        return "; ".join(_dump({"name": name, "parameters": arguments}) for name, arguments in calls)
    if form is HERMES:
        bodies = [_dump({"name": name, "arguments": arguments}) for name, arguments in calls]
    else:
        bodies = [f"<function={name}>\n{_parameters(arguments)}</function>" for name, arguments in calls]
    return "\n".join(f"<tool_call>\n{body}\n</tool_call>" for body in bodies)


def _parameters(arguments):
    texts = {key: value if isinstance(value, str) else _dump(value) for key, value in arguments.items()}
    return "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in texts.items())


def _dump(value):
    return json.dumps(value, ensure_ascii=False)
