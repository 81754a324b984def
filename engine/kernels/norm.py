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
    """RMSNorm without a weight, in float32.

    With few rows, a CPU's time goes into dispatching operations, and `torch.rms_norm` takes twice as many as this.
    """
    x = x.float()
    norm = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
    mean_square = torch.addcmul(_constant(eps, x.device), norm, norm, value=1 / x.shape[-1])
    return x * mean_square.rsqrt_()


def rms_norm_torch(
    x: Tensor, eps: float, weight: Tensor | None = None, index: Tensor | None = None, out: Tensor | None = None
) -> Tensor:
    """Normalise `x`, or `x[index]`. `x` and `out` may be column slices of wider tensors."""
    normed = unit_rms(x if index is None else x.index_select(0, index), eps)
    if weight is not None:
        normed *= weight
    return normed.to(x.dtype) if out is None else out.copy_(normed)


@triton.jit(do_not_specialize_on_alignment=["index"])
def _rms_norm(
    x: Value, weight: Value, index: Value, out: Value, x_stride: Value, out_stride: Value, eps: Value,
    HIDDEN_SIZE: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    column = tl.arange(0, BLOCK)
    mask = column < HIDDEN_SIZE
    if weight is not None:
        scale = tl.load(weight + column, mask=mask).to(tl.float32)
    follow(PDL)
    row = tl.program_id(0).to(tl.int64)
    source_row = row
    if index is not None:
        source_row = tl.load(index + row).to(tl.int64)
    values = tl.load(x + source_row * x_stride + column, mask=mask, other=0.0).to(tl.float32)
    values *= tl.rsqrt(tl.sum(values * values) / HIDDEN_SIZE + eps)
    if weight is not None:
        values *= scale
    tl.store(out + row * out_stride + column, values, mask=mask)


def rms_norm_triton(
    x: Tensor, eps: float, weight: Tensor | None = None, index: Tensor | None = None, out: Tensor | None = None
) -> Tensor:
    num_rows = len(x if index is None else index)
    hidden_size = x.shape[1]
    if out is None:
        out = x.new_empty(num_rows, hidden_size)
    block = next_power_of_2(hidden_size)
    launch(
        _rms_norm, (num_rows,), x, weight, index, out, x.stride(0), out.stride(0), eps,
        HIDDEN_SIZE=hidden_size, BLOCK=block, num_warps=min(max(block // 512, 1), 8),
    )  # fmt: skip
    return out


rms_norm = twins(rms_norm_torch, rms_norm_triton)
