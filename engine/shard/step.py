"""The step: draft, verify, accept, publish; then draft-extend and stash. Nothing here reads a device value (I1)."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from engine.drafts.base import Drafter
from engine.kernels.accept import Accepted, accept
from engine.kernels.rows import Rows, locate
from engine.kernels.tree import branch, compact
from engine.models.base import Target
from engine.sampling import Sampler
from engine.shard.batch import FROM_DEVICE, Batch
from engine.shard.futures import FutureMap


class Verified(NamedTuple):
    rows: Rows
    taps: Tensor
    accepted: Accepted
    was_tree: bool


@dataclass(frozen=True)
class Step:
    """Two halves, so that the results of the first can leave while the second runs."""

    target: Target
    drafter: Drafter | None
    sampler: Sampler
    futures: FutureMap

    def verify(self, batch: Batch) -> Verified:
        in_line = locate(batch.slots, self.futures.paging, batch.shape.rows, batch.starts)
        tokens, parents = self._propose(batch, in_line)
        rows = in_line if parents is None else branch(parents, in_line)
        hidden, taps = self.target(tokens, rows)
        # A prefill step draws after each segment's last row; a round draws after every row.
        index = rows.starts[1:] - 1 if batch.shape.prefill else None
        drawn = self.sampler.draw(self.target.head(hidden, index), rows, index).view(batch.shape.segments, -1)
        accepted = accept(tokens, drawn, rows, self.futures.speculating, batch.following)
        self.futures.publish(batch.slots, accepted)
        return Verified(in_line, taps, accepted, parents is not None)

    def catch_up(self, verified: Verified) -> None:
        rows, taps, accepted, was_tree = verified
        if was_tree:
            compact(self.target.pool.tensor, rows.cells, accepted.sources, rows.width)
            taps = taps.index_select(0, accepted.sources)
        if self.drafter is not None and (state := self.drafter.extend(rows, taps, accepted)) is not None:
            self.futures.stash(rows.slots, state)

    def _propose(self, batch: Batch, rows: Rows) -> tuple[Tensor, Tensor | None]:
        """Each row's token, from the prompt or else the request's last and then its drafts; and a tree's parents."""
        futures = self.futures
        last = futures.last_tokens.index_select(0, rows.row_slots if batch.shape.prefill else batch.slots)
        if batch.tokens is not None:
            return torch.where(batch.tokens == FROM_DEVICE, last, batch.tokens), None
        if self.drafter is None or not batch.shape.depth:
            return last, None
        state = futures.draft_state.index_select(0, batch.slots)
        drafts, parents = self.drafter.propose(batch.slots, futures.paging, last, state, batch.shape.depth)
        return torch.cat([last[:, None], drafts], dim=1).flatten(), parents
