"""Attention over a list of work items, for steps whose segments differ in length or share a prefix.

A shared prefix is read once for all the rows that share it (cascade attention). `attention_torch` is the twin.
"""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from engine.integers import ceil_div
from engine.kernels.attention.rope import KVCache
from engine.kernels.attention.tile import AttentionParams, attend_tile, cache_constants
from engine.kernels.attention.work import (
    BEGIN,
    CONTEXT_LEN,
    COUNTS_SINK,
    END,
    FIRST_PART,
    FIRST_ROW,
    IS_SHARED,
    ITEM_SIZE,
    MERGE_SIZE,
    NUM_PARTS,
    NUM_ROWS,
    PART,
    PART_STRIDE,
    ROW,
    SLOT,
    TILE_START,
    WorkShape,
    plan_work,
)
from engine.kernels.backend import Value, follow, is_hopper, launch, processor_count, tl, triton
from engine.metadata import BatchMetadata

_NARROW_ROWS = tl.constexpr(16)
"""An item with so few queries gets a tile of this size."""
_PROGRAMS_PER_PROCESSOR = 8
_MERGE_WARPS = 4


class PlannedTiling(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int
    pages_ahead: bool = False
    items_per_processor: int = 2
    min_item_keys: int = 256
    merge_heads: int = 4
    merge_parts: int = 16


@functools.cache
def planned_tiling(has_prefill: bool, head_dim: int, itemsize: int, fp8: bool) -> PlannedTiling:
    """`itemsize` is that of the queries."""
    if is_hopper() and head_dim * itemsize <= 256:
        tiling = PlannedTiling(64, 128 if fp8 else 64, 4, 3, pages_ahead=True)
        # A chunk's tiles are long and alike, so large items would leave much of their last wave empty.
        return tiling._replace(items_per_processor=4) if has_prefill else tiling._replace(min_item_keys=64)
    if is_hopper() and itemsize == 2 and head_dim <= 256:
        return PlannedTiling(128, 64, 8, 3, items_per_processor=1, merge_heads=2)
    return PlannedTiling(32, 32, 4, 2, merge_heads=2)


@triton.jit(do_not_specialize=["max_pages", "span"])
def _attend_items(
    queries: Value, keys: Value, values: Value, kv_scales: Value, sinks: Value, out: Value, parts: Value,
    log_sums: Value, counts: Value, items: Value, sharing_rows: Value, page_ids: Value, span_starts: Value,
    ancestors: Value, max_pages: Value, span: Value, scale: Value,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, HEAD_DIM: tl.constexpr, PAGE_SIZE: tl.constexpr,
    HAS_SPAN: tl.constexpr, NATIVE_FP8: tl.constexpr, PAGES_AHEAD: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each item and KV head. If there are more of those than programs, each takes several."""
    follow(PDL)
    for index in range(tl.program_id(0), tl.load(counts) * KV_HEADS, tl.num_programs(0)):
        kv_head = index % KV_HEADS
        item = items + index // KV_HEADS * ITEM_SIZE
        page_table = page_ids + tl.load(item + SLOT) * max_pages
        is_shared = tl.load(item + IS_SHARED) != 0
        first_row = tl.load(item + FIRST_ROW)
        num_rows = tl.load(item + NUM_ROWS)
        tile_start = tl.load(item + TILE_START)
        begin = tl.load(item + BEGIN)
        end = tl.load(item + END)
        context_len = tl.load(item + CONTEXT_LEN)
        counts_sink = tl.load(item + COUNTS_SINK) != 0
        first_part = tl.load(item + FIRST_PART)
        is_narrow = num_rows * GROUP - tile_start <= _NARROW_ROWS
        for NARROW in tl.static_range(2):
            if is_narrow == NARROW:
                _attend_item(
                    queries, keys, values, kv_scales, sinks, out, parts, log_sums, sharing_rows, page_table,
                    span_starts, ancestors, kv_head, is_shared, first_row, num_rows, tile_start, begin, end,
                    context_len, counts_sink, first_part, span, scale, KV_HEADS, GROUP, HEAD_DIM, PAGE_SIZE, HAS_SPAN,
                    NATIVE_FP8, PAGES_AHEAD, _NARROW_ROWS if NARROW else BLOCK_M, BLOCK_N, BLOCK_D,
                )  # fmt: skip


@triton.jit
def _attend_item(
    queries: Value, keys: Value, values: Value, kv_scales: Value, sinks: Value, out: Value, parts: Value,
    log_sums: Value, sharing_rows: Value, page_table: Value, span_starts: Value, ancestors: Value, kv_head: Value,
    is_shared: Value, first_row: Value, num_rows: Value, tile_start: Value, begin: Value, end: Value,
    context_len: Value, counts_sink: Value, first_part: Value, span: Value, scale: Value,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, HEAD_DIM: tl.constexpr, PAGE_SIZE: tl.constexpr,
    HAS_SPAN: tl.constexpr, NATIVE_FP8: tl.constexpr, PAGES_AHEAD: tl.constexpr, BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr,
) -> None:  # fmt: skip
    packed = tile_start + tl.arange(0, BLOCK_M)
    offset = tl.minimum(packed // GROUP, num_rows - 1)
    row = first_row + offset
    if is_shared:
        row = tl.load(sharing_rows + row)
    query_index = (row.to(tl.int64) * KV_HEADS + kv_head) * GROUP + packed % GROUP
    unmasked_end = context_len + tile_start // GROUP
    span_start = None
    ancestor_bits = None
    if HAS_SPAN:
        span_start = tl.full([BLOCK_M], context_len + num_rows - span, tl.int32)
        unmasked_end = tl.minimum(unmasked_end, context_len + num_rows - span)
        if span_starts is not None:
            span_start = tl.load(span_starts + row)
        if ancestors is not None:
            ancestor_bits = tl.load(ancestors + row)
    attended, log_sum = attend_tile(
        queries, keys, values, kv_scales, sinks, page_table, kv_head, query_index, context_len + offset, span_start,
        ancestor_bits, begin, end, unmasked_end, counts_sink, None, None, span, scale,
        KV_HEADS, GROUP, HEAD_DIM, PAGE_SIZE, NATIVE_FP8, False, PAGES_AHEAD, BLOCK_N, BLOCK_D,
    )  # fmt: skip
    live = packed < num_rows * GROUP
    dims = tl.arange(0, BLOCK_D)[None, :]
    if first_part < 0:
        tl.store(out + query_index[:, None] * HEAD_DIM + dims, attended, mask=live[:, None] & (dims < HEAD_DIM))
    else:
        part = (first_part + packed).to(tl.int64) * KV_HEADS + kv_head
        tl.store(log_sums + part, log_sum, mask=live)
        tl.store(parts + part[:, None] * HEAD_DIM + dims, attended, mask=live[:, None] & (dims < HEAD_DIM))


@triton.jit
def _merge_items(
    parts: Value, log_sums: Value, out: Value, counts: Value, merges: Value,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_H: tl.constexpr, BLOCK_P: tl.constexpr,
    BLOCK_D: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Average each query's parts, each weighted by its share of the softmax. A program has some heads of some rows."""
    follow(PDL)
    head = tl.minimum(tl.program_id(0) * BLOCK_H + tl.arange(0, BLOCK_H), KV_HEADS * GROUP - 1)
    dims = tl.arange(0, BLOCK_D)
    for index in range(tl.program_id(1), tl.load(counts + 1), tl.num_programs(1)):
        merge = merges + index * MERGE_SIZE
        row = tl.load(merge + ROW)
        own_part = tl.load(merge + PART)
        own_stride = tl.load(merge + PART_STRIDE)
        own_parts = tl.load(merge + NUM_PARTS)
        shared_part = tl.load(merge + 3 + PART)
        shared_stride = tl.load(merge + 3 + PART_STRIDE)
        num_parts = own_parts + tl.load(merge + 3 + NUM_PARTS)
        max_log_sum = tl.full([BLOCK_H], -1e30, tl.float32)
        weight_sum = tl.zeros([BLOCK_H], tl.float32)
        total = tl.zeros([BLOCK_H, BLOCK_D], tl.float32)
        for start in range(0, num_parts, BLOCK_P):
            each = start + tl.arange(0, BLOCK_P)
            live = (each < num_parts)[None, :]
            of_prefix = shared_part + (each - own_parts) * shared_stride
            first = tl.where(each < own_parts, own_part + each * own_stride, of_prefix)
            # [BLOCK_H, BLOCK_P]
            part = (first[None, :] + (head % GROUP)[:, None]).to(tl.int64) * KV_HEADS + (head // GROUP)[:, None]
            log_sum = tl.load(log_sums + part, live, float("-inf"))
            is_stored = live[:, :, None] & (dims < HEAD_DIM)[None, None, :]
            attended = tl.load(parts + part[:, :, None] * HEAD_DIM + dims[None, None, :], is_stored, 0.0)
            new_max = tl.maximum(max_log_sum, tl.max(log_sum, 1))
            decay = tl.exp2(max_log_sum - new_max)
            weights = tl.exp2(log_sum - new_max[:, None])
            weight_sum = weight_sum * decay + tl.sum(weights, 1)
            total = total * decay[:, None] + tl.sum(attended * weights[:, :, None], 1)
            max_log_sum = new_max
        query_index = row.to(tl.int64) * KV_HEADS * GROUP + head
        targets = out + query_index[:, None] * HEAD_DIM + dims[None, :]
        tl.store(targets, total / weight_sum[:, None], mask=(dims < HEAD_DIM)[None, :])


def attend_planned(
    tiling: PlannedTiling,
    out: Tensor,
    queries: Tensor,
    metadata: BatchMetadata,
    kv: KVCache,
    params: AttentionParams,
    max_query_len: int,
) -> None:
    """Write to `out` the rows of the segments of up to `max_query_len` rows. There must be no window."""
    constants = cache_constants(queries, kv)
    kv_heads, head_dim = kv.keys.shape[2:]
    group = constants["GROUP"]
    wanted_items = max(tiling.items_per_processor * processor_count() // kv_heads, 1)
    min_blocks = ceil_div(tiling.min_item_keys, tiling.keys)
    shape = WorkShape(group, tiling.rows, tiling.keys, wanted_items, min_blocks, max_query_len)
    if shape not in metadata.scratch:
        metadata.scratch[shape] = plan_work(metadata, shape)
    work = metadata.scratch[shape]

    page_ids = metadata.page_tables.page_ids
    parts = queries.new_empty(work.max_parts, kv_heads, head_dim, dtype=torch.float32)
    log_sums = queries.new_empty(work.max_parts, kv_heads, dtype=torch.float32)
    programs = min(len(work.items) * kv_heads, _PROGRAMS_PER_PROCESSOR * processor_count())
    launch(
        _attend_items, (programs,), queries, *kv.planes(), kv.scales, params.sinks, out, parts, log_sums, work.counts,
        work.items, work.sharing_rows, page_ids, metadata.span_starts, metadata.ancestors, page_ids.shape[1],
        metadata.span, params.log2_scale(head_dim),
        HAS_SPAN=metadata.span > 0, PAGES_AHEAD=tiling.pages_ahead, BLOCK_M=tiling.rows, BLOCK_N=tiling.keys,
        num_warps=tiling.warps, num_stages=tiling.stages, **constants,
    )  # fmt: skip
    head_blocks = ceil_div(kv_heads * group, tiling.merge_heads)
    max_programs = 32 // _MERGE_WARPS * processor_count()
    launch(
        _merge_items, (head_blocks, min(len(work.merges), ceil_div(max_programs, head_blocks))), parts, log_sums, out,
        work.counts, work.merges, KV_HEADS=kv_heads, GROUP=group, HEAD_DIM=head_dim, BLOCK_H=tiling.merge_heads,
        BLOCK_P=tiling.merge_parts, BLOCK_D=constants["BLOCK_D"], num_warps=_MERGE_WARPS, num_stages=1,
    )  # fmt: skip
