"""Attention over the paged KV cache, for prefill, decode and verify alike.

A tile packs one segment's rows together with the query heads that share a KV head, so a verify step reads the cache
once, as a decode step does. When there are too few tiles to fill the GPU, each tile's keys are split over several
programs, and a second kernel merges their results.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from engine.integers import ceil_div, next_power_of_2
from engine.kernels.attention.fp8 import expand_codes, load_value_pairs
from engine.kernels.attention.rope import KVCache
from engine.kernels.backend import Value, follow, launch, tl, triton, twins
from engine.kernels.e4m3 import has_fp8_arithmetic
from engine.kernels.tilings import AttentionTiling, attention_tiling
from engine.metadata import BatchMetadata

_NO_WINDOW = 1 << 30


class AttentionParams(NamedTuple):
    window: int = 0  # each row sees only so many keys, its own included; 0 for all
    softmax_scale: float | None = None  # None is 1 / sqrt(head_dim)
    sinks: Tensor | None = None  # [heads] float32: one more logit in each head's softmax, whose value is zero


AttentionBackend = Callable[[Tensor, BatchMetadata, KVCache, AttentionParams], Tensor]


class _PaddedBatch(NamedTuple):
    """Segments of similar size, padded to one shape. Padding repeats a row or a key of the same segment."""

    rows: Tensor  # [segments, query_len]
    kv_indices: Tensor  # [segments * keys]: each key's place in the cache, as in `slot_mapping`
    mask: Tensor  # [segments, 1, query_len * group, keys], to add to the scores


def _pad_segments(metadata: BatchMetadata, window: int, group: int, dtype: torch.dtype) -> list[_PaddedBatch]:
    query_lens = metadata.cu_seqlens_q.diff()
    page_size = metadata.page_tables.page_size
    device = metadata.slots.device
    by_size = defaultdict(list)
    for segment, (query_len, seq_len) in enumerate(zip(query_lens.tolist(), metadata.seq_lens.tolist(), strict=True)):
        if query_len:
            by_size[query_len.bit_length(), max(seq_len, 128).bit_length()].append(segment)

    batches = []
    for segments in by_size.values():
        own_query_lens = query_lens[segments, None]
        seq_lens = metadata.seq_lens[segments, None]
        row_offsets = torch.arange(int(own_query_lens.max()), device=device).minimum(own_query_lens - 1)
        rows = metadata.cu_seqlens_q[segments, None] + row_offsets
        key_positions = torch.arange(int(seq_lens.max()), device=device)
        clamped = key_positions.minimum(seq_lens - 1)
        if metadata.page_tables.frees_passed_pages:
            clamped = clamped.maximum(seq_lens - own_query_lens + 1 - window)
        pages = metadata.page_tables.page_ids[metadata.slots[segments, None], clamped // page_size]
        kv_indices = pages * page_size + clamped % page_size

        distance = metadata.positions[rows].repeat_interleave(group, dim=1)[:, None, :, None] - key_positions
        masked = (distance < 0) | (distance >= window) if window else distance < 0
        if metadata.span:
            node = (key_positions - (seq_lens - metadata.span))[:, None, None]
            visible = node < metadata.span
            if metadata.ancestors is not None:
                ancestors = metadata.ancestors[rows].repeat_interleave(group, dim=1)[:, None, :, None]
                visible = visible & (ancestors >> node.clamp(0, 63) & 1).bool()
            masked = masked.where(node < 0, ~visible)
        mask = torch.zeros_like(masked, dtype=dtype).masked_fill_(masked, -math.inf)
        batches.append(_PaddedBatch(rows, kv_indices.flatten(), mask))
    return batches


def attention_torch(queries: Tensor, metadata: BatchMetadata, kv: KVCache, params: AttentionParams) -> Tensor:
    """Each row attends to its request's keys up to its own position, or to the last `window` of them."""
    kv_heads, head_dim = kv.keys.shape[2:]
    group = queries.shape[1] // (kv_heads * head_dim)
    if (params.window, group) not in metadata.scratch:
        metadata.scratch[params.window, group] = _pad_segments(metadata, params.window, group, queries.dtype)
    batches = metadata.scratch[params.window, group]

    def gather(batch: _PaddedBatch, plane: int) -> Tensor:
        """[segments, kv_heads, keys, head_dim] of the keys (plane 0) or the values (plane 1)."""
        gathered = kv.planes()[plane].view(-1, kv_heads, head_dim).index_select(0, batch.kv_indices)
        if kv.scales is not None:
            gathered = (gathered.view(torch.float8_e4m3fn).float() * kv.scales[plane, :, None]).to(queries.dtype)
        return gathered.view(len(batch.rows), -1, kv_heads, head_dim).transpose(1, 2)

    def attend(batch: _PaddedBatch, own_queries: Tensor) -> Tensor:
        segments, query_len = batch.rows.shape
        by_head = own_queries.view(segments, query_len, kv_heads, -1).transpose(1, 2)
        packed = by_head.reshape(segments, kv_heads, -1, head_dim)
        keys = gather(batch, 0)
        values = gather(batch, 1)
        mask = batch.mask
        if params.sinks is not None:  # a key and a value of zeros, so that the mask gives its whole logit
            keys = pad(keys, (0, 0, 0, 1))
            values = pad(values, (0, 0, 0, 1))
            sinks = params.sinks.to(mask.dtype).view(kv_heads, group).repeat(segments, 1, query_len)
            mask = torch.cat([mask.expand(-1, kv_heads, -1, -1), sinks[..., None]], dim=-1)
        attended = scaled_dot_product_attention(packed, keys, values, mask, scale=params.softmax_scale)
        return attended.view(segments, kv_heads, query_len, group, head_dim).transpose(1, 2).reshape(own_queries.shape)

    if metadata.query_len and len(batches) == 1:
        return attend(batches[0], queries)
    out = torch.empty_like(queries)
    for batch in batches:
        out[batch.rows] = attend(batch, queries[batch.rows])
    return out


