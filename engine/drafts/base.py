"""The one interface between the step and a draft method."""

from pathlib import Path
from typing import ClassVar, Protocol

from torch import Tensor

from engine.checkpoints.spec import DecoderSpec
from engine.checkpoints.weights import Weights
from engine.kernels.accept import Accepted
from engine.kernels.rows import Paging, Rows
from engine.layers.attention import Attention
from engine.models.base import Target
from engine.sampling import Sampler


class Drafter(Protocol):
    """Holds weights and KV, but nothing about any request: that lives in the future map, by slot (I3)."""

    attentions: list[Attention]
    """Layers that need a share of the pool. They use the target's page tables."""
    state_width: int
    """Size of the vector that `extend` leaves for the next `propose`."""

    def propose(self, slots: Tensor, paging: Paging, state: Tensor, depth: int) -> list[Tensor]:
        """`depth` tensors of [segments] tokens, each a guess at the one after the last. May overwrite `state`."""

    def extend(self, rows: Rows, taps: Tensor, accepted: Accepted) -> Tensor:
        """Catch up with the rows that the target has just run, and return the new state, [segments, state_width]."""


class DraftSource(Protocol):
    """A draft on disk whose config has been checked against its target."""

    algorithm: ClassVar[str]
    lookahead: ClassVar[int]
    """How many later tokens a row's draft KV depends on."""
    folder: Path
    spec: DecoderSpec
    taps: tuple[int, ...]

    def __init__(self, folder: Path, target: DecoderSpec) -> None: ...

    def load(self, weights: Weights, target: Target, sampler: Sampler, positions: int) -> Drafter: ...
