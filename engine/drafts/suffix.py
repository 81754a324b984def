"""Drafts without a model: whatever followed the longest earlier match of the request's last tokens, in its own text."""

from torch import Tensor

from engine.drafts.base import DraftContext, Proposal, ProposalSpec
from engine.drafts.ngram import Ngram, NgramSource
from engine.kernels.speculation.suffix import suffix_lookup
from engine.metadata import PageTables

_MAX_MATCH = 64


class SuffixSource(NgramSource):
    algorithm = "suffix"
    default_draft_length = 15

    def load(self, context: DraftContext) -> "Suffix":
        return Suffix(context.options.device)


class Suffix(Ngram):
    def propose(
        self, slots: Tensor, page_tables: PageTables, roots: Tensor, state: Tensor, spec: ProposalSpec
    ) -> Proposal:
        return Proposal(suffix_lookup(self._history, slots, page_tables, spec.length, _MAX_MATCH))
