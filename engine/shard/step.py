"""The step: draft, verify, accept, publish; then draft-extend and stash. Nothing here reads a device value (I1)."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from engine.drafts.base import Drafter
from engine.kernels.accept import Accepted, accept
from engine.kernels.rows import Rows, locate
from engine.models.base import Target
from engine.sampling import Sampler
from engine.shard.batch import FROM_DEVICE, Batch
from engine.shard.futures import FutureMap


class Verified(NamedTuple):
    rows: Rows
    taps: Tensor
    accepted: Accepted


@dataclass(frozen=True)
class Step:
    """Two halves, so that the results of the first can leave while the second runs."""

    target: Target
    drafter: Drafter | None
    sampler: Sampler
    futures: FutureMap

    def verify(self, batch: Batch) -> Verified:
        rows = locate(batch.slots, self.futures.paging, batch.shape.rows, batch.starts)
        tokens = self._tokens(batch, rows)
        hidden, taps = self.target(tokens, rows)
        # A prefill step draws after each segment's last row; a round draws after every row.
        index = rows.starts[1:] - 1 if batch.shape.prefill else None
        drawn = self.sampler.draw(self.target.head(hidden, index), rows, index)
        accepted = accept(tokens, drawn.view(batch.shape.segments, -1), rows, batch.following)
        self.futures.publish(batch.slots, accepted)
        return Verified(rows, taps, accepted)

    def catch_up(self, verified: Verified) -> None:
        if self.drafter is not None:
            self.futures.stash(verified.rows.slots, self.drafter.extend(*verified))

    def _tokens(self, batch: Batch, rows: Rows) -> Tensor:
        """Each row's token: from the prompt, or the request's last token and then its drafts."""
        last = self.futures.last_tokens.index_select(0, rows.row_slots if batch.shape.prefill else batch.slots)
        if batch.tokens is not None:
            return torch.where(batch.tokens == FROM_DEVICE, last, batch.tokens)
        if self.drafter is None or not batch.shape.depth:
            return last
        state = self.futures.draft_state.index_select(0, batch.slots)
        drafts = self.drafter.propose(batch.slots, self.futures.paging, state, batch.shape.depth)
        return torch.stack([last, *drafts], dim=1).flatten()
