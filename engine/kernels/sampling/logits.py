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
    """Process `logits` in place. It is [segments * nodes, vocab_size]; a segment's nodes are its root and drafts."""
    num_nodes = len(logits) // len(metadata.slots)
    vocab_size = logits.shape[1]
    segments = (table.modes[metadata.slots, 0] != UNPROCESSED).nonzero()[:, 0]
    slots = metadata.slots[segments]
    node = torch.arange(num_nodes, device=logits.device)
    if metadata.ancestors is None:
        is_ancestor = (node[:, None] >= node).expand(len(segments), -1, -1)
    else:
        is_ancestor = (metadata.ancestors.view(-1, num_nodes, 1)[segments] >> node & 1).bool()
    # on_path[segment, i, j]: node j is a draft, and is node i or one of its ancestors
    on_path = is_ancestor & (node > 0)
    node_rows = metadata.cu_seqlens_q[1 + segments, None] - num_nodes + node
    node_tokens = tokens[node_rows].long()[:, None].expand(-1, num_nodes, -1)
    token_counts = table.token_counts[slots, None].repeat(1, num_nodes, 1)
    token_counts.scatter_add_(2, node_tokens, on_path.int() * OUTPUT_COUNT_UNIT)

    frequency, presence, repetition = table.penalties[slots].T[:, :, None, None]
    mode, min_length = table.modes[slots].T[:, :, None, None]
    output_counts = token_counts // OUTPUT_COUNT_UNIT
    by_segment = logits.view(-1, num_nodes, vocab_size)
    processed = by_segment[segments] + table.biases[slots, None]
    is_unseen = token_counts & ~IS_STOP == 0
    processed = processed.where(is_unseen, torch.where(processed > 0, processed / repetition, processed * repetition))
    processed -= frequency * output_counts + presence * (output_counts > 0)
    lengths = metadata.seq_lens[segments, None, None] - num_nodes + 1 + on_path.sum(2, keepdim=True)
    processed.masked_fill_((token_counts & IS_STOP != 0) & (lengths < min_length), _EARLY_STOP_LOGIT)
    mask_words = table.masks[: len(logits)].view(len(metadata.slots), num_nodes, -1, 1)[segments]
    bit = torch.arange(32, dtype=torch.int32, device=logits.device)
    allowed = (mask_words >> bit & 1).flatten(2)[:, :, :vocab_size]
    by_segment[segments] = processed.masked_fill_((allowed == 0) & (mode == MASKED), -math.inf)


@triton.jit(do_not_specialize=["num_nodes"], do_not_specialize_on_alignment=["slots"])
def _process_logits(
    logits: Value, modes: Value, penalties: Value, token_counts: Value, biases: Value, masks: Value,
    slots: Value, seq_lens: Value, ancestors: Value, tokens: Value, num_nodes: Value, early_stop_logit: Value,
    VOCAB_SIZE: tl.constexpr, MASK_WORDS: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
    IS_STOP: tl.constexpr, OUTPUT_COUNT_UNIT: tl.constexpr, UNPROCESSED: tl.constexpr, MASKED: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each block of each row."""
    follow(PDL)
    row = tl.program_id(0)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    segment = row // num_nodes
    in_vocab = column < VOCAB_SIZE
    slot = tl.load(slots + segment).to(tl.int64)
    mode = tl.load(modes + slot * 2)
    if mode == UNPROCESSED:
        return
    counts = tl.load(token_counts + slot * VOCAB_SIZE + column, mask=in_vocab)
    length = tl.load(seq_lens + segment) - num_nodes + 1
    for node in range(1, row % num_nodes + 1):  # count the drafts on this row's path as output
        on_path = 1
        if ancestors is not None:
            on_path = (tl.load(ancestors + row) >> node & 1).to(tl.int32)
        counts += tl.where(column == tl.load(tokens + segment * num_nodes + node), on_path * OUTPUT_COUNT_UNIT, 0)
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
    num_nodes = num_rows // len(metadata.slots)
    launch(
        _process_logits, (num_rows, ceil_div(vocab_size, _BLOCK)), logits, *table,
        metadata.slots, metadata.seq_lens, metadata.ancestors, tokens, num_nodes, _EARLY_STOP_LOGIT,
        VOCAB_SIZE=vocab_size, MASK_WORDS=table.masks.shape[1], BLOCK=_BLOCK,
        IS_STOP=IS_STOP, OUTPUT_COUNT_UNIT=OUTPUT_COUNT_UNIT, UNPROCESSED=UNPROCESSED, MASKED=MASKED,
    )  # fmt: skip


process_logits = twins(process_logits_torch, process_logits_triton)
