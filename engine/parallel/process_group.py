"""Collectives over some of an engine's ranks. A graph can capture them, and in a team of one they cost nothing."""

from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from torch import Tensor


@dataclass(frozen=True)
class ProcessGroup:
    index: int = 0
    size: int = 1
    handle: Any = None

    def share(self, count: int) -> slice:
        """This member's part of `count` things. If there are fewer things than members, neighbours hold the same."""
        start = self.index * count // self.size
        return slice(start, start + max(count // self.size, 1))

    def sum(self, x: Tensor) -> Tensor:
        """In place."""
        if self.size > 1:
            dist.all_reduce(x, group=self.handle)
        return x

    def agree(self, x: Tensor) -> Tensor:
        """In place: the first member's values hold for all (I5)."""
        if self.size > 1:
            dist.broadcast(x, group=self.handle, group_src=0)
        return x

    def gather(self, x: Tensor) -> Tensor:
        """Every member's rows, in order."""
        if self.size == 1:
            return x
        out = x.new_empty(self.size * len(x), *x.shape[1:])
        _named("all_gather_single", "all_gather_into_tensor")(out, x, group=self.handle)
        return out

    def sum_and_split(self, x: Tensor) -> Tensor:
        """This member's share of the rows of the sum."""
        out = x.new_empty(len(x) // self.size, *x.shape[1:])
        _named("reduce_scatter_single", "reduce_scatter_tensor")(out, x, group=self.handle)
        return out


SOLO_GROUP = ProcessGroup()


def _named(current: str, former: str) -> Any:
    return getattr(dist, current, None) or getattr(dist, former)
