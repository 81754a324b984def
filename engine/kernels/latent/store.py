"""RoPE on a part of each vector, and the write to a cache plane that all heads share."""

from typing import NamedTuple

import torch
from torch import Tensor

from engine.integers import next_power_of_2
from engine.kernels.attention.rope import rotate
from engine.kernels.backend import Value, follow, launch, tl, triton, twins
from engine.kernels.e4m3 import encode, encode_torch
from engine.kernels.norm import unit_rms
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
def _load_rotated(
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
    values = _load_rotated(source, column, live, angles, 0, ROTARY_DIM, INTERLEAVED)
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


def store_entries_torch(
    x: Tensor, metadata: BatchMetadata, rotation: Rotation, plane: Tensor, normed: int = 0, eps: float = 0.0
) -> None:
    """Write each row of `x`, which may be a column slice, to `plane`, [pages, page_size, width].

    The first `normed` columns are scaled to unit RMS, and those that follow them are rotated.
    """
    entries = rotate_heads_torch(x[:, None, normed:], metadata.positions, rotation)[:, 0]
    if normed:
        entries = torch.cat([unit_rms(x[:, :normed], eps).to(x.dtype), entries], dim=1)
    if plane.itemsize == 1:
        entries = encode_torch(entries)
    plane_entries(plane).index_copy_(0, metadata.slot_mapping.long(), entries)


@triton.jit
def _store_entries(
    x: Value, positions: Value, slot_mapping: Value, cos_sin: Value, entries: Value, x_stride: Value, eps: Value,
    WIDTH: tl.constexpr, NORMED: tl.constexpr, ROTARY_DIM: tl.constexpr, INTERLEAVED: tl.constexpr,
    BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each row."""
    follow(PDL)
    row = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, BLOCK)
    angles = cos_sin + tl.load(positions + row) * ROTARY_DIM
    values = _load_rotated(x + row * x_stride, column, column < WIDTH, angles, NORMED, ROTARY_DIM, INTERLEAVED)
    if NORMED > 0:
        mean_square = tl.sum(tl.where(column < NORMED, values * values, 0.0)) / NORMED
        values *= tl.where(column < NORMED, tl.rsqrt(mean_square + eps), 1.0)
    values = values.to(x.dtype.element_ty)
    if entries.dtype.element_ty == tl.uint8:
        values = encode(values.to(tl.float32))
    tl.store(entries + tl.load(slot_mapping + row).to(tl.int64) * WIDTH + column, values, mask=column < WIDTH)


def store_entries_triton(
    x: Tensor, metadata: BatchMetadata, rotation: Rotation, plane: Tensor, normed: int = 0, eps: float = 0.0
) -> None:
    rows, width = x.shape
    launch(
        _store_entries, (rows,), x, metadata.positions, metadata.slot_mapping, rotation.cos_sin, plane_entries(plane),
        x.stride(0), eps,
        WIDTH=width, NORMED=normed, ROTARY_DIM=rotation.rotary_dim, INTERLEAVED=rotation.interleaved,
        BLOCK=next_power_of_2(width),
    )  # fmt: skip


rotate_heads = twins(rotate_heads_torch, rotate_heads_triton)
store_entries = twins(store_entries_torch, store_entries_triton)
