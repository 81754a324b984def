"""The messages between callers, the scheduler and the shards. All are msgspec structs, so they cross ZeroMQ as is."""

import math
from typing import Literal

import msgspec
from msgspec import Struct

from engine.errors import RequestError

SCRATCH_SLOT = 0
"""The slot of the dummy request that owns every pad row."""
SCRATCH_PAGE = 0
"""The page that takes the KV of pad rows."""
STEPS_IN_FLIGHT = 2
"""A step is planned while the one before it runs."""

TRIAL_TOKENS = 16
MOST_LOGPROBS = 20
MOST_BIASES = 4096
MOST_MARKS = 2
"""A prefill saves a recurrent state where it leaves the cached pages, and near its end."""

FinishReason = Literal["stop", "length", "abort", "error", "timeout"]
PaddingMode = Literal["max_len", "sum_len"]
"""Each group padded to the largest, or all packed end to end."""


class SamplingParams(Struct, frozen=True, kw_only=True):
    """How one request chooses its tokens and when it ends."""

    max_tokens: int | None = None
    """`None` runs to the end of the context. 0 only reads the prompt."""
    min_tokens: int = 0
    """No stop token is drawn before so many others, unless a grammar allows nothing else."""
    temperature: float = 1.0
    """0 is greedy."""
    top_k: int = 0
    """0 or -1 keeps every token."""
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None
    frequency_penalty: float = 0.0
    """Taken from a token's logit for each time that it is in the output."""
    presence_penalty: float = 0.0
    """Taken once from the logit of each token in the output."""
    repetition_penalty: float = 1.0
    """Divides the positive logits, and multiplies the negative ones, of the tokens in the prompt or the output."""
    logit_bias: dict[int, float] = {}
    grammar: str | None = None
    """An llguidance grammar that the output must follow."""
    logprobs: int | None = None
    """Report each output token's log-probability, and so many of the likeliest tokens at its place."""
    prompt_logprobs: int | None = None
    """The same for the prompt's tokens."""
    stop: tuple[str, ...] = ()
    """Matched where the tokens become text, which then aborts the request; the scheduler never reads it."""
    stop_token_ids: tuple[int, ...] = ()
    ignore_eos: bool = False
    speculate: bool = True
    """False takes one token a round, whatever the draft proposes."""

    def __post_init__(self) -> None:
        if isinstance(self.stop, str):
            msgspec.structs.force_setattr(self, "stop", (self.stop,))
        for each in _SAMPLING_FIELDS:
            try:
                msgspec.structs.force_setattr(self, each.name, msgspec.convert(getattr(self, each.name), each.type))
            except msgspec.ValidationError as error:
                raise RequestError(f"{each.name} has the wrong type: {error}", each.name) from None
        most, bias = 2**30 if self.max_tokens is None else min(self.max_tokens, 2**30), self.logit_bias
        for name, valid, expected in (
            ("max_tokens", self.max_tokens is None or 0 <= self.max_tokens < 2**63, "0 or more, and below 2**63"),
            ("min_tokens", 0 <= self.min_tokens <= most, "between 0 and max_tokens"),
            ("temperature", 0 <= self.temperature < math.inf, "0 or more"),
            ("top_k", -1 <= self.top_k < 2**31, "a count below 2**31, or 0 or -1 for no limit"),
            ("top_p", 0 <= self.top_p <= 1, "between 0 and 1"),
            ("min_p", 0 <= self.min_p <= 1, "between 0 and 1"),
            ("seed", self.seed is None or -(2**63) <= self.seed < 2**64, "a 64-bit integer"),
            ("frequency_penalty", -2 <= self.frequency_penalty <= 2, "between -2 and 2"),
            ("presence_penalty", -2 <= self.presence_penalty <= 2, "between -2 and 2"),
            ("repetition_penalty", 0.01 <= self.repetition_penalty <= 100, "between 0.01 and 100"),
            ("logit_bias", len(bias) <= MOST_BIASES, f"at most {MOST_BIASES} entries"),
            ("logit_bias", all(0 <= token < 2**31 for token in bias), "keyed by token ids"),
            ("logit_bias", all(-100 <= value <= 100 for value in bias.values()), "between -100 and 100"),
            ("ignore_eos", not (self.ignore_eos and self.grammar is not None), "false when there is a grammar"),
            ("logprobs", 0 <= (self.logprobs or 0) <= MOST_LOGPROBS, f"between 0 and {MOST_LOGPROBS}"),
            ("prompt_logprobs", 0 <= (self.prompt_logprobs or 0) <= MOST_LOGPROBS, f"between 0 and {MOST_LOGPROBS}"),
            ("stop", all(self.stop), "free of empty strings"),
            ("stop_token_ids", all(0 <= token < 2**31 for token in self.stop_token_ids), "a list of token ids"),
        ):
            if not valid:
                raise RequestError(f"{name} must be {expected}, not {getattr(self, name)!r:.80}", name)


