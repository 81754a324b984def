"""Turns a neutral request into generations for the engines. Every method may run in a worker thread."""

import contextlib
import random
from collections.abc import Sequence
from hashlib import blake2b

from msgspec.structs import replace

from engine.checkpoints.hub import fetch_model, read_text_config
from engine.config import EngineConfig
from engine.errors import RequestError
from engine.text import Tokenizer
from engine.text.calls import ToolUse
from engine.text.chat import ChatTemplate
from engine.text.grammar import Grammars
from engine.text.reasoning import Thinking
from raydeploy.api.client.generation import Generation
from raydeploy.api.dialects.base import Dialect, Format
from raydeploy.api.dialects.conversation import messages_for_template, tool_use, tools_for_template
from raydeploy.api.dialects.defaults import read_sampling_defaults
from raydeploy.api.dialects.errors import UnknownModelError
from raydeploy.api.dialects.fields import Body
from raydeploy.api.dialects.neutral import Chat, NeutralRequest, Plan, Prompt
from raydeploy.api.dialects.tokens import DetokenizeBody, Detokenized, TokenizeBody, Tokenized, check_token_ids
from raydeploy.api.http import limits
from raydeploy.settings import ServeConfig

_ROUTING_TOKENS = 64
"""Plain prompts that share this many first tokens go to the same engine. A shorter prefix is not worth routing by."""


class Planner:
    def __init__(self, config: EngineConfig, deployment: ServeConfig) -> None:
        folder = fetch_model(config)
        self.names = deployment.model_names(config.model)
        self.model = self.names[0]
        self.defaults = read_sampling_defaults(folder, deployment)
        self._seeds = None if config.seed is None else random.Random(config.seed)
        self.tokenizer = Tokenizer(folder, config.chat_template)
        self._template = ChatTemplate(self.tokenizer, config.tool_call_parser, config.reasoning_parser)
        self.grammars = Grammars(self.tokenizer)
        self.limit_choices(deployment.min_engines * config.capacity)
        # A model may have more embedding rows than its tokenizer has tokens, and may sample them.
        embedding_rows = read_text_config(folder / "config.json", config.hf_overrides).get("vocab_size") or 0
        self._vocab_size = max(len(self.tokenizer.hf), embedding_rows)
        with contextlib.suppress(RequestError):
            # Compile the template now, so that the first request does not wait for that.
            self._template.encode([{"role": "user", "content": "Hello"}])

    def limit_choices(self, capacity: int) -> None:
        """Refuse a request with more choices than the engines hold, which would otherwise get a 429 for ever."""
        self._max_choices = min(limits.CHOICES, capacity)

    def check_model(self, name: str) -> None:
        if name not in (*self.names, "default"):
            raise UnknownModelError(f"the model {name!r:.200} is not served here; use {self.model!r}", "model")

    def prepare(self, dialect: Dialect, body: Body) -> Format:
        """The writer of the reply to `body`. Its `plan` holds the generations to run."""
        return dialect.format(body, self.plan(dialect.convert(body, self.defaults)))

    def plan(self, request: NeutralRequest) -> Plan:
        self.check_model(request.model)
        if isinstance(request.source, Chat):
            plan = self._plan_chat(request, request.source)
        else:
            plan = self._plan_prompts(request, request.source)
        if self._seeds is not None:
            plan.draw_seeds(self._seeds)
        return plan

    def _plan_prompts(self, request: NeutralRequest, source: Sequence[Prompt]) -> Plan:
        self._check_choices(len(source) * request.n)
        prompts = [self.tokenizer.encode(each) if isinstance(each, str) else each for each in source]
        choices = _make_choices(request, prompts, self.tokenizer)
        for choice in choices:
            if len(choice.request.prompt) >= _ROUTING_TOKENS:
                choice.conversation = _routing_key(request, choice.request.prompt[:_ROUTING_TOKENS])
        return Plan(request=request, model=self.model, choices=choices, tokenizer=self.tokenizer)

    def count_tokens(self, model: str, chat: Chat) -> int:
        self.check_model(model)
        prompt, _, _ = self._encode_chat(chat)
        return len(prompt)

    def tokenize(self, body: TokenizeBody) -> Tokenized:
        self.check_model(body.model)
        source = body.source()
        if isinstance(source, Chat):
            tokens, _, _ = self._encode_chat(source)
        else:
            tokens = self.tokenizer.encode(source, body.add_special_tokens)
        return Tokenized(tokens, len(tokens))

    def detokenize(self, body: DetokenizeBody) -> Detokenized:
        self.check_model(body.model)
        check_token_ids(body.tokens, "tokens", self._vocab_size)
        text = self.tokenizer.decode(body.tokens, body.skip_special_tokens)
        return Detokenized(text, text)

    def _plan_chat(self, request: NeutralRequest, chat: Chat) -> Plan:
        self._check_choices(request.n)
        prompt, thinking, use = self._encode_chat(chat)
        tokenizer = self._template.tokenizer
        choices = _make_choices(request, [prompt], tokenizer)
        # Every turn of a conversation repeats its first user message, and so goes to the same engine.
        first_user = next((index for index, each in enumerate(chat.messages) if each.role == "user"), 0)
        key = _routing_key(request, chat.messages[: first_user + 1])
        for choice in choices:
            choice.conversation = key
        return Plan(
            request=request, model=self.model, choices=choices, tokenizer=tokenizer, thinking=thinking, tool_use=use
        )

    def _encode_chat(self, chat: Chat) -> tuple[list[int], Thinking, ToolUse | None]:
        tools = tools_for_template(chat.tools)
        use = tool_use(self._template.form, chat.tools, chat.tool_choice, chat.parallel_tool_calls)
        prompt, thinking = self._template.encode(
            messages_for_template(chat.messages),
            tools if use else (),
            chat.template_variables,
            reasoning_effort=chat.reasoning_effort,
            add_generation_prompt=chat.add_generation_prompt,
            continue_final_message=chat.continue_final_message,
        )
        return prompt, thinking, use

    def _check_choices(self, count: int) -> None:
        if count > self._max_choices:
            raise RequestError(
                f"the request has {count} choices, n for each prompt; the limit is {self._max_choices}", "n"
            )


def _make_choices(request: NeutralRequest, prompts: list[list[int]], tokenizer: Tokenizer) -> list[Generation]:
    choices: list[Generation] = []
    for prompt in prompts:
        # Sampling noise depends on the choice's number within its prompt, so a prompt gives the same text in a batch.
        for number in range(request.n):
            choice = Generation(tokenizer, prompt, request.params, len(choices), number)
            choice.request = replace(choice.request, cache_salt=request.cache_salt, priority=request.priority)
            choices.append(choice)
    return choices


def _routing_key(request: NeutralRequest, opening: object) -> bytes:
    return blake2b(ascii((request.cache_salt, opening)).encode(), digest_size=16).digest()
