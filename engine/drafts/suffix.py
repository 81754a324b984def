"""Drafts without a model: whatever followed the longest earlier match of the request's last tokens.

The request's own text is searched, and with `--speculative-suffix-history`, the earlier replies that came with its
admission. Suffix drafts are a method of their own, or stand in for another method's when the match is strong.
"""

import numpy as np
import torch
from torch import Tensor

from engine.cache import KVPool, PagedCacheSpec
from engine.config import MAX_SUFFIX_MATCH, MAX_VERIFY_ROWS, EngineConfig
from engine.drafts.base import DraftContext, Drafter, DraftSource, Proposal, ProposalSpec
from engine.drafts.ngram import Ngram, NgramSource
from engine.kernels.speculation.accept import Accepted
from engine.kernels.speculation.suffix import EarlierReplies, Match, suffix_lookup
from engine.metadata import BatchMetadata, PageTables
from engine.models import TargetSource
from engine.parallel import Ranks
from engine.protocol import Admission, Padding

_OVERRULING_FACTOR = 4  # a match of so many times the minimum stands in even if the draft's first token differs


class SuffixSource(NgramSource):
    algorithm = "suffix"
    default_draft_length = 15

    def __init__(self, target: TargetSource, config: EngineConfig) -> None:
        super().__init__(target, config)
        self._config = config

    def weight_bytes(self, ranks: Ranks, dtype: torch.dtype) -> int:
        return _history_bytes(self._config)

    def load(self, context: DraftContext) -> "Suffix":
        return Suffix(context, self._config.speculative_suffix_history)


class Suffix(Ngram):
    def __init__(self, context: DraftContext, capacity: int) -> None:
        """Each slot has room for `capacity` tokens of earlier replies."""
        super().__init__(context.options.device)
        self._earlier = None
        if capacity:
            lengths = torch.zeros_like(context.sampler.table.seeds, dtype=torch.int32)
            self._earlier = EarlierReplies(lengths.new_zeros(len(lengths), capacity), lengths)

    def admit(self, admissions: list[Admission]) -> None:
        if self._earlier is None:
            return
        tokens, lengths = self._earlier
        for admission in admissions:
            replies = torch.tensor(np.frombuffer(admission.earlier_replies, np.int32))
            lengths[admission.slot].fill_(len(replies))  # also hides those of the slot's last request
            if len(replies):
                source = replies.pin_memory() if tokens.is_cuda else replies
                tokens[admission.slot, -len(replies) :].copy_(source, non_blocking=True)

    def look_up(self, slots: Tensor, page_tables: PageTables, length: int) -> Match:
        return suffix_lookup(self._history, slots, page_tables, length, MAX_SUFFIX_MATCH, self._earlier)

    def propose(
        self, slots: Tensor, page_tables: PageTables, roots: Tensor, state: Tensor, spec: ProposalSpec
    ) -> Proposal:
        match = self.look_up(slots, page_tables, spec.length)
        return Proposal(match.tokens, confidences=match.confidences if spec.with_confidences else None)


class StandInSource:
    """A trained draft, for which strong suffix matches stand in."""

    def __init__(self, draft: DraftSource, config: EngineConfig) -> None:
        self.trained = draft
        self._config = config
        self.algorithm = draft.algorithm
        self.aux_layers = draft.aux_layers
        self.draft_length = draft.draft_length
        self.chain_length = draft.chain_length
        self.grows_trees = draft.grows_trees
        self.drafts_in_one_pass = draft.drafts_in_one_pass
        self.kv_lookahead = max(draft.kv_lookahead, SuffixSource.kv_lookahead)
        self.scratch_rows = draft.scratch_rows

    def state_size(self, ranks: Ranks) -> int:
        return self.trained.state_size(ranks)

    def cache_specs(self, ranks: Ranks, dtype: torch.dtype, kv_dtype: torch.dtype) -> list[PagedCacheSpec]:
        return [*self.trained.cache_specs(ranks, dtype, kv_dtype), Suffix.cache_spec]

    def weight_bytes(self, ranks: Ranks, dtype: torch.dtype) -> int:
        return self.trained.weight_bytes(ranks, dtype) + _history_bytes(self._config)

    def load(self, context: DraftContext) -> "StandIn":
        suffix = Suffix(context, self._config.speculative_suffix_history)
        return StandIn(self.trained.load(context), suffix, self._config.speculative_suffix_min_match, context)


class StandIn:
    def __init__(self, draft: Drafter, suffix: Suffix, min_match: int, context: DraftContext) -> None:
        device = context.options.device
        self.trained = draft
        self._suffix = suffix
        self._min_match = min_match
        self._overruling_match = min(_OVERRULING_FACTOR * min_match, MAX_SUFFIX_MATCH)
        self._chain_parents = torch.arange(-1, MAX_VERIFY_ROWS - 1, dtype=torch.int32, device=device)
        self.kv_pool = KVPool([*draft.kv_pool.layers, suffix], device)

    def admit(self, admissions: list[Admission]) -> None:
        self.trained.admit(admissions)
        self._suffix.admit(admissions)

    def extend(self, metadata: BatchMetadata, aux_hidden: Tensor, accepted: Accepted) -> Tensor | None:
        self._suffix.extend(metadata, aux_hidden, accepted)
        return self.trained.extend(metadata, aux_hidden, accepted)

    def sit_out(self, draft_length: int, padding: Padding) -> None:
        self.trained.sit_out(draft_length, padding)

    def propose(
        self, slots: Tensor, page_tables: PageTables, roots: Tensor, state: Tensor, spec: ProposalSpec
    ) -> Proposal:
        """In place of a tree, a match is a chain with as many rows."""
        own = self.trained.propose(slots, page_tables, roots, state, spec)
        match = self._suffix.look_up(slots, page_tables, spec.length)
        agrees = (match.tokens[:, 0] == own.tokens[:, 0]) & (match.lengths >= self._min_match)
        is_strong = (agrees | (match.lengths >= self._overruling_match))[:, None]
        return Proposal(
            match.tokens.where(is_strong, own.tokens),
            None if own.parents is None else self._chain_parents[: 1 + spec.length].where(is_strong, own.parents),
            None if own.confidences is None else match.confidences.where(is_strong, own.confidences),
            is_strong[:, 0].int(),
        )


def _history_bytes(config: EngineConfig) -> int:
    return (1 + config.group_requests) * config.speculative_suffix_history * torch.int32.itemsize
