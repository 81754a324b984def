"""FP8 and 4-bit weights, which stay packed on the device.

A norm's weight cannot be folded into them without rounding them again, so it is applied to the activations.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby

import torch
from torch import Tensor

from engine.checkpoints.quantization import Quantization, WeightFormat
from engine.checkpoints.quantization.codes import ALL, Codes, Fp8Codes, join, local_group_size
from engine.checkpoints.quantization.four_bit import Int4Format, StackedMxfp4Format
from engine.checkpoints.quantization.fp8 import Fp8Format
from engine.checkpoints.weights import Weights
from engine.errors import ConfigError
from engine.kernels.gemm.experts import ExpertParams, Routes
from engine.kernels.gemm.swiglu import swiglu_torch
from engine.kernels.quantized.expand import QuantizedWeight
from engine.kernels.quantized.experts import quantized_experts
from engine.kernels.quantized.four_bit import four_bit_bytes, pack_four_bit
from engine.kernels.quantized.fp8 import fp8_bytes, pack_fp8
from engine.kernels.quantized.linear import quantized_linear
from engine.layers.linear.base import (
    Experts,
    ExpertsSpec,
    Linear,
    LinearPart,
    LinearSpec,
    length_of,
    load_bias,
    load_expert_params,
)
from engine.layers.linear.dense import DenseMethod


@dataclass(frozen=True)
class QuantizedLinear:
    weight: QuantizedWeight
    bias: Tensor | None
    norm_weight: Tensor | None

    def __call__(
        self, x: Tensor, norm_eps: float | None = None, gated: bool = False, residual: Tensor | None = None
    ) -> Tensor:
        if norm_eps is not None:
            return quantized_linear(x, self.weight, self.bias, norm_eps, self.norm_weight, gated, residual)
        if self.norm_weight is not None:
            x = torch.mul(x, self.norm_weight, out=torch.empty_like(x))
        return quantized_linear(x, self.weight, self.bias, gated=gated, residual=residual)


@dataclass(frozen=True)
class MixedLinear:
    """A fused layer whose parts have different formats, and so need a product each."""

    parts: Sequence[Linear]
    row_order: Tensor | None

    def __call__(
        self, x: Tensor, norm_eps: float | None = None, gated: bool = False, residual: Tensor | None = None
    ) -> Tensor:
        out = torch.cat([part(x, norm_eps) for part in self.parts], dim=1)
        if self.row_order is not None:
            out = out.index_select(1, self.row_order)
        if gated:
            out = swiglu_torch(out)
        return out if residual is None else residual.add_(out)


@dataclass(frozen=True)
class QuantizedExperts:
    gate_up: QuantizedWeight
    down: QuantizedWeight
    params: ExpertParams

    def __call__(self, x: Tensor, routes: Routes, residual: Tensor | None) -> Tensor:
        return quantized_experts(x, routes, self.gate_up, self.down, residual, self.params)


class QuantizedMethod:
    """Modules that the checkpoint leaves in 16 bits go to the dense method."""

    def __init__(self, quantization: Quantization, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self._quantization = quantization
        self._dense = DenseMethod(dtype)

    def load(self, weights: Weights, spec: LinearSpec, norm_weight: Tensor | None = None) -> Linear:
        read = [(part, _read_part(weights, part, spec)) for part in spec.parts]
        runs = [list(run) for _, run in groupby(read, key=lambda each: each[1] and each[1].layout)]
        if len(runs) == 1:
            return self._load_alike(weights, spec, [codes for _, codes in read], norm_weight)
        linears = []
        for run in runs:
            run_spec = replace(spec, parts=tuple(part for part, _ in run), row_order=None)
            linears.append(self._load_alike(weights, run_spec, [codes for _, codes in run], norm_weight))
        return MixedLinear(linears, None if spec.row_order is None else spec.row_order.to(weights.device))

    def _load_alike(
        self, weights: Weights, spec: LinearSpec, parts: list[Codes | None], norm_weight: Tensor | None
    ) -> Linear:
        quantized = [codes for codes in parts if codes is not None]
        if not quantized:
            return self._dense.load(weights, spec, norm_weight)
        order = ALL if spec.row_order is None else spec.row_order
        fused = join(quantized, lambda tensors: torch.cat(tensors)[order])
        return QuantizedLinear(_pack(fused), load_bias(weights, spec), norm_weight)

    def load_experts(self, weights: Weights, spec: ExpertsSpec) -> Experts:
        if spec.interleaved or f"{spec.module}.gate_up_proj" in weights:
            names = [f"{spec.module}.gate_up_proj", f"{spec.module}.down_proj"]
            read = _read_stacked_experts
        else:
            names = [f"{spec.module}.{n}.{name}.weight" for n in range(spec.num_experts) for name in spec.projections]
            read = _read_separate_experts
        # One kernel runs all of a layer's experts, so a layer whose experts differ in format is expanded.
        if all(map(weights.linear_format, names)) and (codes := read(weights, spec)):
            gate_up, down = map(_pack, codes)
            return QuantizedExperts(gate_up, down, load_expert_params(weights, spec))
        return self._dense.load_experts(weights, spec)

    def weight_bytes(self, spec: LinearSpec) -> int:
        total = 0
        for part in spec.parts:
            weight_format = self._quantization.expected_format(part.module)
            if weight_format is None:
                total += self._dense.weight_bytes(replace(spec, parts=(part,)))
            else:
                rows = range(part.out_features)[part.rows]
                total += _packed_bytes(weight_format, rows, spec.in_features, spec.columns, spec.row_order is not None)
        return total

    def experts_bytes(self, spec: ExpertsSpec) -> int:
        gate, up, down = (self._quantization.expected_format(f"{spec.module}.0.{name}") for name in spec.projections)
        if gate is not None and spec.interleaved != isinstance(gate, StackedMxfp4Format):
            raise ConfigError(
                f"the experts in {spec.module} cannot be served in {self._quantization.describe()}: gpt-oss's are read "
                "in 16 bits or as quant_method mxfp4, and no other family's are read as that method"
            )
        if gate is None or down is None or gate != up:
            return self._dense.experts_bytes(spec)
        gate_bytes = _packed_bytes(gate, range(spec.intermediate_size)[spec.local_columns], spec.hidden_size, ALL)
        down_bytes = _packed_bytes(down, range(spec.hidden_size), spec.intermediate_size, spec.local_columns)
        return spec.local_shape[0] * (2 * gate_bytes + down_bytes)


def _read_part(weights: Weights, part: LinearPart, spec: LinearSpec) -> Codes | None:
    name = f"{part.module}.weight"
    if weights.linear_format(name) is None:
        return None
    return weights.codes(name, part.out_features, spec.in_features, part=(part.rows, spec.columns))


def _read_stacked_experts(weights: Weights, spec: ExpertsSpec) -> tuple[Codes, Codes] | None:
    gate_up_shape = (spec.num_experts, 2 * spec.intermediate_size, spec.hidden_size)
    halves = [
        weights.codes(f"{spec.module}.gate_up_proj", *gate_up_shape, part=(spec.local_experts, rows))
        for rows in spec.stacked_rows
    ]
    down_shape = (spec.num_experts, spec.hidden_size, spec.intermediate_size)
    down = weights.codes(f"{spec.module}.down_proj", *down_shape, part=(spec.local_experts, ALL, spec.local_columns))
    return join(halves, partial(torch.cat, dim=1)), down


def _read_separate_experts(weights: Weights, spec: ExpertsSpec) -> tuple[Codes, Codes] | None:
    """`None` if the experts' formats differ."""
    up_shape = (spec.intermediate_size, spec.hidden_size)
    halves = []
    downs = []
    for expert in range(spec.num_experts):
        gate, up, down = (f"{spec.module}.{expert}.{projection}.weight" for projection in spec.projections)
        if spec.local_experts.start <= expert < spec.local_experts.stop:
            halves += [weights.codes(name, *up_shape, part=(spec.local_columns,)) for name in (gate, up)]
            downs.append(weights.codes(down, *reversed(up_shape), part=(ALL, spec.local_columns)))
        else:
            weights.leave(gate, up, down)
    if any(len({codes.layout for codes in same_role}) > 1 for same_role in (halves, downs)):
        return None
    gate_up = join(halves, lambda tensors: torch.cat(tensors).unflatten(0, (len(downs), -1)))
    return gate_up, join(downs, torch.stack)


def _pack(codes: Codes) -> QuantizedWeight:
    if isinstance(codes, Fp8Codes):
        return pack_fp8(codes.codes, codes.scales, codes.weight_only)
    row_scales = None if codes.tensor_scales is None else codes.tensor_scales[..., 0]
    if row_scales is not None and codes.divides:
        row_scales = 1 / row_scales
    return pack_four_bit(codes.codes, codes.scales, codes.zeros, codes.e2m1, row_scales)


def _packed_bytes(
    weight_format: WeightFormat, rows: range, in_features: int, columns: slice, reordered: bool = False
) -> int:
    shape = (len(rows), length_of(columns, in_features))
    group_size = local_group_size(weight_format.group_size, in_features, columns)
    if isinstance(weight_format, Fp8Format):
        block_rows = 1 if reordered else math.gcd(weight_format.block_rows, rows.start, len(rows))
        return fp8_bytes(shape, group_size, block_rows, weight_format.power_of_two_scales)
    if isinstance(weight_format, Int4Format):
        return four_bit_bytes(shape, group_size, torch.float16, zeros=not weight_format.symmetric)
    return four_bit_bytes(shape, group_size, torch.float8_e4m3fn, row_scales=weight_format.group_size == 16)  # NVFP4
