"""What the scheduler asks of a shard in one step, and the shard's answer."""

from collections.abc import Sequence
from enum import IntEnum
from typing import Literal

from msgspec import Struct

from engine.integers import ceil_div, next_power_of_2
from engine.protocol.requests import Logprobs

SCRATCH_SLOT = 0
"""The slot of the dummy request that owns every pad row."""
SCRATCH_PAGE = 0
"""The page that takes the KV of pad rows."""
STEPS_IN_FLIGHT = 2
"""A step is planned while the one before it runs."""
FROM_DEVICE = -1
"""Stands for a token that only the device knows."""
MAX_SAVE_POINTS = 2
"""A prefill saves its recurrent state at most twice: where it leaves the cached pages, and near its end."""
NUM_LEVELS = 64
"""A draft's level is its chance of being accepted, from 1 up. Level 0 is for a request that takes no drafts."""
ACCEPTED_FLAG = 128
"""Added to the level of a draft that was accepted."""

PaddingMode = Literal["max_len", "sum_len"]
"""Under DP attention: each group padded to the largest, or all groups packed end to end."""

SharedPrefix = tuple[int, int, int]
"""(slot, id, length). The slots with one id start with the same `length` tokens. A length of 0 shares nothing."""


class LogitsParams(Struct, array_like=True):
    """What the logits processor applies to one request, with the tokens that it depends on."""

    penalties: tuple[float, float, float]
    """Frequency, presence and repetition."""
    biases: dict[int, float]
    min_length: int
    """The length of prompt plus output below which none of `stop_tokens` is sampled."""
    stop_tokens: list[int]
    grammar: int | None
    """The id of a grammar that the shard has reported as compiled."""
    in_prompt: list[int]
    """The prompt's distinct tokens."""
    output: list[int]


class Admission(Struct, array_like=True):
    """Gives a slot to a request whose first `length` tokens are already in the cache."""

    slot: int
    length: int
    seed: int
    """Signed, 64 bits."""
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    speculate: bool
    logits_params: LogitsParams | None = None
    saved_state: int = 0
    """The entry of the state pool that holds the recurrent state at `length`."""
    save_points: list[tuple[int, int]] = []
    """(length, entry), ascending: where the prefill saves its recurrent state for the prefix cache."""
    earlier_replies: bytes = b""
    """For suffix drafts: int32 tokens from requests with the same `cache_salt`, with -1 after each reply."""
    reply_start: int = 0
    """The length at which its prefill ends, if the draft may learn from it. Otherwise 0."""


class SegmentKind(IntEnum):
    PREFILL = 0
    """Prompt tokens, which the host supplies."""
    DECODE = 1
    """The request's last token."""
    VERIFY = 2
    """The request's last token and then its drafts, which count only once they are accepted."""


class Segment(Struct, array_like=True, omit_defaults=True, gc=False):
    """One request's rows in a step."""

    kind: SegmentKind
    slot: int
    length: int
    """A segment that verifies has fewer rows if the plan's `draft_budget` does not reach all its drafts."""
    tokens: Sequence[int] = ()
    """Of a prefill. The other kinds find theirs on the device."""
    next_token: int = FROM_DEVICE
    """The prompt token after a chunk that is not the prompt's last. Every other segment samples its next token."""

    @property
    def samples(self) -> bool:
        return self.next_token == FROM_DEVICE

    @property
    def draft_length(self) -> int:
        return self.length - 1 if self.kind is SegmentKind.VERIFY else 0


class Padding(Struct, frozen=True, array_like=True):
    """Under DP attention, how the groups' rows are laid together for the feed-forward blocks."""

    mode: PaddingMode
    counts: tuple[int, ...]
    draft_length: int = 0
    """Of the groups that verify, or 0 if none does."""
    draft_counts: tuple[int, ...] = ()
    """How many requests each group drafts for. A draft that is split over the groups needs both."""


