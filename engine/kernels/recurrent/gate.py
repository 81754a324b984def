"""The gate on a hybrid model's heads, ahead of their output projection."""

import torch
from torch import Tensor

from engine.integers import ceil_div, next_power_of_2
from engine.kernels.backend import Value, follow, launch, tl, triton, twins


def gate_torch(x: Tensor, gates: Tensor, dim: int, norm_eps: float | None = None) -> Tensor:
    """`x * sigmoid(gates)`; or, with `norm_eps`, each head of `dim` at unit RMS, times `silu(gates)`.

    `gates` may be a column slice.
    """
    heads, gates = x.float(), gates.float()
    if norm_eps is not None:
        heads = torch.rms_norm(heads.unflatten(1, (-1, dim)), (dim,), eps=norm_eps).flatten(1) * gates
    return (heads * gates.sigmoid()).to(x.dtype)


@triton.jit
def _gate(
    x: Value, gates: Value, out: Value, stride: Value, eps: Value,
    HEADS: tl.constexpr, DIM: tl.constexpr, NORM: tl.constexpr, BH: tl.constexpr, BD: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    follow(PDL)
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1) * BH + tl.arange(0, BH)[:, None]
    lane = tl.arange(0, BD)[None, :]
    column, live = head * DIM + lane, (head < HEADS) & (lane < DIM)
    values = tl.load(x + row * HEADS * DIM + column, mask=live, other=0.0).to(tl.float32)
    raw = tl.load(gates + row * stride + column, mask=live, other=0.0).to(tl.float32)
    if NORM:
        values *= tl.rsqrt(tl.sum(values * values, 1) / DIM + eps)[:, None] * raw
    tl.store(out + row * HEADS * DIM + column, values * tl.sigmoid(raw), mask=live)


def gate_triton(x: Tensor, gates: Tensor, dim: int, norm_eps: float | None = None) -> Tensor:
    out, heads, block = torch.empty_like(x), x.shape[1] // dim, 8
    launch(
        _gate, (len(x), ceil_div(heads, block)), x, gates, out, gates.stride(0), norm_eps or 0.0,
        HEADS=heads, DIM=dim, NORM=norm_eps is not None, BH=block, BD=next_power_of_2(dim),
    )  # fmt: skip
    return out


gate = twins(gate_torch, gate_triton)
