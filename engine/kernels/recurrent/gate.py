"""The output gate of a hybrid model's attention and Gated DeltaNet layers, applied before the output projection."""

import torch
from torch import Tensor

from engine.integers import ceil_div, next_power_of_2
from engine.kernels.backend import Value, follow, launch, tl, triton, twins

_HEADS_PER_PROGRAM = 8


def gate_torch(x: Tensor, gates: Tensor, head_dim: int, norm_eps: float | None = None) -> Tensor:
    """`x * sigmoid(gates)`. With `norm_eps`, it is `rms_norm(x) * silu(gates)`, where each head is normalised alone.

    `x` and `gates` are [rows, heads * head_dim], and `gates` may be a column slice.
    """
    values = x.float()
    gates = gates.float()
    if norm_eps is not None:
        values = torch.rms_norm(values.unflatten(1, (-1, head_dim)), (head_dim,), eps=norm_eps).flatten(1) * gates
    return (values * gates.sigmoid()).to(x.dtype)


@triton.jit
def _gate(
    x: Value, gates: Value, out: Value, gate_stride: Value, eps: Value,
    NUM_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, NORM: tl.constexpr, BLOCK_H: tl.constexpr, BLOCK_D: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    follow(PDL)
    row = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)[:, None]
    dim = tl.arange(0, BLOCK_D)[None, :]
    column = head * HEAD_DIM + dim
    mask = (head < NUM_HEADS) & (dim < HEAD_DIM)
    values = tl.load(x + row * NUM_HEADS * HEAD_DIM + column, mask=mask, other=0.0).to(tl.float32)
    gate_values = tl.load(gates + row * gate_stride + column, mask=mask, other=0.0).to(tl.float32)
    if NORM:
        values *= tl.rsqrt(tl.sum(values * values, 1) / HEAD_DIM + eps)[:, None] * gate_values
    tl.store(out + row * NUM_HEADS * HEAD_DIM + column, values * tl.sigmoid(gate_values), mask=mask)


def gate_triton(x: Tensor, gates: Tensor, head_dim: int, norm_eps: float | None = None) -> Tensor:
    out = torch.empty_like(x)
    num_heads = x.shape[1] // head_dim
    launch(
        _gate, (len(x), ceil_div(num_heads, _HEADS_PER_PROGRAM)), x, gates, out, gates.stride(0), norm_eps or 0.0,
        NUM_HEADS=num_heads, HEAD_DIM=head_dim, NORM=norm_eps is not None,
        BLOCK_H=_HEADS_PER_PROGRAM, BLOCK_D=next_power_of_2(head_dim),
    )  # fmt: skip
    return out


gate = twins(gate_torch, gate_triton)
