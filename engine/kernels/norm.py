"""RMSNorm, with an optional gather of its rows."""

import functools

import torch
from torch import Tensor

from engine.integers import next_power_of_2
from engine.kernels.backend import Value, follow, launch, tl, triton, twins


@functools.cache
def _constant(value: float, device: torch.device) -> Tensor:
    return torch.tensor(value, dtype=torch.float32, device=device)


def unit_rms(x: Tensor, eps: float) -> Tensor:
    """In float32. At a round's few rows a CPU pays by the operation, and `torch.rms_norm` has twice as many."""
    x = x.float()
    length = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
    return x * torch.addcmul(_constant(eps, x.device), length, length, value=1 / x.shape[-1]).rsqrt_()


def rms_norm_torch(
    x: Tensor, eps: float, weight: Tensor | None = None, index: Tensor | None = None, out: Tensor | None = None
) -> Tensor:
    """Normalise `x`, or `x[index]`. `x` and `out` may be column slices of wider tensors."""
    rows = unit_rms(x if index is None else x.index_select(0, index), eps)
    if weight is not None:
        rows *= weight
    return rows.to(x.dtype) if out is None else out.copy_(rows)


@triton.jit(do_not_specialize_on_alignment=["index"])
def _rms_norm(
    x: Value, weight: Value, index: Value, out: Value, x_stride: Value, out_stride: Value, eps: Value,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    column = tl.arange(0, BLOCK)
    live = column < WIDTH
    if weight is not None:
        scale = tl.load(weight + column, mask=live).to(tl.float32)
    follow(PDL)
    row = tl.program_id(0).to(tl.int64)
    source = row
    if index is not None:
        source = tl.load(index + row).to(tl.int64)
    values = tl.load(x + source * x_stride + column, mask=live, other=0.0).to(tl.float32)
    values *= tl.rsqrt(tl.sum(values * values) / WIDTH + eps)
    if weight is not None:
        values *= scale
    tl.store(out + row * out_stride + column, values, mask=live)


def rms_norm_triton(
    x: Tensor, eps: float, weight: Tensor | None = None, index: Tensor | None = None, out: Tensor | None = None
) -> Tensor:
    count, width = len(x if index is None else index), x.shape[1]
    out = x.new_empty(count, width) if out is None else out
    block = next_power_of_2(width)
    launch(
        _rms_norm, (count,), x, weight, index, out, x.stride(0), out.stride(0), eps,
        WIDTH=width, BLOCK=block, num_warps=min(max(block // 512, 1), 8),
    )  # fmt: skip
    return out


rms_norm = twins(rms_norm_torch, rms_norm_triton)
