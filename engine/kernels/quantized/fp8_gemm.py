"""The product of FP8 activations with FP8 weights.

The tensor cores sum one group of 128 inputs at a time, in reduced precision. Each such sum is then scaled and added up
in float32.
"""

import functools

import torch
from torch import Tensor
from torch.nn.functional import ScalingType, pad, scaled_mm

from engine.kernels.backend import Value, follow, tl, triton
from engine.kernels.quantized.activations import Fp8Activations, quantize_groups
from engine.kernels.quantized.fp8 import ACTIVATION_GROUP, Fp8Weight
from engine.kernels.quantized.tiles import (
    find_expert,
    let_next_start,
    prefetch,
    wait_for_inputs,
    weight_rows,
    write_tile,
)


@triton.jit(do_not_specialize=["padded_rows", "rows", "experts", "pairs_per_row", "add", "prefetch_inputs", "release"])
def fp8_gemm(
    x: Value, x_tiles: Value, x_scales: Value, padded_rows: Value, codes: Value, code_tiles: Value, scales: Value,
    bias: Value, out: Value, counts: Value, pairs: Value, rows: Value, experts: Value, pairs_per_row: Value,
    add: Value, prefetch_inputs: Value, release: Value, N: Value, K: Value, share: Value,
    GROUP: tl.constexpr, BLOCK_ROWS: tl.constexpr, ONE_BLOCK: tl.constexpr, GATED: tl.constexpr, LANES: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, SLICES: tl.constexpr, STAGES: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Launched by `product.multiply`. It is routed if `counts` is given, and each split sums `share` inputs.

    Without `x_scales`, `x` has 16 bits and is quantised here. A GROUP of 0 is a whole row. ONE_BLOCK says that all of
    a tile's rows (or all its gate rows, and all its up rows) have one scale.
    """
    low = tl.program_id(2) * share
    high = tl.minimum(low + share, K)
    tile = tl.program_id(1) if counts is None else tl.program_id(0)
    n = weight_rows(tile, N, BN, GATED)
    row_groups = K // GROUP if GROUP else 1
    if counts is None:
        if PDL:
            prefetch(codes + n.to(tl.int64) * K + low, tl.minimum(prefetch_inputs, high - low))
            prefetch(scales + n // BLOCK_ROWS * row_groups, row_groups * 4)
        wait_for_inputs(PDL)
        let_next_start(release == 0, PDL)
        sources = tl.program_id(0) * BM + tl.arange(0, BM)
        live = sources < rows
        targets = tl.program_id(2) * rows + sources
    else:
        follow(PDL)
        expert, first = find_expert(counts, experts, LANES, BM)
        if expert >= experts:
            return
        expert = expert.to(tl.int64)
        places = first + tl.arange(0, BM)
        live = places < tl.load(counts + expert)
        targets = tl.load(pairs + expert * rows + places, mask=live, other=0)
        sources = targets // pairs_per_row
        height = 2 * N if GATED else N
        codes += expert * height * K
        scales += expert * tl.cdiv(height, BLOCK_ROWS) * row_groups
        if bias is not None:
            bias += expert * height

    weight_starts = codes + n.to(tl.int64) * K
    input_starts = x + sources.to(tl.int64) * K
    scale_starts = scales + n // BLOCK_ROWS * row_groups
    HALF: tl.constexpr = BN // 2 if GATED else BN
    if SLICES > 1:
        slices = tl.arange(0, SLICES)[:, None]
        k = slices[:, :, None] * 128 + tl.arange(0, 128)[None, None, :]
        sums = tl.zeros([SLICES, BN, BM], tl.float32)
        for start in tl.range(low, high, BK, num_stages=STAGES):
            values = tl.load(input_starts[None, :, None] + start + k, mask=live[None, :, None], other=0.0)
            if x_scales is None:
                values, input_scales = quantize_groups(values.to(tl.float32))
            else:
                group_starts = x_scales + (start // 128 + slices) * padded_rows
                input_scales = tl.load(group_starts + sources[None, :], mask=live[None, :], other=0.0)
            weights = tl.load(weight_starts[None, :, None] + start + k, eviction_policy="evict_first")
            group = (start + slices * 128) // GROUP if GROUP else slices * 0
            weight_scales = tl.load(scale_starts[None, :] + group)
            sums += tl.dot(weights, values.permute(0, 2, 1)) * (weight_scales[:, :, None] * input_scales[:, None, :])
        total = tl.sum(sums, 0)
    else:
        k = tl.arange(0, 128)[None, :]
        sums = tl.zeros([BM, BN] if ONE_BLOCK else [BN, BM], tl.float32)
        for step in tl.range(low, high, BK, num_stages=STAGES):
            for part in tl.static_range(BK // 128):
                start = step + part * 128
                if x_tiles is None:
                    values = tl.load(input_starts[:, None] + start + k, mask=live[:, None], other=0.0)
                    weights = tl.load(weight_starts[:, None] + start + k)
                else:
                    values = x_tiles.load([tl.program_id(0) * BM, start])
                    weights = code_tiles.load([0, tile * HALF, start]).reshape(BN, 128)
                input_scales = tl.load(x_scales + start // 128 * padded_rows + sources, mask=live, other=0.0)
                group = start // GROUP if GROUP else 0
                if ONE_BLOCK:
                    # With the activations on the left, a thread has few rows, and so few factors for all its sums.
                    gate_scale = tl.load(scales + tile * HALF // BLOCK_ROWS * row_groups + group)
                    factors = (input_scales * gate_scale)[:, None]
                    if GATED:
                        up_scale = tl.load(scales + (N + tile * HALF) // BLOCK_ROWS * row_groups + group)
                        is_up = (tl.arange(0, BN) & HALF)[None, :] != 0
                        factors = tl.where(is_up, (input_scales * up_scale)[:, None], factors)
                    sums += tl.dot(values, weights.T) * factors
                else:
                    weight_scales = tl.load(scale_starts + group)
                    sums += tl.dot(weights, values.T) * (weight_scales[:, None] * input_scales[None, :])
        total = sums.T if ONE_BLOCK else sums
    let_next_start(release == 1, PDL)
    write_tile(total, None, bias, out, tile, targets, live, N, add, GATED)


@functools.cache
def _is_hopper_exactly() -> bool:
    return torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)


def cublas_multiplies(outputs: int) -> bool:
    """cuBLAS has scales for groups of 128 on Hopper alone."""
    return _is_hopper_exactly() and outputs % 128 == 0


def fp8_gemm_cublas(x: Fp8Activations, weight: Fp8Weight, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    """The product [padded rows, outputs], summed as above, and any scale that each of its columns still needs."""
    scales = weight.scales
    block_rows = weight.block_rows
    remaining = None
    if block_rows != 128 and weight.group_size == weight.shape[1]:
        # cuBLAS is faster with a scale for each 128 rows, so it gets their largest.
        blocks = weight.row_group_scales().view(-1, 128)
        scales = blocks.abs().amax(1, keepdim=True).clamp_(min=1e-30)
        block_rows = 128
        remaining = (blocks / scales).flatten()
    elif block_rows != 128:
        scales = weight.row_group_scales()
    if weight.group_size != ACTIVATION_GROUP:
        scales = scales.repeat_interleave(weight.group_size // ACTIVATION_GROUP, dim=1)
    if block_rows == 128:
        recipe = ScalingType.BlockWise128x128
        missing = -scales.shape[1] % 4
        scales = (pad(scales, (0, missing)) if missing else scales).T
    else:
        recipe = ScalingType.BlockWise1x128
        scales = scales.T.contiguous().T
    out = scaled_mm(x.codes, weight.codes.T, x.scales.T, ScalingType.BlockWise1x128, scales, recipe, output_dtype=dtype)
    return out, remaining
