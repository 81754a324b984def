"""The product for some tens of rows up to about 128, on Hopper.

Every program reads all the rows, so there is about one program a processor, fed by the tensor memory accelerator.
Where the outputs are too few for that, programs share the depth, and a second kernel adds up their parts.
"""

import torch
from torch import Tensor

from engine.integers import ceil_div, next_power_of_2
from engine.kernels.backend import (
    TensorDescriptor,
    Value,
    await_product,
    follow,
    launch,
    prefetch_rows,
    tl,
    triton,
    wait,
)
from engine.kernels.tilings import Tiling


@triton.jit
def _write(
    total: Value, scale: Value, bias: Value, targets: Value, live: Value, first: Value, N: Value,
    GATED: tl.constexpr, ADD: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr,
) -> None:  # fmt: skip
    n = first + tl.arange(0, BN)[None, :]
    total *= scale
    if GATED:
        total, up = total.reshape(BM, 2, BN).permute(0, 2, 1).split()
    if bias is not None:
        once = n < tl.where(tl.program_id(2) == 0, N, 0)
        total += tl.load(bias + n, mask=once, other=0.0).to(tl.float32)
        if GATED:
            up += tl.load(bias + N + n, mask=once, other=0.0).to(tl.float32)
    if GATED:
        total *= tl.sigmoid(total) * up
    if ADD:
        total += tl.load(targets + n, mask=live & (n < N)).to(tl.float32)
    tl.store(targets + n, total, mask=live & (n < N))


@triton.jit(do_not_specialize=["rows", "prefetch"])
def _tall(
    x: Value, main: Value, rest: Value, weight: Value, bias: Value, out: Value,
    rows: Value, eps: Value, N: Value, K: Value, share: Value, prefetch: Value,
    NORM: tl.constexpr, GATED: tl.constexpr, ADD: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, REST: tl.constexpr, BK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A program has `BN + REST` columns, each a power of two. Descriptors read zeros beyond a tensor's edge."""
    top, first, low = tl.program_id(0) * BM, tl.program_id(1) * (BN + REST), tl.program_id(2) * share
    high = tl.minimum(low + share, K)
    if PDL:
        n = tl.minimum(first + tl.arange(0, 2 * BN if REST else BN), tl.minimum(first + BN + REST, N) - 1)
        for half in tl.static_range(1 + GATED):
            prefetch_rows(weight + (half * N + n).to(tl.int64)[:, None] * K + low, tl.minimum(prefetch, high - low))
    wait(PDL)

    total = tl.zeros([BM, (1 + GATED) * BN], tl.float32)
    if REST:
        more = tl.zeros([BM, (1 + GATED) * REST], tl.float32)
    squares = tl.zeros([BM, BK], tl.float32)
    for start in range(low, high, BK):
        tile = x.load([top, start])
        total = tl.dot(tile, main.load([0, first, start]).reshape((1 + GATED) * BN, BK).T, total)
        if REST:
            more = tl.dot(tile, rest.load([0, first + BN, start]).reshape((1 + GATED) * REST, BK).T, more)
        if NORM:
            squares += tile.to(tl.float32) * tile.to(tl.float32)
            total = await_product(total, PDL)
            if REST:
                more = await_product(more, PDL)

    m = top + tl.arange(0, BM)[:, None]
    scale = tl.rsqrt(tl.sum(squares, 1) / K + eps)[:, None] if NORM else 1.0
    targets = out + (tl.program_id(2) * rows + m) * N
    _write(total, scale, bias, targets, m < rows, first, N, GATED, ADD, BM, BN)
    if REST:
        _write(more, scale, bias, targets, m < rows, first + BN, N, GATED, ADD, BM, REST)


@triton.jit
def _add_parts(
    parts: Value, out: Value, size: Value,
    SPLITS: tl.constexpr, ADD: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    follow(PDL)
    place = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total = tl.load(out + place, mask=place < size).to(tl.float32) if ADD else tl.zeros([BLOCK], tl.float32)
    for split in tl.static_range(SPLITS):
        total += tl.load(parts + split * size + place, mask=place < size)
    tl.store(out + place, total, mask=place < size)


def tma_gemm(
    tiling: Tiling, x: Tensor, weight: Tensor, bias: Tensor | None, norm_eps: float | None, out: Tensor, add: bool
) -> None:
    """For 16-bit operands. It is gated if `out` is half as wide as the product."""
    (rows, depth), columns, splits = x.shape, out.shape[1], tiling.splits
    halves, main = weight.view(-1, columns, depth), next_power_of_2(tiling.columns + 1) // 2
    assert splits == 1 or (len(halves) == 1 and norm_eps is None), "a gate and a norm need the whole depth"
    rest = tiling.columns - main
    blocks = [size and TensorDescriptor.from_tensor(halves, [len(halves), size, tiling.depth]) for size in (main, rest)]
    parts = out if splits == 1 else out.new_empty(splits, rows, columns, dtype=torch.float32)
    launch(
        _tall, (ceil_div(rows, tiling.rows), ceil_div(columns, tiling.columns), splits),
        TensorDescriptor.from_tensor(x, [tiling.rows, tiling.depth]), *blocks, weight, bias, parts,
        rows, norm_eps or 0.0, columns, depth, ceil_div(depth, splits * tiling.depth) * tiling.depth, tiling.prefetch,
        NORM=norm_eps is not None, GATED=len(halves) == 2, ADD=add and splits == 1,
        BM=tiling.rows, BN=main, REST=rest, BK=tiling.depth, num_warps=tiling.warps, num_stages=tiling.stages,
    )  # fmt: skip
    if splits > 1:
        launch(_add_parts, (ceil_div(out.numel(), 2048),), parts, out, out.numel(), SPLITS=splits, ADD=add, BLOCK=2048)
