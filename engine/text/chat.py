"""What a model's chat template says about its tools and its reasoning, and the prompts that follow from that."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from engine.text.calls import FORMS, CallForm, Hermes
from engine.text.calls.base import CLOSE_CALL, OPEN_CALL
from engine.text.reply import CLOSE_THOUGHT, OPEN_THOUGHT, Thinking
from engine.text.tokenizer import Tokenizer

Messages = Sequence[Mapping[str, Any]]

_INSTRUCTIONS = f"""You can call these functions:
<tools>
%s
</tools>
To call one, write:
{OPEN_CALL}
{{"name": "the function's name", "arguments": {{"an argument's name": "its value"}}}}
{CLOSE_CALL}"""


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        source = tokenizer.hf.chat_template or ""
        source = "".join(source.values()) if isinstance(source, dict) else source
        self._thinks = OPEN_THOUGHT in source or CLOSE_THOUGHT in source
        self._own_form = next((form for form in FORMS if form.recognises(source)), None)
        self.form: CallForm = self._own_form or Hermes()

    def encode(
        self, messages: Messages, tools: Messages = (), variables: Mapping[str, Any] | None = None
    ) -> tuple[list[int], Thinking]:
        """`tools` and the calls in `messages` are in the shape that transformers gives to templates."""
        if self._own_form is None and (tools or any(map(_is_about_tools, messages))):
            messages, tools = _spell_out(messages, tools), ()
        text = self._tokenizer.render_chat(messages, tools, variables)
        ending = text.rstrip()
        if not self._thinks or ending.endswith(CLOSE_THOUGHT):
            thinking = Thinking.NEVER
        else:
            thinking = Thinking.BEGUN if ending.endswith(OPEN_THOUGHT) else Thinking.MAYBE
        return self._tokenizer.encode(text, add_special_tokens=False), thinking


def _is_about_tools(message: Mapping[str, Any]) -> bool:
    return message.get("role") == "tool" or bool(message.get("tool_calls"))


def _spell_out(messages: Messages, tools: Messages) -> Messages:
    """Put tools, calls and results into plain messages in the Hermes form, for a template with no form that we read."""
    plain: list[dict[str, Any]] = []
    previous = None
    for message in messages:
        if message["role"] == "tool":
            result = f"<tool_response>\n{message['content']}\n</tool_response>"
            if previous == "tool":
                result = f"{plain.pop()['content']}\n{result}"
            plain.append({"role": "user", "content": result})
        else:
            plain.append(each := dict(message))
            calls = [f"{OPEN_CALL}\n{_dump(call['function'])}\n{CLOSE_CALL}" for call in each.pop("tool_calls", ())]
            each["content"] = "\n".join(filter(None, [each.get("content"), *calls]))
        previous = message["role"]
    if tools and plain:
        system = [plain.pop(0)["content"]] if plain[0]["role"] == "system" else []
        instructions = _INSTRUCTIONS % "\n".join(_dump(tool["function"]) for tool in tools)
        plain.insert(0, {"role": "system", "content": "\n\n".join([*system, instructions])})
    return plain


def _dump(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