@triton.jit(
    do_not_specialize=["segments", "tiles_per_segment", "max_pages", "window", "span"],
    do_not_specialize_on_alignment=["slots", "cu_seqlens_q"],
)
def _attention(
    queries: Value, keys: Value, values: Value, kv_scales: Value, sinks: Value, out: Value, log_sums: Value,
    slots: Value, cu_seqlens_q: Value, seq_lens: Value, page_ids: Value, positions: Value, ancestors: Value,
    segments: Value, tiles_per_segment: Value, max_pages: Value, window: Value, span: Value, scale: Value,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, HEAD_DIM: tl.constexpr, PAGE_SIZE: tl.constexpr,
    BLOCK_SEGMENTS: tl.constexpr, HAS_SPAN: tl.constexpr, NATIVE_FP8: tl.constexpr, FREES_PAGES: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each tile, KV head and split. BLOCK_SEGMENTS is 0 if all segments have one length."""
    follow(PDL)
    kv_head = tl.program_id(0) % KV_HEADS
    tile = tl.program_id(0) // KV_HEADS
    split = tl.program_id(1)
    splits = tl.num_programs(1)
    if BLOCK_SEGMENTS > 0:
        # Segment s owns the tiles from cu_seqlens_q[s] * GROUP // BLOCK_M + s, which leaves each segment enough.
        each = tl.arange(0, BLOCK_SEGMENTS)
        first_tiles = tl.load(cu_seqlens_q + each, mask=each < segments, other=0) * GROUP // BLOCK_M + each
        segment = tl.sum(((first_tiles <= tile) & (each < segments)).to(tl.int32)) - 1
        first_row = tl.load(cu_seqlens_q + segment)
        tile -= first_row * GROUP // BLOCK_M + segment
    else:
        segment = tile // tiles_per_segment
        first_row = tl.load(cu_seqlens_q + segment)
        tile = tile % tiles_per_segment
    query_len = tl.load(cu_seqlens_q + segment + 1) - first_row
    context_len = tl.load(seq_lens + segment) - query_len
    page_table = page_ids + tl.load(slots + segment) * max_pages
    if tile * BLOCK_M >= query_len * GROUP:
        return

    packed = tile * BLOCK_M + tl.arange(0, BLOCK_M)
    row = tl.minimum(packed // GROUP, query_len - 1)
    dims = tl.arange(0, BLOCK_D)
    in_head = (dims < HEAD_DIM)[None, :]
    # [BLOCK_M]: an index into rows * heads.
    query_index = (first_row + row).to(tl.int64) * KV_HEADS * GROUP + kv_head * GROUP + packed % GROUP
    query = tl.load(queries + query_index[:, None] * HEAD_DIM + dims[None, :], mask=in_head, other=0.0)
    if kv_scales is not None:
        scale *= tl.load(kv_scales + kv_head)
        if query.dtype == tl.bfloat16:
            query = tl.clamp(query.to(tl.float32), -65504.0, 65504.0).to(tl.float16)
    # All rows of the tile see the keys before `unmasked_end`, so most blocks of keys need no mask.
    if HAS_SPAN:
        position = tl.load(positions + first_row + row)
        end = context_len + query_len
        unmasked_end = end - span
        if ancestors is not None:
            ancestor_bits = tl.load(ancestors + first_row + row)
    else:
        position = context_len + row
        end = context_len + tl.minimum((tile * BLOCK_M + BLOCK_M - 1) // GROUP + 1, query_len)
        unmasked_end = context_len + tile * BLOCK_M // GROUP
    begin = tl.maximum(unmasked_end + 1 - window, 0) // BLOCK_N * BLOCK_N
    last_position = end - 1
    keys_per_split = tl.cdiv(tl.cdiv(end - begin, splits), BLOCK_N) * BLOCK_N
    begin += split * keys_per_split
    end = tl.minimum(end, begin + keys_per_split)

    # An online softmax, in powers of two. With paired values, `total` holds only the even dimensions.
    PAIRED_VALUES: tl.constexpr = kv_scales is not None and BLOCK_M < 64
    max_score = tl.full([BLOCK_M], -1e30, tl.float32)
    exp_sum = tl.zeros([BLOCK_M], tl.float32)
    if sinks is not None:  # the first split alone counts the sink, as if it had seen that logit already
        sink = tl.load(sinks + kv_head * GROUP + packed % GROUP) * 1.4426950408889634  # log2(e)
        max_score = tl.where(split == 0, sink, max_score)
        exp_sum += (split == 0).to(tl.float32)
    total = tl.zeros([BLOCK_M, BLOCK_D // 2 if PAIRED_VALUES else BLOCK_D], tl.float32)
    odd_total = tl.zeros_like(total)
    for block_start in range(begin, end, BLOCK_N):
        key_position = block_start + tl.arange(0, BLOCK_N)
        in_range = key_position < end
        if FREES_PAGES:  # a masked key's weight is 0, but 0 times another request's NaN would not be
            in_range &= key_position > unmasked_end - window
        page = tl.load(page_table + key_position // PAGE_SIZE, mask=in_range, other=0)
        kv_index = page.to(tl.int64) * PAGE_SIZE + key_position % PAGE_SIZE
        head_starts = (kv_index * KV_HEADS + kv_head)[:, None] * HEAD_DIM
        offsets = head_starts + dims[None, :]
        key = tl.load(keys + offsets, mask=in_range[:, None] & in_head, other=0.0)
        if PAIRED_VALUES:
            value, odd_value = load_value_pairs(
                values + head_starts, in_range, HEAD_DIM, BLOCK_D, query.dtype, NATIVE_FP8
            )
        else:
            value = tl.load(values + offsets, mask=in_range[:, None] & in_head, other=0.0)
            if kv_scales is not None:
                value = expand_codes(value, query.dtype, NATIVE_FP8)
        key = tl.trans(key)
        if kv_scales is not None:
            key = expand_codes(key, query.dtype, NATIVE_FP8)
        scores = tl.dot(query, key, input_precision="ieee") * scale
        if (block_start + BLOCK_N > unmasked_end) | (last_position - block_start >= window):
            distance = position[:, None] - key_position[None, :]
            if HAS_SPAN:
                node = (key_position - unmasked_end)[None, :]
                in_span = node < span
                if ancestors is not None:
                    in_span = in_span & (ancestor_bits[:, None] >> (node & 63) & 1 != 0)
                visible = tl.where(node < 0, distance < window, in_span)
            else:
                visible = (distance >= 0) & (distance < window)
            scores = tl.where(visible, scores, float("-inf"))
        new_max = tl.maximum(max_score, tl.max(scores, 1))
        decay = tl.exp2(max_score - new_max)
        weights = tl.exp2(scores - new_max[:, None])
        exp_sum = exp_sum * decay + tl.sum(weights, 1)
        total = tl.dot(weights.to(value.dtype), value, total * decay[:, None], input_precision="ieee")
        if PAIRED_VALUES:
            odd_total = tl.dot(weights.to(value.dtype), odd_value, odd_total * decay[:, None], input_precision="ieee")
        max_score = new_max

    if PAIRED_VALUES:
        total = tl.interleave(total, odd_total)
    if kv_scales is not None:
        total *= tl.load(kv_scales + KV_HEADS + kv_head)
    live = packed < query_len * GROUP
    exp_sum = tl.maximum(exp_sum, 1e-30)
    out_index = query_index
    if log_sums is not None:
        out_index = query_index * splits + split
        tl.store(log_sums + out_index, max_score + tl.log2(exp_sum), mask=live)
    targets = out + out_index[:, None] * HEAD_DIM + dims[None, :]
    tl.store(targets, total / exp_sum[:, None], mask=live[:, None] & in_head)


@triton.jit(do_not_specialize=["num_queries"])
def _merge_splits(
    parts: Value, log_sums: Value, out: Value, num_queries: Value,
    SPLITS: tl.constexpr, HEAD_DIM: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_D: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Average each query's parts, each weighted by its split's share of the softmax."""
    follow(PDL)
    query = tl.minimum(tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M), num_queries - 1)[:, None]
    dims = tl.arange(0, BLOCK_D)[None, :]
    index = query * SPLITS + tl.arange(0, SPLITS)[None, :]
    log_sum = tl.load(log_sums + index)
    part = tl.load(parts + index[:, :, None] * HEAD_DIM + dims[None, :, :], mask=(dims < HEAD_DIM)[None, :, :])
    weight = tl.exp2(log_sum - tl.max(log_sum, 1)[:, None])
    targets = out + query * HEAD_DIM + dims
    tl.store(targets, tl.sum(part * weight[:, :, None], 1) / tl.sum(weight, 1)[:, None], mask=dims < HEAD_DIM)


