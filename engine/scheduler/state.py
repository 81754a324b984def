"""What the host knows of one request."""

import secrets
from array import array
from dataclasses import dataclass, field
from functools import lru_cache

from msgspec.structs import replace

from engine.protocol import Admission, FinishReason, LogitsParams, Logprobs, Output, Request, ShardReport
from engine.scheduler.pages import page_key
from engine.scheduler.saved import SavePoint

_CHOICE_STRIDE = 0x9E3779B97F4A7C15  # odd and large, so that one seed's choices are not the next seeds


@dataclass(slots=True, eq=False)
class Allocation:
    """One stay on the device. Results of an earlier stay, or of one that has ended, are dropped."""

    slot: int
    pages: list[int]
    shared: int  # leading pages already offered to the prefix cache
    planned: int  # rows of the prefill that have been planned or found in the cache
    prefill_end: int
    review_at: int = 0  # below this length, a round needs no new page and cannot be one too many
    saved_state: int = 0  # the entry that it starts from
    save_points: tuple[SavePoint, ...] = ()  # those that its prefill has yet to reach

    @property
    def prefilling(self) -> bool:
        return self.planned < self.prefill_end


@dataclass(slots=True, eq=False)
class RequestState:
    request: Request
    # The next three are copies: with thousands of requests, each object that a round touches is a cache miss.
    id: str
    prompt_length: int
    speculates: bool
    tokens: "array[int]"  # the prompt, then the output
    limit: int  # the most that `tokens` may hold
    stop_tokens: frozenset[int]
    seed: int
    edited: bool
    scored: bool
    prompt_logprobs: list[Logprobs] | None  # those so far, until they are sent
    allocation: Allocation | None = None
    keys: list[bytes] = field(default_factory=list)
    cached_tokens: int | None = None  # set at the first admission
    rounds: int = 0
    drafted: int = 0
    accepted: int = 0
    arrived: float = 0.0

    @classmethod
    def of(cls, request: Request, report: ShardReport) -> "RequestState":
        params = request.params
        seed = secrets.randbits(64) if params.seed is None else params.seed
        most = report.context_length if params.max_tokens is None else params.max_tokens
        changes = params.frequency_penalty, params.presence_penalty, params.repetition_penalty != 1, params.logit_bias
        state = cls(
            request=request,
            id=request.id,
            prompt_length=len(request.prompt),
            speculates=params.speculate,
            tokens=array("i", request.prompt),
            limit=min(len(request.prompt) + most, report.context_length),
            stop_tokens=_shared_set(params.stop_token_ids + (() if params.ignore_eos else report.eos_token_ids)),
            seed=(seed + request.choice * _CHOICE_STRIDE + 2**63) % 2**64 - 2**63,
            edited=any((*changes, params.min_tokens, params.grammar is not None)),
            scored=params.logprobs is not None or params.prompt_logprobs is not None,
            prompt_logprobs=None if params.prompt_logprobs is None else [],
        )
        if (earlier := request.earlier) is not None:
            state.tokens.fromlist(earlier.tokens)
            state.prompt_logprobs, state.cached_tokens = None, earlier.cached_tokens
            state.rounds, state.drafted, state.accepted = earlier.rounds, earlier.drafted, earlier.accepted
        return state

    def key(self, index: int, page_size: int, kv_lookahead: int) -> bytes:
        while (known := len(self.keys)) <= index:
            covered = self.tokens[known * page_size : (known + 1) * page_size + kv_lookahead]
            self.keys.append(page_key(self.keys[-1] if known else b"", covered))
        return self.keys[index]

    def admission(self, allocation: Allocation) -> Admission:
        params = self.request.params
        knobs = params.temperature, params.top_k, params.top_p, params.min_p
        states = (
            allocation.saved_state,
            [(save_point.length, save_point.entry) for save_point in allocation.save_points],
        )
        return Admission(
            allocation.slot, allocation.planned, self.seed, *knobs, params.speculate, self._logits_params(), *states
        )

    def _logits_params(self) -> LogitsParams | None:
        if not self.edited:
            return None
        params, prompt = self.request.params, self.request.prompt
        return LogitsParams(
            penalties=(params.frequency_penalty, params.presence_penalty, params.repetition_penalty),
            biases=params.logit_bias,
            min_length=len(prompt) + params.min_tokens,
            stop_tokens=list(self.stop_tokens),
            grammar=params.grammar,
            in_prompt=list(set(prompt)) if params.repetition_penalty != 1 else [],
            output=self.tokens[len(prompt) :].tolist(),
        )

    def take_scores(self, scores: list[Logprobs], output: Output | None) -> None:
        """Take the scores of a segment's rows. `output` is what the segment gave, if it drew."""
        params = self.request.params
        if self.prompt_logprobs is not None:
            own = len(scores) - (output is not None)
            self.prompt_logprobs += _trim(scores[:own], params.prompt_logprobs)
            scores = scores[own:]
        if output is not None:
            output.prompt_logprobs, self.prompt_logprobs = self.prompt_logprobs, None
            if params.logprobs is not None:
                output.logprobs = _trim(scores[: len(output.tokens)], params.logprobs)

    def extend(self, tokens: list[int], draft_length: int) -> Output:
        """Take a step's tokens as if they came one at a time (I7)."""
        reason: FinishReason | None = None
        length = len(self.tokens)
        if length + len(tokens) >= self.limit:
            tokens, reason = tokens[: self.limit - length], "length"
        if not self.stop_tokens.isdisjoint(tokens):
            first = next(index for index, token in enumerate(tokens) if token in self.stop_tokens)
            tokens, reason = tokens[: first + 1], "stop"
        if draft_length and self.speculates:
            self.rounds += 1
            self.drafted += draft_length
            self.accepted += len(tokens) - 1
        self.tokens.fromlist(tokens)
        offset, cached = length - self.prompt_length, self.cached_tokens or 0
        return Output(self.id, offset, tokens, reason, cached, self.rounds, self.drafted, self.accepted)

    def ending(self, reason: FinishReason, error: str | None) -> Output:
        return replace(self.extend([], 0), finish_reason=reason, error=error)


@lru_cache(maxsize=64)
def _shared_set(tokens: tuple[int, ...]) -> frozenset[int]:
    return frozenset(tokens)


def _trim(scores: list[Logprobs], top: int | None) -> list[Logprobs]:
    return [Logprobs(each.chosen, each.top[:top]) for each in scores]
