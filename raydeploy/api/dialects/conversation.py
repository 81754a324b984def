"""The types and limits of a request's messages and tools. `engine.text` gives them their meaning."""

from typing import Any, Literal

import msgspec
from msgspec import Struct

from engine.text import tools as engine_tools
from engine.text.history.messages import read_arguments
from engine.text.tools import OfferedTool, ToolChoice, tool_use
from raydeploy.api.http import limits

__all__ = ["Message", "OfferedTool", "ToolChoice", "messages_for_template", "tool_use", "tools_for_template"]


class Part(Struct, omit_defaults=True):
    type: str
    text: str | None = None
    refusal: str | None = None
    thinking: Any = None


class CalledFunction(Struct):
    name: str
    arguments: Any = None


class EarlierCall(Struct):
    function: CalledFunction
    id: str | None = None


class Message(Struct, omit_defaults=True):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Part] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[EarlierCall] | None = None
    tool_call_id: str | None = None
    reasoning: Any = None
    """vLLM's name for `reasoning_content`. Anything but a string is ignored."""
    refusal: str | None = None
    function_call: None = None
    audio: None = None


def messages_for_template(messages: list[Message]) -> list[dict[str, Any]]:
    """The messages as dicts for `ChatTemplate.encode`."""
    for index, given in enumerate(messages):
        _check_nesting(given, f"messages[{index}]")
    converted: list[dict[str, Any]] = msgspec.to_builtins(messages)
    for index, message in enumerate(converted):
        for number, call in enumerate(message.get("tool_calls", ())):
            arguments = read_arguments(call["function"]["arguments"])
            limits.check_depth(f"messages[{index}].tool_calls[{number}].function.arguments", arguments)
            call["function"]["arguments"] = arguments
    return converted


def _check_nesting(message: Message, where: str) -> None:
    """These fields take any JSON. Nesting that only just decodes would overflow the stack when it is copied."""
    limits.check_depth(f"{where}.reasoning", message.reasoning)
    if isinstance(message.content, list):
        limits.check_depth(f"{where}.content", [part.thinking for part in message.content])
    for number, call in enumerate(message.tool_calls or ()):
        limits.check_depth(f"{where}.tool_calls[{number}].function.arguments", call.function.arguments)


def tools_for_template(tools: list[OfferedTool]) -> list[dict[str, Any]]:
    limits.check_count("tools", len(tools), limits.TOOLS, "entries")
    limits.check_grammar("tools", [tool.function.parameters for tool in tools])
    return engine_tools.tools_for_template(tools)
