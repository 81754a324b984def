"""RoPE on a part of each vector, and the write to a cache plane that all heads share."""

from typing import NamedTuple

import torch
from torch import Tensor

from engine.integers import next_power_of_2
from engine.kernels.attention.rope import rotate
from engine.kernels.backend import Value, follow, launch, tl, triton, twins
from engine.kernels.e4m3 import encode, encode_torch
from engine.kernels.norm import rms_norm_torch, unit_rms
from engine.metadata import BatchMetadata


class Rotation(NamedTuple):
    cos_sin: Tensor  # [positions, rotary_dim] float32
    interleaved: bool
    """Whether a pair is two neighbours. Otherwise it has one number from each half."""

    @property
    def rotary_dim(self) -> int:
        return self.cos_sin.shape[1]


def plane_entries(plane: Tensor) -> Tensor:
    """A plane as [tokens, width], indexed as in `slot_mapping`. FP8 codes, which have no scale, come as bytes."""
    return (plane.view(torch.uint8) if plane.itemsize == 1 else plane).flatten(0, 1)


def rotate_heads_torch(x: Tensor, positions: Tensor, rotation: Rotation) -> Tensor:
    """A contiguous copy of `x`, [rows, heads, width], with each head's leading dimensions rotated."""
    angles = rotation.cos_sin.index_select(0, positions)[:, None]
    turning, fixed = x.tensor_split([rotation.rotary_dim], dim=2)
    if not rotation.interleaved:
        return torch.cat([rotate(turning, angles), fixed], dim=2)
    halves = rotate(turning.unflatten(2, (-1, 2)).mT.flatten(2), angles)
    return torch.cat([halves.unflatten(2, (2, -1)).mT.flatten(2), fixed], dim=2)


@triton.jit
def load_rotated(
    source: Value, column: Value, live: Value, angles: Value,
    START: tl.constexpr, ROTARY_DIM: tl.constexpr, INTERLEAVED: tl.constexpr,
) -> Value:  # fmt: skip
    """The float32 values at `source + column`, of which the ROTARY_DIM from START on are rotated."""
    HALF: tl.constexpr = ROTARY_DIM // 2
    turns = (column >= START) & (column < START + ROTARY_DIM)
    offset = tl.where(turns, column - START, 0)
    if INTERLEAVED:
        pair = offset // 2
        is_second = offset % 2 == 1
        partner = column + tl.where(is_second, -1, 1)
    else:
        pair = offset % HALF
        is_second = offset >= HALF
        partner = column + tl.where(is_second, -HALF, HALF)
    own = tl.load(source + column, mask=live, other=0.0).to(tl.float32)
    other = tl.load(source + partner, mask=live & turns, other=0.0).to(tl.float32)
    cos = tl.load(angles + pair, mask=turns, other=1.0)
    sin = tl.load(angles + HALF + pair, mask=turns, other=0.0)
    return own * cos + other * tl.where(is_second, sin, -sin)


