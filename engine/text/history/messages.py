"""Reads chat messages as clients send them into one regular shape, which is the one that templates expect."""

from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from engine.errors import RequestError
from engine.text.calls import CallForm

Message = dict[str, Any]
"""Has a `role` and a string `content`. Each of an assistant's `tool_calls` has an `id`, and a dict of arguments."""

_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")


def read_messages(messages: Sequence[Mapping[str, Any]], form: CallForm) -> list[Message]:
    """The messages in their regular shape, with each tool result directly after its call. The input is not changed."""
    if not messages:
        raise RequestError("messages is empty; give at least one", "messages")
    regular = [_read_message(message, f"messages[{index}]") for index, message in enumerate(messages)]
    return _pair_results(regular, form)


def read_arguments(arguments: Any) -> dict[str, Any]:
    """An earlier call's arguments, or `{}` if they are no JSON object.

    A client sends back whatever the model wrote, such as a call that `max_tokens` cut short. Refusing it would end the
    conversation for good, since every later request holds it too.
    """
    for _ in range(2):  # some clients encode the string a second time
        if isinstance(arguments, str):
            try:
                arguments = msgspec.json.decode(arguments)
            except (ValueError, RecursionError):
                return {}
    return dict(arguments) if isinstance(arguments, Mapping) else {}


def _read_message(given: Any, where: str) -> Message:
    if not isinstance(given, Mapping) or not isinstance(given.get("role"), str):
        raise RequestError(f"{where} must be an object with a role", where)
    message = {key: value for key, value in given.items() if value is not None}
    if message["role"] == "developer":
        message["role"] = "system"
    if "content" not in message and message["role"] not in ("assistant", "tool"):
        raise RequestError(f"{where} has no content", f"{where}.content")
    message["content"], thoughts = _read_content(message.get("content", message.get("refusal", "")), where)

    candidates = [message.pop(key, None) for key in _REASONING_KEYS]
    reasoning = [each for each in (*candidates, thoughts or None) if isinstance(each, str)]
    if reasoning:
        message["reasoning_content"] = next(filter(None, reasoning), "")

    if calls := message.pop("tool_calls", None):
        if message["role"] != "assistant":
            raise RequestError(f"{where} has tool_calls, which only an assistant makes", f"{where}.tool_calls")
        message["tool_calls"] = [_read_call(call, f"{where}.tool_calls[{index}]") for index, call in enumerate(calls)]
    return message


def _read_content(content: Any, where: str) -> tuple[str, str]:
    """The text, and any reasoning among its parts."""
    if isinstance(content, str):
        return content, ""
    param = f"{where}.content"
    if not isinstance(content, list | tuple) or not all(isinstance(part, Mapping) for part in content):
        raise RequestError(f"{param} must be a string or a list of text parts", param)
    texts = []
    thoughts = []
    for part in content:
        kind = part.get("type")
        if kind == "thinking" and isinstance(part.get("thinking"), str):
            thoughts.append(part["thinking"])
            continue
        if kind not in _TEXT_PARTS:
            raise RequestError(f"content of type {kind!r:.40} is not supported, only text", param)
        text = part.get("refusal" if kind == "refusal" else "text")
        if not isinstance(text, str):
            raise RequestError(f"a text part of {where} has no text", param)
        texts.append(text)
    return "\n".join(texts), "\n".join(thoughts)


def _read_call(call: Any, where: str) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise RequestError(f"{where} must have a function with a name", where)
    return {
        "id": str(call.get("id") or ""),
        "type": "function",
        "function": {"name": function["name"], "arguments": read_arguments(function.get("arguments"))},
    }


def _pair_results(messages: list[Message], form: CallForm) -> list[Message]:
    """Put results after their calls, in the calls' order, since most templates show no ids and go by position.

    Agents send results as they finish, and may put a reminder among them. A result whose id matches no call answers
    the first unanswered call of the last assistant message. If there is none, it stays put, with no `tool_call_id`.
    """
    results: dict[int, Message] = {}  # by the call's number in the conversation
    numbers: dict[str, deque[int]] = {}  # of the unanswered calls in the last assistant message that used each id
    latest: deque[int] = deque()
    kept = []
    count = 0
    for message in messages:
        if message["role"] == "assistant":
            latest = deque()
            own: dict[str, deque[int]] = {}
            for call in message.get("tool_calls", ()):
                own.setdefault(call["id"], deque()).append(count)
                latest.append(count)
                count += 1
            numbers |= own
        elif message["role"] == "tool":
            given_id = str(message.pop("tool_call_id", ""))
            number = _first_unanswered(numbers.get(given_id, deque()), results)
            if number is None:
                number = _first_unanswered(latest, results)
            if number is not None:
                results[number] = message
                continue
        kept.append(message)

    paired = []
    count = 0
    for message in kept:
        paired.append(message)
        for call in message.get("tool_calls", ()):
            call["id"] = form.call_id(call["id"] or f"call_{count}", call["function"]["name"], count)
            if count in results:
                paired.append(results[count] | {"tool_call_id": call["id"]})
            count += 1
    return paired


def _first_unanswered(numbers: deque[int], results: Mapping[int, Message]) -> int | None:
    while numbers and numbers[0] in results:
        numbers.popleft()
    return numbers[0] if numbers else None
