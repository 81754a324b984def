"""The request body of the Messages API."""

# ruff: noqa: RUF012  (msgspec copies a struct's empty defaults)

from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from engine.errors import RequestError
from engine.text.grammar import Constraint
from raydeploy.api.dialects.agents import AgentBody, Json, ToolName, forced_tool, function_tool
from raydeploy.api.dialects.anthropic.history import Content, read_history
from raydeploy.api.dialects.conversation import OfferedTool, ToolChoice
from raydeploy.api.dialects.fields import LenientBody, convert_body
from raydeploy.api.dialects.neutral import Chat, NeutralRequest
from raydeploy.api.dialects.sampling import Given, ReasoningEffort
from raydeploy.api.http import limits


class ClientTool(LenientBody, kw_only=True):
    name: ToolName
    description: str | None = None
    input_schema: Json
    strict: bool | None = None


class MessagesToolChoice(LenientBody, kw_only=True):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False

    def for_chat(self) -> ToolChoice:
        if self.type == "any":
            return "required"
        if self.type != "tool":
            return self.type
        if self.name is None:
            raise RequestError("tool_choice of type tool needs the tool's name", "tool_choice.name")
        return forced_tool(self.name)


class ThinkingConfig(LenientBody, kw_only=True):
    type: str
    """Every type but "disabled" turns thinking on."""


class OutputFormat(LenientBody, kw_only=True):
    type: Literal["json_schema"]
    schema: Json


class OutputConfig(LenientBody, kw_only=True):
    effort: ReasoningEffort | None = None
    format: OutputFormat | None = None


class CountTokensBody(AgentBody, kw_only=True):
    """The fields that make up the prompt."""

    messages: Annotated[list[Json], Meta(min_length=1)]
    system: Content = ""
    tools: list[Json] = []
    tool_choice: MessagesToolChoice = msgspec.field(default_factory=MessagesToolChoice)
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig = msgspec.field(default_factory=OutputConfig)

    def is_costly(self) -> bool:
        return bool(self.tools)

    def to_chat(self) -> Chat:
        turns = read_history(self.system, self.messages)
        # A final assistant message is a prefill, which the reply continues. An empty one asks for nothing.
        if turns[-1].role == "assistant" and not (any(turns[-1].texts) or turns[-1].calls):
            turns.pop()
        prefilled = bool(turns) and turns[-1].role == "assistant" and not turns[-1].calls

        effort = self.output_config.effort
        variables = self.chat_template_kwargs
        if self.thinking is not None and self.thinking.type == "disabled":
            effort = "none"
        elif self.thinking is not None:
            variables = {"enable_thinking": True} | variables
        return Chat(
            messages=[turn.to_message() for turn in turns],
            tools=self._client_tools(),
            tool_choice=self.tool_choice.for_chat(),
            parallel_tool_calls=not self.tool_choice.disable_parallel_tool_use,
            template_variables=variables,
            reasoning_effort=effort,
            continue_final_message=prefilled,
        )

    def _client_tools(self) -> list[OfferedTool]:
        """A tool with a type of its own, such as web search, is defined by Anthropic's servers, and is left out."""
        limits.check_count("tools", len(self.tools), limits.TOOLS, "entries")
        offered = []
        for index, given in enumerate(self.tools):
            if given.get("type") in (None, "custom"):
                tool = convert_body(given, ClientTool, f"tools[{index}]")
                offered.append(function_tool(tool.name, tool.description, tool.input_schema, tool.strict))
        return offered


class MessagesBody(CountTokensBody, kw_only=True):
    max_tokens: int
    stop_sequences: list[str] | None = None
    output_format: OutputFormat | None = None
    """The earlier name of `output_config.format`."""

    def to_request(self, defaults: Mapping[str, Any]) -> NeutralRequest:
        formats = {"output_config.format": self.output_config.format, "output_format": self.output_format}
        constraints = [Constraint(param, schema=each.schema) for param, each in formats.items() if each is not None]
        own = {"max_tokens": Given("max_tokens", self.max_tokens)}
        if self.stop_sequences is not None:
            if self.stop:
                raise RequestError("stop and stop_sequences cannot be used together", "stop")
            own["stop"] = Given("stop_sequences", self.stop_sequences)
        return self._request(self.to_chat(), defaults, constraints, **own)