_SAMPLING_FIELDS = msgspec.structs.fields(SamplingParams)


class Logprobs(Struct, array_like=True):
    """At one place in the text, under the model's own distribution: before temperature, penalties and masks."""

    chosen: float
    top: list[tuple[int, float]]
    """(token, log-probability), likeliest first."""


class Output(Struct, array_like=True, gc=False):
    """What one round gave one request. A stop token is included. The counters are totals so far."""

    id: str
    offset: int
    """Output tokens sent before these."""
    tokens: list[int]
    finish_reason: FinishReason | None
    cached_tokens: int
    rounds: int
    """Rounds that verified drafts. Together they gave `rounds + accepted` tokens."""
    drafted: int
    accepted: int
    logprobs: list[Logprobs] | None = None
    """One for each of `tokens`, if asked for."""
    prompt_logprobs: list[Logprobs] | None = None
    """In the first output, if asked for: one for each prompt token but the first."""
    error: str | None = None
    """Why the request alone failed, if its finish reason is "error" or "timeout"."""


class Request(Struct, frozen=True):
    id: str
    prompt: list[int]
    params: SamplingParams
    choice: int = 0
    """Requests that differ only in this draw with different noise."""
    earlier: Output | None = None
    """All the tokens and the counters of runs on engines that were lost. The request goes on from there."""
    age: float = 0.0
    """Seconds already spent: running if there is `earlier` output, else waiting."""
    on_trial: bool = False
    """It may have killed an engine, so it runs alone for its first `TRIAL_TOKENS`."""


class ShardReport(Struct, frozen=True, kw_only=True):
    """What a shard settled on while loading: all that a scheduler needs to know about the model and the device."""

    device: str
    dtype: str
    vocab_size: int
    eos_token_ids: tuple[int, ...]
    context_length: int
    pages: int
    """Size of the pool, without the scratch page."""
    chunk_size: int
    algorithm: str
    """The draft method, or "none"."""
    depths: tuple[int, ...]
    """The numbers of drafts that a round may verify, ascending. There is one if the depth is pinned."""
    reach: int
    """The most rows past a request's length that a round writes."""
    taps: tuple[int, ...]
    lookahead: int
    """How many later tokens a row's KV depends on."""
    decode_buckets: tuple[int, ...]
    """Segment counts with a captured decode round, ascending."""
    prefill_buckets: tuple[int, ...]
    """Row counts with a captured prefill step, ascending."""
    saved_states: int = 0
    """How many recurrent states the prefix cache holds. 0 for a model that has none."""

    costed_sizes: tuple[int, ...] = ()
    costs: tuple[tuple[float, ...], ...] = ()
    """Seconds a round, for each of `costed_sizes` segments and then each of `depths`."""

    @property
    def depth(self) -> int:
        return self.depths[-1]

    def check(self, request: Request) -> None:
        """Raise `RequestError` unless this engine can run the request."""
        prompt = request.prompt
        if not prompt:
            raise RequestError("the prompt is empty", "prompt")
        if len(prompt) >= self.context_length:
            raise RequestError(
                f"the prompt has {len(prompt)} tokens, which leaves no room for output "
                f"in the context length of {self.context_length}",
                "prompt",
            )
        if request.earlier and (length := len(prompt) + len(request.earlier.tokens)) >= self.context_length:
            raise RequestError(
                f"the request lost its engine at {length} tokens, and this one has a context of {self.context_length}"
            )
        params = request.params
        for name, ids in (
            ("prompt", prompt),
            ("stop_token_ids", params.stop_token_ids),
            ("logit_bias", params.logit_bias),
        ):
            for token in (min(ids), max(ids)) if ids else ():
                if not 0 <= token < self.vocab_size:
                    raise RequestError(
                        f"{name} holds the token id {token}; this model's ids run from 0 to {self.vocab_size - 1}", name
                    )


