"""Latent attention over all of a request's tokens, in the absorbed form, for prefill, decode and verify alike.

A tile packs one segment's rows together with their heads, as in `attention/paged.py`.
"""

import math

import torch
from torch import Tensor

from engine.integers import ceil_div, next_power_of_2
from engine.kernels.attention.paged import AttentionParams, attention_torch
from engine.kernels.attention.rope import KVCache
from engine.kernels.backend import Value, follow, launch, tl, triton, twins
from engine.kernels.latent.heads import LatentQueries, project_heads_torch, project_parts
from engine.kernels.latent.store import plane_entries
from engine.kernels.latent.tiles import (
    SHORT_CONTEXT,
    allocate_parts,
    attend_tile,
    latent_tiling,
    load_tile,
    store_part,
    tile_options,
)
from engine.metadata import BatchMetadata


def latent_attention_torch(
    plane: Tensor, queries: LatentQueries, metadata: BatchMetadata, scale: float, value_up: Tensor
) -> Tensor:
    """Each head's average of the latents that its row sees, projected by `value_up` to [rows, heads, value_dim].

    `plane` is [pages, page_size, kv_lora_rank + rope_dim]. This is attention with one KV head that is its own value.
    """
    joined = torch.cat(queries, dim=2)
    one_head = plane[:, :, None]
    kv = KVCache(one_head, one_head, torch.ones(2, 1, device=plane.device) if plane.itemsize == 1 else None)
    attended = attention_torch(joined.flatten(1), metadata, kv, AttentionParams(softmax_scale=scale))
    return project_heads_torch(attended.view_as(joined)[:, :, : queries.latent.shape[2]], value_up)


@triton.jit(
    do_not_specialize=["segments", "tiles_per_segment", "max_pages"],
    do_not_specialize_on_alignment=["slots", "cu_seqlens_q"],
)
def _latent_attention(
    queries: Value, rope_queries: Value, entries: Value, parts: Value, log_sums: Value,
    slots: Value, cu_seqlens_q: Value, seq_lens: Value, page_ids: Value, span_starts: Value, ancestors: Value,
    segments: Value, tiles_per_segment: Value, max_pages: Value, scale: Value,
    PAGE_SIZE: tl.constexpr, BLOCK_SEGMENTS: tl.constexpr,
    HEADS: tl.constexpr, RANK: tl.constexpr, ROPE_DIM: tl.constexpr, NATIVE_FP8: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_RANK: tl.constexpr, BLOCK_ROPE: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each tile and split. BLOCK_SEGMENTS is 0 if all segments have one length."""
    follow(PDL)
    tile = tl.program_id(0)
    if BLOCK_SEGMENTS > 0:
        # Segment s owns the tiles from cu_seqlens_q[s] * HEADS // BLOCK_M + s, which leaves each segment enough.
        each = tl.arange(0, BLOCK_SEGMENTS)
        first_tiles = tl.load(cu_seqlens_q + each, mask=each < segments, other=0) * HEADS // BLOCK_M + each
        segment = tl.sum(((first_tiles <= tile) & (each < segments)).to(tl.int32)) - 1
        tile -= tl.load(cu_seqlens_q + segment) * HEADS // BLOCK_M + segment
    else:
        segment = tile // tiles_per_segment
        tile = tile % tiles_per_segment
    first_row = tl.load(cu_seqlens_q + segment)
    query_len = tl.load(cu_seqlens_q + segment + 1) - first_row
    seq_len = tl.load(seq_lens + segment)
    page_table = page_ids + tl.load(slots + segment) * max_pages
    if tile * BLOCK_M >= query_len * HEADS:
        return

    packed = tile * BLOCK_M + tl.arange(0, BLOCK_M)
    live = packed < query_len * HEADS
    row = tl.minimum(packed // HEADS, query_len - 1)
    query_index = first_row.to(tl.int64) * HEADS + packed
    DTYPE: tl.constexpr = queries.dtype.element_ty
    query = load_tile(queries + query_index * RANK, live, RANK, BLOCK_RANK, DTYPE, NATIVE_FP8)
    rope_query = load_tile(rope_queries + query_index * ROPE_DIM, live, ROPE_DIM, BLOCK_ROPE, DTYPE, NATIVE_FP8)
    if ancestors is not None:
        ancestor_bits = tl.load(ancestors + first_row + row)
        span_start = tl.load(span_starts + first_row + row)
    # A tree's node is stored after its ancestors, so it too sees nothing beyond its own entry.
    own_entry = seq_len - query_len + row
    end = tl.max(own_entry) + 1
    keys_per_split = tl.cdiv(tl.cdiv(end, tl.num_programs(1)), BLOCK_N) * BLOCK_N
    begin = tl.program_id(1) * keys_per_split
    end = tl.minimum(end, begin + keys_per_split)

    max_score = tl.full([BLOCK_M], -1e30, tl.float32)
    exp_sum = tl.zeros([BLOCK_M], tl.float32)
    total = tl.zeros([BLOCK_M, BLOCK_RANK], tl.float32)
    for block_start in range(begin, end, BLOCK_N):
        key = block_start + tl.arange(0, BLOCK_N)
        in_range = key < end
        kv_index = tl.load(page_table + key // PAGE_SIZE, mask=in_range, other=0) * PAGE_SIZE + key % PAGE_SIZE
        visible = key[None, :] <= own_entry[:, None]
        if ancestors is not None:
            node = key[None, :] - span_start[:, None]
            visible &= (node < 0) | (ancestor_bits[:, None] >> (node & 63) & 1 != 0)
        max_score, exp_sum, total = attend_tile(
            query, rope_query, entries, kv_index, in_range, visible, scale, max_score, exp_sum, total,
            RANK, ROPE_DIM, NATIVE_FP8, PDL,
        )  # fmt: skip
    store_part(parts, log_sums, query_index, live, max_score, exp_sum, total, RANK)


def latent_attention_triton(
    plane: Tensor, queries: LatentQueries, metadata: BatchMetadata, scale: float, value_up: Tensor
) -> Tensor:
    assert metadata.ancestors is not None or not metadata.span, "no draft block has latent attention"
    rows, heads, _ = queries.latent.shape
    segments = len(metadata.slots)
    page_ids = metadata.page_tables.page_ids
    short = page_ids.shape[1] * metadata.page_tables.page_size < SHORT_CONTEXT
    tiling = latent_tiling(segments, metadata.typical_query_len * heads, queries.latent.itemsize, short)
    tiles_per_segment = ceil_div(metadata.query_len * heads, tiling.rows)
    if metadata.query_len:
        tiles = segments * tiles_per_segment
        block_segments = 0
    else:
        tiles = rows * heads // tiling.rows + segments
        block_segments = next_power_of_2(max(segments, len(page_ids)))
    parts, log_sums = allocate_parts(queries, tiling.splits)
    launch(
        _latent_attention, (tiles, tiling.splits), *queries, plane_entries(plane), parts, log_sums,
        metadata.slots, metadata.cu_seqlens_q, metadata.seq_lens, page_ids, metadata.span_starts, metadata.ancestors,
        segments, tiles_per_segment, page_ids.shape[1], math.log2(math.e) * scale,
        PAGE_SIZE=metadata.page_tables.page_size, BLOCK_SEGMENTS=block_segments, **tile_options(tiling, queries),
    )  # fmt: skip
    return project_parts(parts, log_sums, value_up)


latent_attention = twins(latent_attention_torch, latent_attention_triton)
