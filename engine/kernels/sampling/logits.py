"""Biases, penalties and masks, applied to each row as if the drafts above it had already been emitted (I7)."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from engine.integers import ceil_div
from engine.kernels.backend import Value, follow, launch, tl, triton, twins
from engine.metadata import BatchMetadata

# A token's mark holds these two flags, and above them its count in the output.
IN_PROMPT, IS_STOP, ONCE_OUTPUT = 1, 2, 4
# A slot's mode.
UNTOUCHED, EDITED, MASKED = 0, 1, 2
_TOO_EARLY = -1e9  # finite, so that a stop token is still drawn when a grammar allows nothing else


class LogitsTable(NamedTuple):
    modes: Tensor  # [slots, 2] int32: the mode, and the length below which stop tokens are held back
    penalties: Tensor  # [slots, 3] float32: frequency, presence, repetition
    token_counts: Tensor  # [slots, vocabulary] int32
    biases: Tensor  # [slots, vocabulary] float32
    masks: Tensor  # [drawn rows, vocabulary / 32] int32: for this step, a bit for each allowed token


def process_logits_torch(logits: Tensor, table: LogitsTable, rows: BatchMetadata, tokens: Tensor) -> None:
    """Edit in place the logits of each segment's last rows, of which all but the first are drafts."""
    draws, columns = len(logits) // len(rows.slots), logits.shape[1]
    chosen = (table.modes[rows.slots, 0] != UNTOUCHED).nonzero()[:, 0]
    slots, node = rows.slots[chosen], torch.arange(draws, device=logits.device)
    # above[segment, i, j]: row j is a draft, and is row i or one of its ancestors
    above = (node[:, None] >= node).expand(len(chosen), -1, -1)
    if rows.ancestors is not None:
        above = (rows.ancestors.view(-1, draws, 1)[chosen] >> node & 1).bool()
    above = above & (node > 0)
    drafts = tokens[rows.cu_seqlens_q[1 + chosen, None] - draws + node].long()[:, None].expand(-1, draws, -1)
    token_counts = (
        table.token_counts[slots, None].repeat(1, draws, 1).scatter_add_(2, drafts, above.int() * ONCE_OUTPUT)
    )

    frequency, presence, repetition = table.penalties[slots].T[:, :, None, None]
    mode, least = table.modes[slots].T[:, :, None, None]
    counts, by_segment = token_counts // ONCE_OUTPUT, logits.view(-1, draws, columns)
    edited = by_segment[chosen] + table.biases[slots, None]
    edited = edited.where(
        token_counts & ~IS_STOP == 0, torch.where(edited > 0, edited / repetition, edited * repetition)
    )
    edited -= frequency * counts + presence * (counts > 0)
    lengths = rows.seq_lens[chosen, None, None] - draws + 1 + above.sum(2, keepdim=True)
    edited.masked_fill_((token_counts & IS_STOP != 0) & (lengths < least), _TOO_EARLY)
    words = table.masks[: len(logits)].view(len(rows.slots), draws, -1, 1)[chosen]
    allowed = (words >> torch.arange(32, dtype=torch.int32, device=logits.device) & 1).flatten(2)[:, :, :columns]
    by_segment[chosen] = edited.masked_fill_((allowed == 0) & (mode == MASKED), -math.inf)


@triton.jit(do_not_specialize=["draws"], do_not_specialize_on_alignment=["slots"])
def _process_logits(
    logits: Value, modes: Value, penalties: Value, token_counts: Value, biases: Value, masks: Value,
    slots: Value, seq_lens: Value, ancestors: Value, tokens: Value, draws: Value, too_early: Value,
    N: tl.constexpr, WORDS: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
    IS_STOP: tl.constexpr, ONCE_OUTPUT: tl.constexpr, UNTOUCHED: tl.constexpr, MASKED: tl.constexpr,
) -> None:  # fmt: skip
    follow(PDL)
    row, column = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    segment, live = row // draws, column < N
    slot = tl.load(slots + segment).to(tl.int64)
    mode = tl.load(modes + slot * 2)
    if mode == UNTOUCHED:
        return
    mark = tl.load(token_counts + slot * N + column, mask=live)
    length = tl.load(seq_lens + segment) - draws + 1
    for node in range(1, row % draws + 1):
        above = 1
        if ancestors is not None:
            above = (tl.load(ancestors + row) >> node & 1).to(tl.int32)
        mark += tl.where(column == tl.load(tokens + segment * draws + node), above * ONCE_OUTPUT, 0)
        length += above

    frequency, presence = tl.load(penalties + slot * 3), tl.load(penalties + slot * 3 + 1)
    repetition, count = tl.load(penalties + slot * 3 + 2), mark // ONCE_OUTPUT
    logits += row.to(tl.int64) * N + column
    value = tl.load(logits, mask=live) + tl.load(biases + slot * N + column, mask=live)
    value = tl.where(mark | IS_STOP == IS_STOP, value, tl.where(value > 0, value / repetition, value * repetition))
    value -= frequency * count + tl.where(count > 0, presence, 0.0)
    value = tl.where((mark & IS_STOP != 0) & (length < tl.load(modes + slot * 2 + 1)), too_early, value)
    if mode == MASKED:
        word = tl.load(masks + row * WORDS + column // 32, mask=live)
        value = tl.where(word >> column % 32 & 1 != 0, value, float("-inf"))
    tl.store(logits, value, mask=live)


def process_logits_triton(logits: Tensor, table: LogitsTable, rows: BatchMetadata, tokens: Tensor) -> None:
    count, columns = logits.shape
    launch(
        _process_logits, (count, ceil_div(columns, 2048)), logits, *table, rows.slots, rows.seq_lens, rows.ancestors,
        tokens,
        count // len(rows.slots), _TOO_EARLY, N=columns, WORDS=table.masks.shape[1], BLOCK=2048,
        IS_STOP=IS_STOP, ONCE_OUTPUT=ONCE_OUTPUT, UNTOUCHED=UNTOUCHED, MASKED=MASKED,
    )  # fmt: skip


process_logits = twins(process_logits_torch, process_logits_triton)
