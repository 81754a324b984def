"""Messages and tools as OpenAI sends them, and as chat templates take them."""

from typing import Any, Literal

from msgspec import Struct

from engine.errors import RequestError
from engine.text import tools as engine_tools
from engine.text.tools import OfferedTool, ToolChoice, tool_use
from raydeploy.api.dialects.fields import read_json
from raydeploy.api.http import limits

__all__ = ["Message", "OfferedTool", "ToolChoice", "messages_for_template", "tool_use", "tools_for_template"]


class Part(Struct):
    type: str
    text: str | None = None


class CalledFunction(Struct):
    name: str
    arguments: str | dict[str, Any] | None = None


class EarlierCall(Struct):
    function: CalledFunction
    id: str | None = None

    def for_template(self, where: str) -> dict[str, Any]:
        arguments = self.function.arguments or {}
        if isinstance(arguments, str):
            arguments = read_json(arguments, where, where)
        if not isinstance(arguments, dict):
            raise RequestError(f"{where} must hold a JSON object", where)
        limits.check_depth(where, arguments)
        return {
            "id": self.id or "",
            "type": "function",
            "function": {"name": self.function.name, "arguments": arguments},
        }


class Message(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Part] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[EarlierCall] | None = None
    tool_call_id: str | None = None
    function_call: None = None
    audio: None = None

    def for_template(self, where: str) -> dict[str, Any]:
        if self.tool_calls and self.role != "assistant":
            raise RequestError(f"{where} has tool_calls, which only an assistant makes", f"{where}.tool_calls")
        if self.content is None and not self.tool_calls and self.reasoning_content is None:
            raise RequestError(f"{where} has no content", f"{where}.content")
        texts = []
        for part in [Part("text", self.content)] if isinstance(self.content, str) else self.content or ():
            if part.type != "text":
                raise RequestError(f"content of type {part.type!r:.40} is not supported, only text", f"{where}.content")
            if part.text is None:
                raise RequestError(f"a text part of {where} has no text", f"{where}.content")
            texts.append(part.text)
        calls = [
            call.for_template(f"{where}.tool_calls[{index}].function.arguments")
            for index, call in enumerate(self.tool_calls or ())
        ]
        message = {
            "role": "system" if self.role == "developer" else self.role,
            "content": "\n".join(texts),
            "name": self.name,
            "reasoning_content": self.reasoning_content,
            "tool_calls": calls or None,
            "tool_call_id": self.tool_call_id,
        }
        return {key: value for key, value in message.items() if value is not None}


def messages_for_template(messages: list[Message]) -> list[dict[str, Any]]:
    return [message.for_template(f"messages[{index}]") for index, message in enumerate(messages)]


def tools_for_template(tools: list[OfferedTool]) -> list[dict[str, Any]]:
    limits.check_count("tools", len(tools), limits.TOOLS, "entries")
    limits.check_grammar("tools", [tool.function.parameters for tool in tools])
    return engine_tools.tools_for_template(tools)
