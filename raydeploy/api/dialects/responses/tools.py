"""Presents the Responses API's tools to the model as plain functions, and maps its calls back."""

# ruff: noqa: RUF012  (msgspec copies a struct's empty defaults)

from typing import Literal

import msgspec

from engine.errors import RequestError
from raydeploy.api.dialects.agents import Json, ToolName, forced_tool, function_tool
from raydeploy.api.dialects.conversation import OfferedTool, ToolChoice
from raydeploy.api.dialects.fields import LenientBody, convert_body
from raydeploy.api.http import limits

ITEMS_WITH_TOOLS = ("additional_tools", "tool_search_output")
"""Input items that offer more tools."""

_MAX_NAME_CHARACTERS = 128
_CUSTOM_PARAMETERS = {
    "type": "object",
    "properties": {"input": {"type": "string"}},
    "required": ["input"],
    "additionalProperties": False,
}
"""A custom tool takes free text. Models are trained on functions, so it is shown as a function of one string."""


class CustomFormat(LenientBody, kw_only=True, omit_defaults=True):
    type: str
    syntax: str | None = None
    definition: str | None = None


class GivenTool(LenientBody, kw_only=True, omit_defaults=True):
    type: Literal["function", "custom"]
    name: ToolName
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None
    format: CustomFormat | None = None


class GivenToolList(LenientBody, kw_only=True):
    tools: list[Json] = []


class GivenNamespace(GivenToolList, kw_only=True):
    name: ToolName


class ResponsesToolChoice(LenientBody, kw_only=True, omit_defaults=True):
    type: str
    name: str | None = None
    namespace: str | None = None
    mode: Literal["auto", "required"] | None = None
    tools: list[Json] = []


class ServedTool(msgspec.Struct):
    given: GivenTool
    namespace: str | None

    @property
    def is_custom(self) -> bool:
        return self.given.type == "custom"

    def as_function(self) -> OfferedTool:
        tool = self.given
        name = function_name(tool.name, self.namespace)
        if not self.is_custom:
            return function_tool(name, tool.description, tool.parameters, tool.strict)
        description = tool.description
        if tool.format is not None and tool.format.definition:
            grammar = f"The input must follow this {tool.format.syntax or 'formal'} grammar:\n{tool.format.definition}"
            description = f"{description}\n\n{grammar}" if description else grammar
        return function_tool(name, description, _CUSTOM_PARAMETERS, strict=None)


def function_name(name: str, namespace: str | None) -> str:
    """What the model calls a tool."""
    return f"{namespace}__{name}" if namespace else name


class Toolbox:
    """The tools of one request that its client runs. Hosted ones, such as web search, are left out."""

    def __init__(self, tools: list[Json], items: list[Json]) -> None:
        self.by_function_name: dict[str, ServedTool] = {}
        self._add_all(tools, "tools", namespace=None, may_replace=False)
        for index, item in enumerate(items):
            if item.get("type") in ITEMS_WITH_TOOLS:
                more = convert_body(item, GivenToolList, f"input[{index}]").tools
                self._add_all(more, f"input[{index}].tools", namespace=None, may_replace=True)

    def for_chat(
        self, choice: Literal["none", "auto", "required"] | ResponsesToolChoice
    ) -> tuple[list[OfferedTool], ToolChoice]:
        """The functions to show to the model, and the chat API's form of `tool_choice`."""
        functions = {name: tool.as_function() for name, tool in self.by_function_name.items()}
        if isinstance(choice, str):
            return list(functions.values()), choice
        limits.check_depth("tool_choice", choice.tools)
        if choice.type != "allowed_tools":
            return list(functions.values()), forced_tool(self._chosen_name(choice))
        allowed = set()
        for index, given in enumerate(choice.tools):
            each = convert_body(given, ResponsesToolChoice, f"tool_choice.tools[{index}]")
            if each.type in ("function", "custom"):
                allowed.add(self._chosen_name(each))
        return [function for name, function in functions.items() if name in allowed], choice.mode or "auto"

    def _chosen_name(self, choice: ResponsesToolChoice) -> str:
        if choice.type not in ("function", "custom") or choice.name is None:
            raise RequestError(
                "tool_choice must name a function or a custom tool; hosted tools do not run here", "tool_choice"
            )
        name = function_name(choice.name, choice.namespace)
        if name not in self.by_function_name:
            raise RequestError(f"tool_choice names {name!r:.80}, which is not among the tools", "tool_choice")
        return name

    def _add_all(self, tools: list[Json], where: str, namespace: str | None, may_replace: bool) -> None:
        limits.check_count(where, len(tools), limits.TOOLS, "entries")
        for index, given in enumerate(tools):
            path = f"{where}[{index}]"
            kind = given.get("type")
            if kind == "namespace" and namespace is None:
                group = convert_body(given, GivenNamespace, path)
                self._add_all(group.tools, f"{path}.tools", group.name, may_replace)
            elif kind in ("function", "custom", None):
                self._add(ServedTool(convert_body(given, GivenTool, path), namespace), path, may_replace)

    def _add(self, tool: ServedTool, path: str, may_replace: bool) -> None:
        name = function_name(tool.given.name, tool.namespace)
        limits.check_count(f"{path}.name", len(name), _MAX_NAME_CHARACTERS, "characters with its namespace")
        limits.check_depth(f"{path}.parameters", tool.given.parameters)  # the reply repeats even a hidden tool
        if name in self.by_function_name and not may_replace:
            raise RequestError(f"tools has two functions named {name}", "tools")
        self.by_function_name[name] = tool
        limits.check_count("tools", len(self.by_function_name), limits.TOOLS, "entries")
