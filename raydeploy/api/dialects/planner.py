"""From a request's body to what the engines are asked and how the reply is written. Any of it may run in a thread."""

import contextlib
from hashlib import blake2b

import msgspec

from engine.checkpoints.hub import read_text_config, resolve
from engine.config import EngineConfig
from engine.errors import RequestError
from engine.sampling_params import SamplingParams
from engine.text import Tokenizer
from engine.text.chat import ChatTemplate
from engine.text.grammar import Grammars
from raydeploy.api.client.generation import Generation
from raydeploy.api.dialects.bodies import (
    ChatBody,
    CompletionBody,
    DetokenizeBody,
    GenerateBody,
    Prompt,
    TokenizeBody,
    check_token_ids,
    read_prompts,
)
from raydeploy.api.dialects.conversation import messages_for_template, tool_use, tools_for_template
from raydeploy.api.dialects.defaults import read_sampling_defaults
from raydeploy.api.dialects.formats import ChatFormat, CompletionFormat, Format, GenerateFormat
from raydeploy.api.dialects.shapes import Detokenized, Tokenized
from raydeploy.api.http import limits
from raydeploy.api.http.errors import UnknownModelError
from raydeploy.settings import ServeConfig

_OPENING_TOKENS = 64
"""Of a prompt that is no chat. A shorter one has no prefix worth going back for."""


class Planner:
    def __init__(self, config: EngineConfig, deployment: ServeConfig) -> None:
        folder = resolve(config.model, weights=False)
        self.model = deployment.served_model_name or config.model
        self.defaults = read_sampling_defaults(folder)
        self._tokenizer = Tokenizer(folder, config.chat_template)
        self._template = ChatTemplate(self._tokenizer, config.tool_call_parser, config.reasoning_parser)
        self._grammars = Grammars(self._tokenizer)
        # A request with more choices than the engines hold would be told to try again for ever.
        held = deployment.min_engines * config.capacity
        self._most_choices = min(limits.CHOICES, held)
        # A model may have more rows than its tokenizer has tokens, and may draw them.
        rows = read_text_config(folder / "config.json").get("vocab_size") or 0
        self._vocabulary = max(len(self._tokenizer.hf), rows)
        with contextlib.suppress(RequestError):
            # Compiles the template, which would otherwise delay the first request.
            self._template.encode([{"role": "user", "content": "Hello"}])

    def check_model(self, name: str) -> None:
        if name not in (self.model, "default"):
            raise UnknownModelError(f"the model {name!r:.200} is not served here; use {self.model!r}", "model")

    def chat(self, body: ChatBody) -> Format:
        self.check_model(body.model)
        params, constraint, tools = body.settle(self.defaults), body.constraint(), tools_for_template(body.tools)
        use = tool_use(self._template.form, body.tools, body.tool_choice, body.parallel_tool_calls)
        messages = messages_for_template(body.messages)
        prompt, thinking = self._template.encode(messages, tools if use else (), body.chat_template_kwargs)
        grammar = self._grammars.build(constraint, use, thinking)
        choices = self._choices([prompt], body.n, params, grammar, self._template.tokenizer)
        asked = next((index for index, each in enumerate(messages) if each["role"] == "user"), 0)
        conversation = _digest(messages[: asked + 1])
        for choice in choices:
            choice.conversation = conversation
        return ChatFormat(body, choices, self._tokenizer, self.model, thinking, use)

    def complete(self, body: CompletionBody) -> Format:
        self.check_model(body.model)
        params, prompts = body.settle(self.defaults), read_prompts(body.prompt, "prompt")
        choices = self._choices(prompts, body.n, params, self._grammars.build(body.constraint()))
        return CompletionFormat(body, choices, self._tokenizer, self.model, prompts if body.echo else [])

    def generate(self, body: GenerateBody) -> Format:
        params, prompts, sampling = body.settle(self.defaults), read_prompts(*body.source()), body.sampling_params
        choices = self._choices(prompts, sampling.n, params, self._grammars.build(sampling.constraint()))
        return GenerateFormat(body, choices, self._tokenizer)

    def tokenize(self, body: TokenizeBody) -> Tokenized:
        self.check_model(body.model)
        if body.prompt is not None and body.messages is None:
            tokens = self._tokenizer.encode(body.prompt, body.add_special_tokens)
        elif body.prompt is None and body.messages is not None:
            messages, tools = messages_for_template(body.messages), tools_for_template(body.tools)
            tokens, _ = self._template.encode(messages, tools, body.chat_template_kwargs)
        else:
            raise RequestError("give either prompt or messages", "prompt")
        return Tokenized(tokens, len(tokens))

    def detokenize(self, body: DetokenizeBody) -> Detokenized:
        self.check_model(body.model)
        check_token_ids(body.tokens, "tokens", self._vocabulary)
        text = self._tokenizer.decode(body.tokens, body.skip_special_tokens)
        return Detokenized(text, text)

    def _choices(
        self,
        prompts: list[Prompt],
        n: int,
        params: SamplingParams,
        grammar: str | None,
        detokenizer: Tokenizer | None = None,
    ) -> list[Generation]:
        if (count := len(prompts) * n) > self._most_choices:
            raise RequestError(
                f"the request has {count} choices, n for each prompt; the limit is {self._most_choices}", "n"
            )
        if grammar is not None:
            params = msgspec.structs.replace(params, grammar=grammar)
        encoded = [self._tokenizer.encode(each) if isinstance(each, str) else each for each in prompts]
        # The noise follows the choice within its prompt, so a prompt gives the same in a batch as alone.
        choices = [
            Generation(detokenizer or self._tokenizer, encoded[index // n], params, index, index % n)
            for index in range(count)
        ]
        for choice in choices:
            if len(prompt := choice.request.prompt) >= _OPENING_TOKENS:
                choice.conversation = _digest(prompt[:_OPENING_TOKENS])
        return choices


def _digest(opening: object) -> bytes:
    return blake2b(ascii(opening).encode(), digest_size=16).digest()
