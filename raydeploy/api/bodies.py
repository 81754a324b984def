"""The bodies of requests: which fields exist, which are refused, and what they mean to the engine."""

import re
from collections.abc import Mapping
from typing import Any, ClassVar, Literal, TypeVar

import msgspec
from msgspec import Struct

from engine.errors import RequestError
from engine.protocol import SamplingParams
from raydeploy.settings import suggest

B = TypeVar("B", bound="Body")

_LACKING_IN_SAMPLING: dict[str, tuple[Any, ...]] = {
    "n": (1,),
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "repetition_penalty": (1,),
    "logit_bias": ({},),
    "skip_special_tokens": (True,),
    "spaces_between_special_tokens": (True,),
    "no_stop_trim": (False,),
}
_LACKING_IN_OPENAI = _LACKING_IN_SAMPLING | {
    "best_of": (1,),
    "echo": (False,),
    "include_stop_str_in_output": (False,),
    "min_tokens": (0,),
    "prompt_logprobs": (),
    "response_format": ({"type": "text"},),
}
_OPENAI_BOOKKEEPING = frozenset(
    {"user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key", "prompt_cache_retention"}
)


class Body(Struct, kw_only=True):
    lacking: ClassVar[Mapping[str, tuple[Any, ...]]] = {}
    """Fields that would change the result and are not built, each with the values that ask for nothing."""
    ignored: ClassVar[frozenset[str]] = frozenset()
    """Fields that cannot change the result."""


class Sampling(Body, kw_only=True):
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    stop: str | list[str] = []
    stop_token_ids: list[int] = []
    ignore_eos: bool = False

    def _params(self, max_tokens: int | None, seed: int | None, names: Mapping[str, str]) -> SamplingParams:
        """`names` gives what this API calls a field of `SamplingParams`, so that errors use the client's word."""
        try:
            return SamplingParams(
                max_tokens=max_tokens,
                seed=seed,
                temperature=self.temperature,
                top_p=self.top_p,
                top_k=self.top_k,
                min_p=self.min_p,
                stop=(self.stop,) if isinstance(self.stop, str) else tuple(self.stop),
                stop_token_ids=tuple(self.stop_token_ids),
                ignore_eos=self.ignore_eos,
            )
        except RequestError as error:
            if error.param is None or error.param not in names:
                raise
            raise RequestError(str(error).replace(error.param, names[error.param], 1), names[error.param]) from None


class StreamOptions(Struct):
    include_usage: bool | None = None


class OpenAIBody(Sampling, kw_only=True):
    model: str = "default"
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    seed: int | None = None
    stream: bool = False
    stream_options: StreamOptions = msgspec.field(default_factory=StreamOptions)

    default_max_tokens: ClassVar[int | None] = None

    def params(self) -> SamplingParams:
        if self.max_completion_tokens is not None:
            return self._params(self.max_completion_tokens, self.seed, {"max_tokens": "max_completion_tokens"})
        return self._params(self.default_max_tokens if self.max_tokens is None else self.max_tokens, self.seed, {})


class Part(Struct):
    type: str
    text: str | None = None


