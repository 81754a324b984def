"""Between attention, where a rank has its group's rows, and the MLP, where it has every group's."""

from collections.abc import Callable

from torch import Tensor

from engine.parallel.ranks import Ranks
from engine.protocol import Padding


class Exchange:
    """For one forward pass. With no `padding`, every group has as many rows as this one."""

    def __init__(self, ranks: Ranks, padding: Padding | None, rows: int) -> None:
        self._ranks, group = ranks, ranks.peers.index
        counts = padding.counts if padding else (rows,) * ranks.peers.size
        self._count = counts[group]  # an idle group runs one pad row, which goes nowhere
        self._packed = padding is not None and padding.mode == "sum_len"
        self._size, self._start = (sum(counts), sum(counts[:group])) if self._packed else (max(counts), 0)

    def gather(self, x: Tensor) -> Tensor:
        """All groups' rows. Those that pad a group are zero."""
        if self._count < self._size:
            own, x = x[: self._count], x.new_zeros(self._size, *x.shape[1:])
            x[self._start : self._start + self._count] = own
        elif self._packed:
            x = x.clone()
        return self._ranks.peers.sum(x) if self._packed else self._ranks.peers.gather(x)

    def add_to(self, hidden: Tensor, block: Callable[[Tensor, Tensor | None], Tensor]) -> None:
        """`block(rows, residual)` gives this rank's term of the output, added to `residual` if there is one."""
        ranks = self._ranks
        if ranks.world.size == 1:
            block(hidden, hidden)
            return
        term = block(self.gather(hidden), None)
        whole = self._packed or ranks.peers.size == 1
        total = ranks.world.sum(term) if whole else ranks.group.sum(ranks.peers.sum_and_split(term))
        hidden[: self._count].add_(total[self._start : self._start + self._count])
