"""The body of each route: which fields exist, which are refused, and what they mean to the engine."""

# ruff: noqa: RUF012  (msgspec copies a struct's empty defaults)

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

import msgspec
from msgspec import Meta

from engine.errors import RequestError
from engine.sampling_params import SamplingParams
from raydeploy.api.dialects.conversation import Message, OfferedTool, ToolChoice
from raydeploy.api.dialects.fields import Body, Lacking
from raydeploy.api.dialects.sampling import Sampling
from raydeploy.api.http import limits

Prompt = str | list[int]
Rid = Annotated[str, Meta(min_length=1, max_length=limits.RID_CHARACTERS)]


class StreamOptions(Body, kw_only=True):
    include_usage: bool = False
    mark_drafts: bool = False

    ignored = frozenset({"include_obfuscation", "continuous_usage_stats"})


class OpenAIBody(Sampling, kw_only=True):
    model: str = "default"
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    min_tokens: int = 0
    seed: int | None = None
    stream: bool = False
    stream_options: StreamOptions = msgspec.field(default_factory=StreamOptions)

    lacking: ClassVar[Lacking] = {
        **Sampling.lacking,
        "best_of": (1,),
        "include_stop_str_in_output": (False,),
        "prompt_logprobs": (),
    }
    ignored = frozenset(
        {"user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key", "prompt_cache_retention"}
    )

    def _params(self, defaults: Mapping[str, Any], max_tokens: int | None, **own: tuple[str, Any]) -> SamplingParams:
        if self.max_completion_tokens is not None:
            own["max_tokens"] = "max_completion_tokens", self.max_completion_tokens
        else:
            own["max_tokens"] = "max_tokens", max_tokens if self.max_tokens is None else self.max_tokens
        own |= {name: (name, getattr(self, name)) for name in ("min_tokens", "seed")}
        return self.params(defaults, **own)


class ChatBody(OpenAIBody, kw_only=True):
    messages: list[Message]
    logprobs: bool = False
    top_logprobs: int = 0
    tools: list[OfferedTool] = []
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = {}

    lacking: ClassVar[Lacking] = {
        **OpenAIBody.lacking,
        "echo": (False,),
        "functions": ([],),
        "function_call": ("none", "auto"),
        "modalities": (["text"],),
        "audio": (),
        "moderation": (),
        "reasoning_effort": (),
        "verbosity": ("medium",),
        "web_search_options": (),
        "add_generation_prompt": (True,),
        "continue_final_message": (False,),
    }
    ignored = OpenAIBody.ignored | {"prediction", "prompt_cache_options"}

    def is_costly(self) -> bool:
        return bool(self.tools) or super().is_costly()

    def settle(self, defaults: Mapping[str, Any]) -> SamplingParams:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")
        return self._params(defaults, None, logprobs=("top_logprobs", self.top_logprobs if self.logprobs else None))


class CompletionBody(OpenAIBody, kw_only=True):
    prompt: str | list[int | str | list[int]]
    logprobs: int | bool = False
    echo: bool = False

    lacking: ClassVar[Lacking] = {**OpenAIBody.lacking, "suffix": ("",)}

    def settle(self, defaults: Mapping[str, Any]) -> SamplingParams:
        top = None if self.logprobs is False else int(self.logprobs)
        return self._params(
            defaults, 16, logprobs=("logprobs", top), prompt_logprobs=("logprobs", top if self.echo else None)
        )


class GenerateSampling(Sampling, kw_only=True):
    max_new_tokens: int = 128
    min_new_tokens: int = 0
    sampling_seed: int | None = None


class GenerateBody(Body, kw_only=True):
    text: str | list[str] | None = None
    input_ids: list[int | list[int]] | None = None
    sampling_params: GenerateSampling = msgspec.field(default_factory=GenerateSampling)
    rid: Rid | None = None
    stream: bool = False
    return_logprob: bool = False
    logprob_start_len: Annotated[int, Meta(ge=-1)] = -1
    top_logprobs_num: int = 0
    return_text_in_logprobs: bool = False

    lacking: ClassVar[Lacking] = {
        "token_ids_logprob": ([],),
        "return_hidden_states": (False,),
        "image_data": ([],),
        "input_embeds": (),
        "lora_path": (),
        "priority": (0,),
        "routed_dp_rank": (),
        "cache_salt": (),
    }
    ignored = frozenset({"log_metrics"})

    def is_costly(self) -> bool:
        return self.sampling_params.is_costly()

    def settle(self, defaults: Mapping[str, Any]) -> SamplingParams:
        if self.top_logprobs_num and not self.return_logprob:
            raise RequestError("top_logprobs_num needs return_logprob to be true", "top_logprobs_num")
        sampling, top = self.sampling_params, self.top_logprobs_num if self.return_logprob else None
        return sampling.params(
            defaults,
            max_tokens=("max_new_tokens", sampling.max_new_tokens),
            min_tokens=("min_new_tokens", sampling.min_new_tokens),
            seed=("sampling_seed", sampling.sampling_seed),
            logprobs=("top_logprobs_num", top),
            prompt_logprobs=("top_logprobs_num", top if self.logprob_start_len >= 0 else None),
        )

    def source(self) -> tuple[str | list[Any], str]:
        """The prompt or prompts, and the field that holds them."""
        if self.text is not None and self.input_ids is None:
            return self.text, "text"
        if self.text is None and self.input_ids is not None:
            return self.input_ids, "input_ids"
        raise RequestError("give either text or input_ids", "text")


class AbortBody(Body, kw_only=True):
    rid: str = ""
    abort_all: bool = False


class TokenizeBody(Body, kw_only=True):
    model: str = "default"
    prompt: str | None = None
    add_special_tokens: bool = True
    messages: list[Message] | None = None
    tools: list[OfferedTool] = []
    chat_template_kwargs: dict[str, Any] = {}


class DetokenizeBody(Body, kw_only=True):
    model: str = "default"
    tokens: list[int]
    skip_special_tokens: bool = False


def is_batch(source: str | list[Any]) -> bool:
    return isinstance(source, list) and bool(source) and not isinstance(source[0], int)


def read_prompts(source: Any, param: str) -> list[Prompt]:
    """From a string, token ids, or a list of either."""
    prompts = source if is_batch(source) else [source]
    limits.check_count(param, len(prompts), limits.PROMPTS, "prompts")
    for prompt in prompts:
        if isinstance(prompt, int):
            raise RequestError(f"{param} mixes prompts with token ids; give each prompt its own list", param)
        if not prompt:
            raise RequestError(f"{param} is empty" if len(prompts) == 1 else f"{param} holds an empty prompt", param)
        if isinstance(prompt, list):
            check_token_ids(prompt, param)
    return prompts


def check_token_ids(ids: list[Any], param: str, vocabulary: int = 2**31) -> None:
    for token in ids:
        if type(token) is not int or not 0 <= token < vocabulary:
            raise RequestError(f"{param} holds {token!r:.40}, which is not a token id of this model", param)
