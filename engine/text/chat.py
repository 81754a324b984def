"""What a model's chat template says about its tools and its reasoning, and the prompts that follow from that."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from engine.errors import RequestError
from engine.text import calls, reasoning
from engine.text.calls import CallForm, Hermes
from engine.text.calls.base import CLOSE_CALL, OPEN_CALL
from engine.text.reasoning import Thinking
from engine.text.settings import call_form, reasoning_form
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
    def __init__(
        self, tokenizer: Tokenizer, tool_call_parser: str | None = None, reasoning_parser: str | None = None
    ) -> None:
        """A parser that is not named is chosen from the template's source."""
        source = tokenizer.hf.chat_template or ""
        source = "".join(source.values()) if isinstance(source, dict) else source
        self._own_form = next((form for form in calls.FORMS if form.recognises(source)), None)
        self.form: CallForm = call_form(tool_call_parser) or self._own_form or Hermes()
        own_reasoning = next((form for form in reasoning.FORMS if form.recognises(source)), None)
        self._reasoning = reasoning_form(reasoning_parser) or own_reasoning
        self.tokenizer = tokenizer.with_markers(
            self.form.markers + (self._reasoning.markers if self._reasoning else ())
        )
        """Detokenize replies with this one: it keeps the special tokens that the parsers need."""

    def encode(
        self,
        messages: Messages,
        tools: Messages = (),
        variables: Mapping[str, Any] | None = None,
        *,
        reasoning_effort: str | None = None,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
    ) -> tuple[list[int], Thinking]:
        """The prompt's tokens, and whether the reply can open with reasoning."""
        if continue_final_message and add_generation_prompt:
            raise RequestError(
                "continue_final_message and add_generation_prompt cannot both be true", "add_generation_prompt"
            )
        if add_generation_prompt is None:
            add_generation_prompt = not continue_final_message
        if reasoning_effort is not None:
            variables = {
                "reasoning_effort": reasoning_effort,
                "enable_thinking": reasoning_effort != "none",
                **(variables or {}),
            }
        if self._own_form is None and (tools or any(map(_is_about_tools, messages))):
            messages = _spell_out(messages, tools)
            tools = ()
        text = self.tokenizer.render_chat(messages, tools, variables, add_generation_prompt, continue_final_message)
        prefill = messages[-1].get("content", "") if continue_final_message else ""
        thinking = self._reasoning.after(text, prefill) if self._reasoning else Thinking.NEVER
        return self.tokenizer.encode(text, add_special_tokens=False), thinking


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
            written = [f"{OPEN_CALL}\n{_dump(call['function'])}\n{CLOSE_CALL}" for call in each.pop("tool_calls", ())]
            each["content"] = "\n".join(filter(None, [each.get("content"), *written]))
        previous = message["role"]
    if tools and plain:
        system = [plain.pop(0)["content"]] if plain[0]["role"] == "system" else []
        instructions = _INSTRUCTIONS % "\n".join(_dump(tool["function"]) for tool in tools)
        plain.insert(0, {"role": "system", "content": "\n\n".join([*system, instructions])})
    return plain


def _dump(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
