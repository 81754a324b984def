"""Tools and `tool_choice` as OpenAI's chat API gives them, checked for the server and for `LLM` alike."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from engine.errors import RequestError
from engine.text.calls import CallForm, Tool, ToolUse

_NO_PARAMETERS: dict[str, Any] = {"properties": {}, "additionalProperties": False}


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


def read_tools(tools: Sequence[Any]) -> list[OfferedTool]:
    """Check tools that are given as dicts, or are already checked."""
    try:
        return msgspec.convert(tools, list[OfferedTool])
    except msgspec.ValidationError as error:
        raise RequestError(f"tools is not valid: {error!s:.200}", "tools") from None


def tools_for_template(tools: Sequence[Any]) -> list[dict[str, Any]]:
    # `strict` is an order to the server, which models have not seen in their prompts.
    shown = [msgspec.structs.replace(tool.function, strict=None) for tool in read_tools(tools)]
    return [{"type": "function", "function": msgspec.to_builtins(function)} for function in shown]


def tool_use(form: CallForm, offered: Sequence[Any], choice: Any, parallel: bool) -> ToolUse | None:
    """The calls that the reply may make, or `None` if it may make none."""
    try:
        choice = msgspec.convert(choice, ToolChoice)
    except msgspec.ValidationError as error:
        raise RequestError(f"tool_choice is not valid: {error!s:.200}", "tool_choice") from None
    tools: dict[str, Tool] = {}
    for function in (each.function for each in read_tools(offered)):
        if function.name in tools:
            raise RequestError(f"tools has two functions named {function.name}", "tools")
        parameters = {"type": "object"} | (function.parameters or _NO_PARAMETERS)
        if parameters["type"] != "object":
            raise RequestError(f"the parameters of {function.name} in tools must have the type object", "tools")
        tools[function.name] = Tool(function.name, parameters, bool(function.strict))
    if isinstance(choice, ChosenTool):
        name = choice.function.name
        if name not in tools:
            raise RequestError(f"tool_choice names {name!r:.80}, which is not among the tools", "tool_choice")
        return ToolUse(form, {name: tools[name]}, required=True, parallel=False)
    if choice == "required" and not tools:
        raise RequestError("tool_choice is required, but there are no tools", "tool_choice")
    if not tools or choice == "none":
        return None
    return ToolUse(form, tools, choice == "required", parallel)
