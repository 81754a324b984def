"""What a shard and the scheduler say about themselves. `/server_info` shows both, so their encoded names are public."""

from msgspec import Struct, field

from engine.errors import RequestError
from engine.protocol.requests import Request
from engine.protocol.steps import PaddingMode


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
    draft_lengths: tuple[int, ...] = field(name="depths")
    """The numbers of drafts that a round may verify, ascending. There is one if the depth is pinned."""
    max_round_rows: int = field(name="reach")
    """The most rows past a request's length that a round writes."""
    aux_layers: tuple[int, ...] = field(name="taps")
    kv_lookahead: int = field(name="lookahead")
    """How many later tokens a row's KV depends on."""
    decode_buckets: tuple[int, ...]
    """Segment counts with a captured decode round, ascending."""
    prefill_buckets: tuple[int, ...]
    """Row counts with a captured prefill step, ascending."""
    saved_states: int = 0
    """How many recurrent states the prefix cache holds. 0 for a model that has none."""

    costed_sizes: tuple[int, ...] = ()
    costs: tuple[tuple[float, ...], ...] = ()
    """Seconds a round, for each of `costed_sizes` segments and then each of `draft_lengths`."""

    @property
    def draft_length(self) -> int:
        return self.draft_lengths[-1]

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
