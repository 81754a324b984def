"""What a shard and the scheduler say about themselves. `/server_info` shows both, so their encoded names are public."""

import math
from collections.abc import Collection

from msgspec import Struct, field

from engine.errors import ContextLengthError, RequestError
from engine.protocol.drafts import DraftStatus
from engine.protocol.requests import Request
from engine.protocol.steps import PaddingMode


class VerifyBucket(Struct, frozen=True, array_like=True):
    """The size of a ragged round. Its graph serves any mix of lengths that fits."""

    segments: int
    rows: int
    tree: bool = False
    processes_logits: bool = True
    """Whether there is also a graph for a round that needs logits processing."""


class RoundCosts(Struct, frozen=True, kw_only=True):
    """The parts of a round, in seconds. Columns follow the report's `draft_lengths`."""

    draft: tuple[tuple[float, ...], ...]
    """Drafting, for each of the report's `costed_sizes`."""
    verify: tuple[tuple[VerifyBucket, float], ...]
    """The rest of the round."""
    draft_per_token: tuple[float, ...]
    """What each token of the batch's contexts adds to drafting."""
    verify_per_token: tuple[tuple[int, float], ...]
    """What it adds to the rest, by the rows of each request."""


class PrefillCost(Struct, frozen=True, kw_only=True):
    """The arithmetic of a prefill chunk, as a fraction of what one step of a long prompt may take."""

    per_token: float
    per_key: float
    """What each token adds for each key that it attends to."""

    def affordable_tokens(self, context: int) -> float:
        """The length of a chunk after `context` tokens that costs one step. Its own keys count half."""
        linear = self.per_token + self.per_key * context
        return 2 / (linear + math.sqrt(linear**2 + 2 * self.per_key))


class ShardReport(Struct, frozen=True, kw_only=True):
    """The sizes that a shard chose at start-up: all that a scheduler needs to know about the model and the device."""

    device: str
    dtype: str
    vocab_size: int
    eos_token_ids: tuple[int, ...]
    context_length: int
    pages: int
    """Pages in the KV pool, without the scratch page."""
    chunk_size: int
    """The most prompt tokens that a group prefills in one step."""
    prefill_cost: PrefillCost | None = None
    """If set, a long prompt's chunks are shortened by it, so that later requests need not wait long for a step."""
    algorithm: str
    """The draft method, or "none"."""
    draft_lengths: tuple[int, ...] = field(name="depths")
    """How many drafts a step may propose for each request, ascending. Just one if adaptive speculation is off."""
    tree_length: int = 0
    """The draft length at which the drafts form a tree, or 0 if all are chains."""
    starts_blank: bool = False
    """Whether the only source of drafts is a draft of zeros, until learning or a load first replaces it."""
    max_round_rows: int = field(name="reach")
    """The most KV rows that a round writes past a request's length."""
    aux_layers: tuple[int, ...] = field(name="taps")
    """The target's layers whose inputs the draft reads as auxiliary hidden states."""
    kv_lookahead: int = field(name="lookahead")
    """How many later tokens a row's KV depends on: 1 for a draft such as EAGLE, whose row holds the next token."""
    decode_buckets: tuple[int, ...]
    """The batch sizes for which a decode round has a CUDA graph, ascending."""
    prefill_buckets: tuple[int, ...]
    """The token counts for which a prefill step has a CUDA graph, ascending."""
    mixed_buckets: tuple[int, ...] = ()
    """The same for a step that prefills and also verifies drafts."""
    verify_buckets: tuple[VerifyBucket, ...] = ()
    """The ragged rounds that have a CUDA graph, by ascending rows."""
    saved_states: int = 0
    """How many recurrent states the prefix cache can hold. 0 for a model without recurrent layers."""
    window: int = 0
    """The widest sliding window, if windowed layers have a pool of their own. Otherwise 0."""
    window_pages: int = 0
    """Pages in that pool, without its scratch page."""
    max_running_requests: int | None = None
    """The setting, or the lower value that the shards chose in order to fit in memory."""

    costed_sizes: tuple[int, ...] = ()
    """The batch sizes at which rounds were timed, ascending."""
    costs: tuple[tuple[float, ...], ...] = ()
    """Seconds per round, by position in `costed_sizes` and then in `draft_lengths`, with every draft verified."""
    round_costs: RoundCosts | None = None

    @property
    def draft_length(self) -> int:
        """The longest draft."""
        return self.draft_lengths[-1]

    @property
    def adaptive(self) -> bool:
        return len(self.draft_lengths) > 1

    @property
    def mixed_draft_length(self) -> int:
        """The longest draft beside a prefill, where only a pinned length is ever a tree."""
        return self.draft_lengths[-2] if self.adaptive and self.tree_length else self.draft_length

    def is_tree(self, draft_length: int) -> bool:
        return 0 < draft_length == self.tree_length

    def check(self, request: Request) -> None:
        """Raise `RequestError` unless the request fits this engine's context and vocabulary."""
        prompt = request.prompt
        if not prompt:
            raise RequestError("the prompt is empty", "prompt")
        if len(prompt) >= self.context_length:
            raise ContextLengthError(len(prompt), self.context_length)
        if request.earlier is not None:
            length = len(prompt) + len(request.earlier.tokens)
            if length >= self.context_length:
                raise RequestError(
                    f"the request lost its engine at {length} tokens, "
                    f"and this one has a context of {self.context_length}"
                )
        self._check_token_ids("prompt", prompt)
        self._check_token_ids("stop_token_ids", request.params.stop_token_ids)
        self._check_token_ids("logit_bias", request.params.logit_bias)

    def _check_token_ids(self, name: str, token_ids: Collection[int]) -> None:
        if not token_ids:
            return
        for token in (min(token_ids), max(token_ids)):
            if not 0 <= token < self.vocab_size:
                raise RequestError(
                    f"{name} holds the token id {token}; this model's ids run from 0 to {self.vocab_size - 1}", name
                )


class SchedulerStats(Struct, frozen=True, kw_only=True):
    """The scheduler's load now, and its totals since start-up."""

    running: int
    waiting: int
    free_pages: int
    cached_pages: int
    """Pages that no request holds, but that the prefix cache can still find."""
    active_pages: int
    steps: int
    largest_round: int
    """The most requests that have decoded in one step."""
    preemptions: int
    running_by_group: tuple[int, ...]
    waiting_by_group: tuple[int, ...]
    paused: bool
    padded_steps: dict[PaddingMode, int]
    """Steps under DP attention, by how the groups' rows were padded."""
    pad_rows: int
    """Padding rows that the target's feed-forward blocks have computed."""
    idle_steps: int
    """Steps that a group ran with no request, summed over the groups."""
    awaited: str | None
    """A description of the oldest step in flight, which holds none of its tokens."""
    active_window_pages: int = 0
    """Pages that requests hold in the windowed layers' pool. The other counts leave that pool out."""
    available_window_pages: int = 0
    """The rest of that pool, free or cached."""
    draft: DraftStatus | None = None

    @property
    def idle(self) -> bool:
        """No step is in flight, and none is due."""
        has_work = bool(self.running or self.waiting) and not self.paused
        return not has_work and self.awaited is None
