"""Drafts without a model: whatever followed the request's last few tokens when they last appeared in it."""

import torch
from torch import Tensor

from engine.cache import KVPool, PagedCacheSpec
from engine.config import EngineConfig
from engine.drafts.base import DraftContext, Proposal, ProposalSpec
from engine.errors import ConfigError
from engine.kernels.speculation.accept import Accepted
from engine.kernels.speculation.ngram import ngram_lookup
from engine.metadata import BatchMetadata, PageTables
from engine.models import TargetSource
from engine.parallel import Ranks
from engine.protocol import Admission, Padding

_MAX_MATCH = 6
_CACHE_SPEC = PagedCacheSpec(planes=((),), dtype=torch.int32)


class NgramSource:
    algorithm = "ngram"
    aux_layers: tuple[int, ...] = ()
    kv_lookahead = 1
    scratch_rows = 0
    grows_trees = False
    drafts_in_one_pass = True
    default_draft_length = 7

    def __init__(self, target: TargetSource, config: EngineConfig) -> None:
        if config.speculative_taps is not None:
            raise ConfigError(f"{self.algorithm} reads no layers; drop --speculative-taps")
        self.draft_length = config.chain_length(self.default_draft_length)
        self.chain_length = self.draft_length

    def state_size(self, ranks: Ranks) -> int:
        return 0

    def cache_specs(self, ranks: Ranks, dtype: torch.dtype, kv_dtype: torch.dtype) -> list[PagedCacheSpec]:
        return [_CACHE_SPEC]

    def weight_bytes(self, ranks: Ranks, dtype: torch.dtype) -> int:
        return 0

    def load(self, context: DraftContext) -> "Ngram":
        return Ngram(context.options.device)


class Ngram:
    """Its cache holds, for each row, the token after it. Being paged, that history comes with a prefix cache hit."""

    cache_spec = _CACHE_SPEC

    def __init__(self, device: torch.device) -> None:
        self.kv_pool = KVPool([self], device)

    def bind_planes(self, planes: list[Tensor]) -> None:
        self._history = planes[0].flatten()

    def admit(self, admissions: list[Admission]) -> None:
        """It keeps nothing by slot."""

    def extend(self, metadata: BatchMetadata, aux_hidden: Tensor, accepted: Accepted) -> None:
        self._history[metadata.slot_mapping] = accepted.next_tokens

    def sit_out(self, draft_length: int, padding: Padding) -> None:
        """It has no collectives."""

    def propose(
        self, slots: Tensor, page_tables: PageTables, roots: Tensor, state: Tensor, spec: ProposalSpec
    ) -> Proposal:
        tokens, confidences = ngram_lookup(self._history, slots, page_tables, spec.length, _MAX_MATCH)
        return Proposal(tokens, confidences=confidences if spec.with_confidences else None)
