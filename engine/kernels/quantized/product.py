"""Launching one quantised product, dense or routed, at a given tiling."""

from typing import Any, TypeGuard

import torch
from torch import Tensor

from engine.integers import ceil_div, next_power_of_2
from engine.kernels.backend import TensorDescriptor, launch
from engine.kernels.gemm.experts import Routes
from engine.kernels.norm import rms_norm_triton
from engine.kernels.quantized.activations import quantize_triton
from engine.kernels.quantized.expand import QuantizedWeight, expands_in_tiles, operands
from engine.kernels.quantized.four_bit import STRIP_ROWS, FourBitWeight
from engine.kernels.quantized.fp8 import ACTIVATION_GROUP, Fp8Weight
from engine.kernels.quantized.fp8_gemm import fp8_gemm
from engine.kernels.quantized.tiles import finish
from engine.kernels.quantized.tilings import Family, Release, Tiling
from engine.kernels.quantized.weight_only import weight_only_gemm


def quantizes_activations(weight: QuantizedWeight, dtype: torch.dtype) -> TypeGuard[Fp8Weight]:
    return isinstance(weight, Fp8Weight) and weight.fp8_activations and dtype != torch.float32


def kernel_family(weight: QuantizedWeight, dtype: torch.dtype, gated: bool) -> Family | None:
    """Which tilings suit `weight`, or `None` if it has so odd a shape that no kernel reads it."""
    if quantizes_activations(weight, dtype):
        return "fp8"
    halves_share_strip = gated and isinstance(weight, FourBitWeight) and weight.shape[-2] % (2 * STRIP_ROWS) != 0
    if halves_share_strip or not expands_in_tiles(weight):
        return None
    if dtype == torch.float32:
        return "float32"
    if isinstance(weight, Fp8Weight):
        return "fp8-weight-only"
    return "fp4" if weight.e2m1 else "int4"


def multiply(
    tiling: Tiling,
    x: Tensor,
    weight: QuantizedWeight,
    out: Tensor,
    bias: Tensor | None = None,
    norm_eps: float | None = None,
    norm_weight: Tensor | None = None,
    add: bool = False,
    routes: Routes | None = None,
) -> None:
    """Write or add the product to `out`. It is gated if `out` is half as wide as the weight is tall.

    With `routes`, `out` has a row for each pair, and `x` one for each pair or for each token.
    """
    height, inputs = weight.shape[-2:]
    share = ceil_div(inputs, tiling.splits * tiling.inputs) * tiling.inputs
    splits = ceil_div(inputs, share)
    is_split = splits > 1
    # Splits write plain sums, and leave all that follows the product to `finish`.
    target = out.new_empty(splits, len(x), height, dtype=torch.float32) if is_split else out
    own_bias = None if is_split else bias
    release = Release.AT_START if is_split and tiling.release == Release.AT_END else tiling.release
    columns = target.shape[-1]

    column_tiles = ceil_div(height, tiling.outputs)
    if routes is None:
        experts = 0
        grid = (ceil_div(len(x), tiling.rows), column_tiles, splits)
        routing: tuple[Any, ...] = (None, None, len(x), experts, 0)
    else:
        experts = len(routes.counts)
        most_row_tiles = min(experts, len(out)) + len(out) // tiling.rows
        grid = (column_tiles, most_row_tiles, 1)
        routing = (routes.counts, routes.pairs, routes.pairs.shape[1], experts, len(out) // len(x))
    shared = (
        own_bias,
        target,
        *routing,
        int(add and not is_split),
        tiling.prefetch,
        int(release),
        columns,
        inputs,
        share,
    )
    options = {
        "GATED": columns != height,
        "LANES": max(next_power_of_2(experts), 32),
        "BM": tiling.rows,
        "BN": tiling.outputs,
        "BK": tiling.inputs,
        "SLICES": tiling.slices,
        "STAGES": tiling.stages,
        "num_warps": tiling.warps,
    }

    if quantizes_activations(weight, x.dtype):
        row_scales = None
        x_scales = None
        if norm_eps is not None or not tiling.fuse_quantize:
            x, x_scales = quantize_triton(x, norm_eps, norm_weight)
        half_outputs = tiling.outputs * columns // height
        x_tiles = None
        code_tiles = None
        if tiling.tma:
            halves = weight.codes.view(-1, columns, inputs)
            x_tiles = TensorDescriptor.from_tensor(x, [tiling.rows, ACTIVATION_GROUP])
            code_tiles = TensorDescriptor.from_tensor(halves, [len(halves), half_outputs, ACTIVATION_GROUP])
        one_block = tiling.rows >= 64 and weight.block_rows % half_outputs == 0 and columns % half_outputs == 0
        launch(
            fp8_gemm, grid, x, x_tiles, x_scales, len(x), weight.codes, code_tiles, weight.scales, *shared,
            GROUP=0 if weight.group_size == inputs else weight.group_size, BLOCK_ROWS=weight.block_rows,
            ONE_BLOCK=one_block, **options,
        )  # fmt: skip
    else:
        if norm_eps is not None:
            x = rms_norm_triton(x, norm_eps, norm_weight)
        codes, scales, zeros, row_scales, constants = operands(weight, x.dtype)
        x_tiles = TensorDescriptor.from_tensor(x, [tiling.rows, tiling.inputs]) if tiling.tma else None
        launch(
            weight_only_gemm, grid, x, x_tiles, codes, scales, zeros, None if is_split else row_scales, *shared,
            EVEN_K=inputs % tiling.inputs == 0, **constants, **options,
        )  # fmt: skip
    if is_split:
        finish(target, row_scales, bias, out, add, early=tiling.release != Release.AT_END)
