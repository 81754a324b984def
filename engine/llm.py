"""`LLM`: the engine as a Python object, for offline use."""

import itertools
import random
import time
import uuid
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Annotated, Any, NamedTuple

import msgspec
from tqdm import tqdm

from engine.checkpoints.hub import fetch_model
from engine.config import EngineConfig
from engine.errors import ConfigError, QueueFullError, RequestError
from engine.protocol import FinishReason, LearningStats, Logprobs, Output, Request
from engine.sampling_params import SamplingParams
from engine.scheduler import Scheduler
from engine.shard import Pending, Shard
from engine.text import TextStream, Tokenizer
from engine.text.calls import ToolUse
from engine.text.chat import ChatTemplate
from engine.text.grammar import Constraint, Grammars
from engine.text.reasoning import Thinking
from engine.text.reply import Parts, ReplyParser
from engine.text.settings import check_chat_settings
from engine.text.tools import tool_use, tools_for_template

Conversation = Sequence[Mapping[str, Any]]
Prompt = str | Sequence[int] | Conversation
Params = SamplingParams | Sequence[SamplingParams] | None


@dataclass(frozen=True, kw_only=True)
class Completion:
    text: str
    token_ids: list[int]
    """Includes the stop token, if one ended the text."""
    finish_reason: FinishReason
    prompt_tokens: int
    cached_tokens: int
    rounds: int
    """The steps that it decoded in, or 0 without speculation. Together they gave `rounds + accepted_drafts` tokens."""
    accepted_drafts: int
    logprobs: list[Logprobs] | None = None
    """If requested, one for each of `token_ids`: the token's own in `chosen`, and (token, logprob) pairs in `top`."""
    prompt_logprobs: list[Logprobs] | None = None
    """The same for each prompt token except the first."""
    error: str | None = None
    """Why this prompt failed, if its finish reason is "error" or "timeout". The other prompts are not affected."""
    message: dict[str, Any] | None = None
    """From `LLM.chat`: `text` parsed into an assistant message in OpenAI's format, to append to the conversation."""


class _Encoded(NamedTuple):
    tokens: list[int]
    thinking: Thinking = Thinking.NEVER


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
            raise ConfigError(
                "LLM runs one rank in this process; --tp-size and --dp-size need `outrider serve` or `outrider batch`"
            )
        self._chat_template_source = check_chat_settings(self.config).chat_template
        self.shard = Shard(self.config)
        self.scheduler = Scheduler(self.config, [self.shard.report])
        self._pending: deque[Pending] = deque()
        self._ids = itertools.count()
        self._seeds = random.Random(self.config.seed)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(fetch_model(self.config), self._chat_template_source)

    @cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizer, self.config.tool_call_parser, self.config.reasoning_parser)

    @cached_property
    def _grammars(self) -> Grammars:
        return Grammars(self.tokenizer)

    def generate(
        self,
        prompts: str | Sequence[Prompt],
        params: Params = None,
        *,
        json_schema: Mapping[str, Any] | None = None,
        regex: str | None = None,
        choices: Sequence[str] | None = None,
        use_tqdm: bool | None = None,
    ) -> list[Completion]:
        """Complete each prompt, which is a string, a list of token ids or a list of chat messages.

        `params` is either one `SamplingParams` for all prompts or a list with one for each. At most one of
        `json_schema`, `regex` and `choices` constrains every output; in a chat with a reasoning model, the constraint
        starts after the reasoning. `use_tqdm` turns the progress bar on or off; by default it shows in a terminal.
        """
        prompts = [prompts] if isinstance(prompts, str) else prompts
        constraint = _constraint(json_schema, regex, choices)
        requests = self._make_requests([self._encode(prompt) for prompt in prompts], params, constraint, None)
        return [_completion(job) for job in self._run_jobs(requests, self.tokenizer, use_tqdm)]

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        params: Params = None,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] = "auto",
        parallel_tool_calls: bool = True,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        json_schema: Mapping[str, Any] | None = None,
        regex: str | None = None,
        choices: Sequence[str] | None = None,
        use_tqdm: bool | None = None,
    ) -> list[Completion]:
        """Reply to one conversation, or to each in a list. Each result's `message` holds the parsed reply.

        Messages, tools and `tool_choice` are in OpenAI's format. The other arguments are those of `generate`.
        """
        constraint = _constraint(json_schema, regex, choices)
        use = tool_use(self._template.form, tools or (), tool_choice, parallel_tool_calls)
        shown_tools = tools_for_template(tools or ()) if use else ()
        prompts = [
            _Encoded(*self._template.encode(conversation, shown_tools, chat_template_kwargs))
            for conversation in _conversations(messages)
        ]
        requests = self._make_requests(prompts, params, constraint, use)
        jobs = self._run_jobs(requests, self._template.tokenizer, use_tqdm)
        return [
            _completion(job, _message(job.stream, prompt.thinking, use))
            for job, prompt in zip(jobs, prompts, strict=True)
        ]

    def run(self, requests: Iterator[Request]) -> Iterator[Output]:
        """Add requests as the queue has room, and yield their outputs. Stopping early aborts the unfinished ones."""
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

    def learn(self, seconds: float) -> LearningStats:
        """With `speculative_learn`, train the draft for up to so long, or until it has used up the requests so far."""
        learner = self.shard.learner
        if learner is None:
            raise ConfigError("this engine does not learn; make it with speculative_learn=True")
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline and learner.use_idle_time():
            pass
        return learner.stats()

    def step(self) -> list[Output]:
        """Launch every step that the scheduler can plan, then wait for the oldest step in flight."""
        if status := self.shard.swapper.take_news():
            self.scheduler.swaps.hear(status)
        while plans := self.scheduler.plan():
            self._pending.append(self.shard.launch(plans[0]))
        if self._pending:
            self.scheduler.commit([self._pending.popleft().result()])
        return self.scheduler.take_outputs()

    def _encode(self, prompt: Any) -> _Encoded:
        if isinstance(prompt, str):
            return _Encoded(self.tokenizer.encode(prompt))
        if isinstance(prompt, Sequence) and all(type(token) is int for token in prompt):
            return _Encoded(list(prompt))
        if _is_conversation(prompt):
            return _Encoded(*self._template.encode(prompt))
        raise RequestError(
            f"each prompt must be a string, a list of token ids or a list of messages, not {prompt!r:.60}", "prompts"
        )

    def _make_requests(
        self, prompts: Sequence[_Encoded], params: Params, constraint: Constraint | None, use: ToolUse | None
    ) -> list[Request]:
        """Raises `RequestError` for a bad prompt before any has run."""
        if params is None or isinstance(params, SamplingParams):
            params = [params or SamplingParams()] * len(prompts)
        if len(params) != len(prompts):
            raise RequestError(f"there are {len(prompts)} prompts but {len(params)} SamplingParams", "params")
        needs_grammar = constraint is not None or (use is not None and use.needs_grammar)
        build_grammar = cache(lambda thinking: self._grammars.build(constraint, use, thinking))
        requests = []
        for prompt, own in zip(prompts, params, strict=True):
            if needs_grammar and own.grammar is not None:
                argument = "tools" if constraint is None else constraint.param
                raise RequestError(f"{argument} and a grammar cannot be used together", argument)
            if needs_grammar:
                own = msgspec.structs.replace(own, grammar=build_grammar(prompt.thinking))
            if own.seed is None and self.config.seed is not None:
                own = msgspec.structs.replace(own, seed=self._seeds.getrandbits(64))
            request = Request(f"llm-{next(self._ids)}", prompt.tokens, own)
            self.shard.report.check(request)
            requests.append(request)
        return requests

    def _run_jobs(self, requests: list[Request], tokenizer: Tokenizer, use_tqdm: bool | None) -> list[_Job]:
        jobs = {request.id: _Job(request, TextStream.for_request(tokenizer, request)) for request in requests}
        hide_bar = None if use_tqdm is None else not use_tqdm  # With None, tqdm shows the bar only in a terminal.
        with tqdm(total=len(jobs), unit="prompt", disable=hide_bar) as bar:
            for output in self.run(iter(requests)):
                job = jobs[output.id]
                if job.stream.finish_reason is not None:
                    continue
                job.outputs.append(output)
                job.stream.push(output.tokens, output.finish_reason)
                if job.stream.finish_reason is not None:
                    self.scheduler.abort(output.id)  # The scheduler does not know of stop strings.
                    bar.update()
        return list(jobs.values())


