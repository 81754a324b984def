"""Prompts given as text or token ids, and the bodies of `/tokenize` and `/detokenize`."""

# ruff: noqa: RUF012  (msgspec copies a struct's empty defaults)

from typing import Any

from msgspec import Struct

from engine.errors import RequestError
from raydeploy.api.dialects.conversation import Message, OfferedTool
from raydeploy.api.dialects.fields import Body
from raydeploy.api.dialects.neutral import Chat, Prompt
from raydeploy.api.dialects.sampling import ReasoningEffort
from raydeploy.api.http import limits


class TokenizeBody(Body, kw_only=True):
    model: str = "default"
    prompt: str | None = None
    add_special_tokens: bool = True
    messages: list[Message] | None = None
    tools: list[OfferedTool] = []
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: ReasoningEffort | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False

    def is_costly(self) -> bool:
        return bool(self.tools)

    def source(self) -> str | Chat:
        if self.prompt is not None and self.messages is None:
            return self.prompt
        if self.prompt is not None or self.messages is None:
            raise RequestError("give either prompt or messages", "prompt")
        return Chat(
            messages=self.messages,
            tools=self.tools,
            template_variables=self.chat_template_kwargs,
            reasoning_effort=self.reasoning_effort,
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
        )


class Tokenized(Struct):
    tokens: list[int]
    count: int


class DetokenizeBody(Body, kw_only=True):
    model: str = "default"
    tokens: list[int]
    skip_special_tokens: bool = False


class Detokenized(Struct):
    """SGLang's clients read `text`, and vLLM's `prompt`."""

    text: str
    prompt: str


def is_batch(source: str | list[Any]) -> bool:
    return isinstance(source, list) and bool(source) and not isinstance(source[0], int)


def read_prompts(source: Any, param: str) -> list[Prompt]:
    """Check a string, a list of token ids, or a list of either."""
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


def check_token_ids(ids: list[Any], param: str, vocab_size: int = 2**31) -> None:
    for token in ids:
        if type(token) is not int or not 0 <= token < vocab_size:
            raise RequestError(f"{param} holds {token!r:.40}, which is not a token id of this model", param)
