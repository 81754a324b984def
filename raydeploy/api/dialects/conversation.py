"""Messages and tools as OpenAI sends them, and as chat templates take them."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from engine.errors import RequestError
from engine.text.calls import CallForm, Tool, ToolUse
from raydeploy.api.dialects.fields import read_json
from raydeploy.api.http import limits

_NO_PARAMETERS: dict[str, Any] = {"properties": {}, "additionalProperties": False}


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


class Function(Struct, omit_defaults=True):
    name: Annotated[str, Meta(pattern=r"^[A-Za-z0-9_.:/-]+$(?!\n)", max_length=128)]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class OfferedTool(Struct):
    type: Literal["function"]
    function: Function


class ChosenFunction(Struct):
    name: str


class ChosenTool(Struct):
    type: Literal["function"]
    function: ChosenFunction


ToolChoice = Literal["none", "auto", "required"] | ChosenTool


def messages_for_template(messages: list[Message]) -> list[dict[str, Any]]:
    return [message.for_template(f"messages[{index}]") for index, message in enumerate(messages)]


def tools_for_template(tools: list[OfferedTool]) -> list[dict[str, Any]]:
    limits.check_count("tools", len(tools), limits.TOOLS, "entries")
    limits.check_grammar("tools", [tool.function.parameters for tool in tools])
    # `strict` is an order to the server, which models have not seen in their prompts.
    shown = [msgspec.structs.replace(tool.function, strict=None) for tool in tools]
    return [{"type": "function", "function": msgspec.to_builtins(function)} for function in shown]


def tool_use(form: CallForm, offered: list[OfferedTool], choice: ToolChoice, parallel: bool) -> ToolUse | None:
    tools: dict[str, Tool] = {}
    for function in (each.function for each in offered):
        if function.name in tools:
            raise RequestError(f"tools has two functions named {function.name}", "tools")
        parameters = {"type": "object"} | (function.parameters or _NO_PARAMETERS)
        if parameters["type"] != "object":
            raise RequestError(f"the parameters of {function.name} in tools must have the type object", "tools")
        tools[function.name] = Tool(function.name, parameters, bool(function.strict))
    if isinstance(choice, ChosenTool):
        if (name := choice.function.name) not in tools:
            raise RequestError(f"tool_choice names {name!r:.80}, which is not among the tools", "tool_choice")
        return ToolUse(form, {name: tools[name]}, required=True, parallel=False)
    if choice == "required" and not tools:
        raise RequestError("tool_choice is required, but there are no tools", "tool_choice")
    return ToolUse(form, tools, choice == "required", parallel) if tools and choice != "none" else None
