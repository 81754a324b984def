"""What chat and completions share: most request fields, the framing of chunks, and usage."""

import time
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import msgspec
from msgspec import UNSET, UnsetType

from engine.protocol import Logprobs
from engine.sampling_params import SamplingParams
from raydeploy.api.client.generation import Generation
from raydeploy.api.dialects.base import CacheSalt, Format, Priority, encode, event
from raydeploy.api.dialects.errors import Problem
from raydeploy.api.dialects.fields import Body, Unsupported
from raydeploy.api.dialects.logprobs import finite, prompt_scores, token_name
from raydeploy.api.dialects.neutral import Chat, NeutralRequest, Plan, Prompt
from raydeploy.api.dialects.openai.errors import error_body
from raydeploy.api.dialects.openai.shapes import (
    ChatChoice,
    ChatDelta,
    Completion,
    CompletionDetails,
    Finish,
    PromptDetails,
    PromptLogprobs,
    RankedToken,
    TextChoice,
    Usage,
)
from raydeploy.api.dialects.sampling import Given, Sampling

DONE = b"data: [DONE]\n\n"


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
    prompt_logprobs: int | None = None
    cache_salt: CacheSalt | None = None
    priority: Priority = 0

    default_max_tokens: ClassVar[int | None] = None
    unsupported: ClassVar[Unsupported] = {**Sampling.unsupported, "best_of": (1,)}
    ignored = frozenset(
        {"user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key", "prompt_cache_retention"}
    )

    def _request(self, source: Chat | list[Prompt], defaults: Mapping[str, Any], **own: Given) -> NeutralRequest:
        return NeutralRequest(
            model=self.model,
            source=source,
            params=self._params(defaults, **own),
            constraint=self.constraint(),
            n=self.n,
            cache_salt=self.cache_salt,
            priority=self.priority,
        )

    def _params(self, defaults: Mapping[str, Any], **own: Given) -> SamplingParams:
        if self.max_completion_tokens is not None:
            max_tokens = Given("max_completion_tokens", self.max_completion_tokens)
        else:
            max_tokens = Given("max_tokens", self.default_max_tokens if self.max_tokens is None else self.max_tokens)
        own.setdefault("prompt_logprobs", Given("prompt_logprobs", self.prompt_logprobs))
        return self.params(
            defaults,
            max_tokens=max_tokens,
            min_tokens=Given("min_tokens", self.min_tokens),
            seed=Given("seed", self.seed),
            **own,
        )


class OpenAIFormat(Format):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, body: OpenAIBody, plan: Plan, text_only: bool) -> None:
        """`text_only` says that the model's text goes into chunks as it is, with no parsing or echo."""
        super().__init__(self.id_prefix + plan.choices[0].request.id, plan, body.stream)
        self.marks_drafts = body.stream_options.mark_drafts
        self._created = int(time.time())
        self._include_usage = body.stream_options.include_usage
        self._wants_logprobs = plan.request.params.logprobs is not None
        self._top_prompt_logprobs = body.prompt_logprobs
        self._scores_sent = [0] * len(self.choices)
        self._started: set[int] = set()
        """The choices whose first round has been written."""

        # The fast path: such chunks differ only in their text, so the bytes around it are encoded once.
        self._frames: list[tuple[bytes, bytes]] = []
        has_extras = self._wants_logprobs or self.marks_drafts or body.prompt_logprobs is not None
        if self.streamed and text_only and not has_extras:
            for choice in self.choices:
                before, _, after = self._chunk(self._empty_piece(choice.index)).rpartition(b'""')
                self._frames.append((before, after))

    @abstractmethod
    def _empty_piece(self, index: int) -> ChatDelta | TextChoice:
        """A chunk's choice with empty text."""

    @abstractmethod
    def _pieces(self, choice: Generation, text: str) -> Sequence[ChatDelta | TextChoice]:
        """The chunks' choices for some new text."""

    @abstractmethod
    def _whole_choice(self, choice: Generation) -> ChatChoice | TextChoice: ...

    @abstractmethod
    def _prompt_logprobs_chunk(self, choice: Generation) -> bytes: ...

    def _finish_reason(self, choice: Generation) -> Finish | None:
        return choice.stream.finish_reason

    def whole(self) -> Completion[Any]:
        choices = [self._whole_choice(choice) for choice in self.choices]
        return Completion(self.name, self.whole_object, self._created, self.plan.model, choices, self._usage())

    def events(self, choice: Generation, text: str, drafted: bool = False) -> bytes:
        if self._frames and not choice.finished:
            before, after = self._frames[choice.index]
            return before + encode(text) + after if text else b""
        events = b""
        if self._top_prompt_logprobs is not None and choice.index not in self._started:
            self._started.add(choice.index)
            events += self._prompt_logprobs_chunk(choice)
        for piece in self._pieces(choice, text):
            piece.drafted = drafted if self.marks_drafts else UNSET
            events += self._chunk(piece)
        if choice.finished:
            last = self._empty_piece(choice.index)
            last.finish_reason = self._finish_reason(choice)
            events += self._chunk(last)
        return events

    def closing(self) -> bytes:
        if not self._include_usage:
            return DONE
        last = Completion[Any](self.name, self.chunk_object, self._created, self.plan.model, [], self._usage())
        return event(last) + DONE

    def failure(self, problem: Problem) -> bytes:
        return event(error_body(problem)) + DONE

    def _chunk(self, piece: ChatDelta | TextChoice, prompt_logprobs: PromptLogprobs | UnsetType = UNSET) -> bytes:
        usage = None if self._include_usage else UNSET
        model = self.plan.model
        return event(Completion(self.name, self.chunk_object, self._created, model, [piece], usage, prompt_logprobs))

    def _new_scores(self, choice: Generation) -> tuple[list[int], list[Logprobs]]:
        """The output tokens whose log-probabilities have not been written yet, and those."""
        new = slice(self._scores_sent[choice.index], len(choice.stream.tokens))
        self._scores_sent[choice.index] = new.stop
        return choice.stream.tokens[new], choice.logprobs[new]

    def _prompt_logprobs(self, choice: Generation) -> PromptLogprobs | UnsetType:
        if self._top_prompt_logprobs is None:
            return UNSET
        tokenizer = self.plan.tokenizer
        result: PromptLogprobs = []
        for token, score in zip(*prompt_scores(choice, self._top_prompt_logprobs), strict=True):
            if score is None:
                result.append(None)
                continue
            # The prompt's own token comes first, as in vLLM. It gains a rank if it is among the likeliest.
            ranked = {str(token): RankedToken(finite(score.chosen), None, token_name(tokenizer, token))}
            for rank, (candidate, logprob) in enumerate(score.top, 1):
                ranked[str(candidate)] = RankedToken(finite(logprob), rank, token_name(tokenizer, candidate))
            result.append(ranked)
        return result

    def _usage(self) -> Usage:
        """A prompt counts once, however many choices it has."""
        choices = self.choices
        n = self.plan.request.n
        by_prompt = [choices[start : start + n] for start in range(0, len(choices), n)]
        prompt = sum(len(group[0].request.prompt) for group in by_prompt)
        cached = sum(min(each.last.cached_tokens for each in group) for group in by_prompt)
        completion = sum(len(each.stream.tokens) for each in choices)
        accepted = sum(each.accepted for each in choices)
        rejected = sum(each.last.drafted for each in choices) - accepted
        details = CompletionDetails(accepted, rejected)
        return Usage(prompt, completion, prompt + completion, PromptDetails(cached), details)