class Message(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[Part] | None = None
    name: str | None = None
    tool_calls: Any = None
    function_call: Any = None

    def for_template(self, where: str) -> dict[str, str]:
        if self.role in ("tool", "function") or self.tool_calls or self.function_call:
            raise RequestError(f"{where} is a tool call or its result, and tools are not supported", where)
        if self.content is None:
            raise RequestError(f"{where} has no content", f"{where}.content")
        texts = []
        for part in [Part("text", self.content)] if isinstance(self.content, str) else self.content:
            if part.type != "text":
                raise RequestError(f"content of type {part.type!r:.40} is not supported, only text", f"{where}.content")
            if part.text is None:
                raise RequestError(f"a text part of {where} has no text", f"{where}.content")
            texts.append(part.text)
        message = {"role": "system" if self.role == "developer" else self.role, "content": "\n".join(texts)}
        return message if self.name is None else message | {"name": self.name}


class ChatBody(OpenAIBody, kw_only=True):
    messages: list[Message]

    lacking = _LACKING_IN_OPENAI | {
        "logprobs": (False,),
        "top_logprobs": (0,),
        "tools": ([],),
        "tool_choice": ("none", "auto"),
        "functions": ([],),
        "function_call": ("none", "auto"),
        "modalities": (["text"],),
        "audio": (),
        "reasoning_effort": (),
        "verbosity": ("medium",),
        "web_search_options": (),
        "chat_template_kwargs": ({},),
        "add_generation_prompt": (True,),
        "continue_final_message": (False,),
    }
    ignored = _OPENAI_BOOKKEEPING | {"parallel_tool_calls", "prediction"}

    def conversation(self) -> list[dict[str, str]]:
        return [message.for_template(f"messages[{index}]") for index, message in enumerate(self.messages)]


class CompletionBody(OpenAIBody, kw_only=True):
    prompt: str | list[Any]

    default_max_tokens = 16
    lacking = _LACKING_IN_OPENAI | {"logprobs": (False,), "suffix": ("",)}
    ignored = _OPENAI_BOOKKEEPING


class GenerateSampling(Sampling, kw_only=True):
    max_new_tokens: int = 128
    sampling_seed: int | None = None

    lacking = _LACKING_IN_SAMPLING | {
        "min_new_tokens": (0,),
        "stop_regex": ([],),
        "json_schema": (),
        "regex": (),
        "ebnf": (),
        "structural_tag": (),
    }

    def params(self) -> SamplingParams:
        names = {"max_tokens": "max_new_tokens", "seed": "sampling_seed"}
        return self._params(self.max_new_tokens, self.sampling_seed, names)


class GenerateBody(Body, kw_only=True):
    text: str | None = None
    input_ids: list[Any] | None = None
    sampling_params: dict[str, Any] = {}
    rid: str | None = None
    stream: bool = False

    lacking: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        "return_logprob": (False,),
        "top_logprobs_num": (0,),
        "token_ids_logprob": ([],),
        "return_hidden_states": (False,),
        "image_data": ([],),
        "input_embeds": (),
        "lora_path": (),
        "priority": (0,),
        "routed_dp_rank": (),
        "cache_salt": (),
    }
    ignored = frozenset({"logprob_start_len", "return_text_in_logprobs", "log_metrics"})

    def prompt(self) -> str | list[int]:
        if self.text is not None and self.input_ids is None:
            return one_prompt(self.text, "text")
        if self.text is None and self.input_ids is not None:
            return _token_ids(self.input_ids, "input_ids")
        raise RequestError("give either text or input_ids", "text")


def read_body(data: bytes, kind: type[B]) -> B:
    try:
        given = msgspec.json.decode(data.removeprefix(b"\xef\xbb\xbf"))
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise RequestError(f"the body is not valid JSON in UTF-8: {error}") from None
    if not isinstance(given, dict):
        raise RequestError("the body must be a JSON object")
    return read_fields(given, kind)


def read_fields(given: Mapping[str, Any], kind: type[B]) -> B:
    known = {}
    for name, value in given.items():
        if value is None or name in kind.ignored:
            continue
        if name in kind.__struct_fields__:
            known[name] = value
        elif name not in kind.lacking:
            raise RequestError(f"unknown field {name!r:.80}{suggest(name, kind.__struct_fields__)}", name[:80])
        elif not any(_same(value, neutral) for neutral in kind.lacking[name]):
            allowed = "".join(f" or set it to {msgspec.json.encode(each).decode()}" for each in kind.lacking[name])
            raise RequestError(f"{name} is not supported; leave it out{allowed}", name)
    try:
        return msgspec.convert(known, kind)
    except msgspec.ValidationError as error:
        problem, _, path = str(error).rpartition(" - at `$.")
        if problem:
            raise RequestError(f"{path[:-1]} is not valid: {problem:.200}", path[:-1]) from None
        missing = re.search(r"missing required field `(\w+)`", path)
        raise RequestError(f"{missing[1]} is required" if missing else path, missing[1] if missing else None) from None


def one_prompt(prompt: str | list[Any], param: str) -> str | list[int]:
    """Text or token ids. Some clients wrap even a single prompt in a list."""
    if isinstance(prompt, list) and prompt and all(isinstance(each, str | list) for each in prompt):
        if len(prompt) > 1:
            raise RequestError(f"{param} holds {len(prompt)} prompts; send one a request", param)
        prompt = prompt[0]
    if not prompt:
        raise RequestError(f"{param} is empty", param)
    return prompt if isinstance(prompt, str) else _token_ids(prompt, param)


def _token_ids(ids: list[Any], param: str) -> list[int]:
    for token in ids:
        if type(token) is not int or not 0 <= token < 2**31:
            raise RequestError(f"{param} holds {token!r:.40}, which is not a token id", param)
    return ids


def _same(value: Any, neutral: Any) -> bool:
    """In Python 0 equals False, but `logprobs: 0` asks for logprobs."""
    return value == neutral and isinstance(value, bool) == isinstance(neutral, bool)
