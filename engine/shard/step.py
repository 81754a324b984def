"""The step, in four stages. No stage reads a device value on the host, so CUDA graphs can capture them all."""

from dataclasses import dataclass, replace
from enum import IntEnum

import torch
from torch import Tensor

from engine.drafts.base import Drafter, ProposalSpec
from engine.kernels.attention.slot_mapping import build_metadata
from engine.kernels.speculation.accept import Accepted, accept
from engine.kernels.speculation.tree import tree_metadata
from engine.metadata import BatchMetadata
from engine.models.decoder import Decoder
from engine.parallel import ProcessGroup
from engine.protocol import FROM_DEVICE
from engine.sampling import LogitsProcessor, LogprobsComputer, Sampler
from engine.shard.batch import Batch, Shape
from engine.shard.futures import FutureMap


class Stage(IntEnum):
    """Each is the method of `Step` with its name."""

    DRAFT = 0
    FORWARD = 1
    SAMPLE = 2
    EXTEND = 3


class StepOutputs:
    """The small tensors that the host may download, each set by the stage named."""

    tokens: Tensor  # draft: [rows]
    parents: Tensor | None  # draft: [segments, 1 + draft_length], for a tree
    accepted: Accepted  # sample


class StepState:
    """What one stage leaves for the next."""

    metadata: BatchMetadata  # draft: with each request's rows at consecutive positions
    hidden: Tensor  # forward: [rows, hidden_size]
    aux_hidden: Tensor  # forward: [rows, aux layers * hidden_size]
    verify_metadata: BatchMetadata  # forward: with a tree's positions and mask, if there is a tree
    sampled_rows: Tensor | None  # forward: the rows that have logits, or None for all
    logits: Tensor  # forward: [sampled rows, vocab_size]

    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        self.outputs = StepOutputs()


