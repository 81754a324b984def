"""Quantising activations to FP8, with a scale for each row and 128 inputs. RMSNorm is fused in.

A row's RMS changes its scales and not its codes, so it is applied to the scales alone.
"""

import os
from typing import NamedTuple

import torch
from torch import Tensor

from engine.integers import ceil_div, next_power_of_2
from engine.kernels.backend import Value, follow, launch, tl, triton
from engine.kernels.e4m3 import E4M3_MAX, encode
from engine.kernels.quantized.fp8 import ACTIVATION_GROUP

_LEAST_PEAK = 1e-30  # keeps a group of zeros from dividing by zero
_KERNEL_E4M3_MAX = tl.constexpr(E4M3_MAX)
_KERNEL_LEAST_PEAK = tl.constexpr(_LEAST_PEAK)
_INTERPRETED = tl.constexpr(os.environ.get("TRITON_INTERPRET") == "1")


class Fp8Activations(NamedTuple):
    """Rows are padded to a multiple of four, as cuBLAS needs. The padding is undefined."""

    codes: Tensor  # [padded rows, inputs] E4M3
    scales: Tensor  # [inputs / 128, padded rows] float32

    def dequantize(self) -> Tensor:
        groups = self.codes.float().unflatten(1, (-1, ACTIVATION_GROUP))
        return (groups * self.scales.T[:, :, None]).flatten(1)


def _allocate(x: Tensor) -> Fp8Activations:
    padded_rows = ceil_div(len(x), 4) * 4
    codes = x.new_empty(padded_rows, x.shape[1], dtype=torch.float8_e4m3fn)
    scales = x.new_empty(x.shape[1] // ACTIVATION_GROUP, padded_rows, dtype=torch.float32)
    return Fp8Activations(codes, scales)


def quantize_torch(x: Tensor, norm_eps: float | None = None, norm_weight: Tensor | None = None) -> Fp8Activations:
    """Quantise contiguous `x`, or its RMSNorm if `norm_eps` is given. The width must be a multiple of 128."""
    values = x.float() if norm_weight is None else x.float() * norm_weight.float()
    groups = values.unflatten(1, (-1, ACTIVATION_GROUP))
    scales = groups.abs().amax(2).clamp(min=_LEAST_PEAK) * (1 / E4M3_MAX)
    out = _allocate(x)
    out.codes[: len(x)] = (groups * scales.reciprocal()[:, :, None]).flatten(1).to(torch.float8_e4m3fn)
    if norm_eps is not None:
        scales *= torch.rsqrt(x.float().square().mean(1, keepdim=True) + norm_eps)
    out.scales[:, : len(x)] = scales.T
    return out


@triton.jit
def quantize_groups(values: Value) -> tuple[Value, Value]:
    """The codes and scales of float32 `values`, whose last axis is one group."""
    peaks = tl.maximum(tl.max(tl.abs(values), -1), _KERNEL_LEAST_PEAK)
    scales = peaks * (1 / _KERNEL_E4M3_MAX)
    codes = values * tl.expand_dims(tl.div_rn(1.0, scales), -1)
    if _INTERPRETED:  # Triton's interpreter rounds to FP8 wrongly
        return encode(codes).to(tl.float8e4nv, bitcast=True), scales
    return codes.to(tl.float8e4nv), scales


@triton.jit(do_not_specialize=["padded_rows"])
def _quantize(
    x: Value, norm_weight: Value, codes: Value, scales: Value, padded_rows: Value, eps: Value,
    WIDTH: tl.constexpr, GROUPS: tl.constexpr, NORM: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    group = tl.program_id(1) * GROUPS + tl.arange(0, GROUPS)
    column = group[:, None] * 128 + tl.arange(0, 128)[None, :]
    live = column < WIDTH
    if norm_weight is not None:
        gains = tl.load(norm_weight + column, mask=live, other=0.0).to(tl.float32)
    follow(PDL)
    values = tl.load(x + row * WIDTH + column, mask=live, other=0.0).to(tl.float32)
    if NORM:
        inverse_rms = tl.rsqrt(tl.sum(values * values) / WIDTH + eps)
    if norm_weight is not None:
        values *= gains
    group_codes, group_scales = quantize_groups(values)
    if NORM:
        group_scales *= inverse_rms
    tl.store(codes + row * WIDTH + column, group_codes, mask=live)
    tl.store(scales + group * padded_rows + row, group_scales, mask=group < WIDTH // 128)


def quantize_triton(x: Tensor, norm_eps: float | None = None, norm_weight: Tensor | None = None) -> Fp8Activations:
    rows, width = x.shape
    out = _allocate(x)
    row_groups = width // ACTIVATION_GROUP
    groups = next_power_of_2(row_groups)
    if norm_eps is None:  # only the norm needs a whole row in one program
        groups = min(groups, 16)
    launch(
        _quantize, (rows, ceil_div(row_groups, groups)), x, norm_weight, *out, len(out.codes), norm_eps or 0.0,
        WIDTH=width, GROUPS=groups, NORM=norm_eps is not None, num_warps=min(max(groups // 4, 1), 16),
    )  # fmt: skip
    return out
