"""DFlash 2's convolution: causal, depthwise, within one draft block, and with taps that depend on the row."""

import torch
from torch import Tensor

from engine.integers import ceil_div
from engine.kernels.backend import Value, follow, launch, tl, triton, twins

_BLOCK = 512


def block_convolution_torch(
    x: Tensor, base: Tensor, dynamic: Tensor, block_size: int, residual: Tensor | None = None
) -> Tensor:
    """`out[i, c]` is the sum over t of `(base[t, c] + dynamic[i, t, group of c]) * x[i - t, c]`.

    `x` is [rows, hidden_size], in blocks of `block_size` rows, and rows before a block's first count as zero. `base` is
    [taps, hidden_size]. `dynamic` is [rows, taps, groups], and may be a slice of wider rows. With `residual`, the
    output is added to it in place, and it is returned.
    """
    num_taps, hidden_size = base.shape
    taps = base.float() + dynamic.float().repeat_interleave(hidden_size // dynamic.shape[2], dim=2)
    blocks = torch.nn.functional.pad(x.float().view(-1, block_size, hidden_size), (0, 0, num_taps - 1, 0))
    # [rows, taps, hidden_size], where tap t holds the row that is t before.
    history = blocks.unfold(1, num_taps, 1).flip(3).flatten(0, 1).transpose(1, 2)
    out = (taps * history).sum(1)
    return out.to(x.dtype) if residual is None else residual.add_(out)


@triton.jit
def _block_convolution(
    x: Value, base: Value, dynamic: Value, out: Value, dynamic_stride: Value,
    HIDDEN_SIZE: tl.constexpr, NUM_GROUPS: tl.constexpr, NUM_TAPS: tl.constexpr, BLOCK_SIZE: tl.constexpr,
    ADD: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    follow(PDL)
    row = tl.program_id(0).to(tl.int64)
    channel = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    is_channel = channel < HIDDEN_SIZE
    group = channel // (HIDDEN_SIZE // NUM_GROUPS)
    total = tl.zeros([BLOCK], tl.float32)
    for tap in tl.static_range(NUM_TAPS):
        mask = channel < tl.where(row % BLOCK_SIZE >= tap, HIDDEN_SIZE, 0)
        weight = tl.load(base + tap * HIDDEN_SIZE + channel, mask=mask, other=0.0).to(tl.float32)
        weight += tl.load(dynamic + row * dynamic_stride + tap * NUM_GROUPS + group, mask=mask, other=0.0)
        total += weight * tl.load(x + (row - tap) * HIDDEN_SIZE + channel, mask=mask, other=0.0)
    if ADD:
        total += tl.load(out + row * HIDDEN_SIZE + channel, mask=is_channel)
    tl.store(out + row * HIDDEN_SIZE + channel, total, mask=is_channel)


def block_convolution_triton(
    x: Tensor, base: Tensor, dynamic: Tensor, block_size: int, residual: Tensor | None = None
) -> Tensor:
    num_taps, hidden_size = base.shape
    out = torch.empty_like(x) if residual is None else residual
    launch(
        _block_convolution, (len(x), ceil_div(hidden_size, _BLOCK)), x, base, dynamic, out, dynamic.stride(0),
        HIDDEN_SIZE=hidden_size, NUM_GROUPS=dynamic.shape[2], NUM_TAPS=num_taps, BLOCK_SIZE=block_size,
        ADD=residual is not None, BLOCK=_BLOCK,
    )  # fmt: skip
    return out


block_convolution = twins(block_convolution_torch, block_convolution_triton)
