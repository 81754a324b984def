"""How a layer declares its cache. The pools and the memory plan work from these declarations alone."""

import math
from dataclasses import dataclass

import torch

from engine.integers import next_power_of_2


@dataclass(frozen=True)
class PagedCacheSpec:
    """A cache with an entry for each token, on one rank."""

    planes: tuple[tuple[int, ...], ...]
    """The shape of a token's entry in each plane. Grouped-query attention has two: keys, and values."""
    dtype: torch.dtype
    window: int = 0
    """How many of the latest tokens the layer reads, or 0 for all."""

    @property
    def bytes_per_token(self) -> int:
        return sum(map(math.prod, self.planes)) * self.dtype.itemsize


@dataclass(frozen=True)
class RecurrentCacheSpec:
    """A cache with an entry for each request, on one rank: a float32 state, and a short convolution's last inputs."""

    state_shape: tuple[int, ...]
    conv_channels: int
    conv_kernel_size: int
    dtype: torch.dtype
    """Of the convolution's inputs."""

    def ring_size(self, max_round_rows: int) -> int:
        """The inputs lie in a ring, which holds a round's rows beside the history that the convolution needs."""
        return next_power_of_2(self.conv_kernel_size - 1 + max_round_rows)

    def bytes_per_request(self, max_round_rows: int) -> int:
        state = math.prod(self.state_shape) * torch.float32.itemsize
        return state + self.ring_size(max_round_rows) * self.conv_channels * self.dtype.itemsize


CacheSpec = PagedCacheSpec | RecurrentCacheSpec
