"""The scheduler's record of one request."""

import secrets
from array import array
from collections import deque
from dataclasses import dataclass, field
from functools import lru_cache

from msgspec.structs import replace

from engine.protocol import Admission, FinishReason, LogitsParams, Logprobs, Output, Request, ShardReport
from engine.sampling_params import SamplingParams
from engine.scheduler.saved import SavePoint

_CHOICE_STRIDE = 0x9E3779B97F4A7C15
"""Added to the seed once for each choice. It is odd and large, so one seed's choices do not repeat nearby seeds."""


@dataclass(slots=True, eq=False)
class Allocation:
    """The slot and pages that a request holds from its admission until it ends or is preempted.

    A step's result counts only if the request still has the allocation with which the step was planned.
    """

    slot: int
    pages: list[int]
    shared: int  # how many leading pages came from the prefix cache, or have been offered to it
    planned: int  # how many tokens of the prefill were cached or have been planned
    prefill_end: int
    next_check_length: int = 0  # rounds skip the page and `max_tokens` checks until the request is this long
    saved_state: int = 0  # the entry of the state pool that its recurrent state starts from
    save_points: tuple[SavePoint, ...] = ()  # those that its prefill has yet to reach
    # In the windowed layers' pool, it holds only the pages from the index `window_start` on.
    window_pages: deque[int] = field(default_factory=deque)
    window_start: int = 0
    wanted_windows: tuple[range, ...] = ()  # the indices of pages that later prompts are likely to resume from

    @property
    def prefilling(self) -> bool:
        return self.planned < self.prefill_end

    @property
    def unplanned(self) -> int:
        """How many tokens of the prefill are left."""
        return self.prefill_end - self.planned


