"""The future map: what a round needs from the round before, kept on the device and indexed by slot.

Because lengths and last tokens pass from round to round here, the host can launch a round before the last has ended.
"""

from dataclasses import replace

import torch
from torch import Tensor

from engine.integers import ceil_div
from engine.kernels.speculation.accept import Accepted
from engine.metadata import PageTables
from engine.protocol import SCRATCH_SLOT, Admission, StepPlan
from engine.transfer import upload


class FutureMap:
    def __init__(
        self,
        num_slots: int,
        max_positions: int,
        page_size: int,
        draft_state_size: int,
        dtype: torch.dtype,
        device: torch.device,
        has_window_pool: bool = False,
    ) -> None:
        self.page_tables = PageTables(
            kv_lens=torch.zeros(num_slots, dtype=torch.int32, device=device),
            page_ids=torch.zeros(num_slots, ceil_div(max_positions, page_size), dtype=torch.int32, device=device),
            page_size=page_size,
        )
        self._shared_prefixes = torch.zeros(num_slots, 2, dtype=torch.int32, device=device)
        self.sharing_tables = replace(self.page_tables, shared_prefixes=self._shared_prefixes)
        self.window_tables = None
        if has_window_pool:
            page_ids = torch.zeros_like(self.page_tables.page_ids)
            self.window_tables = replace(self.page_tables, page_ids=page_ids, frees_passed_pages=True)
        self.last_tokens = torch.zeros(num_slots, dtype=torch.int32, device=device)
        self.speculating = torch.zeros(num_slots, dtype=torch.int32, device=device)
        self.draft_state = torch.zeros(num_slots, draft_state_size, dtype=dtype, device=device)
        # Pad rows belong to a dummy request with one token of context, all of whose pages are the scratch page.
        self.page_tables.kv_lens[SCRATCH_SLOT] = 1

    def admit(self, slots: Tensor, admissions: list[Admission]) -> None:
        lengths, speculating = upload([(each.length, each.speculate) for each in admissions], slots.device).unbind(1)
        self.page_tables.kv_lens[slots] = lengths
        self.speculating[slots] = speculating

    def add_pages(self, plan: StepPlan) -> None:
        for tables, new_pages in ((self.page_tables, plan.new_pages), (self.window_tables, plan.new_window_pages)):
            if tables is not None and new_pages:
                slots, indices, pages = upload(new_pages, self.last_tokens.device, torch.int64).unbind(1)
                tables.page_ids[slots, indices] = pages.int()
        if plan.shared_prefixes:
            entries = upload(plan.shared_prefixes, self.last_tokens.device)
            self._shared_prefixes[entries[:, 0]] = entries[:, 1:]

    def publish(self, slots: Tensor, accepted: Accepted) -> None:
        self.page_tables.kv_lens.index_add_(0, slots, accepted.num_kept)
        self.last_tokens[slots] = accepted.last_tokens

    def stash(self, slots: Tensor, draft_state: Tensor) -> None:
        self.draft_state[slots] = draft_state
