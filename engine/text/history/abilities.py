"""Finds out what a chat template can render, by trying it on small conversations.

Reading a template's source would not do: some raise an error at what they cannot render, and some silently drop it.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from engine.errors import RequestError
from engine.text.history.messages import Message

Render = Callable[[Sequence[Message], Sequence[Mapping[str, Any]]], str]
"""Gives the prompt for messages and tools, or raises `RequestError`."""


@dataclass(frozen=True)
class Abilities:
    """Each is true if the template renders the thing named. The defaults describe a template that renders anything."""

    string_content: bool = True
    """If false, it wants content as a list of parts."""
    empty_content: bool = True
    """Not probed, nor is `no_opening_user`: a template that lacks either says so, and the next attempt does without."""
    system: bool = True
    later_system: bool = True
    """A system message that is not the first message."""
    repeated_roles: bool = True
    no_opening_user: bool = True
    """A conversation in which the first message after the system prompt is not a user's."""
    system_alone: bool = True
    tools: bool = True
    tools_without_user: bool = True
    """If false, it writes the tools into a user message, and so needs one at the start."""
    bare_tools: bool = True
    """A tool with no description and no parameters."""
    calls: bool = True
    dict_arguments: bool = True
    """If false, it wants arguments as a JSON string."""
    unnamed_results: bool = True
    parallel_calls: bool = True
    content_with_calls: bool = True
    """If false, it refuses content beside a call and its reasoning."""
    orphan_results: bool = True
    """A tool result that follows no call, as when an agent has trimmed its history."""


def find_abilities(render: Render) -> Abilities:
    probe = _Probe(render)
    question = [_say("user", 1)]
    if not probe.shows(question):
        probe.string_content = False
        if not probe.shows(question):
            return Abilities()  # it may need variables that only a request gives

    calls = probe.find_call_style(question)
    chat = [*question, _say("assistant", 2), _say("user", 3)]
    called, result = probe.exchange(2)
    talked = called | {"content": "Content.", "reasoning_content": "Reasoning."}
    userless = [_say("system", 0), called, result] if calls else [_say("system", 0)]
    system_after_result = not calls or probe.shows([*question, called, result, _say("system", 5)], [_TOOL])
    return Abilities(
        string_content=probe.string_content,
        system=probe.shows([_say("system", 0), *question]),
        system_alone=probe.shows([_say("system", 0)]),
        later_system=system_after_result
        and probe.shows([_say("system", 0), _say("system", 4), *chat[:2], _say("system", 5), chat[2]]),
        repeated_roles=probe.shows([_say("user", 0), *chat[:2], _say("assistant", 4), chat[2]]),
        tools=probe.shows_tool(question),
        tools_without_user=probe.shows_tool(userless) and probe.shows(userless, [_TOOL]),
        bare_tools=probe.text(question, [{"type": "function", "function": {"name": "probe"}}]) is not None,
        calls=calls,
        dict_arguments=probe.dict_arguments,
        unnamed_results=probe.unnamed_results,
        parallel_calls=probe.shows([*question, *probe.exchange(2, 4)], [_TOOL]),
        content_with_calls=probe.text([*question, talked, result], [_TOOL]) is not None,
        orphan_results=probe.shows([*question, _say("assistant", 2), _say("tool", 3)], [_TOOL]),
    )


_TOOL: dict[str, Any] = {
    "type": "function",
    "function": {
        "name": "probe",
        "description": "Description of the probe",
        "parameters": {"type": "object", "properties": {"text": {"type": "string", "description": "Text"}}},
    },
}
_MARK = "probe-mark-"


def _say(role: str, mark: int | None = None) -> Message:
    return {"role": role, "content": "" if mark is None else f"{_MARK}{mark}"}


class _Probe:
    def __init__(self, render: Render) -> None:
        self._render = render
        self.string_content = True
        self.dict_arguments = True
        self.unnamed_results = True

    def text(self, messages: list[Message], tools: Sequence[Mapping[str, Any]] = ()) -> str | None:
        if not self.string_content:
            messages = [each | {"content": [{"type": "text", "text": each["content"]}]} for each in messages]
        try:
            return self._render(messages, tools)
        except RequestError:
            return None

    def shows(self, messages: list[Message], tools: Sequence[Mapping[str, Any]] = ()) -> bool:
        """Whether the prompt holds every mark that is in the messages."""
        text = self.text(messages, tools)
        marks = [_MARK + each[0] for each in repr(messages).split(_MARK)[1:]]
        return text is not None and all(mark in text for mark in marks)

    def find_call_style(self, question: list[Message]) -> bool:
        """Set the first style of calls and results that the template shows. Returns false if it shows none."""
        for dict_arguments, unnamed_results in itertools.product((True, False), repeat=2):
            self.dict_arguments = dict_arguments
            self.unnamed_results = unnamed_results
            if self.shows([*question, *self.exchange(2)], [_TOOL]):
                return True
        return False

    def shows_tool(self, messages: list[Message]) -> bool:
        return _TOOL["function"]["description"] in (self.text(messages, [_TOOL]) or "")

    def exchange(self, *marks: int) -> list[Message]:
        """An assistant message with one call for each mark, and the results."""
        calls = []
        results = []
        for mark in marks:
            call_id = f"probe{mark:04}"  # nine letters and digits, as Mistral's templates demand
            arguments = {"text": f"{_MARK}{mark}"} if self.dict_arguments else f'{{"text": "{_MARK}{mark}"}}'
            calls.append({"id": call_id, "type": "function", "function": {"name": "probe", "arguments": arguments}})
            named = {} if self.unnamed_results else {"name": "probe"}
            results.append(_say("tool", mark + 1) | {"tool_call_id": call_id} | named)
        return [_say("assistant") | {"tool_calls": calls}, *results]
