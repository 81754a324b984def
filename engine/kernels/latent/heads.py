"""The up projections of the absorbed form, in which each head has a matrix of its own.

With few rows these kernels read their weights while the previous kernel still runs. With many, cuBLAS multiplies.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from engine.integers import ceil_div, next_power_of_2
from engine.kernels.backend import Value, follow, launch, tl, triton, twins
from engine.kernels.latent.store import Rotation, load_rotated, rotate_heads

MAX_PROJECTED_ROWS = 64

_TILE_ROWS = 16
_TILE_WEIGHTS = 16384
_TILE_PARTS = 4096


class LatentQueries(NamedTuple):
    """Both are contiguous."""

    latent: Tensor  # [rows, heads, kv_lora_rank]: the part without RoPE, with the keys' up projection absorbed
    rope: Tensor  # [rows, heads, rope_dim]


def project_heads_torch(x: Tensor, matrices: Tensor) -> Tensor:
    """[rows, heads, inputs] by [heads, outputs, inputs], as a contiguous [rows, heads, outputs]."""
    out = x.new_empty(*x.shape[:2], matrices.shape[1])
    torch.bmm(x.transpose(0, 1), matrices.mT, out=out.transpose(0, 1))
    return out


def absorb_queries_torch(queries: Tensor, key_up: Tensor, positions: Tensor, rotation: Rotation) -> LatentQueries:
    """`queries` is contiguous [rows, heads, nope_dim + rope_dim], and `key_up` is [heads, kv_lora_rank, nope_dim]."""
    nope, rope = queries.tensor_split([key_up.shape[2]], dim=2)
    return LatentQueries(project_heads_torch(nope, key_up), rotate_heads(rope, positions, rotation))


@triton.jit(do_not_specialize=["rows"])
def _project_heads(
    x: Value, matrices: Value, out: Value, positions: Value, cos_sin: Value, rotated: Value, rows: Value,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, ROPE_DIM: tl.constexpr, INTERLEAVED: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_ROPE: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each head, tile of outputs and tile of rows.

    A head of `x` has ROPE_DIM more numbers after its inputs. One more tile of outputs rotates those.
    """
    head = tl.program_id(0)
    n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[:, None]
    k = tl.arange(0, BLOCK_K)[None, :]
    weights = tl.load(matrices + (head * OUTPUTS + n) * INPUTS + k, mask=(n < OUTPUTS) & (k < INPUTS), other=0.0)
    follow(PDL)
    row = tl.program_id(2) * BLOCK_M + tl.arange(0, BLOCK_M)
    live = row < rows
    index = row * tl.num_programs(0) + head
    source = x + index[:, None] * (INPUTS + ROPE_DIM)
    if tl.program_id(1) * BLOCK_N < OUTPUTS:
        values = tl.load(source + k, mask=live[:, None] & (k < INPUTS), other=0.0)
        total = tl.dot(weights, tl.trans(values), input_precision="ieee")
        tl.store(out + index[None, :] * OUTPUTS + n, total, mask=live[None, :] & (n < OUTPUTS))
    elif ROPE_DIM > 0:
        column = tl.arange(0, BLOCK_ROPE)[None, :]
        inside = live[:, None] & (column < ROPE_DIM)
        angles = cos_sin + tl.load(positions + row, mask=live, other=0)[:, None] * ROPE_DIM
        turned = load_rotated(source + INPUTS, column, inside, angles, 0, ROPE_DIM, INTERLEAVED)
        tl.store(rotated + index[:, None] * ROPE_DIM + column, turned, mask=inside)


def _tile_shape(matrices: Tensor) -> tuple[int, int]:
    """The outputs and inputs of a tile, which holds whole rows of a matrix."""
    _, outputs, inputs = matrices.shape
    block_k = max(next_power_of_2(inputs), 16)
    return max(min(next_power_of_2(outputs), _TILE_WEIGHTS // block_k), 16), block_k


def _launch_projection(
    x: Tensor, matrices: Tensor, rope: tuple[Tensor, Tensor, Tensor] | None = None, interleaved: bool = False
) -> Tensor:
    """`rope` is the positions, the table of angles, and the tensor for the rotated numbers."""
    rows, heads, width = x.shape
    _, outputs, inputs = matrices.shape
    block_n, block_k = _tile_shape(matrices)
    out = x.new_empty(rows, heads, outputs)
    launch(
        _project_heads, (heads, ceil_div(outputs, block_n) + (rope is not None), ceil_div(rows, _TILE_ROWS)),
        x, matrices, out, *(rope or (None, None, None)), rows,
        INPUTS=inputs, OUTPUTS=outputs, ROPE_DIM=width - inputs, INTERLEAVED=interleaved,
        BLOCK_M=_TILE_ROWS, BLOCK_N=block_n, BLOCK_K=block_k, BLOCK_ROPE=next_power_of_2(max(width - inputs, 1)),
    )  # fmt: skip
    return out


def absorb_queries_triton(queries: Tensor, key_up: Tensor, positions: Tensor, rotation: Rotation) -> LatentQueries:
    if len(queries) > MAX_PROJECTED_ROWS:
        return absorb_queries_torch(queries, key_up, positions, rotation)
    rope = queries.new_empty(*queries.shape[:2], rotation.rotary_dim)
    latent = _launch_projection(queries, key_up, (positions, rotation.cos_sin, rope), rotation.interleaved)
    return LatentQueries(latent, rope)


@triton.jit
def _merge_latents(
    parts: Value, log_sums: Value, out: Value,
    SPLITS: tl.constexpr, RANK: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Average a query's parts, each by its split's share of the softmax. An empty split wrote no part."""
    follow(PDL)
    query = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    index = query * SPLITS + tl.arange(0, SPLITS)[:, None]
    log_sum = tl.load(log_sums + index)
    part = tl.load(parts + index * RANK + column, mask=(log_sum != float("-inf")) & (column < RANK), other=0.0)
    share = tl.exp2(log_sum - tl.maximum(tl.max(log_sum), -1e30))
    average = tl.sum(part * share, 0, keep_dims=True) / tl.maximum(tl.sum(share), 1e-30)
    tl.store(out + query * RANK + column, average, mask=column < RANK)


def project_parts(parts: Tensor, log_sums: Tensor | None, value_up: Tensor) -> Tensor:
    """[rows, heads, value_dim] from what `tiles.allocate_parts` gave. `value_up` is [heads, value_dim, rank]."""
    rows = len(parts)
    heads, _, rank = value_up.shape
    if log_sums is not None:
        splits = log_sums.shape[2]
        block = min(next_power_of_2(rank), _TILE_PARTS // splits)
        merged = value_up.new_empty(rows, heads, rank)
        launch(
            _merge_latents, (rows * heads, ceil_div(rank, block)), parts, log_sums, merged,
            SPLITS=splits, RANK=rank, BLOCK=block,
        )  # fmt: skip
        parts = merged
    return project_heads_torch(parts, value_up) if rows > MAX_PROJECTED_ROWS else _launch_projection(parts, value_up)


absorb_queries = twins(absorb_queries_torch, absorb_queries_triton)
