"""The step: draft, verify, accept, publish; then draft-extend and stash. Nothing here reads a device value (I1)."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from engine.drafts.base import Drafter
from engine.kernels.accept import accept
from engine.kernels.edit import edit
from engine.kernels.rows import Rows, locate
from engine.kernels.tree import branch, compact
from engine.models.base import Target
from engine.parallel import Team
from engine.sampling import Editor, Sampler, Scorer
from engine.shard.batch import FROM_DEVICE, Batch
from engine.shard.futures import FutureMap

Stages = Iterator[tuple[Tensor, ...]]
"""Each `next` launches one stage, which is one graph, and gives the tensors that the host may then want."""


@dataclass(frozen=True)
class Step:
    target: Target
    drafter: Drafter | None
    sampler: Sampler
    editor: Editor
    scorer: Scorer
    futures: FutureMap
    group: Team
    """Its first rank's drafts and draws hold for all, so that no near tie can part them (I5)."""

    def run(self, batch: Batch) -> Stages:
        """A plain step pauses once, so that its results can leave while the draft catches up.

        A step with options pauses twice instead: the drafts go to the host, which masks them while the target runs.
        """
        options, in_line = batch.shape.options, locate(batch.slots, self.futures.paging, batch.shape.rows, batch.starts)
        tokens, parents = self._propose(batch, in_line)
        if options:
            yield (tokens,) if parents is None else (tokens, parents)
        rows = in_line if parents is None else branch(parents, in_line)
        hidden, taps = self.target(tokens, rows, batch.shape.padding)
        # A prefill step draws after each segment's last row; a round draws after every row.
        index = rows.starts[1:] - 1 if batch.shape.prefill else None
        logits = self.target.head(hidden, index)
        probes = logits[:, 0]  # a NaN anywhere in a row's state reaches all of its logits
        if options:
            probes = probes.clone()
            yield ()
            edit(logits, self.editor.table, rows, tokens)
        drawn = self.group.agree(self.sampler.draw(logits, rows, index)).view(batch.shape.segments, -1)
        accepted = accept(tokens, drawn, rows, self.futures.speculating, batch.following, probes)
        self.futures.publish(batch.slots, accepted)
        if options:
            self.editor.count(batch.slots, accepted.emitted, batch.following)
            self.scorer.keep(hidden if parents is None else hidden.index_select(0, accepted.sources))
        elif self.drafter is not None:
            yield accepted.emitted, accepted.following

        self.target.states.commit(rows, accepted.kept)
        if parents is not None:
            compact(self.target.pool.tensor, in_line.cells, accepted.sources, in_line.width)
            taps = taps.index_select(0, accepted.sources)
        if self.drafter is not None and (state := self.drafter.extend(in_line, taps, accepted)) is not None:
            self.futures.stash(batch.slots, state)
        yield accepted.emitted, accepted.following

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
        tokens = self.group.agree(torch.cat([last[:, None], drafts], dim=1).flatten())
        return tokens, parents if parents is None else self.group.agree(parents)
