"""The engine in one process."""

import itertools
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Annotated, Any

import msgspec

from engine.checkpoints.hub import resolve
from engine.config import EngineConfig
from engine.errors import ConfigError, QueueFullError, RequestError
from engine.protocol import FinishReason, Logprobs, Output, Request
from engine.sampling_params import SamplingParams
from engine.scheduler import Scheduler
from engine.shard import Pending, Shard
from engine.text import TextStream, Tokenizer
from engine.text.chat import ChatTemplate
from engine.text.grammar import Constraint, Grammars
from engine.text.reasoning import Thinking
from engine.text.settings import check_chat_settings

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]


@dataclass(frozen=True, kw_only=True)
class Completion:
    text: str
    token_ids: list[int]
    """Includes the token that ended the text."""
    finish_reason: FinishReason
    prompt_tokens: int
    cached_tokens: int
    rounds: int
    """Rounds that verified drafts. Together they gave `rounds + accepted_drafts` tokens."""
    accepted_drafts: int
    logprobs: list[Logprobs] | None = None
    """One for each of `token_ids`, if asked for. Each has `chosen`, and in `top` pairs of token and value."""
    prompt_logprobs: list[Logprobs] | None = None
    """Likewise, for each prompt token but the first."""
    error: str | None = None
    """Why this prompt alone failed, if its finish reason is "error" or "timeout"."""


@dataclass
class _Job:
    request: Request
    stream: TextStream
    outputs: list[Output] = field(default_factory=list)


class LLM:
    """Runs the server's scheduler and shard in this process. Takes an `EngineConfig`, its fields, or both."""

    def __init__(self, config: EngineConfig | None = None, **fields: Any) -> None:
        self.config = replace(config, **fields) if config else EngineConfig(**fields)
        if self.config.tp_size * self.config.dp_size > 1:
            raise ConfigError("LLM runs one rank in this process; --tp-size and --dp-size need `outrider serve`")
        self._chat_template_source = check_chat_settings(self.config).chat_template
        self.shard = Shard(self.config)
        self.scheduler = Scheduler(self.config, [self.shard.report])
        self._pending: deque[Pending] = deque()
        self._ids = itertools.count()

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(resolve(self.config.model, weights=False), self._chat_template_source)

    @cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizer, self.config.tool_call_parser, self.config.reasoning_parser)

    @cached_property
    def _grammars(self) -> Grammars:
        return Grammars(self.tokenizer)

    def generate(
        self,
        prompts: str | Sequence[Prompt],
        params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        json_schema: Mapping[str, Any] | None = None,
        regex: str | None = None,
        choices: Sequence[str] | None = None,
    ) -> list[Completion]:
        """Complete each prompt: a string, a list of token ids or a list of chat messages.

        `params` is one for all prompts, or one for each. One of `json_schema`, `regex` and `choices` gives every text
        its shape; in a chat with a model that thinks, that applies after the reasoning.
        """
        prompts = [prompts] if isinstance(prompts, str) else prompts
        if params is None or isinstance(params, SamplingParams):
            params = [params or SamplingParams()] * len(prompts)
        if len(params) != len(prompts):
            raise RequestError(f"there are {len(prompts)} prompts but {len(params)} SamplingParams", "params")
        constraint = _constraint(json_schema, regex, choices)
        grammar = cache(lambda thinking: self._grammars.build(constraint, thinking=thinking))
        requests = []
        for prompt, own in zip(prompts, params, strict=True):
            tokens, thinking = self._encode(prompt)
            if constraint is not None:
                if own.grammar is not None:
                    raise RequestError(f"{constraint.param} and a grammar cannot be used together", constraint.param)
                own = msgspec.structs.replace(own, grammar=grammar(thinking))
            requests.append(Request(f"llm-{next(self._ids)}", tokens, own))
            self.shard.report.check(requests[-1])

        streams = (TextStream.for_request(self.tokenizer, request) for request in requests)
        jobs = {request.id: _Job(request, stream) for request, stream in zip(requests, streams, strict=True)}
        for output in self.run(iter(requests)):
            job = jobs[output.id]
            if job.stream.finish_reason is None:
                job.outputs.append(output)
                job.stream.push(output.tokens, output.finish_reason)
                if job.stream.finish_reason is not None:
                    self.scheduler.abort(output.id)
        return [_complete(job) for job in jobs.values()]

    def run(self, requests: Iterator[Request]) -> Iterator[Output]:
        """Feed the scheduler as its queue allows and yield the outputs. Leaving early aborts the requests begun."""
        unfinished: set[str] = set()
        upcoming = next(requests, None)
        try:
            while upcoming is not None or not self.scheduler.idle:
                try:
                    while upcoming is not None:
                        self.scheduler.add(upcoming)
                        unfinished.add(upcoming.id)
                        upcoming = next(requests, None)
                except QueueFullError:
                    pass
                for output in self.step():
                    if output.id in unfinished:
                        if output.finish_reason:
                            unfinished.remove(output.id)
                        yield output
        finally:
            for request_id in unfinished:
                self.scheduler.abort(request_id)

    def step(self) -> list[Output]:
        """Launch what the scheduler can plan, then wait for the oldest step in flight."""
        while plans := self.scheduler.plan():
            self._pending.append(self.shard.launch(plans[0]))
        if self._pending:
            self.scheduler.commit([self._pending.popleft().result()])
        return self.scheduler.take_outputs()

    def _encode(self, prompt: Any) -> tuple[list[int], Thinking]:
        if isinstance(prompt, str):
            return self.tokenizer.encode(prompt), Thinking.NEVER
        if isinstance(prompt, Sequence) and all(type(token) is int for token in prompt):
            return list(prompt), Thinking.NEVER
        if isinstance(prompt, Sequence) and all(isinstance(message, Mapping) for message in prompt):
            return self._template.encode(prompt)
        raise RequestError(
            f"each prompt must be a string, a list of token ids or a list of messages, not {prompt!r:.60}", "prompts"
        )


def _constraint(schema: Any, regex: Any, choices: Any) -> Constraint | None:
    given = []
    for name, value, kind, key in (
        ("json_schema", schema, dict[str, Any], "schema"),
        ("regex", regex, str, "regex"),
        ("choices", choices, Annotated[list[str], msgspec.Meta(min_length=1)], "choices"),
    ):
        if value is not None:
            try:
                checked: Any = msgspec.convert(value, kind)
            except msgspec.ValidationError as error:
                raise RequestError(f"{name} is not valid: {error}", name) from None
            given.append(Constraint(name, **{key: checked}))
    if len(given) > 1:
        raise RequestError(f"{given[0].param} and {given[1].param} cannot be used together", given[1].param)
    return given[0] if given else None


def _complete(job: _Job) -> Completion:
    last, stream = job.outputs[-1], job.stream
    logprobs = [each for output in job.outputs for each in output.logprobs or ()]
    return Completion(
        text=stream.text,
        token_ids=stream.tokens,
        finish_reason=stream.finish_reason or "abort",
        prompt_tokens=len(job.request.prompt),
        cached_tokens=last.cached_tokens,
        rounds=last.rounds,
        # A stop string may have cut the last round short.
        accepted_drafts=last.accepted - (last.offset + len(last.tokens) - len(stream.tokens)),
        logprobs=None if job.request.params.logprobs is None else logprobs[: len(stream.tokens)],
        prompt_logprobs=job.outputs[0].prompt_logprobs,
        error=last.error,
    )
