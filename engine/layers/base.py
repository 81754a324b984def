"""The interfaces of a layer's two blocks, and of the specs that describe them.

The mixer (attention, or a recurrent layer) combines tokens; the feed-forward block (an MLP, or experts) treats each
row alone. Each is given the RMSNorm before it, so that it can fuse the norm into its first product.
"""

from typing import Protocol

import torch
from torch import Tensor

from engine.cache import CacheSpec
from engine.layers.context import BuildContext
from engine.layers.linear import LinearMethod
from engine.layers.norm import RMSNorm
from engine.metadata import BatchMetadata
from engine.parallel import Ranks


class Mixer(Protocol):
    """Also a `PagedLayer` or a `RecurrentLayer`, which is how it gets its cache."""

    def __call__(self, hidden: Tensor, metadata: BatchMetadata, residual: Tensor | None = None) -> Tensor:
        """This rank's partial output, [rows, hidden_size]. With `residual`, it is added to that in place."""


class FeedForward(Protocol):
    def __call__(self, hidden: Tensor, token_slots: Tensor, residual: Tensor | None = None) -> Tensor:
        """As for `Mixer`. `token_slots` tells pad rows from real ones."""


class BlockSpec(Protocol):
    """A frozen dataclass with the block's whole sizes. `layer` is its layer's prefix in the checkpoint."""

    def check_split(self, ranks: Ranks) -> str | None:
        """Why the block cannot be split over these ranks, or `None` if it can."""

    def weight_bytes(self, layer: str, ranks: Ranks, method: LinearMethod) -> int:
        """Of one rank's matrices. Norms, biases and routers are too small to count."""

    def activations_per_row(self, ranks: Ranks) -> int:
        """A bound on the numbers that the block has alive at once, for each row of a step."""


class MixerSpec(BlockSpec, Protocol):
    def build(self, context: BuildContext, layer: str, norm: RMSNorm) -> Mixer: ...

    def cache_spec(self, ranks: Ranks, dtype: torch.dtype, kv_dtype: torch.dtype) -> CacheSpec: ...

    def retained_per_row(self, ranks: Ranks) -> int:
        """The numbers that it keeps for each verified row until the drafts have been accepted."""


class FeedForwardSpec(BlockSpec, Protocol):
    def build(self, context: BuildContext, layer: str, norm: RMSNorm) -> FeedForward: ...


def indivisible(count: int, what: str, num_ranks: int) -> str | None:
    """For `check_split`."""
    return f"{count} {what} cannot be shared among {num_ranks} ranks" if count % num_ranks else None
