"""A model's chat template: the formats of its tool calls and reasoning, and the prompt for a conversation."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from engine.errors import RequestError
from engine.text import calls, reasoning
from engine.text.calls import CallForm, Hermes
from engine.text.history.abilities import find_abilities
from engine.text.history.fitting import Tools, fit
from engine.text.history.messages import Message, read_messages
from engine.text.reasoning import Thinking
from engine.text.settings import call_form, reasoning_form
from engine.text.tokenizer import Tokenizer

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
"""The values of `reasoning_effort`, in rising order."""
_THINKING_SWITCHES = ("enable_thinking", "thinking")
"""The variables by which templates turn reasoning on and off. DeepSeek's use the second."""


class ChatTemplate:
    def __init__(
        self, tokenizer: Tokenizer, tool_call_parser: str | None = None, reasoning_parser: str | None = None
    ) -> None:
        """A parser that is not named is chosen from the template's source."""
        source = tokenizer.hf.chat_template or ""
        source = "".join(source.values()) if isinstance(source, dict) else source
        can = find_abilities(tokenizer.render_chat)

        form = call_form(tool_call_parser)
        if form is None and (can.tools or can.calls):
            form = next((each for each in calls.FORMS if each.recognises(source)), None)
        if form is None:
            # Whatever the template does with tools, we could not read the calls, so the model is taught Hermes's.
            can = replace(can, tools=False, calls=False)
        self.form: CallForm = form or next(each for each in calls.FORMS if isinstance(each, Hermes))

        # No probe covers every history and schema. If the template still refuses one, it gets a plainer version.
        padded = replace(can, no_opening_user=False, empty_content=False)
        plain_history = replace(padded, calls=False, later_system=False, repeated_roles=False)
        self._attempts = [can, padded, plain_history, replace(padded, tools=False), replace(plain_history, tools=False)]

        own_reasoning = next((each for each in reasoning.FORMS if each.recognises(source)), None)
        self._reasoning = reasoning_form(reasoning_parser) or own_reasoning
        self._nearest_effort = cache(self._find_nearest_effort)

        reasoning_markers = self._reasoning.markers if self._reasoning else ()
        self.tokenizer = tokenizer.with_markers(self.form.markers + reasoning_markers)
        """Detokenize replies with this one: it keeps the special tokens that the parsers need."""

    def encode(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Tools = (),
        variables: Mapping[str, Any] | None = None,
        *,
        reasoning_effort: str | None = None,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
    ) -> tuple[list[int], Thinking]:
        """The prompt's tokens, and whether the reply can open with reasoning.

        `messages` and `tools` are in the shape of OpenAI's chat API. `variables` go to the template, and win over
        those that `reasoning_effort` sets.
        """
        history = read_messages(messages, self.form)
        if continue_final_message:
            _check_continuation(history[-1], add_generation_prompt)
        if add_generation_prompt is None:
            add_generation_prompt = not continue_final_message
        variables = {**self._effort_variables(reasoning_effort), **(variables or {})}
        text = self._render(history, tools, variables, add_generation_prompt, continue_final_message)

        thinking = Thinking.NEVER
        if self._reasoning is not None:
            switched_on = any(variables.get(name) for name in _THINKING_SWITCHES)
            if reasoning_effort == "none" and add_generation_prompt and not switched_on:
                text += self._reasoning.skip(text)
            thinking = self._reasoning.after(text, history[-1]["content"] if continue_final_message else "")
        return self.tokenizer.encode(text, add_special_tokens=False), thinking

    def _render(
        self, history: list[Message], tools: Tools, variables: Mapping[str, Any], opens_reply: bool, continues: bool
    ) -> str:
        refusals = []
        tried = []
        for can in self._attempts:
            fitted = fit(history, tools, can, self.form, continues)
            if fitted not in tried:
                tried.append(fitted)
                try:
                    return self.tokenizer.render_chat(*fitted, variables, opens_reply, continues)
                except RequestError as error:
                    refusals.append(error)
        raise refusals[0]

    def _effort_variables(self, effort: str | None) -> dict[str, Any]:
        if effort is None:
            return {}
        if effort not in EFFORTS:
            raise RequestError(
                f"reasoning_effort must be one of {', '.join(EFFORTS)}, not {effort!r:.40}", "reasoning_effort"
            )
        return self._nearest_effort(effort)

    def _find_nearest_effort(self, wanted: str) -> dict[str, Any]:
        """Templates know different levels, and refuse the others. A tie goes to the higher level."""
        switches = dict.fromkeys(_THINKING_SWITCHES, wanted != "none")
        known = (self._reasoning and self._reasoning.efforts) or EFFORTS
        levels = [level for level in reversed(known) if level != "none" or wanted == "none"]
        greeting, _ = fit([{"role": "user", "content": "Hello"}], (), self._attempts[0], self.form)
        for level in sorted(levels, key=lambda level: abs(EFFORTS.index(level) - EFFORTS.index(wanted))):
            variables = {"reasoning_effort": level, **switches}
            try:
                self.tokenizer.render_chat(greeting, (), variables)
            except RequestError:
                continue
            return variables
        return {"reasoning_effort": wanted, **switches}


def _check_continuation(last: Message, add_generation_prompt: bool | None) -> None:
    if add_generation_prompt:
        raise RequestError(
            "continue_final_message and add_generation_prompt cannot both be true", "add_generation_prompt"
        )
    if "tool_calls" in last or last["role"] == "tool":
        raise RequestError(
            "continue_final_message continues text, but the last message is a tool call or its result",
            "continue_final_message",
        )
