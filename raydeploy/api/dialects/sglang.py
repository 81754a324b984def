"""`POST /generate`, SGLang's native API. Each event of a stream repeats all of its choice so far."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar

import msgspec
from msgspec import UNSET, Meta, Struct, UnsetType

from engine.errors import RequestError
from engine.protocol import FinishReason, Logprobs
from raydeploy.api.client.generation import Generation
from raydeploy.api.dialects.base import CacheSalt, Dialect, Format, Priority, event
from raydeploy.api.dialects.errors import Problem
from raydeploy.api.dialects.fields import Body, Unsupported
from raydeploy.api.dialects.logprobs import finite, prompt_scores, token_name
from raydeploy.api.dialects.neutral import NeutralRequest, Plan
from raydeploy.api.dialects.openai.base import DONE
from raydeploy.api.dialects.openai.errors import Failure, error_body
from raydeploy.api.dialects.sampling import Given, Sampling
from raydeploy.api.dialects.tokens import is_batch, read_prompts
from raydeploy.api.http import limits

Rid = Annotated[str, Meta(min_length=1, max_length=limits.RID_CHARACTERS)]
Scored = tuple[float | None, int, str | None]
"""Log-probability, token id and text."""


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
    cache_salt: CacheSalt | None = None
    priority: Priority = 0
    learn: bool = True

    unsupported: ClassVar[Unsupported] = {
        "token_ids_logprob": ([],),
        "return_hidden_states": (False,),
        "image_data": ([],),
        "input_embeds": (),
        "lora_path": (),
        "routed_dp_rank": (),
    }
    ignored = frozenset({"log_metrics"})

    def is_costly(self) -> bool:
        return self.sampling_params.is_costly()

    def to_request(self, defaults: Mapping[str, Any]) -> NeutralRequest:
        if self.top_logprobs_num and not self.return_logprob:
            raise RequestError("top_logprobs_num needs return_logprob to be true", "top_logprobs_num")
        sampling = self.sampling_params
        top = self.top_logprobs_num if self.return_logprob else None
        params = sampling.params(
            defaults,
            max_tokens=Given("max_new_tokens", sampling.max_new_tokens),
            min_tokens=Given("min_new_tokens", sampling.min_new_tokens),
            seed=Given("sampling_seed", sampling.sampling_seed),
            logprobs=Given("top_logprobs_num", top),
            prompt_logprobs=Given("top_logprobs_num", top if self.logprob_start_len >= 0 else None),
            learn=Given("learn", self.learn and sampling.learn),
        )
        return NeutralRequest(
            model="default",
            source=read_prompts(*self.source()),
            params=params,
            constraint=sampling.constraint(),
            n=sampling.n,
            cache_salt=self.cache_salt,
            priority=self.priority,
        )

    def source(self) -> tuple[str | list[Any], str]:
        """The prompt or prompts, and the name of the field that holds them."""
        if self.text is not None and self.input_ids is None:
            return self.text, "text"
        if self.text is None and self.input_ids is not None:
            return self.input_ids, "input_ids"
        raise RequestError("give either text or input_ids", "text")


class Ending(Struct):
    type: FinishReason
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


@dataclass
class _Scores:
    """The log-probabilities of a run of tokens: each token's own, and the likeliest tokens at its position."""

    chosen: list[Scored] = field(default_factory=list)
    top: list[list[Scored] | None] = field(default_factory=list)


class GenerateFormat(Format):
    def __init__(self, body: GenerateBody, plan: Plan) -> None:
        super().__init__(body.rid or plan.choices[0].request.id, plan, body.stream)
        self._body = body
        self._returns_list = len(self.choices) > 1 or is_batch(body.source()[0])
        self._started = time.perf_counter()
        # By choice. These are kept between events, so that each token's entry is built once.
        self._prompt_scores: dict[int, _Scores] = {}
        self._output_scores: dict[int, _Scores] = {}

    def whole(self) -> Generated | list[Generated]:
        results = [self._result(choice) for choice in self.choices]
        return results if self._returns_list else results[0]

    def events(self, choice: Generation, text: str, drafted: bool = False) -> bytes:
        return event(self._result(choice)) if text or choice.finished else b""

    def closing(self) -> bytes:
        return DONE

    def failure(self, problem: Problem) -> bytes:
        return event(error_body(problem)) + DONE

    def _result(self, choice: Generation) -> Generated:
        stream = choice.stream
        last = choice.last
        meta = MetaInfo(self.name, _ending(choice), len(choice.request.prompt), len(stream.tokens), last.cached_tokens)
        if choice.finished:
            meta.e2e_latency = time.perf_counter() - self._started
            if last.rounds and last.drafted:
                meta.spec_verify_ct = last.rounds
                meta.spec_num_proposed_drafts = last.drafted
                meta.spec_num_correct_drafts = choice.accepted
                meta.spec_accept_rate = choice.accepted / last.drafted
                meta.spec_accept_length = 1 + choice.accepted / last.rounds
        if self._body.return_logprob:
            self._add_logprobs(choice, meta)
        return Generated(stream.text, stream.tokens, meta, choice.index if self._returns_list else UNSET)

    def _add_logprobs(self, choice: Generation, meta: MetaInfo) -> None:
        body = self._body
        prompt = self._prompt_scores.setdefault(choice.index, _Scores())
        if choice.index not in self._output_scores and body.logprob_start_len >= 0:
            tokens, scores = prompt_scores(choice, body.top_logprobs_num)
            self._extend(prompt, tokens[body.logprob_start_len :], scores[body.logprob_start_len :])
        output = self._output_scores.setdefault(choice.index, _Scores())
        new = slice(len(output.chosen), len(choice.stream.tokens))
        self._extend(output, choice.stream.tokens[new], choice.logprobs[new])
        meta.input_token_logprobs = prompt.chosen
        meta.output_token_logprobs = output.chosen
        if body.top_logprobs_num:
            meta.input_top_logprobs = prompt.top
            meta.output_top_logprobs = output.top

    def _extend(self, result: _Scores, tokens: Sequence[int], scores: Sequence[Logprobs | None]) -> None:
        for token, score in zip(tokens, scores, strict=True):
            result.chosen.append(self._scored(token, score.chosen if score else None))
            result.top.append([self._scored(*each) for each in score.top] if score else None)

    def _scored(self, token: int, logprob: float | None) -> Scored:
        text = token_name(self.plan.tokenizer, token) if self._body.return_text_in_logprobs else None
        return None if logprob is None else finite(logprob), token, text


def _ending(choice: Generation) -> Ending | None:
    stream = choice.stream
    if stream.finish_reason == "stop":
        return Ending("stop", matched=stream.matched_stop or stream.tokens[-1])
    if stream.finish_reason == "length":
        return Ending("length", length=len(stream.tokens))
    return None if stream.finish_reason is None else Ending(stream.finish_reason)


GENERATE = Dialect(
    name="generate",
    path="/generate",
    summary="Continue a prompt, as SGLang does",
    body=GenerateBody,
    convert=GenerateBody.to_request,
    format=GenerateFormat,
    error_body=error_body,
    reply=Generated | list[Generated],
    events=(Generated, Failure),
    error=Failure,
    example={"text": "The sky is blue because", "sampling_params": {"max_new_tokens": 32}},
)
