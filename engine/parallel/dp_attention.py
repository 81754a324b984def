"""Moves rows between attention, where a rank has its own group's, and the feed-forward block, which has all groups'."""

from torch import Tensor

from engine.parallel.ranks import Ranks
from engine.protocol import Padding


class DpCommunicator:
    """For one forward pass. Without `padding`, every group has `num_rows` rows, as with a single group."""

    def __init__(self, ranks: Ranks, padding: Padding | None, num_rows: int) -> None:
        self._ranks = ranks
        group = ranks.dp_group.rank
        counts = padding.counts if padding else (num_rows,) * ranks.dp_group.size
        self._count = counts[group]  # 0 for an idle group, whose one pad row is not sent
        self._packed = padding is not None and padding.mode == "sum_len"
        self._buffer_rows = sum(counts) if self._packed else max(counts)
        start = sum(counts[:group]) if self._packed else 0
        self._own_rows = slice(start, start + self._count)

    def gather(self, x: Tensor) -> Tensor:
        """All groups' rows. Rows that only pad a group are zero."""
        if self._count < self._buffer_rows:
            buffer = x.new_zeros(self._buffer_rows, *x.shape[1:])
            buffer[self._own_rows] = x[: self._count]
        else:
            buffer = x.clone() if self._packed else x  # the all-reduce works in place
        dp_group = self._ranks.dp_group
        return dp_group.all_reduce(buffer) if self._packed else dp_group.all_gather(buffer)

    def combine(self, partial: Tensor) -> Tensor:
        """Sum every rank's `partial` output over the gathered rows, and return this group's rows of it."""
        ranks = self._ranks
        if self._packed or ranks.dp_group.size == 1:
            total = ranks.tp_group.all_reduce(partial)
        else:
            total = ranks.attn_tp_group.all_reduce(ranks.dp_group.reduce_scatter(partial))
        return total[self._own_rows]
