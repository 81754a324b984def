"""Keeps, on the device, what each slot's biases, penalties and masks need."""

import torch
from torch import Tensor

from engine.integers import ceil_div
from engine.kernels.sampling.logits import EDITED, IN_PROMPT, IS_STOP, MASKED, ONCE_OUTPUT, UNTOUCHED, LogitsTable
from engine.protocol import LogitsParams
from engine.transfer import upload


class LogitsProcessor:
    def __init__(self, slots: int, drawn_rows: int, vocab_size: int, device: torch.device) -> None:
        self._device, self._edited = device, set[int]()
        # A slot's wide rows are cleared when a request first needs them, so a host commits no memory before that.
        self.table = LogitsTable(
            modes=torch.full((slots, 2), UNTOUCHED, dtype=torch.int32, device=device),
            penalties=torch.zeros(slots, 3, device=device),
            token_counts=torch.empty(slots, vocab_size, dtype=torch.int32, device=device),
            biases=torch.empty(slots, vocab_size, device=device),
            masks=torch.empty(drawn_rows, ceil_div(vocab_size, 32), dtype=torch.int32, device=device),
        )

    def admit(self, slot: int, logits_params: LogitsParams | None) -> None:
        table, device = self.table, self._device
        if logits_params is None:
            if slot in self._edited:
                self._edited.remove(slot)
                table.modes[slot].fill_(UNTOUCHED)
            return
        self._edited.add(slot)
        table.modes[slot] = upload(
            [EDITED if logits_params.grammar is None else MASKED, logits_params.min_length], device
        )
        table.penalties[slot] = upload(logits_params.penalties, device, torch.float32)
        table.token_counts[slot].zero_()
        table.biases[slot].zero_()
        for tokens, mark in (
            (logits_params.in_prompt, IN_PROMPT),
            (logits_params.stop_tokens, IS_STOP),
            (logits_params.output, ONCE_OUTPUT),
        ):
            if tokens:
                index = upload(tokens, device)
                table.token_counts[slot].index_add_(0, index, torch.full_like(index, mark))
        if logits_params.biases:
            values = upload([*logits_params.biases.values()], device, torch.float32)
            table.biases[slot].index_add_(0, upload([*logits_params.biases], device), values)

    def count(self, slots: Tensor, emitted: Tensor, given: Tensor | None) -> None:
        """Add a step's tokens to the counts. A segment whose next token was `given` drew none."""
        draws, token_counts = emitted.shape[1] // 2, self.table.token_counts
        drawn = torch.arange(draws, device=slots.device) < emitted[:, :1]
        if given is not None:
            drawn &= given[:, None] < 0
        cells = slots[:, None].long() * token_counts.shape[1] + emitted[:, 1 : 1 + draws]
        token_counts.view(-1).index_add_(0, cells.flatten(), drawn.flatten().int() * ONCE_OUTPUT)

    def set_masks(self, rows: list[int], masks: Tensor) -> None:
        self.table.masks[upload(rows, self._device, torch.int64)] = masks.to(self._device, non_blocking=True)
