"""Random weights in each format, with their values worked out apart from the packing."""

from dataclasses import replace
from typing import NamedTuple

import torch

from engine.integers import ceil_div
from engine.kernels.quantized.four_bit import four_bit_bytes, pack_four_bit
from engine.kernels.quantized.fp8 import fp8_bytes, pack_fp8

E2M1 = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0]


class Format(NamedTuple):
    code: str
    group_size: int | None  # None is a whole row
    scale_dtype: torch.dtype
    block_rows: int = 1
    zeros: bool = False
    row_scales: bool = False
    fp8_activations: bool = False


FORMATS = {
    "fp8-block": Format("e4m3", 128, torch.float32, block_rows=128, fp8_activations=True),
    "fp8-group": Format("e4m3", 128, torch.float32, fp8_activations=True),
    "fp8-row": Format("e4m3", None, torch.float32, fp8_activations=True),
    "fp8-block-weight-only": Format("e4m3", 128, torch.float32, block_rows=128),
    "fp8-row-weight-only": Format("e4m3", None, torch.bfloat16),
    "mxfp8": Format("e4m3", 32, torch.float8_e8m0fnu),
    "w4a16": Format("int4", 128, torch.bfloat16),
    "awq": Format("int4", 32, torch.float16, zeros=True),
    "gptq-row": Format("int4", None, torch.float32, zeros=True),
    "nvfp4": Format("e2m1", 16, torch.float8_e4m3fn, row_scales=True),
    "mxfp4": Format("e2m1", 32, torch.float8_e8m0fnu),
}


def random_weight(form, *shape):
    """A packed weight that keeps its input's size, and its values in float32."""
    *experts, outputs, inputs = shape
    group_size = form.group_size or inputs
    groups = inputs // group_size
    if form.code == "e4m3":
        codes = (torch.randn(shape) * 100).clamp(-448, 448).to(torch.float8_e4m3fn)
        values = codes.float()
    else:
        codes = torch.randint(16, shape, dtype=torch.uint8)
        values = torch.tensor(E2M1)[codes.int()] if form.code == "e2m1" else codes.float() - 8
    zeros = None
    if form.zeros:
        zeros = torch.randint(16, (*experts, outputs, groups), dtype=torch.uint8)
        values = codes.float() - zeros.repeat_interleave(group_size, -1)

    typical = 1 / (float(values.std()) * inputs**0.5)
    scales = torch.exp2(torch.rand(*experts, ceil_div(outputs, form.block_rows), groups) * 3 - 2)
    scales = scales.repeat_interleave(form.block_rows, -2)[..., :outputs, :]
    row_scales = (torch.rand(*experts, outputs) + 0.5) * typical / 100 if form.row_scales else None
    scales = (scales * (100 if form.row_scales else typical)).to(form.scale_dtype)
    factors = scales.float() * row_scales[..., None] if form.row_scales else scales.float()
    values = values * factors.repeat_interleave(group_size, -1)
    if form.code == "e4m3":
        return replace(pack_fp8(codes, scales.float()), fp8_activations=form.fp8_activations), values
    return pack_four_bit(codes, scales, zeros, form.code == "e2m1", row_scales), values


def planned_bytes(form, *shape):
    group_size = form.group_size or shape[-1]
    if form.code == "e4m3":
        return fp8_bytes(shape, group_size, form.block_rows, form.scale_dtype == torch.float8_e8m0fnu)
    return four_bit_bytes(shape, group_size, form.scale_dtype, form.zeros, form.row_scales)
