"""Logit biases, penalties, minimum lengths and grammar masks, with the per-slot tables that they need on the device."""

import torch
from torch import Tensor

from engine.integers import ceil_div
from engine.kernels.sampling.logits import (
    IN_PROMPT,
    IS_STOP,
    MASKED,
    OUTPUT_COUNT_UNIT,
    PROCESSED,
    UNPROCESSED,
    LogitsTable,
    process_logits,
)
from engine.kernels.speculation.accept import split_emitted
from engine.metadata import BatchMetadata
from engine.protocol import FROM_DEVICE, LogitsParams
from engine.transfer import upload


class LogitsProcessor:
    def __init__(self, num_slots: int, max_sampled_rows: int, vocab_size: int, device: torch.device) -> None:
        self._device = device
        self._active_slots: set[int] = set()
        # A slot's vocabulary-sized rows are cleared when a request first needs them, so until then a CPU commits no
        # memory for them.
        self.table = LogitsTable(
            modes=torch.full((num_slots, 2), UNPROCESSED, dtype=torch.int32, device=device),
            penalties=torch.zeros(num_slots, 3, device=device),
            token_counts=torch.empty(num_slots, vocab_size, dtype=torch.int32, device=device),
            biases=torch.empty(num_slots, vocab_size, device=device),
            masks=torch.empty(max_sampled_rows, ceil_div(vocab_size, 32), dtype=torch.int32, device=device),
        )

    @staticmethod
    def table_bytes(num_slots: int, max_sampled_rows: int, vocab_size: int) -> int:
        return 4 * (2 * num_slots * vocab_size + max_sampled_rows * ceil_div(vocab_size, 32))

    def admit(self, slot: int, params: LogitsParams | None) -> None:
        table = self.table
        device = self._device
        if params is None:
            if slot in self._active_slots:
                self._active_slots.remove(slot)
                table.modes[slot].fill_(UNPROCESSED)
            return
        self._active_slots.add(slot)
        table.modes[slot] = upload([PROCESSED if params.grammar is None else MASKED, params.min_length], device)
        table.penalties[slot] = upload(params.penalties, device, torch.float32)
        table.token_counts[slot].zero_()
        table.biases[slot].zero_()
        increments = {IN_PROMPT: params.in_prompt, IS_STOP: params.stop_tokens, OUTPUT_COUNT_UNIT: params.output}
        for increment, tokens in increments.items():
            if tokens:
                index = upload(tokens, device)
                table.token_counts[slot].index_add_(0, index, torch.full_like(index, increment))
        if params.biases:
            values = upload(list(params.biases.values()), device, torch.float32)
            table.biases[slot].index_add_(0, upload(list(params.biases), device), values)

    def apply(self, logits: Tensor, metadata: BatchMetadata, tokens: Tensor) -> None:
        """In place. Each row is treated as if the drafts before it had already been emitted."""
        process_logits(logits, self.table, metadata, tokens)

    def count_output(self, slots: Tensor, emitted: Tensor, next_tokens: Tensor | None) -> None:
        """Add a step's tokens to the penalty counts. A segment whose next token was given has emitted none."""
        counts, tokens, _ = split_emitted(emitted)
        is_output = torch.arange(tokens.shape[1], device=slots.device) < counts[:, None]
        if next_tokens is not None:
            is_output &= next_tokens[:, None] == FROM_DEVICE
        token_counts = self.table.token_counts
        index = slots[:, None].long() * token_counts.shape[1] + tokens
        token_counts.view(-1).index_add_(0, index.flatten(), is_output.flatten().int() * OUTPUT_COUNT_UNIT)

    def set_masks(self, rows: list[int], masks: Tensor) -> None:
        self.table.masks[upload(rows, self._device, torch.int64)] = masks.to(self._device, non_blocking=True)
