"""Collectives over some of an engine's ranks. CUDA graphs can capture them, and in a group of one they do nothing."""

from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from torch import Tensor

# Newer versions of torch have renamed these two.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


@dataclass(frozen=True)
class ProcessGroup:
    rank: int = 0
    size: int = 1
    handle: Any = None  # torch's group; None if this one only describes a split

    def partition(self, count: int, unit: int = 1) -> slice:
        """This rank's share of `count` items, each `unit` wide. With fewer items than ranks, items are replicated."""
        start = self.rank * count // self.size
        return slice(start * unit, (start + self.local_count(count)) * unit)

    def local_count(self, count: int) -> int:
        return max(count // self.size, 1)

    def all_reduce(self, x: Tensor) -> Tensor:
        """In place."""
        if self.size > 1:
            dist.all_reduce(x, group=self.handle)
        return x

    def broadcast(self, x: Tensor) -> Tensor:
        """In place, from the group's first rank."""
        if self.size > 1:
            dist.broadcast(x, group=self.handle, group_src=0)
        return x

    def all_gather(self, x: Tensor) -> Tensor:
        """Every rank's rows, in rank order."""
        if self.size == 1:
            return x
        out = x.new_empty(self.size * len(x), *x.shape[1:])
        _all_gather(out, x, group=self.handle)
        return out

    def reduce_scatter(self, x: Tensor) -> Tensor:
        """This rank's rows of the sum."""
        out = x.new_empty(len(x) // self.size, *x.shape[1:])
        _reduce_scatter(out, x, group=self.handle)
        return out


SOLO_GROUP = ProcessGroup()
