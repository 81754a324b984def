"""Drafting for a ragged step: the draft proposes, and the step's rows are dealt to the likeliest drafts.

This runs before the step's stages and leaves its result in a table. So it has CUDA graphs of its own, keyed by the
number of requests, and the target's graphs serve any draft length and any mix of lengths.
"""

from typing import NamedTuple

from torch import Tensor

from engine.drafts.base import Drafter, ProposalSpec
from engine.kernels.speculation.deal import HEADER_SIZE, NUM_PLANES, deal_rows, rate_drafts
from engine.parallel import ProcessGroup
from engine.protocol import SCRATCH_SLOT
from engine.sampling import Sampler
from engine.shard.calibration import Calibration
from engine.shard.futures import FutureMap


class DealShape(NamedTuple):
    """The key of the dealer's graphs."""

    num_segments: int
    spec: ProposalSpec

    def pack(self, budget: int, slots: list[int]) -> list[int]:
        return slots + [SCRATCH_SLOT] * (self.num_segments - len(slots)) + [budget]


class Dealer:
    def __init__(
        self, drafter: Drafter, max_length: int, sampler: Sampler, futures: FutureMap, attn_tp_group: ProcessGroup
    ) -> None:
        self._drafter = drafter
        self._temperatures = sampler.table.settings[:, 0]
        self._futures = futures
        self._attn_tp_group = attn_tp_group
        self.table = futures.last_tokens.new_zeros(len(futures.last_tokens), NUM_PLANES, max(max_length, HEADER_SIZE))
        self.calibration = Calibration(self.table.device)

    def run(self, shape: DealShape, packed: Tensor) -> None:
        futures = self._futures
        slots, budget = packed.split([shape.num_segments, 1])
        roots = futures.last_tokens.index_select(0, slots)
        draft_state = futures.draft_state.index_select(0, slots)
        proposal = self._drafter.propose(slots, futures.page_tables, roots, draft_state, shape.spec)
        table = self.table[: shape.num_segments]
        rate_drafts(table, slots, *proposal, futures.speculating, self._temperatures, self.calibration.chances)
        deal_rows(table, shape.spec.length, budget)
        self._attn_tp_group.broadcast(table)
