"""The step: draft, verify, accept, publish; then draft-extend and stash. Nothing here reads a device value (I1)."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from engine.drafts.base import Drafter
from engine.kernels.attention.slot_mapping import build_metadata
from engine.kernels.sampling.logits import process_logits
from engine.kernels.speculation.accept import accept
from engine.kernels.speculation.tree import compact_kv, tree_metadata
from engine.metadata import BatchMetadata
from engine.models.base import Target
from engine.parallel import ProcessGroup
from engine.sampling import LogitsProcessor, LogprobsComputer, Sampler
from engine.shard.batch import FROM_DEVICE, Batch
from engine.shard.futures import FutureMap

Stages = Iterator[tuple[Tensor, ...]]
"""Each `next` launches one stage, which is one graph, and gives the tensors that the host may then want."""


@dataclass(frozen=True)
class Step:
    target: Target
    drafter: Drafter | None
    sampler: Sampler
    logits_processor: LogitsProcessor
    logprobs: LogprobsComputer
    futures: FutureMap
    group: ProcessGroup
    """Its first rank's drafts and draws hold for all, so that no near tie can part them (I5)."""

    def run(self, batch: Batch) -> Stages:
        """A plain step pauses once, so that its results can leave while the draft catches up.

        A step with options pauses twice instead: the drafts go to the host, which masks them while the target runs.
        """
        needs_logits_processing, in_line = (
            batch.shape.needs_logits_processing,
            build_metadata(batch.slots, self.futures.page_tables, batch.shape.rows, batch.cu_seqlens_q),
        )
        tokens, parents = self._propose(batch, in_line)
        if needs_logits_processing:
            yield (tokens,) if parents is None else (tokens, parents)
        rows = in_line if parents is None else tree_metadata(parents, in_line)
        hidden, taps = self.target(tokens, rows, batch.shape.padding)
        # A prefill step draws after each segment's last row; a round draws after every row.
        index = rows.cu_seqlens_q[1:] - 1 if batch.shape.prefill else None
        logits = self.target.head(hidden, index)
        probes = logits[:, 0]  # a NaN anywhere in a row's state reaches all of its logits
        if needs_logits_processing:
            probes = probes.clone()
            yield ()
            process_logits(logits, self.logits_processor.table, rows, tokens)
        drawn = self.group.agree(self.sampler.draw(logits, rows, index)).view(batch.shape.segments, -1)
        accepted = accept(tokens, drawn, rows, self.futures.speculating, batch.following, probes)
        self.futures.publish(batch.slots, accepted)
        if needs_logits_processing:
            self.logits_processor.count(batch.slots, accepted.emitted, batch.following)
            self.logprobs.keep(hidden if parents is None else hidden.index_select(0, accepted.source_rows))
        elif self.drafter is not None:
            yield accepted.emitted, accepted.next_tokens

        self.target.states.commit(rows, accepted.num_kept)
        if parents is not None:
            compact_kv(self.target.pool.tensor, in_line.slot_mapping, accepted.source_rows, in_line.query_len)
            taps = taps.index_select(0, accepted.source_rows)
        if self.drafter is not None and (state := self.drafter.extend(in_line, taps, accepted)) is not None:
            self.futures.stash(batch.slots, state)
        yield accepted.emitted, accepted.next_tokens

    def _propose(self, batch: Batch, rows: BatchMetadata) -> tuple[Tensor, Tensor | None]:
        """Each row's token, from the prompt or else the request's last and then its drafts; and a tree's parents."""
        futures = self.futures
        last = futures.last_tokens.index_select(0, rows.token_slots if batch.shape.prefill else batch.slots)
        if batch.tokens is not None:
            return torch.where(batch.tokens == FROM_DEVICE, last, batch.tokens), None
        if self.drafter is None or not batch.shape.draft_length:
            return last, None
        state = futures.draft_state.index_select(0, batch.slots)
        drafts, parents = self.drafter.propose(batch.slots, futures.page_tables, last, state, batch.shape.draft_length)
        tokens = self.group.agree(torch.cat([last[:, None], drafts], dim=1).flatten())
        return tokens, parents if parents is None else self.group.agree(parents)