@dataclass(slots=True, eq=False)
class RequestState:
    request: Request
    # The next three repeat what `request` holds. With thousands of requests, each object that a round has to
    # touch is a CPU cache miss.
    id: str
    prompt_length: int
    speculates: bool
    tokens: "array[int]"  # the prompt, then the output
    max_length: int  # of prompt plus output
    stop_tokens: frozenset[int]
    seed: int
    priority: int  # higher runs first, whichever way the engine reads `request.priority`
    needs_logits_processing: bool
    wants_logprobs: bool
    prompt_logprobs: list[Logprobs] | None  # those computed so far; `None` if not wanted, or already sent
    allocation: Allocation | None = None
    grammar_id: int | None = None  # set by its group's `GrammarTable`
    page_hashes: list[bytes] = field(default_factory=list)  # of its leading pages, computed on demand
    cached_tokens: int | None = None  # set at the first admission
    rounds: int = 0
    drafted: int = 0
    accepted: int = 0
    arrived: float = 0.0

    @classmethod
    def of(cls, request: Request, report: ShardReport, priority: int = 0) -> "RequestState":
        params = request.params
        prompt_length = len(request.prompt)
        max_tokens = report.context_length if params.max_tokens is None else params.max_tokens
        eos_tokens = () if params.ignore_eos else report.eos_token_ids
        state = cls(
            request=request,
            id=request.id,
            prompt_length=prompt_length,
            speculates=params.speculate,
            tokens=array("i", request.prompt),
            max_length=min(prompt_length + max_tokens, report.context_length),
            stop_tokens=_shared_set(params.stop_token_ids + eos_tokens),
            seed=_choice_seed(params.seed, request.choice),
            priority=priority,
            needs_logits_processing=_changes_logits(params),
            wants_logprobs=params.logprobs is not None or params.prompt_logprobs is not None,
            prompt_logprobs=None if params.prompt_logprobs is None else [],
        )
        if request.earlier is not None:
            state._resume_from(request.earlier)
        return state

    def admission(self, allocation: Allocation, earlier_replies: bytes) -> Admission:
        params = self.request.params
        return Admission(
            slot=allocation.slot,
            length=allocation.planned,
            seed=self.seed,
            temperature=params.temperature,
            top_k=params.top_k,
            top_p=params.top_p,
            min_p=params.min_p,
            speculate=params.speculate,
            logits_params=self._logits_params() if self.needs_logits_processing else None,
            saved_state=allocation.saved_state,
            save_points=[(save_point.length, save_point.entry) for save_point in allocation.save_points],
            earlier_replies=earlier_replies,
            reply_start=allocation.prefill_end if params.learn and self.request.cache_salt is None else 0,
        )

    def extend(self, tokens: list[int], num_drafts: int | None = None) -> Output:
        """Append a step's tokens, up to where the request would have ended had they come one at a time.

        `num_drafts` is how many drafts the step verified. It is `None` for a prefill, or if the engine has no draft.
        """
        reason: FinishReason | None = None
        length = len(self.tokens)
        if length + len(tokens) >= self.max_length:
            tokens = tokens[: self.max_length - length]
            reason = "length"
        if not self.stop_tokens.isdisjoint(tokens):
            first_stop = next(index for index, token in enumerate(tokens) if token in self.stop_tokens)
            tokens = tokens[: first_stop + 1]
            reason = "stop"
        if num_drafts is not None and self.speculates:
            self.rounds += 1
            self.drafted += num_drafts
            self.accepted += len(tokens) - 1
        self.tokens.fromlist(tokens)
        offset = length - self.prompt_length
        cached_tokens = self.cached_tokens or 0
        return Output(self.id, offset, tokens, reason, cached_tokens, self.rounds, self.drafted, self.accepted)

    def final_output(self, reason: FinishReason, error: str | None) -> Output:
        """An output without tokens, for a request that is aborted, times out or fails."""
        return replace(self.extend([]), finish_reason=reason, error=error)

    def take_logprobs(self, logprobs: list[Logprobs], output: Output | None) -> None:
        """Take the logprobs of a segment's rows. `output` is `None` for a prefill chunk that sampled no token."""
        params = self.request.params
        if self.prompt_logprobs is not None:
            num_prompt_rows = len(logprobs) if output is None else len(logprobs) - 1
            self.prompt_logprobs += _keep_top(logprobs[:num_prompt_rows], params.prompt_logprobs)
            logprobs = logprobs[num_prompt_rows:]
        if output is None:
            return
        output.prompt_logprobs = self.prompt_logprobs
        self.prompt_logprobs = None
        if params.logprobs is not None:
            output.logprobs = _keep_top(logprobs[: len(output.tokens)], params.logprobs)

    def _resume_from(self, earlier: Output) -> None:
        self.tokens.fromlist(earlier.tokens)
        self.prompt_logprobs = None  # they went out with the first output
        self.cached_tokens = earlier.cached_tokens
        self.rounds = earlier.rounds
        self.drafted = earlier.drafted
        self.accepted = earlier.accepted

    def _logits_params(self) -> LogitsParams:
        params = self.request.params
        return LogitsParams(
            penalties=(params.frequency_penalty, params.presence_penalty, params.repetition_penalty),
            biases=params.logit_bias,
            min_length=self.prompt_length + params.min_tokens,
            stop_tokens=list(self.stop_tokens),
            grammar=self.grammar_id,
            in_prompt=list(set(self.request.prompt)) if params.repetition_penalty != 1 else [],
            output=self.tokens[self.prompt_length :].tolist(),
        )


def _choice_seed(seed: int | None, choice: int) -> int:
    """The seed of one choice, wrapped into a signed 64-bit integer."""
    if seed is None:
        seed = secrets.randbits(64)
    return (seed + choice * _CHOICE_STRIDE + 2**63) % 2**64 - 2**63


def _changes_logits(params: SamplingParams) -> bool:
    has_penalty = params.frequency_penalty or params.presence_penalty or params.repetition_penalty != 1
    return bool(has_penalty or params.logit_bias or params.min_tokens or params.grammar is not None)


@lru_cache(maxsize=64)
def _shared_set(tokens: tuple[int, ...]) -> frozenset[int]:
    """Most requests have the same stop tokens, and one set for all of them stays in the CPU's cache."""
    return frozenset(tokens)


def _keep_top(logprobs: list[Logprobs], count: int | None) -> list[Logprobs]:
    """A step computes as many top logprobs as its most demanding request wants. Keep this request's share."""
    return [Logprobs(each.chosen, each.top[:count]) for each in logprobs]
