"""Drafts with no model: whatever followed the request's last few tokens when they last appeared in it."""

import torch
from torch import Tensor

from engine.config import EngineConfig
from engine.drafts.base import Proposal
from engine.errors import ConfigError
from engine.kernels.speculation.accept import Accepted
from engine.kernels.speculation.ngram import ngram_lookup
from engine.layers.attention import Attend
from engine.metadata import BatchMetadata, PageTables
from engine.models.base import Target
from engine.sampling import Sampler

_DEFAULT_DRAFT_LENGTH = 7
_LONGEST_MATCH = 6


class NgramSource:
    algorithm = "ngram"
    kv_lookahead = 1
    taps: tuple[int, ...] = ()
    scratch_rows = 0

    def __init__(self, config: EngineConfig) -> None:
        if config.speculative_taps is not None:
            raise ConfigError("ngram reads no layers; drop --speculative-taps")
        self.draft_length = config.chain_length(_DEFAULT_DRAFT_LENGTH)

    def load(self, target: Target, sampler: Sampler, positions: int) -> "Ngram":
        return Ngram(History(target.embedding.device))


class History:
    """For each cell, the token after its row."""

    bytes_per_token = 4

    def __init__(self, device: torch.device) -> None:
        self.tokens = torch.zeros(0, dtype=torch.int32, device=device)

    def allocate(self, pages: int, page_size: int, attend: Attend) -> None:
        self.tokens = self.tokens.new_zeros(pages * page_size)


class Ngram:
    state_size = 0

    def __init__(self, pool: History) -> None:
        self.pool = pool

    def extend(self, rows: BatchMetadata, taps: Tensor, accepted: Accepted) -> None:
        self.pool.tokens[rows.slot_mapping] = accepted.next_tokens

    def propose(
        self, slots: Tensor, page_tables: PageTables, roots: Tensor, state: Tensor, draft_length: int
    ) -> Proposal:
        return Proposal(ngram_lookup(self.pool.tokens, slots, page_tables, draft_length, _LONGEST_MATCH))
