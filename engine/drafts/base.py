"""The one interface between the step and a draft method."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from engine.cache import KVPool, PagedCacheSpec
from engine.kernels.speculation.accept import Accepted
from engine.layers.context import BuildOptions
from engine.metadata import BatchMetadata, PageTables
from engine.models.decoder import Decoder
from engine.parallel import Ranks
from engine.protocol import Admission, Padding
from engine.sampling import Sampler


class ProposalSpec(NamedTuple):
    """What a step asks of the draft. It is fixed for a CUDA graph."""

    length: int
    """Drafts for each request."""
    tree: bool = False
    """Whether to grow a tree rather than a chain."""
    with_confidences: bool = False
    """False at a pinned length, where nothing reads them and they must cost nothing."""
    padding: Padding | None = None
    """Under DP attention, every group's number of roots, unless all have as many."""


class Proposal(NamedTuple):
    """The step may verify any prefix of a request's drafts, so a tree's nodes come best first, after their parents."""

    tokens: Tensor  # [segments, draft_length] int32
    parents: Tensor | None = None  # for a tree, [segments, 1 + draft_length] int32; the root's parent is -1
    confidences: Tensor | None = None
    """[segments, draft_length] float32, from 0 to 1: the chance that each draft is accepted if its parent is.

    They are calibrated while serving, so they need only rise with that chance. `None` rates all drafts alike.
    """
    from_suffix: Tensor | None = None
    """[segments] int32: 1 where a suffix match stands in for the method's own drafts. `None` if none ever does."""


class DraftContext(NamedTuple):
    """What a draft is loaded with."""

    target: Decoder
    sampler: Sampler  # the target's, so that the draft guesses with the same noise
    options: BuildOptions


class Drafter(Protocol):
    """Keeps nothing about a request outside its pages and slot, so it need not know when one ends or is preempted.

    What must pass from one round to the next is its state, which the future map holds by slot.
    """

    kv_pool: KVPool

    def admit(self, admissions: list[Admission]) -> None:
        """These requests take over their slots. Called before their first step, outside any graph."""

    def propose(
        self, slots: Tensor, page_tables: PageTables, roots: Tensor, state: Tensor, spec: ProposalSpec
    ) -> Proposal:
        """Guess the tokens that follow each request's last token, its root. May overwrite `state`."""

    def sit_out(self, draft_length: int, padding: Padding) -> None:
        """While other groups propose and this one does not, join whatever collectives they need."""

    def extend(self, metadata: BatchMetadata, aux_hidden: Tensor, accepted: Accepted) -> Tensor | None:
        """Catch up with the rows that the target has just run. Returns the new state, [segments, state_size]."""


class DraftSource(Protocol):
    """A draft that has been checked against its target and the settings, but not loaded.

    Its class is built from `(target, config)`. A method with a checkpoint also takes the `DraftFiles`, and has a
    static `matches(files)` that recognises them.
    """

    algorithm: str
    aux_layers: tuple[int, ...]
    """The target's layers whose inputs the draft reads."""
    draft_length: int
    """The most drafts that a round verifies for a request: the nodes of its tree, if it grows trees."""
    chain_length: int
    """The longest chain that it drafts. Without trees, this is `draft_length`."""
    grows_trees: bool
    drafts_in_one_pass: bool
    """Whether a long chain costs about as much to draft as a short one."""
    kv_lookahead: int
    """How many later tokens a row's draft KV depends on. The prefix cache adds them to a page's key."""
    scratch_rows: int
    """How many rows past a request's length `propose` may write."""

    def state_size(self, ranks: Ranks) -> int: ...

    def cache_specs(self, ranks: Ranks, dtype: torch.dtype, kv_dtype: torch.dtype) -> list[PagedCacheSpec]: ...

    def weight_bytes(self, ranks: Ranks, dtype: torch.dtype) -> int:
        """What `load` adds to one rank's memory."""

    def load(self, context: DraftContext) -> Drafter: ...
