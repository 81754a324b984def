"""The indexer of sparse attention: it scores a row's earlier tokens against a small key each, and selects the best.

The kernels loop over the tokens that a row has, and not over the longest context, so a graph's cost follows the text.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from engine.integers import ceil_div, next_power_of_2
from engine.kernels.backend import Value, follow, launch, processor_count, tl, triton, twins
from engine.kernels.e4m3 import has_fp8_arithmetic
from engine.kernels.latent.store import plane_entries
from engine.kernels.latent.tiles import load_tile
from engine.metadata import BatchMetadata

MAX_SCORE_BYTES = 1 << 29
"""Rows are scored in batches, so that their scores for the longest context take no more than this."""

_MAX_SELECTION_SPLITS = 32
_UNSEEN = tl.constexpr(-0x7F800001)  # minus infinity, in `_load_ordered`'s integers


class Selection(NamedTuple):
    kv_indices: Tensor  # [rows, top_k] int32, as in `slot_mapping`: each row's first `count`, in the order of the text
    counts: Tensor  # [rows] int32


def read_entries(plane: Tensor, kv_indices: Tensor) -> Tensor:
    """[len(kv_indices), width] in float32."""
    return plane_entries(plane).index_select(0, kv_indices).view(plane.dtype).float()


def select_tokens_torch(
    queries: Tensor, head_weights: Tensor, metadata: BatchMetadata, plane: Tensor, top_k: int
) -> Selection:
    """The `top_k` tokens with the best scores among those that each row sees. Of equal scores, the earliest wins.

    A score is the sum over heads of `head_weight * relu(query . key)`. `queries` is contiguous [rows, heads, width],
    `head_weights` is [rows, heads] and may be a column slice, and `plane` is [pages, page_size, width].
    """
    page_size = metadata.page_tables.page_size
    selection = Selection(metadata.slots.new_zeros(len(queries), top_k), metadata.slots.new_zeros(len(queries)))
    starts = metadata.cu_seqlens_q.tolist()
    for segment, seq_len in enumerate(metadata.seq_lens.tolist()):
        entry = torch.arange(seq_len, device=queries.device)
        pages = metadata.page_tables.page_ids[metadata.slots[segment], entry // page_size]
        kv_indices = pages * page_size + entry % page_size
        keys = read_entries(plane, kv_indices)
        for row in range(starts[segment], starts[segment + 1]):
            visible = entry[: seq_len - (starts[segment + 1] - row) + 1]
            if metadata.ancestors is not None and metadata.span_starts is not None:
                node = visible - metadata.span_starts[row]
                visible = visible[(node < 0) | (metadata.ancestors[row] >> node.clamp(min=0) & 1).bool()]
            if len(visible) > top_k:
                scores = (keys[visible] @ queries[row].float().T).relu() @ head_weights[row].float()
                visible = visible[scores.argsort(descending=True, stable=True)[:top_k].sort().values]
            selection.kv_indices[row, : len(visible)] = kv_indices[visible]
            selection.counts[row] = len(visible)
    return selection


@triton.jit
def _num_candidates(row: Value, positions: Value, span_starts: Value, ancestors: Value) -> Value:
    """The entries of a row's request, up to its own. A tree's node may be stored later than its position."""
    if ancestors is not None:
        node = tl.arange(0, 64)
        own_node = tl.max(tl.where(tl.load(ancestors + row) >> node & 1 != 0, node, 0))
        count = tl.load(span_starts + row) + own_node + 1
    else:
        count = tl.load(positions + row) + 1
    return count


@triton.jit(
    do_not_specialize=["first_row", "max_pages", "weights_stride"],
    do_not_specialize_on_alignment=["head_weights"],
)
def _score_tokens(
    queries: Value, head_weights: Value, keys: Value, scores: Value,
    token_slots: Value, positions: Value, span_starts: Value, ancestors: Value, page_ids: Value,
    first_row: Value, max_pages: Value, weights_stride: Value,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, PAGE_SIZE: tl.constexpr, NATIVE_FP8: tl.constexpr,
    BLOCK_HEADS: tl.constexpr, BLOCK_WIDTH: tl.constexpr, BLOCK_N: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """The programs of a row take its blocks of keys in turn. A tree's other branches score minus infinity."""
    follow(PDL)
    row = first_row + tl.program_id(0)
    end = _num_candidates(row, positions, span_starts, ancestors)
    page_table = page_ids + tl.load(token_slots + row) * max_pages
    own_scores = scores + tl.program_id(0).to(tl.int64) * max_pages * PAGE_SIZE
    head = tl.arange(0, BLOCK_HEADS)
    DTYPE: tl.constexpr = queries.dtype.element_ty
    query_starts = queries + (row.to(tl.int64) * HEADS + head) * WIDTH
    query = tl.trans(load_tile(query_starts, head < HEADS, WIDTH, BLOCK_WIDTH, DTYPE, NATIVE_FP8))
    weight = tl.load(head_weights + row.to(tl.int64) * weights_stride + head, mask=head < HEADS, other=0.0)
    if ancestors is not None:
        ancestor_bits = tl.load(ancestors + row)
        first_node = tl.load(span_starts + row)
    for block_start in range(tl.program_id(1) * BLOCK_N, end, tl.num_programs(1) * BLOCK_N):
        entry = block_start + tl.arange(0, BLOCK_N)
        in_range = entry < end
        kv_index = tl.load(page_table + entry // PAGE_SIZE, mask=in_range, other=0) * PAGE_SIZE + entry % PAGE_SIZE
        key = load_tile(keys + kv_index.to(tl.int64) * WIDTH, in_range, WIDTH, BLOCK_WIDTH, DTYPE, NATIVE_FP8)
        products = tl.dot(key, query, input_precision="ieee")
        score = tl.sum(tl.maximum(products, 0.0) * weight.to(tl.float32)[None, :], 1)
        if ancestors is not None:
            node = entry - first_node
            score = tl.where((node < 0) | (ancestor_bits >> (node & 63) & 1 != 0), score, float("-inf"))
        tl.store(own_scores + entry, score, mask=in_range)


@triton.jit
def _load_ordered(scores: Value, entry: Value, end: Value) -> Value:
    """Integers in the same order as the float32 scores, and none below `_UNSEEN`."""
    bits = tl.load(scores + entry, mask=entry < end, other=float("-inf")).to(tl.int32, bitcast=True)
    return tl.maximum(bits ^ ((bits >> 31) & 0x7FFFFFFF), _UNSEEN)


@triton.jit
def _own_entries(count: Value, SPLITS: tl.constexpr) -> tuple[Value, Value]:
    """The range of a row's `count` entries that belongs to this program. The grid's second axis is the split."""
    per_split = tl.cdiv(count, SPLITS * 16) * 16
    begin = tl.program_id(1) * per_split
    return begin, tl.minimum(begin + per_split, count)


@triton.jit
def _find_byte(histograms: Value, searches: Value, SPLITS: tl.constexpr) -> tuple[Value, Value, Value, Value]:
    """Take the search for the TOP_K-th best score one byte further, from all splits' histograms of that byte.

    Returns the score's bytes so far, and how many of the scores that start with them are still wanted. Then, of the
    earlier splits' scores, how many are above those, and how many start with them.
    """
    split = tl.arange(0, SPLITS)[:, None]
    bins = tl.arange(0, 256)
    first = tl.program_id(0) * SPLITS
    search = searches + (first + tl.program_id(1)) * 3
    prefix = tl.load(search)
    wanted = tl.load(search + 1)
    earlier_above = tl.load(search + 2)
    by_split = tl.load(histograms + (first + split) * 256 + bins[None, :])
    histogram = tl.sum(by_split, 0)
    earlier = tl.sum(tl.where(split < tl.program_id(1), by_split, 0), 0)
    byte = tl.max(tl.where(tl.cumsum(histogram, 0, reverse=True) >= wanted, bins, 0))
    wanted -= tl.sum(tl.where(bins > byte, histogram, 0))
    earlier_above += tl.sum(tl.where(bins > byte, earlier, 0))
    return prefix + byte, wanted, earlier_above, tl.sum(tl.where(bins == byte, earlier, 0))


@triton.jit(do_not_specialize=["first_row", "max_pages", "shift"])
def _count_bytes(
    scores: Value, last_histograms: Value, last_searches: Value, histograms: Value, searches: Value,
    positions: Value, span_starts: Value, ancestors: Value,
    first_row: Value, max_pages: Value, shift: Value,
    TOP_K: tl.constexpr, PAGE_SIZE: tl.constexpr, SPLITS: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """One pass of a radix select: a split's histogram of the byte at `shift`, over the scores still in question."""
    follow(PDL)
    count = _num_candidates(first_row + tl.program_id(0), positions, span_starts, ancestors)
    if count <= TOP_K:
        return
    lowest = tl.full([], -128, tl.int32)  # the leading bytes so far, followed by the lowest next one
    wanted = tl.full([], TOP_K, tl.int32)
    earlier_above = tl.zeros([], tl.int32)
    if shift < 24:
        prefix, wanted, earlier_above, _ = _find_byte(last_histograms, last_searches, SPLITS)
        lowest = prefix * 256
    own_scores = scores + tl.program_id(0).to(tl.int64) * max_pages * PAGE_SIZE
    begin, end = _own_entries(count, SPLITS)
    histogram = tl.zeros([256], tl.int32)
    for start in range(begin, end, BLOCK):
        entry = start + tl.arange(0, BLOCK)
        leading = _load_ordered(own_scores, entry, end) >> shift
        in_question = (entry < end) & (leading >= lowest) & (leading <= lowest + 255)
        histogram += tl.histogram(tl.where(in_question, leading - lowest, 0), 256)
        histogram -= tl.where(tl.arange(0, 256) == 0, BLOCK - tl.sum(in_question.to(tl.int32)), 0)
    program = tl.program_id(0) * SPLITS + tl.program_id(1)
    tl.store(histograms + program * 256 + tl.arange(0, 256), histogram)
    tl.store(searches + program * 3, lowest)
    tl.store(searches + program * 3 + 1, wanted)
    tl.store(searches + program * 3 + 2, earlier_above)


@triton.jit(do_not_specialize=["first_row", "max_pages"])
def _select_best(
    scores: Value, histograms: Value, searches: Value, kv_indices: Value, counts: Value,
    token_slots: Value, positions: Value, span_starts: Value, ancestors: Value, page_ids: Value,
    first_row: Value, max_pages: Value,
    TOP_K: tl.constexpr, PAGE_SIZE: tl.constexpr, SPLITS: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Keep the entries above the TOP_K-th best score, and the earliest that tie with it."""
    follow(PDL)
    row = first_row + tl.program_id(0)
    count = _num_candidates(row, positions, span_starts, ancestors)
    page_table = page_ids + tl.load(token_slots + row) * max_pages
    threshold = tl.full([], _UNSEEN, tl.int32)
    wanted_ties = tl.zeros([], tl.int32)
    num_above = tl.zeros([], tl.int32)
    num_ties = tl.zeros([], tl.int32)
    is_last = tl.program_id(1) == SPLITS - 1
    if count > TOP_K:
        threshold, wanted_ties, num_above, num_ties = _find_byte(histograms, searches, SPLITS)
        wanted_ties = tl.where(threshold == _UNSEEN, 0, wanted_ties)
        begin, end = _own_entries(count, SPLITS)
    else:  # nothing was counted, so one program takes the whole row
        begin = tl.zeros([], tl.int32)
        end = tl.where(is_last, count, 0)

    own_scores = scores + tl.program_id(0).to(tl.int64) * max_pages * PAGE_SIZE
    for start in range(begin, end, BLOCK):
        entry = start + tl.arange(0, BLOCK)
        kv_index = tl.load(page_table + entry // PAGE_SIZE, mask=entry < end) * PAGE_SIZE + entry % PAGE_SIZE
        ordered = _load_ordered(own_scores, entry, end)
        above = ordered > threshold
        tied = ordered == threshold
        flags = above.to(tl.int32) + (tied.to(tl.int32) << 16)  # one scan counts both
        so_far = tl.cumsum(flags, 0)
        ties_so_far = num_ties + (so_far >> 16)
        place = num_above + (so_far & 0xFFFF) + tl.minimum(ties_so_far, wanted_ties) - 1
        kept = above | (tied & (ties_so_far <= wanted_ties))
        tl.store(kv_indices + row.to(tl.int64) * TOP_K + place, kv_index, mask=kept)
        in_block = tl.sum(flags)
        num_above += in_block & 0xFFFF
        num_ties += in_block >> 16
    tl.store(counts + row, num_above + tl.minimum(num_ties, wanted_ties), mask=is_last)


def selection_tiling(rows: int, top_k: int) -> tuple[int, int, int]:
    """The programs that share a row's scores, the scores that each takes at once, and its warps."""
    wanted = min(2 * processor_count() // rows, _MAX_SELECTION_SPLITS, top_k // 8)
    return max(next_power_of_2(wanted + 1) // 2, 1), min(next_power_of_2(top_k), 1024), 8


def select_tokens_triton(
    queries: Tensor, head_weights: Tensor, metadata: BatchMetadata, plane: Tensor, top_k: int
) -> Selection:
    rows, heads, width = queries.shape
    page_ids = metadata.page_tables.page_ids
    page_size = metadata.page_tables.page_size
    max_pages = page_ids.shape[1]
    batch_rows = min(rows, max(MAX_SCORE_BYTES // (max_pages * page_size * torch.float32.itemsize), 1))
    scores = queries.new_empty(batch_rows, max_pages * page_size, dtype=torch.float32)
    selection = Selection(metadata.slots.new_empty(rows, top_k), metadata.slots.new_empty(rows))
    places = (metadata.token_slots, metadata.positions, metadata.span_starts, metadata.ancestors, page_ids)
    block_n = 128 if queries.itemsize == 2 else 16
    for first_row in range(0, rows, batch_rows):
        num_rows = min(batch_rows, rows - first_row)
        splits = min(ceil_div(2 * processor_count(), num_rows), ceil_div(max_pages * page_size, block_n))
        launch(
            _score_tokens, (num_rows, splits), queries, head_weights, plane_entries(plane), scores, *places,
            first_row, max_pages, head_weights.stride(0),
            HEADS=heads, WIDTH=width, PAGE_SIZE=page_size, NATIVE_FP8=has_fp8_arithmetic(),
            BLOCK_HEADS=max(next_power_of_2(heads), 16), BLOCK_WIDTH=max(next_power_of_2(width), 16), BLOCK_N=block_n,
            num_warps=8, num_stages=2,
        )  # fmt: skip
        splits, block, warps = selection_tiling(num_rows, top_k)
        options = {"TOP_K": top_k, "PAGE_SIZE": page_size, "SPLITS": splits, "BLOCK": block, "num_warps": warps}
        # Each pass reads what the one before wrote, so two sets of histograms and searches take turns.
        last, own = ([metadata.slots.new_empty(num_rows, splits, size) for size in (256, 3)] for _ in range(2))
        for shift in (24, 16, 8, 0):
            launch(
                _count_bytes, (num_rows, splits), scores, *last, *own, metadata.positions, metadata.span_starts,
                metadata.ancestors, first_row, max_pages, shift, **options,
            )  # fmt: skip
            last, own = own, last
        launch(
            _select_best, (num_rows, splits), scores, *last, *selection, *places,
            first_row, max_pages, **options,
        )  # fmt: skip
    return selection


select_tokens = twins(select_tokens_torch, select_tokens_triton)
