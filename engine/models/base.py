"""What the step and the drafts need of a target model."""

from typing import Protocol

from torch import Tensor

from engine.checkpoints.spec import DecoderSpec
from engine.checkpoints.weights import Weights
from engine.kernels.rows import Rows
from engine.layers.pool import KVPool
from engine.layers.projection import Head


class Target(Protocol):
    spec: DecoderSpec
    embedding: Tensor
    head: Head
    pool: KVPool

    def __init__(self, weights: Weights, spec: DecoderSpec, positions: int, taps: tuple[int, ...]) -> None:
        """Tap j is the residual stream entering layer j. Taps are fixed here, so no graph can lack them (I4)."""

    def __call__(self, tokens: Tensor, rows: Rows) -> tuple[Tensor, Tensor]:
        """The last layer's output, [rows, width], and the taps side by side, [rows, taps * width]."""
