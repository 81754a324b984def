"""The future map: what a round needs from the round before, kept on the device and indexed by slot (I2)."""

import torch
from torch import Tensor

from engine.kernels.speculation.accept import Accepted
from engine.metadata import PageTables
from engine.protocol import SCRATCH_SLOT, Admission
from engine.transfer import upload


class FutureMap:
    def __init__(self, slots: int, positions: int, page_size: int, state_size: int, like: Tensor) -> None:
        self.page_tables = PageTables(
            kv_lens=like.new_zeros(slots, dtype=torch.int32),
            page_ids=like.new_zeros(slots, -(-positions // page_size), dtype=torch.int32),
            page_size=page_size,
        )
        self.last_tokens = like.new_zeros(slots, dtype=torch.int32)
        self.speculating = like.new_zeros(slots, dtype=torch.int32)
        self.draft_state = like.new_zeros(slots, state_size)
        # Pad rows pass for a request with one row behind it, all of whose pages are the scratch page (I6).
        self.page_tables.kv_lens[SCRATCH_SLOT] = 1

    def admit(self, slots: Tensor, admissions: list[Admission]) -> None:
        columns = upload([(each.length, each.speculate) for each in admissions], slots.device).unbind(1)
        self.page_tables.kv_lens[slots], self.speculating[slots] = columns

    def add_pages(self, new_pages: list[tuple[int, int, int]]) -> None:
        slots, indices, pages = upload(new_pages, self.last_tokens.device, torch.int64).unbind(1)
        self.page_tables.page_ids[slots, indices] = pages.int()

    def publish(self, slots: Tensor, accepted: Accepted) -> None:
        self.page_tables.kv_lens.index_add_(0, slots, accepted.num_kept)
        self.last_tokens[slots] = accepted.last_tokens

    def stash(self, slots: Tensor, state: Tensor) -> None:
        self.draft_state[slots] = state
