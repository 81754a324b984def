"""Weights in the engine's own dtype.

This method folds a norm's weight into the matrix at load, so that one kernel can do the norm and the product.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from engine.checkpoints.quantization.codes import ALL
from engine.checkpoints.weights import Weights
from engine.kernels.gemm.cpu import Packed, pack
from engine.kernels.gemm.experts import ExpertParams, Routes, fused_experts
from engine.kernels.gemm.linear import linear
from engine.layers.linear.base import ExpertsSpec, LinearSpec, load_bias, load_expert_params


@dataclass(frozen=True)
class DenseLinear:
    weight: Packed
    bias: Tensor | None

    def __call__(
        self, x: Tensor, norm_eps: float | None = None, gated: bool = False, residual: Tensor | None = None
    ) -> Tensor:
        return linear(x, self.weight, self.bias, norm_eps, gated, residual)


@dataclass(frozen=True)
class DenseExperts:
    gate_up: Tensor  # [experts, 2 * intermediate_size, hidden_size]
    down: Tensor  # [experts, hidden_size, intermediate_size]
    params: ExpertParams

    def __call__(self, x: Tensor, routes: Routes, residual: Tensor | None) -> Tensor:
        return fused_experts(x, routes, self.gate_up, self.down, residual, self.params)


@dataclass(frozen=True)
class DenseMethod:
    dtype: torch.dtype

    def load(self, weights: Weights, spec: LinearSpec, norm_weight: Tensor | None = None) -> DenseLinear:
        # In 16 bits, fold while reading, so that the weight is rounded once. In float32, leave it to `pack`, which
        # can then keep a 16-bit checkpoint in 16 bits on a CPU.
        fold_in_pack = self.dtype == torch.float32
        scale = None if fold_in_pack else norm_weight
        parts = [
            weights.take(f"{module}.weight", out_features, spec.in_features, scale=scale, part=(rows, spec.columns))
            for module, out_features, rows in spec.parts
        ]
        weight = torch.cat(parts)
        if spec.row_order is not None:
            weight = weight[spec.row_order]
        return DenseLinear(pack(weight, norm_weight if fold_in_pack else None), load_bias(weights, spec))

    def load_experts(self, weights: Weights, spec: ExpertsSpec) -> DenseExperts:
        stacked = spec.interleaved or f"{spec.module}.gate_up_proj" in weights
        load = _load_stacked_experts if stacked else _load_separate_experts
        return DenseExperts(*load(weights, spec), load_expert_params(weights, spec))

    def weight_bytes(self, spec: LinearSpec) -> int:
        return math.prod(spec.local_shape) * self.dtype.itemsize

    def experts_bytes(self, spec: ExpertsSpec) -> int:
        return 3 * math.prod(spec.local_shape) * spec.hidden_size * self.dtype.itemsize


def _load_stacked_experts(weights: Weights, spec: ExpertsSpec) -> tuple[Tensor, Tensor]:
    """From two tensors that hold all experts, as transformers 5 keeps them."""

    def take(projection: str, outputs: int, inputs: int, rows: slice, columns: slice) -> Tensor:
        name = f"{spec.module}.{projection}"
        if spec.interleaved:
            return weights.take(name, spec.num_experts, inputs, outputs, part=(spec.local_experts, columns, rows)).mT
        return weights.take(name, spec.num_experts, outputs, inputs, part=(spec.local_experts, rows, columns))

    halves = [
        take("gate_up_proj", 2 * spec.intermediate_size, spec.hidden_size, rows, ALL) for rows in spec.stacked_rows
    ]
    down = take("down_proj", spec.hidden_size, spec.intermediate_size, ALL, spec.local_columns)
    return torch.cat(halves, dim=1).contiguous(), down.contiguous()


def _load_separate_experts(weights: Weights, spec: ExpertsSpec) -> tuple[Tensor, Tensor]:
    up_shape = (spec.intermediate_size, spec.hidden_size)
    gate_ups = []
    downs = []
    for expert in range(spec.num_experts):
        gate, up, down = (f"{spec.module}.{expert}.{projection}.weight" for projection in spec.projections)
        if spec.local_experts.start <= expert < spec.local_experts.stop:
            halves = [weights.take(name, *up_shape, part=(spec.local_columns,)) for name in (gate, up)]
            gate_ups.append(torch.cat(halves))
            downs.append(weights.take(down, *reversed(up_shape), part=(ALL, spec.local_columns)))
        else:
            weights.leave(gate, up, down)
    return torch.stack(gate_ups), torch.stack(downs)
