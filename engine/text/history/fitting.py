"""Rewrites a conversation so that a chat template can render it. What the template can already render is left alone."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from engine.text.calls import CallForm
from engine.text.calls.base import dump
from engine.text.history.abilities import Abilities
from engine.text.history.messages import Message

Tools = Sequence[Mapping[str, Any]]

_EMPTY = "(empty)"
"""Stands in for content where a template needs a message, or refuses an empty one."""
_EXAMPLE_CALL = ("the function's name", {"an argument's name": "its value"})


def fit(
    messages: list[Message], tools: Tools, can: Abilities, form: CallForm, continues: bool = False
) -> tuple[list[Message], Tools]:
    """`continues` says that the model is to go on with the last message, so that even an empty one stays as it is."""
    if not can.later_system:
        messages = _keep_one_system_message(messages)
    if tools and not can.tools:
        messages = _describe_tools(messages, tools, form)
        tools = ()
    if not can.bare_tools:
        tools = [_complete_tool(tool) for tool in tools]

    messages = _fit_calls(messages, can) if can.calls else _spell_out_calls(messages, form)

    if not can.system:
        messages = _system_to_user(messages)
    needs_user = not can.system_alone and all(each["role"] == "system" for each in messages)
    if needs_user or not can.no_opening_user or (tools and not can.tools_without_user):
        messages = _open_with_user(messages)
    if not can.repeated_roles:
        messages = _merge_repeated_roles(messages)
    if not can.empty_content:
        end = len(messages) - continues
        messages = [*map(_fill_if_empty, messages[:end]), *messages[end:]]
    if not can.string_content:
        messages = [each | {"content": [{"type": "text", "text": each["content"]}]} for each in messages]
    return list(map(_alias_reasoning, messages)), tools


def _join(texts: Sequence[str], separator: str = "\n\n") -> str:
    return separator.join(filter(None, texts))


def _keep_one_system_message(messages: list[Message]) -> list[Message]:
    """Leading ones are merged. A later one becomes a user's: moving it to the top would spoil the prefix cache."""
    leading = list(itertools.takewhile(lambda each: each["role"] == "system", messages))
    rest = [each | {"role": "user"} if each["role"] == "system" else each for each in messages[len(leading) :]]
    if not leading:
        return rest
    return [leading[0] | {"content": _join([each["content"] for each in leading])}, *rest]


def _describe_tools(messages: list[Message], tools: Tools, form: CallForm) -> list[Message]:
    listed = "\n".join(dump(tool["function"]) for tool in tools)
    example = form.write([_EXAMPLE_CALL])
    description = f"You can call these functions:\n<tools>\n{listed}\n</tools>\nTo call one, write:\n{example}"
    if messages[0]["role"] == "system":
        return [messages[0] | {"content": _join([messages[0]["content"], description])}, *messages[1:]]
    return [{"role": "system", "content": description}, *messages]


def _complete_tool(tool: Mapping[str, Any]) -> dict[str, Any]:
    function = dict(tool["function"])
    function.setdefault("description", "")
    function.setdefault("parameters", {"type": "object", "properties": {}})
    return {**tool, "function": function}


def _spell_out_calls(messages: list[Message], form: CallForm) -> list[Message]:
    """Calls become part of the assistant's content, and each run of results becomes a user message."""
    plain: list[Message] = []
    for is_result, run in itertools.groupby(messages, lambda each: each["role"] == "tool"):
        if is_result:
            results = [f"<tool_response>\n{each['content']}\n</tool_response>" for each in run]
            plain.append({"role": "user", "content": "\n".join(results)})
            continue
        for message in map(dict, run):
            if calls := message.pop("tool_calls", None):
                written = form.write([(call["function"]["name"], call["function"]["arguments"]) for call in calls])
                message["content"] = _join([message["content"], written], "\n")
            plain.append(message)
    return plain


def _fit_calls(messages: list[Message], can: Abilities) -> list[Message]:
    """For a template that shows calls itself. Relies on `read_messages` having put results in their calls' order."""
    fitted: list[Message] = []
    waiting: list[dict[str, Any]] = []  # the last assistant message's unanswered calls, last first
    withheld: list[dict[str, Any]] = []  # those that are to get a message of their own, last first
    for message in map(dict, messages):
        if message["role"] == "tool" and "tool_call_id" in message:
            call = waiting.pop()
            while call["id"] != message["tool_call_id"]:  # pass over calls that got no result
                call = waiting.pop()
            while len(withheld) > len(waiting):
                fitted.append({"role": "assistant", "content": "", "tool_calls": [withheld.pop()]})
            if not can.unnamed_results:
                message.setdefault("name", call["function"]["name"])
            fitted.append(message)
            continue

        fitted += [{"role": "assistant", "content": "", "tool_calls": [call]} for call in reversed(withheld)]
        calls = [_fit_arguments(call, can) for call in message.get("tool_calls", ())]
        waiting = calls[::-1]
        withheld = [] if can.parallel_calls else waiting[:-1]
        if calls:
            message["tool_calls"] = calls if can.parallel_calls else calls[:1]
            if not can.content_with_calls and message["content"]:
                message["reasoning_content"] = _join([message.get("reasoning_content", ""), message["content"]])
                message["content"] = ""
        elif message["role"] == "tool" and not can.orphan_results:
            message = {"role": "user", "content": f"A tool returned:\n{message['content']}"}
        fitted.append(message)
    return fitted + [{"role": "assistant", "content": "", "tool_calls": [call]} for call in reversed(withheld)]


def _fit_arguments(call: dict[str, Any], can: Abilities) -> dict[str, Any]:
    if can.dict_arguments:
        return call
    return call | {"function": call["function"] | {"arguments": dump(call["function"]["arguments"])}}


def _system_to_user(messages: list[Message]) -> list[Message]:
    """The system prompt opens the first user message."""
    if messages[0]["role"] != "system":
        return messages
    system, *rest = messages
    if rest and rest[0]["role"] == "user":
        return [rest[0] | {"content": _join([system["content"], rest[0]["content"]])}, *rest[1:]]
    return [system | {"role": "user"}, *rest]


def _open_with_user(messages: list[Message]) -> list[Message]:
    start = next((index for index, each in enumerate(messages) if each["role"] != "system"), len(messages))
    if start < len(messages) and messages[start]["role"] == "user":
        return messages
    return [*messages[:start], {"role": "user", "content": _EMPTY}, *messages[start:]]


def _merge_repeated_roles(messages: list[Message]) -> list[Message]:
    merged = []
    for role, group in itertools.groupby(messages, lambda each: each["role"]):
        run = list(group)
        if role == "tool" or any("tool_calls" in each for each in run[:-1]):
            merged += run
        else:
            merged.append(run[-1] | {"content": _join([each["content"] for each in run])})
    return merged


def _alias_reasoning(message: Message) -> Message:
    """The templates of gpt-oss and a few others read it under another name."""
    return message | {"thinking": message["reasoning_content"]} if "reasoning_content" in message else message


def _fill_if_empty(message: Message) -> Message:
    return message if message["content"] or "tool_calls" in message else message | {"content": _EMPTY}
