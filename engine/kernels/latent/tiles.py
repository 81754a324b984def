"""What the dense and the sparse latent kernels share: an online softmax over tiles of the cache, and their tilings.

A query is a row and a head. All queries of a tile read the same entries, each of which is a latent and a RoPE key.
The latent serves as the key's first part and as the value, so it is read once.
"""

import torch
from torch import Tensor

from engine.integers import ceil_div, next_power_of_2
from engine.kernels.attention.fp8 import expand_codes
from engine.kernels.backend import Value, await_product, is_hopper, processor_count, tl, triton
from engine.kernels.e4m3 import has_fp8_arithmetic
from engine.kernels.latent.heads import LatentQueries
from engine.kernels.tilings import AttentionTiling

SHORT_CONTEXT = 4096
_MAX_SPLITS = 32
_FEW_TILES = 16


def latent_tiling(streams: int, queries_per_stream: int, itemsize: int, short: bool = False) -> AttentionTiling:
    """A stream is the queries that read the same entries. `queries_per_stream` is 0 in a step that prefills.

    `short` says that no context reaches `SHORT_CONTEXT` tokens, so the most splits would mostly be empty.

    Hopper's tiles for rounds were timed in GLM-4.7-Flash, at 540 tokens and 1, 8 and 32 requests. The others only fit
    in shared memory at a latent of 512.
    """
    large = itemsize == 2 and is_hopper()
    is_small_step = 0 < streams * ceil_div(queries_per_stream, 16) <= _FEW_TILES
    rows = 32 if large and not is_small_step and not 0 < queries_per_stream <= 16 else 16
    splits = 1
    if queries_per_stream:
        wanted = min(processor_count() // (streams * ceil_div(queries_per_stream, rows)), _MAX_SPLITS)
        splits = max(next_power_of_2(wanted + 1) // 2, 1)  # rounded down to a power of two
    if not large:
        return AttentionTiling(rows, 64 // itemsize, splits, 8, 1)
    # A split with few tiles of keys gains less from a deep pipeline than it loses in filling it.
    if splits == _MAX_SPLITS:
        return AttentionTiling(rows, 64, splits // 2 if short else splits, 8, 2)
    return AttentionTiling(rows, 64, splits, 8, 3 if is_small_step else 5)


def tile_options(tiling: AttentionTiling, queries: LatentQueries) -> dict[str, int]:
    """The compile-time arguments that both kernels take."""
    _, heads, rank = queries.latent.shape
    rope_dim = queries.rope.shape[2]
    return {
        "HEADS": heads,
        "RANK": rank,
        "ROPE_DIM": rope_dim,
        "NATIVE_FP8": has_fp8_arithmetic(),
        "BLOCK_M": tiling.rows,
        "BLOCK_N": tiling.keys,
        "BLOCK_RANK": max(next_power_of_2(rank), 16),
        "BLOCK_ROPE": max(next_power_of_2(rope_dim), 16),
        "num_warps": tiling.warps,
        "num_stages": tiling.stages,
    }


def allocate_parts(queries: LatentQueries, splits: int) -> tuple[Tensor, Tensor | None]:
    """Each split's output, and the log of its softmax's sum. A single split writes the result itself."""
    if splits == 1:
        return torch.empty_like(queries.latent), None
    rows, heads, rank = queries.latent.shape
    parts = queries.latent.new_empty(rows, heads, splits, rank, dtype=torch.float32)
    return parts, parts.new_empty(rows, heads, splits)


@triton.jit
def load_tile(
    starts: Value, live: Value, WIDTH: tl.constexpr, BLOCK: tl.constexpr, DTYPE: tl.constexpr, NATIVE_FP8: tl.constexpr
) -> Value:
    """[n, BLOCK]: WIDTH numbers from each of `starts` [n], and zeros beyond them or where it is not `live`."""
    column = tl.arange(0, BLOCK)[None, :]
    tile = tl.load(starts[:, None] + column, mask=live[:, None] & (column < WIDTH), other=0.0)
    if tile.dtype == tl.uint8:
        tile = expand_codes(tile, tl.float16, NATIVE_FP8).to(DTYPE)
    return tile


@triton.jit
def attend_tile(
    query: Value, rope_query: Value, entries: Value, kv_index: Value, in_range: Value, visible: Value, scale: Value,
    max_score: Value, exp_sum: Value, total: Value,
    RANK: tl.constexpr, ROPE_DIM: tl.constexpr, NATIVE_FP8: tl.constexpr, HOPPER: tl.constexpr,
) -> tuple[Value, Value, Value]:  # fmt: skip
    """Add the entries at `kv_index` to an online softmax, which works in powers of two."""
    WIDTH: tl.constexpr = RANK + ROPE_DIM
    # Triton would credit every entry with the alignment of its page's first, and make loads that are too wide.
    starts = entries + tl.multiple_of(kv_index.to(tl.int64) * WIDTH, WIDTH & -WIDTH)
    latent = load_tile(starts, in_range, RANK, query.shape[1], query.dtype, NATIVE_FP8)
    rope_key = load_tile(starts + RANK, in_range, ROPE_DIM, rope_query.shape[1], query.dtype, NATIVE_FP8)
    scores = tl.dot(query, tl.trans(latent), input_precision="ieee")
    scores = tl.dot(rope_query, tl.trans(rope_key), scores, input_precision="ieee")
    scores = tl.where(visible, scores * scale, float("-inf"))
    new_max = tl.maximum(max_score, tl.max(scores, 1))
    decay = tl.exp2(max_score - new_max)
    weights = tl.exp2(scores - new_max[:, None])
    total = tl.dot(weights.to(latent.dtype), latent, total * decay[:, None], input_precision="ieee")
    if query.shape[0] >= 64:  # Hopper multiplies so many rows asynchronously, and the latent has two readers
        total = await_product(total, HOPPER)
    return new_max, exp_sum * decay + tl.sum(weights, 1), total


@triton.jit
def store_part(
    parts: Value, log_sums: Value, query_index: Value, live: Value, max_score: Value, exp_sum: Value, total: Value,
    RANK: tl.constexpr,
) -> None:  # fmt: skip
    """The grid's second axis is the split. One that saw no key writes minus infinity as its sum's log, and no part."""
    is_empty = exp_sum == 0
    exp_sum = tl.maximum(exp_sum, 1e-30)
    index = query_index * tl.num_programs(1) + tl.program_id(1)
    if log_sums is not None:
        tl.store(log_sums + index, tl.where(is_empty, float("-inf"), max_score + tl.log2(exp_sum)), mask=live)
        live &= ~is_empty
    column = tl.arange(0, total.shape[1])[None, :]
    tl.store(parts + index[:, None] * RANK + column, total / exp_sum[:, None], mask=live[:, None] & (column < RANK))
