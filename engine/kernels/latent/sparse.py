"""Latent attention over each row's selected tokens, in the absorbed form. It reads no other entry of the cache."""

import math

import torch
from torch import Tensor

from engine.integers import ceil_div
from engine.kernels.backend import Value, follow, launch, tl, triton, twins
from engine.kernels.latent.heads import LatentQueries, project_heads_torch, project_parts
from engine.kernels.latent.selection import Selection, read_entries
from engine.kernels.latent.store import plane_entries
from engine.kernels.latent.tiles import (
    allocate_parts,
    attend_tile,
    latent_tiling,
    load_tile,
    store_part,
    tile_options,
)


def sparse_attention_torch(
    plane: Tensor, queries: LatentQueries, selection: Selection, scale: float, value_up: Tensor
) -> Tensor:
    """As `latent_attention`, over the entries in `selection`."""
    joined = torch.cat(queries, dim=2).float() * scale
    out = torch.empty_like(queries.latent)
    for row, count in enumerate(selection.counts.tolist()):
        entries = read_entries(plane, selection.kv_indices[row, :count])
        out[row] = (joined[row] @ entries.T).softmax(1) @ entries[:, : out.shape[2]]
    return project_heads_torch(out, value_up)


@triton.jit
def _sparse_attention(
    queries: Value, rope_queries: Value, entries: Value, parts: Value, log_sums: Value,
    kv_indices: Value, counts: Value, scale: Value,
    TOP_K: tl.constexpr, HEADS: tl.constexpr, RANK: tl.constexpr, ROPE_DIM: tl.constexpr, NATIVE_FP8: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_RANK: tl.constexpr, BLOCK_ROPE: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each row, tile of its heads, and split."""
    follow(PDL)
    TILES_PER_ROW: tl.constexpr = (HEADS + BLOCK_M - 1) // BLOCK_M
    row = (tl.program_id(0) // TILES_PER_ROW).to(tl.int64)
    head = tl.program_id(0) % TILES_PER_ROW * BLOCK_M + tl.arange(0, BLOCK_M)
    live = head < HEADS
    query_index = row * HEADS + head
    DTYPE: tl.constexpr = queries.dtype.element_ty
    query = load_tile(queries + query_index * RANK, live, RANK, BLOCK_RANK, DTYPE, NATIVE_FP8)
    rope_query = load_tile(rope_queries + query_index * ROPE_DIM, live, ROPE_DIM, BLOCK_ROPE, DTYPE, NATIVE_FP8)
    count = tl.load(counts + row)
    keys_per_split = tl.cdiv(tl.cdiv(count, tl.num_programs(1)), BLOCK_N) * BLOCK_N
    begin = tl.program_id(1) * keys_per_split
    end = tl.minimum(count, begin + keys_per_split)

    max_score = tl.full([BLOCK_M], -1e30, tl.float32)
    exp_sum = tl.zeros([BLOCK_M], tl.float32)
    total = tl.zeros([BLOCK_M, BLOCK_RANK], tl.float32)
    for block_start in range(begin, end, BLOCK_N):
        key = block_start + tl.arange(0, BLOCK_N)
        in_range = key < end
        kv_index = tl.load(kv_indices + row * TOP_K + key, mask=in_range, other=0)
        max_score, exp_sum, total = attend_tile(
            query, rope_query, entries, kv_index, in_range, in_range[None, :], scale, max_score, exp_sum, total,
            RANK, ROPE_DIM, NATIVE_FP8, PDL,
        )  # fmt: skip
    store_part(parts, log_sums, query_index, live, max_score, exp_sum, total, RANK)


def sparse_attention_triton(
    plane: Tensor, queries: LatentQueries, selection: Selection, scale: float, value_up: Tensor
) -> Tensor:
    rows, heads, _ = queries.latent.shape
    tiling = latent_tiling(rows, heads, queries.latent.itemsize)
    parts, log_sums = allocate_parts(queries, tiling.splits)
    launch(
        _sparse_attention, (rows * ceil_div(heads, tiling.rows), tiling.splits),
        *queries, plane_entries(plane), parts, log_sums, *selection, math.log2(math.e) * scale,
        TOP_K=selection.kv_indices.shape[1], **tile_options(tiling, queries),
    )  # fmt: skip
    return project_parts(parts, log_sums, value_up)


sparse_attention = twins(sparse_attention_torch, sparse_attention_triton)
