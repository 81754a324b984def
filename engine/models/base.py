"""What the step and the drafts need of a target model."""

from typing import Protocol

from torch import Tensor

from engine.checkpoints.spec import DecoderSpec
from engine.checkpoints.weights import Weights
from engine.layers.pool import KVPool
from engine.layers.projection import Head
from engine.layers.states import StatePool
from engine.layers.vocabulary import Vocabulary
from engine.metadata import BatchMetadata
from engine.parallel import Ranks
from engine.protocol import Padding


class Target(Protocol):
    spec: DecoderSpec
    vocabulary: Vocabulary
    embedding: Tensor  # this rank's rows
    head: Head
    pool: KVPool
    states: StatePool

    def __init__(
        self, weights: Weights, spec: DecoderSpec, positions: int, taps: tuple[int, ...], ranks: Ranks
    ) -> None:
        """Tap j is the residual stream entering layer j. Taps are fixed here, so no graph can lack them (I4)."""

    def __call__(self, tokens: Tensor, rows: BatchMetadata, padding: Padding | None = None) -> tuple[Tensor, Tensor]:
        """The last layer's output, [rows, width], and the taps side by side, [rows, taps * width]."""