@triton.jit
def _rotate_heads(
    x: Value, positions: Value, cos_sin: Value, out: Value, row_stride: Value, head_stride: Value,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, ROTARY_DIM: tl.constexpr, INTERLEAVED: tl.constexpr,
    BLOCK_HEADS: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each row."""
    follow(PDL)
    row = tl.program_id(0).to(tl.int64)
    head = tl.arange(0, BLOCK_HEADS)[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    live = (head < HEADS) & (column < WIDTH)
    angles = cos_sin + tl.load(positions + row) * ROTARY_DIM
    source = x + row * row_stride + head * head_stride
    values = load_rotated(source, column, live, angles, 0, ROTARY_DIM, INTERLEAVED)
    tl.store(out + (row * HEADS + head) * WIDTH + column, values, mask=live)


def rotate_heads_triton(x: Tensor, positions: Tensor, rotation: Rotation) -> Tensor:
    rows, heads, width = x.shape
    out = x.new_empty(rows, heads, width)
    launch(
        _rotate_heads, (rows,), x, positions, rotation.cos_sin, out, x.stride(0), x.stride(1),
        HEADS=heads, WIDTH=width, ROTARY_DIM=rotation.rotary_dim, INTERLEAVED=rotation.interleaved,
        BLOCK_HEADS=next_power_of_2(heads), BLOCK=next_power_of_2(width), num_warps=8,
    )  # fmt: skip
    return out


def _write_entries(entries: Tensor, metadata: BatchMetadata, plane: Tensor) -> None:
    codes = encode_torch(entries) if plane.itemsize == 1 else entries
    plane_entries(plane).index_copy_(0, metadata.slot_mapping.long(), codes)


@triton.jit
def _write_entry(
    values: Value, entries: Value, kv_index: Value, WIDTH: tl.constexpr, DTYPE: tl.constexpr
) -> None:  # fmt: skip
    """The values are first rounded to the model's type, as in a cache of that type."""
    column = tl.arange(0, values.shape[0])
    values = values.to(DTYPE)
    if entries.dtype.element_ty == tl.uint8:
        values = encode(values.to(tl.float32))
    tl.store(entries + kv_index.to(tl.int64) * WIDTH + column, values, mask=column < WIDTH)


def store_latents_torch(
    projected: Tensor, metadata: BatchMetadata, rotation: Rotation, plane: Tensor, eps: float, query_norm: Tensor | None
) -> Tensor:
    """Write each row's entry to `plane`, [pages, page_size, width], and return the columns before it.

    A row of contiguous `projected` is the queries or their latent, and then the entry: a latent, which is scaled to
    unit RMS, and a key, which is rotated. `query_norm` is the weight of the norm of the queries' latent, if any.
    """
    queries, latents, keys = projected.tensor_split([-plane.shape[2], -rotation.rotary_dim], dim=1)
    keys = rotate_heads_torch(keys[:, None], metadata.positions, rotation)[:, 0]
    _write_entries(torch.cat([unit_rms(latents, eps).to(keys.dtype), keys], dim=1), metadata, plane)
    return queries.contiguous() if query_norm is None else rms_norm_torch(queries, eps, query_norm)


@triton.jit
def _store_latents(
    projected: Value, positions: Value, slot_mapping: Value, cos_sin: Value, query_norm: Value, entries: Value,
    queries: Value, eps: Value,
    QUERY_SIZE: tl.constexpr, WIDTH: tl.constexpr, ROTARY_DIM: tl.constexpr, INTERLEAVED: tl.constexpr,
    BLOCK_QUERY: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Two programs for each row: one for its entry, and one for its queries."""
    query_column = tl.arange(0, BLOCK_QUERY)
    in_query = query_column < QUERY_SIZE
    if query_norm is not None:
        scale = tl.load(query_norm + query_column, mask=in_query)
    follow(PDL)
    row = tl.program_id(0).to(tl.int64)
    source = projected + row * (QUERY_SIZE + WIDTH)
    if tl.program_id(1) == 0:
        RANK: tl.constexpr = WIDTH - ROTARY_DIM
        column = tl.arange(0, BLOCK)
        kv_index = tl.load(slot_mapping + row)
        angles = cos_sin + tl.load(positions + row) * ROTARY_DIM
        values = load_rotated(source + QUERY_SIZE, column, column < WIDTH, angles, RANK, ROTARY_DIM, INTERLEAVED)
        mean_square = tl.sum(tl.where(column < RANK, values * values, 0.0)) / RANK
        values *= tl.where(column < RANK, tl.rsqrt(mean_square + eps), 1.0)
        _write_entry(values, entries, kv_index, WIDTH, projected.dtype.element_ty)
    else:
        query = tl.load(source + query_column, mask=in_query, other=0.0).to(tl.float32)
        if query_norm is not None:
            query *= tl.rsqrt(tl.sum(query * query) / QUERY_SIZE + eps) * scale
        tl.store(queries + row * QUERY_SIZE + query_column, query, mask=in_query)


def store_latents_triton(
    projected: Tensor, metadata: BatchMetadata, rotation: Rotation, plane: Tensor, eps: float, query_norm: Tensor | None
) -> Tensor:
    width = plane.shape[2]
    query_size = projected.shape[1] - width
    queries = projected.new_empty(len(projected), query_size)
    launch(
        _store_latents, (len(projected), 2), projected, metadata.positions, metadata.slot_mapping, rotation.cos_sin,
        query_norm, plane_entries(plane), queries, eps,
        QUERY_SIZE=query_size, WIDTH=width, ROTARY_DIM=rotation.rotary_dim, INTERLEAVED=rotation.interleaved,
        BLOCK_QUERY=next_power_of_2(query_size), BLOCK=next_power_of_2(width), num_warps=8,
    )  # fmt: skip
    return queries


def store_keys_torch(keys: Tensor, metadata: BatchMetadata, rotation: Rotation, plane: Tensor) -> None:
    """Write an indexer's contiguous `keys` to `plane`, [pages, page_size, width], with the leading columns rotated."""
    _write_entries(rotate_heads_torch(keys[:, None], metadata.positions, rotation)[:, 0], metadata, plane)


@triton.jit
def _store_keys(
    keys: Value, positions: Value, slot_mapping: Value, cos_sin: Value, entries: Value,
    WIDTH: tl.constexpr, ROTARY_DIM: tl.constexpr, INTERLEAVED: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each row."""
    follow(PDL)
    row = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, BLOCK)
    kv_index = tl.load(slot_mapping + row)
    angles = cos_sin + tl.load(positions + row) * ROTARY_DIM
    values = load_rotated(keys + row * WIDTH, column, column < WIDTH, angles, 0, ROTARY_DIM, INTERLEAVED)
    _write_entry(values, entries, kv_index, WIDTH, keys.dtype.element_ty)


def store_keys_triton(keys: Tensor, metadata: BatchMetadata, rotation: Rotation, plane: Tensor) -> None:
    rows, width = keys.shape
    launch(
        _store_keys, (rows,), keys, metadata.positions, metadata.slot_mapping, rotation.cos_sin, plane_entries(plane),
        WIDTH=width, ROTARY_DIM=rotation.rotary_dim, INTERLEAVED=rotation.interleaved, BLOCK=next_power_of_2(width),
    )  # fmt: skip


rotate_heads = twins(rotate_heads_torch, rotate_heads_triton)
store_latents = twins(store_latents_torch, store_latents_triton)
store_keys = twins(store_keys_torch, store_keys_triton)