@dataclass(frozen=True)
class Step:
    target: Decoder
    drafter: Drafter | None
    sampler: Sampler
    logits_processor: LogitsProcessor
    logprobs: LogprobsComputer
    futures: FutureMap
    tree_length: int
    """The draft length at which the drafts form a tree, or 0."""
    attn_tp_group: ProcessGroup
    """Its first rank's drafts and samples are broadcast, so that rounding cannot make the ranks diverge."""

    def draft(self, state: StepState) -> None:
        """Find each row's token: from the prompt, or else the request's last token and then its drafts."""
        batch = state.batch
        shape = batch.shape
        # Plain rounds leave out the kernels that read a shared prefix once.
        is_plain = not (shape.prefills or shape.needs_logits_processing)
        page_tables = self.futures.page_tables if is_plain else self.futures.sharing_tables
        state.metadata = build_metadata(batch.slots, page_tables, shape.kinds, shape.num_rows, batch.cu_seqlens_q)
        tokens = self.futures.last_tokens.index_select(0, state.metadata.token_slots if shape.prefills else batch.slots)
        parents = None
        if batch.tokens is not None:
            tokens = torch.where(batch.tokens == FROM_DEVICE, tokens, batch.tokens)
        elif self.drafter is not None and shape.draft_length:
            draft_state = self.futures.draft_state.index_select(0, batch.slots)
            spec = ProposalSpec(shape.draft_length, shape.draft_length == self.tree_length, padding=shape.draft_padding)
            proposal = self.drafter.propose(batch.slots, page_tables, tokens, draft_state, spec)
            parents = proposal.parents
            tokens = self.attn_tp_group.broadcast(torch.cat([tokens[:, None], proposal.tokens], dim=1).flatten())
        if self.drafter is not None and not shape.draft_length and shape.padding and shape.draft_padding:
            self.drafter.sit_out(shape.padding.draft_length, shape.draft_padding)
        state.outputs.tokens = tokens
        state.outputs.parents = None if parents is None else self.attn_tp_group.broadcast(parents)

    def forward(self, state: StepState) -> None:
        """Run the target. A step that prefills samples after each segment's last row; a round, after every row."""
        shape = state.batch.shape
        parents = state.outputs.parents
        state.verify_metadata = state.metadata if parents is None else tree_metadata(parents, state.metadata)
        state.verify_metadata = self._with_window_pages(state.verify_metadata, state.batch)
        state.hidden, state.aux_hidden = self.target(state.outputs.tokens, state.verify_metadata, shape.padding)
        state.sampled_rows = state.metadata.cu_seqlens_q[1:] - 1 if shape.prefills else None
        state.logits = self.target.lm_head(state.hidden, state.sampled_rows)

    def sample(self, state: StepState) -> None:
        """Sample at every row, accept the drafts that equal those samples, and publish the new lengths."""
        batch = state.batch
        outputs = state.outputs
        metadata = state.verify_metadata
        nan_probes = state.logits[:, 0]  # a NaN anywhere in a row's hidden state reaches all of its logits
        if batch.shape.needs_logits_processing:
            nan_probes = nan_probes.clone()  # a mask would hide it
            self.logits_processor.apply(state.logits, metadata, outputs.tokens)
        sampled = self.attn_tp_group.broadcast(self.sampler.sample(state.logits, metadata, state.sampled_rows))
        sampled = sampled.view(batch.shape.num_segments, -1)
        accepted = accept(outputs.tokens, sampled, metadata, self.futures.speculating, batch.next_tokens, nan_probes)
        self.futures.publish(batch.slots, accepted)
        outputs.accepted = accepted
        if batch.shape.needs_logits_processing:
            self.logits_processor.count_output(batch.slots, accepted.emitted, batch.next_tokens)
            self.logprobs.save_hidden(_along_accepted_path(state.hidden, outputs))

    def extend(self, state: StepState) -> None:
        """Bring the caches and the draft up to the accepted tokens, while those tokens travel to the host."""
        accepted = state.outputs.accepted
        self.target.state_pool.commit(state.verify_metadata, accepted.num_kept)
        if state.outputs.parents is not None:
            self.target.kv_pool.compact(state.verify_metadata, accepted.source_rows)
        if self.drafter is not None:
            aux_hidden = _along_accepted_path(state.aux_hidden, state.outputs)
            draft_state = self.drafter.extend(state.metadata, aux_hidden, accepted)
            if draft_state is not None:
                self.futures.stash(state.batch.slots, draft_state)

    def _with_window_pages(self, metadata: BatchMetadata, batch: Batch) -> BatchMetadata:
        """Add the rows' places in the windowed layers' pool, if the target has one. A draft never uses that pool."""
        tables = self.futures.window_tables
        if tables is None:
            return metadata
        places = build_metadata(batch.slots, tables, metadata.kinds, batch.shape.num_rows, batch.cu_seqlens_q)
        windowed = replace(metadata, page_tables=tables, slot_mapping=places.slot_mapping, scratch={})
        return replace(metadata, windowed=windowed)

    def run(self, stages: tuple[Stage, ...], state: StepState) -> None:
        methods = (self.draft, self.forward, self.sample, self.extend)
        for stage in stages:
            methods[stage](state)

    def graph_stages(self, shape: Shape) -> list[tuple[Stage, ...]]:
        """Which stages share a graph. A graph ends wherever the host has something to do."""
        if shape.needs_logits_processing:
            # The drafts go to the host, which computes their grammar masks while the target runs.
            return [(Stage.DRAFT,), (Stage.FORWARD,), (Stage.SAMPLE, Stage.EXTEND)]
        if self.drafter is not None:
            # The tokens start their way to the host before the draft catches up.
            return [(Stage.DRAFT, Stage.FORWARD, Stage.SAMPLE), (Stage.EXTEND,)]
        return [tuple(Stage)]


def _along_accepted_path(rows: Tensor, outputs: StepOutputs) -> Tensor:
    """Reorders a tree's rows so that each request's accepted path comes first. A chain is in that order already."""
    return rows if outputs.parents is None else rows.index_select(0, outputs.accepted.source_rows)
