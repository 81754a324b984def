"""The gate on a hybrid model's heads, ahead of their output projection."""

import torch
from torch import Tensor

from engine.kernels.backend import Value, follow, launch, power_of_two, tl, triton, twins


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
    DIM: tl.constexpr, NORM: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    follow(PDL)
    row, head, lane = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, BLOCK)
    place = (row * tl.num_programs(1) + head) * DIM + lane
    values = tl.load(x + place, mask=lane < DIM, other=0.0).to(tl.float32)
    raw = tl.load(gates + row * stride + head * DIM + lane, mask=lane < DIM, other=0.0).to(tl.float32)
    if NORM:
        values *= tl.rsqrt(tl.sum(values * values) / DIM + eps) * raw
    tl.store(out + place, values * tl.sigmoid(raw), mask=lane < DIM)


def gate_triton(x: Tensor, gates: Tensor, dim: int, norm_eps: float | None = None) -> Tensor:
    out = torch.empty_like(x)
    launch(
        _gate, (len(x), x.shape[1] // dim), x, gates, out, gates.stride(0), norm_eps or 0.0,
        DIM=dim, NORM=norm_eps is not None, BLOCK=power_of_two(dim), num_warps=1,
    )  # fmt: skip
    return out


gate = twins(gate_torch, gate_triton)
