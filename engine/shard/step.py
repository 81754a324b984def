"""The step, in four stages. No stage reads a device value on the host, so CUDA graphs can capture them all."""

from dataclasses import dataclass, replace
from enum import IntEnum

import torch
from torch import Tensor

from engine.drafts.base import Drafter, ProposalSpec
from engine.kernels.attention.slot_mapping import build_metadata
from engine.kernels.speculation.accept import Accepted, accept
from engine.kernels.speculation.deal import lay_out
from engine.kernels.speculation.record import Tapes, record
from engine.kernels.speculation.tree import tree_metadata
from engine.metadata import BatchMetadata, Ragged
from engine.models.decoder import Decoder
from engine.parallel import ProcessGroup
from engine.protocol import FROM_DEVICE
from engine.sampling import LogitsProcessor, LogprobsComputer, Sampler
from engine.shard.batch import Batch, Shape
from engine.shard.dealer import Dealer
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
    cu_seqlens_q: Tensor  # draft: [segments + 1]
    parents: Tensor | None = None  # draft: one for each row, for a tree
    from_suffix: Tensor | None = None  # draft: that of an even round's proposal
    accepted: Accepted  # sample


class StepState:
    """What one stage leaves for the next."""

    metadata: BatchMetadata  # draft: with each request's rows at consecutive positions
    sampled_rows: Tensor | None  # draft: the rows that have logits, or None for all
    hidden: Tensor  # forward: [rows, hidden_size]
    aux_hidden: Tensor  # forward: [rows, aux layers * hidden_size]
    verify_metadata: BatchMetadata  # forward: with a tree's positions and mask, if there is a tree
    logits: Tensor  # forward: [sampled rows, vocab_size], or this rank's columns if `_samples_shards`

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
    dealer: Dealer | None
    tree_length: int
    """The draft length at which the drafts form a tree, or 0."""
    attn_tp_group: ProcessGroup
    """Its first rank's drafts and samples are broadcast, so that rounding cannot make the ranks diverge."""
    tapes: Tapes | None = None
    """Where the rows of sampled requests are recorded, if this rank learns."""

    def draft(self, state: StepState) -> None:
        """Find each row's token: from the prompt, or else the request's last token and then its drafts."""
        batch = state.batch
        shape = batch.shape
        outputs = state.outputs
        if self.drafter is not None and not shape.draft_length and shape.padding and shape.draft_padding:
            self.drafter.sit_out(shape.padding.draft_length, shape.draft_padding)
        if shape.is_ragged:
            self._lay_out_dealt_rows(state)
            return
        state.metadata = self._build_metadata(batch, batch.cu_seqlens_q)
        outputs.cu_seqlens_q = state.metadata.cu_seqlens_q
        state.sampled_rows = outputs.cu_seqlens_q[1:] - 1 if shape.prefills else None
        tokens = self.futures.last_tokens.index_select(0, state.metadata.token_slots if shape.prefills else batch.slots)
        if batch.tokens is not None:
            tokens = torch.where(batch.tokens == FROM_DEVICE, tokens, batch.tokens)
        elif self.drafter is not None and shape.draft_length:
            draft_state = self.futures.draft_state.index_select(0, batch.slots)
            spec = ProposalSpec(shape.draft_length, shape.draft_length == self.tree_length, padding=shape.draft_padding)
            proposal = self.drafter.propose(batch.slots, state.metadata.page_tables, tokens, draft_state, spec)
            tokens = self.attn_tp_group.broadcast(torch.cat([tokens[:, None], proposal.tokens], dim=1).flatten())
            outputs.parents = None if proposal.parents is None else self.attn_tp_group.broadcast(proposal.parents)
            outputs.from_suffix = proposal.from_suffix
        outputs.tokens = tokens

    def _lay_out_dealt_rows(self, state: StepState) -> None:
        """In a ragged step the dealer has drafted already, and has decided how many drafts each request verifies."""
        batch = state.batch
        shape = batch.shape
        assert self.dealer is not None
        assert batch.counts is not None
        assert batch.cu_seqlens_q is not None
        layout = lay_out(
            self.dealer.table,
            batch.counts,
            batch.slots,
            batch.cu_seqlens_q,
            batch.tokens,
            self.futures.last_tokens,
            shape.num_rows,
            shape.num_ragged_nodes,
        )
        # A lone segment has all the rows, so kernels need not search for it.
        metadata = self._build_metadata(batch, layout.cu_seqlens_q if shape.num_segments > 1 else None)
        ragged = Ragged(1 + shape.draft_length, layout.cu_nodes, layout.node_segments, batch.counts[:1])
        state.metadata = replace(metadata, ragged=ragged)
        state.sampled_rows = layout.node_rows if shape.prefills else None
        state.outputs.tokens = layout.tokens
        state.outputs.cu_seqlens_q = layout.cu_seqlens_q
        state.outputs.parents = layout.parents if shape.draft_length == self.tree_length else None

    def _build_metadata(self, batch: Batch, cu_seqlens_q: Tensor | None) -> BatchMetadata:
        shape = batch.shape
        # Plain rounds leave out the kernels that read a shared prefix once.
        is_plain = cu_seqlens_q is None and not shape.needs_logits_processing
        page_tables = self.futures.page_tables if is_plain else self.futures.sharing_tables
        return build_metadata(batch.slots, page_tables, shape.kinds, shape.num_rows, cu_seqlens_q)

    def forward(self, state: StepState) -> None:
        """Run the target. Every root and draft gets logits, and so does the last row of each prefill chunk."""
        parents = state.outputs.parents
        state.verify_metadata = state.metadata if parents is None else tree_metadata(parents, state.metadata)
        state.verify_metadata = self._with_window_pages(state.verify_metadata)
        padding = state.batch.shape.padding
        state.hidden, state.aux_hidden = self.target(state.outputs.tokens, state.verify_metadata, padding)
        gather = not self._samples_shards(state.batch.shape)
        state.logits = self.target.lm_head(state.hidden, state.sampled_rows, gather)

    def _samples_shards(self, shape: Shape) -> bool:
        """Whether each rank samples from its own part of the vocabulary, so that the logits need no all-gather."""
        return self.attn_tp_group.size > 1 and not shape.needs_logits_processing

    def sample(self, state: StepState) -> None:
        """Sample at every row, accept the drafts that equal those samples, and publish the new lengths."""
        batch = state.batch
        outputs = state.outputs
        metadata = state.verify_metadata
        nan_probes = state.logits[:, 0]  # a NaN anywhere in a row's hidden state reaches all of its logits
        if batch.shape.needs_logits_processing:
            nan_probes = nan_probes.clone()  # a mask would hide it
            self.logits_processor.apply(state.logits, metadata, outputs.tokens)
        if self._samples_shards(batch.shape):
            shard = self.target.vocab_shard
            sampled, nan_probes = self.sampler.sample_shards(state.logits, metadata, state.sampled_rows, shard)
        else:
            sampled = self.attn_tp_group.broadcast(self.sampler.sample(state.logits, metadata, state.sampled_rows))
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
            if self.tapes is not None:
                tokens, hidden = (_along_accepted_path(x, state.outputs) for x in (state.outputs.tokens, state.hidden))
                record(tokens, aux_hidden, hidden, state.metadata, self.tapes)

    def _with_window_pages(self, metadata: BatchMetadata) -> BatchMetadata:
        """Add the rows' places in the windowed layers' pool, if the target has one. A draft never uses that pool."""
        tables = self.futures.window_tables
        if tables is None:
            return metadata
        cu_seqlens_q = None if metadata.query_len else metadata.cu_seqlens_q
        places = build_metadata(metadata.slots, tables, metadata.kinds, len(metadata.positions), cu_seqlens_q)
        windowed = replace(metadata, page_tables=tables, slot_mapping=places.slot_mapping, scratch={})
        return replace(metadata, windowed=windowed)

    def run(self, stages: tuple[Stage, ...], state: StepState) -> None:
        methods = (self.draft, self.forward, self.sample, self.extend)
        for stage in stages:
            methods[stage](state)

    def graph_stages(self, shape: Shape) -> list[tuple[Stage, ...]]:
        """Which stages share a graph. A graph ends wherever the host has something to do."""
        if shape.needs_logits_processing:
            # The host computes the grammar masks while the target runs. An even round first sends it the drafts.
            if shape.draft_length and not shape.is_ragged:
                return [(Stage.DRAFT,), (Stage.FORWARD,), (Stage.SAMPLE, Stage.EXTEND)]
            if self.drafter is None:
                return [(Stage.DRAFT, Stage.FORWARD), (Stage.SAMPLE, Stage.EXTEND)]
            return [(Stage.DRAFT, Stage.FORWARD), (Stage.SAMPLE,), (Stage.EXTEND,)]
        if self.drafter is not None:
            # The tokens start their way to the host before the draft catches up.
            return [(Stage.DRAFT, Stage.FORWARD, Stage.SAMPLE), (Stage.EXTEND,)]
        return [tuple(Stage)]


def _along_accepted_path(rows: Tensor, outputs: StepOutputs) -> Tensor:
    """Reorders a tree's rows so that each request's accepted path comes first. A chain is in that order already."""
    return rows if outputs.parents is None else rows.index_select(0, outputs.accepted.source_rows)
