"""The matrix product for about 33 to 128 rows, on Hopper.

Every program reads all the rows, so there is about one program for each SM, fed by the tensor memory accelerator (TMA).
Where there are too few outputs for that, K is split over several programs, and a second kernel adds up their sums.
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
def _write_tile(
    total: Value, scale: Value, bias: Value, targets: Value, live: Value, first_column: Value, N: Value,
    GATED: tl.constexpr, ADD: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr,
) -> None:  # fmt: skip
    n = first_column + tl.arange(0, BN)[None, :]
    total *= scale
    if GATED:
        total, up = total.reshape(BM, 2, BN).permute(0, 2, 1).split()
    if bias is not None:  # only the first split adds it
        has_bias = n < tl.where(tl.program_id(2) == 0, N, 0)
        total += tl.load(bias + n, mask=has_bias, other=0.0).to(tl.float32)
        if GATED:
            up += tl.load(bias + N + n, mask=has_bias, other=0.0).to(tl.float32)
    if GATED:
        total *= tl.sigmoid(total) * up
    if ADD:
        total += tl.load(targets + n, mask=live & (n < N)).to(tl.float32)
    tl.store(targets + n, total, mask=live & (n < N))


@triton.jit(do_not_specialize=["rows", "prefetch"])
def _tma_gemm(
    x: Value, main: Value, rest: Value, weight: Value, bias: Value, out: Value,
    rows: Value, eps: Value, N: Value, K: Value, k_per_split: Value, prefetch: Value,
    NORM: tl.constexpr, GATED: tl.constexpr, ADD: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, REST: tl.constexpr, BK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A program has `BN + REST` columns, as two tiles. TMA reads zeros beyond a tensor's edge."""
    first_row = tl.program_id(0) * BM
    first_column = tl.program_id(1) * (BN + REST)
    k_begin = tl.program_id(2) * k_per_split
    k_end = tl.minimum(k_begin + k_per_split, K)
    if PDL:
        n = tl.minimum(first_column + tl.arange(0, 2 * BN if REST else BN), tl.minimum(first_column + BN + REST, N) - 1)
        for half in tl.static_range(1 + GATED):
            row_starts = weight + (half * N + n).to(tl.int64)[:, None] * K + k_begin
            prefetch_rows(row_starts, tl.minimum(prefetch, k_end - k_begin))
    wait(PDL)

    total = tl.zeros([BM, (1 + GATED) * BN], tl.float32)
    if REST:
        rest_total = tl.zeros([BM, (1 + GATED) * REST], tl.float32)
    squares = tl.zeros([BM, BK], tl.float32)
    for start in range(k_begin, k_end, BK):
        tile = x.load([first_row, start])
        total = tl.dot(tile, main.load([0, first_column, start]).reshape((1 + GATED) * BN, BK).T, total)
        if REST:
            rest_weights = rest.load([0, first_column + BN, start]).reshape((1 + GATED) * REST, BK)
            rest_total = tl.dot(tile, rest_weights.T, rest_total)
        if NORM:
            squares += tile.to(tl.float32) * tile.to(tl.float32)
            total = await_product(total, PDL)
            if REST:
                rest_total = await_product(rest_total, PDL)

    m = first_row + tl.arange(0, BM)[:, None]
    scale = tl.rsqrt(tl.sum(squares, 1) / K + eps)[:, None] if NORM else 1.0
    targets = out + (tl.program_id(2) * rows + m) * N
    _write_tile(total, scale, bias, targets, m < rows, first_column, N, GATED, ADD, BM, BN)
    if REST:
        _write_tile(rest_total, scale, bias, targets, m < rows, first_column + BN, N, GATED, ADD, BM, REST)


@triton.jit
def _add_splits(
    parts: Value, out: Value, size: Value,
    SPLITS: tl.constexpr, ADD: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    follow(PDL)
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total = tl.load(out + index, mask=index < size).to(tl.float32) if ADD else tl.zeros([BLOCK], tl.float32)
    for split in tl.static_range(SPLITS):
        total += tl.load(parts + split * size + index, mask=index < size)
    tl.store(out + index, total, mask=index < size)


def tma_gemm(
    tiling: Tiling, x: Tensor, weight: Tensor, bias: Tensor | None, norm_eps: float | None, out: Tensor, add: bool
) -> None:
    """Write or add `x @ weight.T` to `out`, for 16-bit operands. It is gated if `out` has half as many columns."""
    rows, inputs = x.shape
    columns = out.shape[1]
    splits = tiling.splits
    halves = weight.view(-1, columns, inputs)
    main = next_power_of_2(tiling.columns + 1) // 2  # rounded down to a power of two
    assert splits == 1 or (len(halves) == 1 and norm_eps is None), "a gated or normed product cannot be split along K"
    rest = tiling.columns - main
    blocks = [
        size and TensorDescriptor.from_tensor(halves, [len(halves), size, tiling.inputs]) for size in (main, rest)
    ]
    parts = out if splits == 1 else out.new_empty(splits, rows, columns, dtype=torch.float32)
    k_per_split = ceil_div(inputs, splits * tiling.inputs) * tiling.inputs
    launch(
        _tma_gemm, (ceil_div(rows, tiling.rows), ceil_div(columns, tiling.columns), splits),
        TensorDescriptor.from_tensor(x, [tiling.rows, tiling.inputs]), *blocks, weight, bias, parts,
        rows, norm_eps or 0.0, columns, inputs, k_per_split, tiling.prefetch,
        NORM=norm_eps is not None, GATED=len(halves) == 2, ADD=add and splits == 1,
        BM=tiling.rows, BN=main, REST=rest, BK=tiling.inputs, num_warps=tiling.warps, num_stages=tiling.stages,
    )  # fmt: skip
    if splits > 1:
        launch(_add_splits, (ceil_div(out.numel(), 2048),), parts, out, out.numel(), SPLITS=splits, ADD=add, BLOCK=2048)