class StepPlan(Struct, array_like=True):
    """One group's step."""

    step: int
    segments: list[Segment] = []
    """Running requests first, then prefill chunks."""
    draft_length: int = 0
    """How many tokens the draft proposes for each running request."""
    draft_budget: int | None = None
    """Makes the step ragged: the device deals so many rows to the likeliest drafts. `None` verifies every draft."""
    bucket: int = 0
    """The captured number of running requests to pad to, for an even round or a ragged step's drafting. 0 for none."""
    row_bucket: int = 0
    """The captured number of rows to pad to, for a step that prefills or is ragged. 0 for none."""
    admissions: list[Admission] = []
    new_pages: list[tuple[int, int, int]] = []
    """(slot, index in its page table, page)."""
    needs_logits_processing: bool = False
    """Whether any segment, in any group, has `LogitsParams` or wants logprobs, or a round wants planned attention."""
    logprob_segments: dict[int, bool] = {}
    """The segments that want logprobs: at every row if true, else at the rows that sample."""
    top_logprobs: int = 0
    """How many of the likeliest tokens go with each logprob."""
    grammars: list[tuple[int, str]] = []
    """(id, grammar), to be compiled while steps go on, and then held."""
    dropped_grammars: list[int] = []
    """The ids of grammars that need not be held any longer."""
    is_poll: bool = False
    """A poll runs no model. It carries grammars and word of their compiles while the engine has no other work."""
    padding: Padding | None = None
    """Set under DP attention."""
    new_window_pages: list[tuple[int, int, int]] = []
    """As `new_pages`, for the windowed layers' pool."""
    shared_prefixes: list[SharedPrefix] = []
    """The entries that have changed since the last step."""
    draft_swap: str | None = None
    """Every rank first replaces its draft's weights by these. A poll may carry one too."""

    @property
    def rows(self) -> int:
        """Without padding."""
        if self.draft_budget is None:
            return sum([segment.length for segment in self.segments])
        return self.num_running + self.draft_budget + sum([chunk.length for chunk in self.chunks])

    @property
    def is_ragged(self) -> bool:
        return self.draft_budget is not None

    @property
    def prefills(self) -> bool:
        return bool(self.segments) and self.segments[-1].kind is SegmentKind.PREFILL

    @property
    def num_running(self) -> int:
        """How many requests decode or verify."""
        count = len(self.segments)
        while count and self.segments[count - 1].kind is SegmentKind.PREFILL:
            count -= 1
        return count

    @property
    def has_graph(self) -> bool:
        """Whether the target's pass replays a CUDA graph."""
        return bool(self.row_bucket or (self.bucket and not self.is_ragged))

    @property
    def slots(self) -> list[int]:
        """Of the requests that decode or verify."""
        return [segment.slot for segment in self.segments[: self.num_running]]

    @property
    def chunks(self) -> list[Segment]:
        return self.segments[self.num_running :]

    def summary(self) -> str:
        chunks = [chunk.length for chunk in self.chunks]
        decoding = f"{len(self.slots)} decoding at draft length {self.draft_length}"
        return f"{decoding}, prefill chunks {chunks}, bucket {self.row_bucket or self.bucket}"


class StepResult(Struct, array_like=True):
    step: int
    tokens: list[list[int]]
    """For each segment, its accepted drafts and then the token sampled after them."""
    hits: list[int]
    """For each draft position, how many segments accepted their draft there."""
    logprobs: dict[int, list[Logprobs]] = {}
    """For each of the plan's `logprob_segments`. Rows of rejected drafts come last."""
    errors: dict[int, str] = {}
    """The segments whose requests have failed."""
    compiled: list[int] = []
    """The ids of the grammars that have become ready."""
    idle_seconds: float = 0.0
    """How long the shard waited for this step with none in flight."""
    num_drafts: list[int] = []
    """In a ragged step, how many drafts each running request verified."""
    ratings: bytes = b""
    """[running requests, draft length], unless the length is pinned: each draft's level, and its `ACCEPTED_FLAG`."""
    suffix_verified: int = 0
    """Of the drafts verified, those of a suffix match that stood in for the method's own."""
    suffix_accepted: int = 0
    slack_seconds: float = 0.0
    """On a GPU, how long this step still ran once the next had been launched."""


def ragged_segments(num_requests: int, max_requests: int) -> int:
    """How many requests the graph of a ragged round has room for. Spare segments are empty, and cost little."""
    return min(next_power_of_2(num_requests), max_requests)


def reserved_rows(max_round_rows: int) -> int:
    """Rows that the steps in flight may write beyond the length that the host knows for a request."""
    return STEPS_IN_FLIGHT * max_round_rows


def window_span(window: int, num_rows: int, page_size: int) -> int:
    """The most pages of the windowed layers' pool that a request holds while it writes so many rows."""
    return ceil_div(window - 1, page_size) + ceil_div(page_size - 1 + num_rows, page_size)
