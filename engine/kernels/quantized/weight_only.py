"""The product of unquantised activations with a weight that is expanded tile by tile."""

import torch
from torch import Tensor

from engine.integers import ceil_div
from engine.kernels.backend import Value, await_product, follow, launch, tl, triton
from engine.kernels.quantized.expand import QuantizedWeight, expand_tile, make_up, operands, prefetch_tile
from engine.kernels.quantized.tiles import find_expert, let_next_start, wait_for_inputs, write_tile


@triton.jit(do_not_specialize=["rows", "experts", "pairs_per_row", "add", "prefetch_inputs", "release"])
def weight_only_gemm(
    x: Value, x_tiles: Value, codes: Value, scales: Value, zeros: Value, row_scales: Value, bias: Value, out: Value,
    counts: Value, pairs: Value, rows: Value, experts: Value, pairs_per_row: Value,
    add: Value, prefetch_inputs: Value, release: Value, N: Value, K: Value, share: Value,
    CODE: tl.constexpr, SCALE: tl.constexpr, GROUP: tl.constexpr, BLOCK_ROWS: tl.constexpr, NATIVE: tl.constexpr,
    EVEN_K: tl.constexpr, GATED: tl.constexpr, LANES: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, SLICES: tl.constexpr, STAGES: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Launched by `product.multiply`. It is routed if `counts` is given, and each split sums `share` inputs."""
    low = tl.program_id(2) * share
    high = tl.minimum(low + share, K)
    if counts is None:
        tile = tl.program_id(1)
        if PDL:
            count = tl.minimum(prefetch_inputs, high - low)
            prefetch_tile(codes, scales, tile, low, count, N, K, CODE, SCALE, GROUP, GATED, BN)
        wait_for_inputs(PDL)
        let_next_start(release == 0, PDL)
        expert = tl.zeros([], tl.int64)
        sources = tl.program_id(0) * BM + tl.arange(0, BM)
        live = sources < rows
        targets = tl.program_id(2) * rows + sources
    else:
        tile = tl.program_id(0)
        follow(PDL)
        expert, first = find_expert(counts, experts, LANES, BM)
        if expert >= experts:
            return
        expert = expert.to(tl.int64)
        places = first + tl.arange(0, BM)
        live = places < tl.load(counts + expert)
        targets = tl.load(pairs + expert * rows + places, mask=live, other=0)
        sources = targets // pairs_per_row
        if row_scales is not None:
            row_scales += expert * (2 * N if GATED else N)
        if bias is not None:
            bias += expert * (2 * N if GATED else N)

    STEP: tl.constexpr = BK // SLICES
    if SLICES == 1:
        k = tl.arange(0, BK)[None, :]
        inputs = x + sources.to(tl.int64)[:, None] * K + k
        present = live[:, None]
        total = tl.zeros([BN, BM], tl.float32)
    else:
        k = tl.arange(0, SLICES)[:, None, None] * STEP + tl.arange(0, STEP)[None, None, :]
        inputs = x + sources.to(tl.int64)[None, :, None] * K + k
        present = live[None, :, None]
        total = tl.zeros([SLICES, BN, BM], tl.float32)
    for start in tl.range(low, high, BK, num_stages=STAGES):
        if x_tiles is not None:
            values = x_tiles.load([tl.program_id(0) * BM, start])
        else:
            values = tl.load(inputs + start, mask=present if EVEN_K else present & (start + k < K), other=0.0)
        weights = expand_tile(
            codes, scales, zeros, expert, tile, start, N, K,
            CODE, SCALE, GROUP, BLOCK_ROWS, NATIVE, x.dtype.element_ty, GATED, BN, BK, EVEN_K,
        )  # fmt: skip
        if SLICES == 1:
            total = tl.dot(weights, values.T, total, input_precision="ieee")
            # Without this, Triton 3.6 expands the next tile into registers that Hopper's product is still reading.
            total = await_product(total, PDL)
        else:
            # Here Triton gives a thread runs of four inputs, where the packing gives it pairs. Reordering the inputs
            # of both operands alike leaves the sum as it is, and every code in the thread that loaded it.
            weights = weights.reshape(BN, SLICES, STEP // 32, 2, 2, 4, 2).permute(1, 0, 2, 4, 5, 3, 6)
            values = values.reshape(SLICES, BM, STEP // 32, 2, 2, 4, 2).permute(0, 2, 4, 5, 3, 6, 1)
            total = tl.dot(weights.reshape(SLICES, BN, STEP), values.reshape(SLICES, STEP, BM), total)
    let_next_start(release == 1, PDL)
    if SLICES > 1:
        total = tl.sum(total, 0)
    total = make_up(total, CODE, NATIVE, x.dtype.element_ty)
    write_tile(total, row_scales, bias, out, tile, targets, live, N, add, GATED)


@triton.jit
def _expand(
    codes: Value, scales: Value, zeros: Value, row_scales: Value, out: Value, N: Value, K: Value,
    CODE: tl.constexpr, SCALE: tl.constexpr, GROUP: tl.constexpr, BLOCK_ROWS: tl.constexpr, NATIVE: tl.constexpr,
    BN: tl.constexpr, BK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    follow(PDL)
    start = tl.program_id(0) * BK
    tile = tl.program_id(1)
    values = expand_tile(
        codes, scales, zeros, tl.zeros([], tl.int64), tile, start, N, K,
        CODE, SCALE, GROUP, BLOCK_ROWS, NATIVE, out.dtype.element_ty, False, BN, BK, False,
    )  # fmt: skip
    n = tile * BN + tl.arange(0, BN)[:, None]
    k = start + tl.arange(0, BK)[None, :]
    values = make_up(values.to(tl.float32), CODE, NATIVE, out.dtype.element_ty)
    if row_scales is not None:
        values *= tl.load(row_scales + n, mask=n < N)
    tl.store(out + n.to(tl.int64) * K + k, values, mask=(n < N) & (k < K))


def expand_triton(weight: QuantizedWeight, dtype: torch.dtype) -> Tensor:
    """A dense weight in `dtype`, for products with so many rows that cuBLAS repays the copy."""
    outputs, inputs = weight.shape
    *tensors, constants = operands(weight, dtype)
    out = weight.scales.new_empty(outputs, inputs, dtype=dtype)
    grid = (ceil_div(inputs, 256), ceil_div(outputs, 32))
    launch(_expand, grid, *tensors, out, outputs, inputs, **constants, BN=32, BK=256, num_warps=4)
    return out
