"""The bodies of replies. The routes encode these, and the OpenAPI page describes them."""

from typing import Any, Generic, Literal, TypeVar

from msgspec import UNSET, Struct, UnsetType

from raydeploy.cluster.messages import EngineStatus

C = TypeVar("C")

Finish = Literal["stop", "length", "tool_calls", "abort", "error", "timeout"]


class Problem(Struct):
    message: str
    type: str
    param: str | None
    code: str | None


class Failure(Struct):
    error: Problem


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


Scored = tuple[float | None, int, str | None]
"""Log-probability, token id and text."""


class Ending(Struct):
    type: Finish
    matched: str | int | UnsetType = UNSET
    length: int | UnsetType = UNSET


class MetaInfo(Struct):
    id: str
    finish_reason: Ending | None
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
    e2e_latency: float | UnsetType = UNSET
    spec_verify_ct: int | UnsetType = UNSET
    spec_num_proposed_drafts: int | UnsetType = UNSET
    spec_num_correct_drafts: int | UnsetType = UNSET
    spec_accept_rate: float | UnsetType = UNSET
    spec_accept_length: float | UnsetType = UNSET
    input_token_logprobs: list[Scored] | UnsetType = UNSET
    output_token_logprobs: list[Scored] | UnsetType = UNSET
    input_top_logprobs: list[list[Scored] | None] | UnsetType = UNSET
    output_top_logprobs: list[list[Scored] | None] | UnsetType = UNSET


class Generated(Struct):
    text: str
    output_ids: list[int]
    meta_info: MetaInfo
    index: int | UnsetType = UNSET


class Aborted(Struct):
    aborted: int


class Tokenized(Struct):
    tokens: list[int]
    count: int


class Detokenized(Struct):
    """SGLang's clients read `text`, and vLLM's `prompt`."""

    text: str
    prompt: str


class ModelCard(Struct):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str


class ModelList(Struct):
    object: Literal["list"]
    data: list[ModelCard]


class Health(Struct):
    status: Literal["ok"]


class ServerInfo(Struct):
    settings: dict[str, Any]
    sampling_defaults: dict[str, float]
    engines: list[EngineStatus]
