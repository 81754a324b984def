"""The norm of a block's output and the residual add after it, in one pass."""

from torch import Tensor

from engine.integers import next_power_of_2
from engine.kernels.backend import Value, follow, launch, tl, triton, twins
from engine.kernels.norm import unit_rms


def add_rms_norm_torch(residual: Tensor, x: Tensor, eps: float, weight: Tensor, scale: float = 1.0) -> Tensor:
    """Set contiguous `residual` to `(residual + rms_norm(x) * weight) * scale`. `x` may be a column slice."""
    return residual.copy_(unit_rms(x, eps).mul_(weight).add_(residual).mul_(scale))


@triton.jit
def _add_rms_norm(
    residual: Value, x: Value, weight: Value, x_stride: Value, eps: Value, scale: Value,
    HIDDEN_SIZE: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    column = tl.arange(0, BLOCK)
    mask = column < HIDDEN_SIZE
    weights = tl.load(weight + column, mask=mask).to(tl.float32)
    follow(PDL)
    row = tl.program_id(0).to(tl.int64)
    values = tl.load(x + row * x_stride + column, mask=mask, other=0.0).to(tl.float32)
    values *= tl.rsqrt(tl.sum(values * values) / HIDDEN_SIZE + eps) * weights
    targets = residual + row * HIDDEN_SIZE + column
    tl.store(targets, (tl.load(targets, mask=mask).to(tl.float32) + values) * scale, mask=mask)


def add_rms_norm_triton(residual: Tensor, x: Tensor, eps: float, weight: Tensor, scale: float = 1.0) -> Tensor:
    num_rows, hidden_size = residual.shape
    block = next_power_of_2(hidden_size)
    launch(
        _add_rms_norm, (num_rows,), residual, x, weight, x.stride(0), eps, scale,
        HIDDEN_SIZE=hidden_size, BLOCK=block, num_warps=min(max(block // 512, 1), 8),
    )  # fmt: skip
    return residual


add_rms_norm = twins(add_rms_norm_torch, add_rms_norm_triton)