def attention_triton(queries: Tensor, metadata: BatchMetadata, kv: KVCache, params: AttentionParams) -> Tensor:
    kv_heads, head_dim = kv.keys.shape[2:]
    group = queries.shape[1] // (kv_heads * head_dim)
    kv_streams = len(metadata.slots) * kv_heads
    fp8 = kv.scales is not None
    tiling = attention_tiling(kv_streams, metadata.query_len * group, head_dim, queries.element_size(), fp8)
    return attention_tiled(tiling, queries, metadata, kv, params)


def attention_tiled(
    tiling: AttentionTiling, queries: Tensor, metadata: BatchMetadata, kv: KVCache, params: AttentionParams
) -> Tensor:
    kv_heads, head_dim = kv.keys.shape[2:]
    group = queries.shape[1] // (kv_heads * head_dim)
    segments = len(metadata.slots)
    page_ids = metadata.page_tables.page_ids
    num_queries = len(queries) * kv_heads * group
    block_d = max(next_power_of_2(head_dim), 16 if kv.scales is None else 32)
    tiles_per_segment = ceil_div(metadata.query_len * group, tiling.rows)
    if metadata.query_len:
        tiles = segments * tiles_per_segment
        block_segments = 0
    else:
        tiles = len(queries) * group // tiling.rows + segments
        block_segments = next_power_of_2(max(segments, len(page_ids)))
    scale = math.log2(math.e) * (params.softmax_scale or head_dim**-0.5)  # the kernel works in powers of 2
    native_fp8 = kv.scales is not None and queries.dtype != torch.float32 and has_fp8_arithmetic()

    out = torch.empty_like(queries)
    parts = out
    log_sums = None
    if tiling.splits > 1:
        parts = queries.new_empty(num_queries, tiling.splits, head_dim, dtype=torch.float32)
        log_sums = parts.new_empty(num_queries, tiling.splits)
    launch(
        _attention, (tiles * kv_heads, tiling.splits), queries, *kv.planes(), kv.scales, params.sinks, parts, log_sums,
        metadata.slots, metadata.cu_seqlens_q, metadata.seq_lens, page_ids, metadata.positions, metadata.ancestors,
        segments, tiles_per_segment, page_ids.shape[1], params.window or _NO_WINDOW, metadata.span, scale,
        KV_HEADS=kv_heads, GROUP=group, HEAD_DIM=head_dim, PAGE_SIZE=metadata.page_tables.page_size,
        BLOCK_SEGMENTS=block_segments, HAS_SPAN=metadata.span > 0, NATIVE_FP8=native_fp8,
        FREES_PAGES=metadata.page_tables.frees_passed_pages,
        BLOCK_M=tiling.rows, BLOCK_N=tiling.keys, BLOCK_D=block_d, num_warps=tiling.warps, num_stages=tiling.stages,
    )  # fmt: skip
    if log_sums is not None:
        # Thousands of tiny programs take longer to start than to run.
        many = num_queries > 512
        block_m = 8 if many else 1
        launch(
            _merge_splits, (ceil_div(num_queries, block_m),), parts, log_sums, out, num_queries,
            SPLITS=tiling.splits, HEAD_DIM=head_dim, BLOCK_M=block_m, BLOCK_D=block_d, num_warps=4 if many else 1,
        )  # fmt: skip
    return out


attention = twins(attention_torch, attention_triton)