def _is_conversation(value: Any) -> bool:
    return isinstance(value, Sequence) and bool(value) and all(isinstance(message, Mapping) for message in value)


def _conversations(messages: Any) -> Sequence[Conversation]:
    if _is_conversation(messages):
        return [messages]
    if isinstance(messages, list | tuple) and all(_is_conversation(each) for each in messages):
        return messages
    raise RequestError(
        'messages must be a list of messages such as {"role": "user", "content": "Hello"}, or a list of such lists',
        "messages",
    )


def _constraint(json_schema: Any, regex: Any, choices: Any) -> Constraint | None:
    given = []
    if json_schema is not None:
        given.append(Constraint("json_schema", schema=_checked("json_schema", json_schema, dict[str, Any])))
    if regex is not None:
        given.append(Constraint("regex", regex=_checked("regex", regex, str)))
    if choices is not None:
        non_empty_list = Annotated[list[str], msgspec.Meta(min_length=1)]
        given.append(Constraint("choices", choices=_checked("choices", choices, non_empty_list)))
    if len(given) > 1:
        raise RequestError(f"{given[0].param} and {given[1].param} cannot be used together", given[1].param)
    return given[0] if given else None


def _checked(argument: str, value: Any, kind: Any) -> Any:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise RequestError(f"{argument} is not valid: {error}", argument) from None


def _message(stream: TextStream, thinking: Thinking, use: ToolUse | None) -> dict[str, Any]:
    parts = Parts().add(ReplyParser(thinking, use).push(stream.text, final=True, stopped=stream.stopped))
    message: dict[str, Any] = {"role": "assistant", "content": parts.content}
    if parts.reasoning:
        message["reasoning_content"] = parts.reasoning
    if parts.calls:
        message["content"] = parts.content or None
        message["tool_calls"] = [
            {
                "id": f"call_{uuid.uuid4().hex[:24]}",
                "type": "function",
                "function": {"name": call.name, "arguments": call.arguments},
            }
            for call in parts.calls
        ]
    return message


def _completion(job: _Job, message: dict[str, Any] | None = None) -> Completion:
    stream = job.stream
    last = job.outputs[-1]
    tokens_after_stop_string = last.offset + len(last.tokens) - len(stream.tokens)
    logprobs = [each for output in job.outputs for each in output.logprobs or ()]
    return Completion(
        text=stream.text,
        token_ids=stream.tokens,
        finish_reason=stream.finish_reason or "abort",
        prompt_tokens=len(job.request.prompt),
        cached_tokens=last.cached_tokens,
        rounds=last.rounds,
        accepted_drafts=last.accepted - tokens_after_stop_string,
        logprobs=None if job.request.params.logprobs is None else logprobs[: len(stream.tokens)],
        prompt_logprobs=job.outputs[0].prompt_logprobs,
        error=last.error,
        message=message,
    )
