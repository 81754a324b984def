"""The one interface between the step and a draft method."""

from typing import NamedTuple, Protocol

from torch import Tensor

from engine.kernels.speculation.accept import Accepted
from engine.layers.attention import Attend
from engine.metadata import BatchMetadata, PageTables
from engine.models.base import Target
from engine.sampling import Sampler


class Proposal(NamedTuple):
    tokens: Tensor  # [segments, depth] int32
    parents: Tensor | None = None  # for a tree, [segments, 1 + depth] int32, counting the root, whose own is -1


class PagedMemory(Protocol):
    """Whatever a draft keeps for each row. It lies in the target's pages, so the prefix cache serves it too."""

    bytes_per_token: int

    def allocate(self, pages: int, page_size: int, attend: Attend) -> None: ...


class Drafter(Protocol):
    """Holds nothing about any request outside its pages: the rest lives in the future map, by slot (I3)."""

    @property
    def pool(self) -> PagedMemory: ...

    state_size: int
    """Size of the vector that `extend` leaves for the next `propose`."""

    def propose(
        self, slots: Tensor, page_tables: PageTables, roots: Tensor, state: Tensor, draft_length: int
    ) -> Proposal:
        """Guess at `draft_length` tokens to follow each root, likeliest first. May overwrite `state`."""

    def extend(self, rows: BatchMetadata, taps: Tensor, accepted: Accepted) -> Tensor | None:
        """Catch up with the rows that the target has just run, and return the new state, [segments, state_width]."""


class DraftSource(Protocol):
    """A draft that has been checked against its target and the settings, but not loaded."""

    algorithm: str
    kv_lookahead: int
    """How many later tokens a row's draft KV depends on."""
    taps: tuple[int, ...]
    draft_length: int
    """The most drafts that a round verifies."""
    scratch_rows: int
    """How many rows past a request's length `propose` may write."""

    def load(self, target: Target, sampler: Sampler, positions: int) -> Drafter: ...
