"""The logits processor's kernel: biases, penalties, the minimum length and grammar masks.

Each row is processed as if the drafts on its path had already been emitted. So a draft is verified against exactly the
distribution that plain decoding would have had at that point.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from engine.integers import ceil_div
from engine.kernels.backend import Value, follow, launch, tl, triton, twins
from engine.kernels.speculation.nodes import NodeGrid, max_nodes, node_range
from engine.metadata import BatchMetadata

# An entry of `token_counts` has two flags in its low bits. The bits above them count the token in the output.
IN_PROMPT = 1
IS_STOP = 2
OUTPUT_COUNT_UNIT = 4

# A slot's mode.
UNPROCESSED = 0
PROCESSED = 1
MASKED = 2  # processed, and masked by a grammar too

# The logit of a stop token before the minimum length. It is finite, so that the token is still sampled when a grammar
# allows nothing else.
_EARLY_STOP_LOGIT = -1e9
_BLOCK = 2048


class LogitsTable(NamedTuple):
    modes: Tensor  # [slots, 2] int32: the mode, and the length below which stop tokens are suppressed
    penalties: Tensor  # [slots, 3] float32: frequency, presence, repetition
    token_counts: Tensor  # [slots, vocab_size] int32
    biases: Tensor  # [slots, vocab_size] float32
    masks: Tensor  # [sampled rows, vocab_size / 32] int32: this step's bitmasks, with a 1 for each allowed token


def process_logits_torch(logits: Tensor, table: LogitsTable, metadata: BatchMetadata, tokens: Tensor) -> None:
    """Process `logits` in place. It is [nodes, vocab_size]; a segment's nodes are its root and drafts."""
    vocab_size = logits.shape[1]
    segments = (table.modes[metadata.slots, 0] != UNPROCESSED).nonzero()[:, 0]
    slots = metadata.slots[segments]
    grid = NodeGrid(*(each[segments] for each in NodeGrid.of(metadata, len(logits))))
    num_nodes = grid.rows.shape[1]
    # on_path[segment, i, j]: node j is a draft, and is node i or one of its ancestors
    on_path = grid.is_ancestor & (torch.arange(num_nodes, device=logits.device) > 0)
    node_tokens = tokens[grid.rows].long()[:, None].expand(-1, num_nodes, -1)
    token_counts = table.token_counts[slots, None].repeat(1, num_nodes, 1)
    token_counts.scatter_add_(2, node_tokens, on_path.int() * OUTPUT_COUNT_UNIT)

    frequency, presence, repetition = table.penalties[slots].T[:, :, None, None]
    mode, min_length = table.modes[slots].T[:, :, None, None]
    output_counts = token_counts // OUTPUT_COUNT_UNIT
    processed = logits[grid.logit_rows] + table.biases[slots, None]
    is_unseen = token_counts & ~IS_STOP == 0
    processed = processed.where(is_unseen, torch.where(processed > 0, processed / repetition, processed * repetition))
    processed -= frequency * output_counts + presence * (output_counts > 0)
    root_lengths = metadata.seq_lens[segments] - grid.is_node.sum(1) + 1
    lengths = root_lengths[:, None, None] + on_path.sum(2, keepdim=True)
    processed.masked_fill_((token_counts & IS_STOP != 0) & (lengths < min_length), _EARLY_STOP_LOGIT)
    mask_words = table.masks[grid.logit_rows, :, None]
    bit = torch.arange(32, dtype=torch.int32, device=logits.device)
    allowed = (mask_words >> bit & 1).flatten(2)[:, :, :vocab_size]
    processed.masked_fill_((allowed == 0) & (mode == MASKED), -math.inf)
    logits[grid.logit_rows[grid.is_node]] = processed[grid.is_node]


@triton.jit(do_not_specialize=["max_nodes"], do_not_specialize_on_alignment=["slots", "cu_seqlens_q"])
def _process_logits(
    logits: Value, modes: Value, penalties: Value, token_counts: Value, biases: Value, masks: Value,
    slots: Value, cu_seqlens_q: Value, seq_lens: Value, cu_nodes: Value, node_segments: Value, ancestors: Value,
    tokens: Value, max_nodes: Value, early_stop_logit: Value,
    VOCAB_SIZE: tl.constexpr, MASK_WORDS: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
    IS_STOP: tl.constexpr, OUTPUT_COUNT_UNIT: tl.constexpr, UNPROCESSED: tl.constexpr, MASKED: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each block of each row."""
    follow(PDL)
    row = tl.program_id(0)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    segment = row // max_nodes if node_segments is None else tl.load(node_segments + row)
    in_vocab = column < VOCAB_SIZE
    slot = tl.load(slots + segment).to(tl.int64)
    mode = tl.load(modes + slot * 2)
    if mode == UNPROCESSED:
        return
    counts = tl.load(token_counts + slot * VOCAB_SIZE + column, mask=in_vocab)
    first_node, num_nodes = node_range(segment, cu_nodes, max_nodes)
    root_row = tl.load(cu_seqlens_q + segment + 1) - num_nodes
    length = tl.load(seq_lens + segment) - num_nodes + 1
    for node in range(1, row - first_node + 1):  # count the drafts on this row's path as output
        on_path = 1
        if ancestors is not None:
            on_path = (tl.load(ancestors + root_row + row - first_node) >> node & 1).to(tl.int32)
        counts += tl.where(column == tl.load(tokens + root_row + node), on_path * OUTPUT_COUNT_UNIT, 0)
        length += on_path

    frequency = tl.load(penalties + slot * 3)
    presence = tl.load(penalties + slot * 3 + 1)
    repetition = tl.load(penalties + slot * 3 + 2)
    output_count = counts // OUTPUT_COUNT_UNIT
    logits += row.to(tl.int64) * VOCAB_SIZE + column
    value = tl.load(logits, mask=in_vocab) + tl.load(biases + slot * VOCAB_SIZE + column, mask=in_vocab)
    is_unseen = counts | IS_STOP == IS_STOP
    value = tl.where(is_unseen, value, tl.where(value > 0, value / repetition, value * repetition))
    value -= frequency * output_count + tl.where(output_count > 0, presence, 0.0)
    value = tl.where((counts & IS_STOP != 0) & (length < tl.load(modes + slot * 2 + 1)), early_stop_logit, value)
    if mode == MASKED:
        word = tl.load(masks + row * MASK_WORDS + column // 32, mask=in_vocab)
        value = tl.where(word >> column % 32 & 1 != 0, value, float("-inf"))
    tl.store(logits, value, mask=in_vocab)


def process_logits_triton(logits: Tensor, table: LogitsTable, metadata: BatchMetadata, tokens: Tensor) -> None:
    num_rows, vocab_size = logits.shape
    node_segments = None if metadata.ragged is None else metadata.ragged.node_segments
    launch(
        _process_logits, (num_rows, ceil_div(vocab_size, _BLOCK)), logits, *table,
        metadata.slots, metadata.cu_seqlens_q, metadata.seq_lens, metadata.cu_nodes, node_segments, metadata.ancestors,
        tokens, max_nodes(metadata, num_rows), _EARLY_STOP_LOGIT,
        VOCAB_SIZE=vocab_size, MASK_WORDS=table.masks.shape[1], BLOCK=_BLOCK,
        IS_STOP=IS_STOP, OUTPUT_COUNT_UNIT=OUTPUT_COUNT_UNIT, UNPROCESSED=UNPROCESSED, MASKED=MASKED,
    )  # fmt: skip


process_logits = twins(process_logits_torch, process_logits_triton)