class Edits(Struct, array_like=True):
    """What changes a request's logits, with the history that those changes depend on."""

    penalties: tuple[float, float, float]
    """Frequency, presence and repetition."""
    biases: dict[int, float]
    least_length: int
    """Of prompt plus output, before one of `stop_tokens` may be drawn."""
    stop_tokens: list[int]
    grammar: str | None
    in_prompt: list[int]
    """Without repeats."""
    output: list[int]


class Admission(Struct, array_like=True):
    """Gives a slot to a request whose first `length` rows are already in the cache."""

    slot: int
    length: int
    seed: int
    """Signed, 64 bits."""
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    speculate: bool
    edits: Edits | None = None
    saved_state: int = 0
    """The entry with the recurrent state at `length`."""
    marks: list[tuple[int, int]] = []
    """Lengths, ascending, at which the prefill saves that state, each with its entry."""


class Chunk(Struct, array_like=True):
    """A prefill segment."""

    slot: int
    tokens: list[int]
    following: int
    """The prompt token after the chunk, or -1 if the chunk is the last and a token is to be drawn."""


class Padding(Struct, frozen=True, array_like=True):
    """How the groups' rows are laid together for the MLPs."""

    mode: PaddingMode
    counts: tuple[int, ...]


class StepPlan(Struct, array_like=True):
    """One group's step. Its segments are the decoding `slots`, of `1 + depth` rows each, and then the `chunks`."""

    step: int
    slots: list[int]
    depth: int
    """0 in a step with chunks."""
    chunks: list[Chunk]
    bucket: int
    """The captured size to pad to: rows in a step with chunks, else segments. 0 runs the step without a graph."""
    admissions: list[Admission]
    new_pages: list[tuple[int, int, int]]
    """(slot, index in its page table, page)."""
    options: bool = False
    """Whether any segment, in any group, has edits or is scored."""
    scored: dict[int, bool] = {}
    """The segments that want log-probabilities: at every row if true, else at the rows that draw."""
    top: int = 0
    """How many of the likeliest tokens go with each."""
    grammars: list[tuple[str, str]] = []
    """(request id, grammar), to be compiled while steps go on."""
    padding: Padding | None = None
    """With several groups."""

    @property
    def rows(self) -> int:
        """Without padding."""
        return len(self.slots) * (1 + self.depth) + sum(len(chunk.tokens) for chunk in self.chunks)

    def summary(self) -> str:
        chunks = [len(chunk.tokens) for chunk in self.chunks]
        return f"{len(self.slots)} decoding at depth {self.depth}, prefill chunks {chunks}, bucket {self.bucket}"


class StepResult(Struct, array_like=True):
    step: int
    tokens: list[list[int]]
    """For each segment, its accepted drafts and then the token drawn after them."""
    hits: list[int]
    """For each of the round's drafts, how many segments accepted it."""
    logprobs: dict[int, list[Logprobs]] = {}
    """For each scored segment. Rows of drafts that were not accepted come last."""
    errors: dict[int, str] = {}
    """The segments whose requests have failed."""
    compiled: list[str] = []
    """The requests whose grammars have become ready."""
    idle_seconds: float = 0.0
    """How long the shard waited for this step with none in flight."""


class SchedulerStats(Struct, frozen=True, kw_only=True):
    running: int
    waiting: int
    free_pages: int
    cached_pages: int
    active_pages: int
    steps: int
    largest_round: int
    """The most requests that have decoded in one step."""
    preemptions: int
    running_by_group: tuple[int, ...]
    padded_steps: dict[PaddingMode, int]
    pad_rows: int
    """Rows that the target's MLPs ran for no request."""
    idle_steps: int
    """Steps that a group joined with no request, summed over the groups."""
    awaited: str | None
    """The oldest step in flight, in words and without its tokens."""

    @property
    def idle(self) -> bool:
        return not (self.running or self.waiting or self.awaited)


def lookahead_rows(reach: int) -> int:
    """Rows that the steps in flight may write beyond what the host knows of a request."""
    return STEPS_IN_FLIGHT * reach
