"""Drafts with no model: whatever followed the request's last few tokens when they last appeared in it."""

import torch
from torch import Tensor

from engine.config import EngineConfig
from engine.drafts.base import Proposal
from engine.errors import ConfigError
from engine.kernels.accept import Accepted
from engine.kernels.lookup import lookup
from engine.kernels.rows import Paging, Rows
from engine.layers.attention import Attend
from engine.models.base import Target
from engine.sampling import Sampler

_DEFAULT_DEPTH = 7
_LONGEST_MATCH = 6


class NgramSource:
    algorithm = "ngram"
    lookahead = 1
    taps: tuple[int, ...] = ()
    scratch_rows = 0

    def __init__(self, config: EngineConfig) -> None:
        if config.speculative_taps is not None:
            raise ConfigError("ngram reads no layers; drop --speculative-taps")
        self.depth = config.chain_depth(_DEFAULT_DEPTH)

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
    state_width = 0

    def __init__(self, pool: History) -> None:
        self.pool = pool

    def extend(self, rows: Rows, taps: Tensor, accepted: Accepted) -> None:
        self.pool.tokens[rows.cells] = accepted.following

    def propose(self, slots: Tensor, paging: Paging, roots: Tensor, state: Tensor, depth: int) -> Proposal:
        return Proposal(lookup(self.pool.tokens, slots, paging, depth, _LONGEST_MATCH))
