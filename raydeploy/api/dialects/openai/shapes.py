"""The bodies of chat and completion replies. The routes encode these, and the OpenAPI page describes them."""

from typing import Generic, Literal, TypeVar

from msgspec import UNSET, Struct, UnsetType

C = TypeVar("C")

Finish = Literal["stop", "length", "tool_calls", "abort", "error", "timeout"]


class RankedToken(Struct):
    logprob: float
    rank: int | None
    """From 1, or null for a prompt's own token if it is not among the likeliest that were asked for."""
    decoded_token: str


PromptLogprobs = list[dict[str, RankedToken] | None]
"""vLLM's form: for each prompt token but the first, that token and the likeliest ones, by token id."""


class PromptDetails(Struct):
    cached_tokens: int


class CompletionDetails(Struct):
    accepted_prediction_tokens: int
    rejected_prediction_tokens: int


class Usage(Struct):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptDetails
    completion_tokens_details: CompletionDetails


class Completion(Struct, Generic[C]):
    """A whole reply, or one chunk of a stream."""

    id: str
    object: str
    created: int
    model: str
    choices: list[C]
    usage: Usage | UnsetType | None = UNSET
    prompt_logprobs: PromptLogprobs | UnsetType = UNSET


class Candidate(Struct):
    token: str
    logprob: float
    bytes: list[int]


class ChosenToken(Candidate):
    top_logprobs: list[Candidate]


class ChatLogprobs(Struct):
    content: list[ChosenToken]


class FunctionCall(Struct, kw_only=True):
    name: str | UnsetType = UNSET
    arguments: str


class ToolCall(Struct, kw_only=True):
    index: int | UnsetType = UNSET
    id: str | UnsetType = UNSET
    type: Literal["function"] | UnsetType = UNSET
    function: FunctionCall


class AssistantMessage(Struct):
    role: Literal["assistant"] | UnsetType = UNSET
    content: str | UnsetType | None = UNSET
    reasoning_content: str | UnsetType = UNSET
    tool_calls: list[ToolCall] | UnsetType = UNSET


class ChatChoice(Struct):
    index: int
    message: AssistantMessage
    logprobs: ChatLogprobs | None
    finish_reason: Finish | None


class ChatDelta(Struct):
    index: int
    delta: AssistantMessage
    logprobs: ChatLogprobs | None = None
    finish_reason: Finish | None = None
    drafted: bool | UnsetType = UNSET


class TextLogprobs(Struct):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class TextChoice(Struct):
    index: int
    text: str
    logprobs: TextLogprobs | None = None
    finish_reason: Finish | None = None
    drafted: bool | UnsetType = UNSET
    prompt_logprobs: PromptLogprobs | UnsetType = UNSET
