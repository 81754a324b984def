"""The request body of the Responses API."""

# ruff: noqa: RUF012  (msgspec copies a struct's empty defaults)

from collections.abc import Mapping
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal

import msgspec
from msgspec import Meta

from engine.errors import RequestError
from engine.text.grammar import Constraint
from raydeploy.api.dialects.agents import AgentBody, Json, Turn
from raydeploy.api.dialects.fields import LenientBody, Unsupported
from raydeploy.api.dialects.neutral import Chat, NeutralRequest
from raydeploy.api.dialects.responses.history import read_history
from raydeploy.api.dialects.responses.tools import ResponsesToolChoice, Toolbox
from raydeploy.api.dialects.sampling import ANY_OBJECT, Given, ReasoningEffort
from raydeploy.api.http import limits


class ReasoningConfig(LenientBody, kw_only=True):
    effort: ReasoningEffort | None = None


class TextFormat(LenientBody, kw_only=True):
    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str = "reply"
    schema: Json | None = None

    def repeated(self) -> Json:
        """For the reply. LangChain parses a streamed reply only if it finds the format there."""
        return msgspec.structs.asdict(self) if self.type == "json_schema" else {"type": self.type}

    def constraints(self) -> list[Constraint]:
        if self.type == "text":
            return []
        if self.type == "json_object":
            return [Constraint("text.format", schema=ANY_OBJECT)]
        if self.schema is None:
            raise RequestError("text.format of type json_schema needs a schema", "text.format.schema")
        return [Constraint("text.format", schema=self.schema)]


class TextConfig(LenientBody, kw_only=True):
    format: TextFormat = msgspec.field(default_factory=TextFormat)


class ResponsesBody(AgentBody, kw_only=True, dict=True):
    input: str | Annotated[list[Json], Meta(min_length=1)] | None = None
    instructions: str | None = None
    max_output_tokens: int | None = None
    tools: list[Json] = []
    tool_choice: Literal["none", "auto", "required"] | ResponsesToolChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning: ReasoningConfig = msgspec.field(default_factory=ReasoningConfig)
    text: TextConfig = msgspec.field(default_factory=TextConfig)
    include: list[str] = []
    metadata: Json = {}
    # These two are read only to be refused with advice.
    previous_response_id: str | None = None
    conversation: str | Json | None = None

    unsupported: ClassVar[Unsupported] = {
        **AgentBody.unsupported,
        "background": (False,),
        "prompt": (),
        "top_logprobs": (0,),
    }

    def is_costly(self) -> bool:
        return bool(self.tools)

    @cached_property
    def toolbox(self) -> Toolbox:
        return Toolbox(self.tools, [] if isinstance(self.input, str) else self.input or [])

    def to_request(self, defaults: Mapping[str, Any]) -> NeutralRequest:
        for param in ("previous_response_id", "conversation"):
            if getattr(self, param):
                raise RequestError(
                    f"{param} is not supported, as this server stores no responses; send the whole history in input",
                    param,
                )
        if self.input is None:
            raise RequestError("input is required", "input")
        if "message.output_text.logprobs" in self.include:
            raise RequestError("include cannot ask for logprobs; get them from /v1/chat/completions", "include")
        limits.check_depth("metadata", self.metadata)

        turns = [Turn("system", [self.instructions])] if self.instructions else []
        turns += read_history(self.input)
        tools, tool_choice = self.toolbox.for_chat(self.tool_choice)
        chat = Chat(
            messages=[turn.to_message() for turn in turns],
            tools=tools,
            tool_choice=tool_choice,
            parallel_tool_calls=self.parallel_tool_calls,
            template_variables=self.chat_template_kwargs,
            reasoning_effort=self.reasoning.effort,
        )
        max_tokens = Given("max_output_tokens", self.max_output_tokens)
        return self._request(chat, defaults, self.text.format.constraints(), max_tokens=max_tokens)
