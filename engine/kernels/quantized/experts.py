"""The experts' products with quantised weights. `gemm/experts.py` explains routes and pairs."""

import torch
from torch import Tensor

from engine.kernels.backend import twins
from engine.kernels.gemm.activation import activate_torch, activate_triton
from engine.kernels.gemm.experts import PLAIN_EXPERTS, ExpertParams, Routes, combine_triton, fused_experts_triton
from engine.kernels.quantized.expand import QuantizedWeight
from engine.kernels.quantized.linear import quantized_linear_torch
from engine.kernels.quantized.product import kernel_family, multiply
from engine.kernels.quantized.tilings import Tiling, expert_tiling, wide_expert_tilings


def quantized_experts_torch(
    x: Tensor,
    routes: Routes,
    gate_up: QuantizedWeight,
    down: QuantizedWeight,
    residual: Tensor | None,
    params: ExpertParams = PLAIN_EXPERTS,
) -> Tensor:
    """Each row's weighted sum of its experts' outputs. `residual` is added to in place and returned.

    `x` is already normalised, as the router saw it. `gate_up` is [experts, 2 * inner, hidden_size], and `down` is
    [experts, hidden_size, inner]. The two may have different formats.
    """
    top_k = routes.topk_weights.shape[1]
    topk_weights = routes.topk_weights.flatten()
    out = torch.zeros_like(x, dtype=torch.float32)
    for expert, count in enumerate(routes.counts.tolist()):
        if count:
            pairs = routes.pairs[expert, :count]
            rows = pairs // top_k
            gate_up_bias, down_bias = params.biases_of(expert)
            inner = quantized_linear_torch(x[rows], gate_up.expert(expert), gate_up_bias, gated=params.is_fused)
            if not params.is_fused:
                inner = activate_torch(inner, params.activation)
            results = quantized_linear_torch(inner, down.expert(expert), down_bias)
            out.index_add_(0, rows, results * topk_weights[pairs, None])
    return out.to(x.dtype) if residual is None else residual.add_(out)


def quantized_experts_triton(
    x: Tensor,
    routes: Routes,
    gate_up: QuantizedWeight,
    down: QuantizedWeight,
    residual: Tensor | None,
    params: ExpertParams = PLAIN_EXPERTS,
) -> Tensor:
    gate_up_family = kernel_family(gate_up, x.dtype, gated=params.is_fused)
    down_family = kernel_family(down, x.dtype, gated=False)
    if gate_up_family is None or down_family is None:
        expanded = [weight.dequantize().to(x.dtype) for weight in (gate_up, down)]
        return fused_experts_triton(x, routes, expanded[0], expanded[1], residual, params)
    pairs = routes.topk_weights.numel()
    experts = len(routes.counts)
    wide_tilings = wide_expert_tilings(down_family, pairs, experts, min(down.shape[1:]))
    if wide_tilings and not params.is_fused and gate_up_family == down_family:
        return quantized_experts_tiled(*wide_tilings, x, routes, gate_up, down, residual, params)
    gate_up_tiling = expert_tiling(gate_up_family, pairs, experts, gate_up.shape[2], gated=params.is_fused)
    down_tiling = expert_tiling(down_family, pairs, experts, down.shape[2], gated=False)
    return quantized_experts_tiled(gate_up_tiling, down_tiling, x, routes, gate_up, down, residual, params)


def quantized_experts_tiled(
    gate_up_tiling: Tiling,
    down_tiling: Tiling,
    x: Tensor,
    routes: Routes,
    gate_up: QuantizedWeight,
    down: QuantizedWeight,
    residual: Tensor | None,
    params: ExpertParams = PLAIN_EXPERTS,
) -> Tensor:
    rows, top_k = routes.topk_weights.shape
    hidden_size = x.shape[1]
    inner = x.new_empty(rows * top_k, down.shape[2] if params.is_fused else gate_up.shape[1])
    multiply(gate_up_tiling, x, gate_up, inner, params.gate_up_bias, routes=routes)
    if not params.is_fused:
        inner = activate_triton(inner, params.activation)
    results = x.new_empty(rows * top_k, hidden_size)
    multiply(down_tiling, inner, down, results, params.down_bias, routes=routes)
    return combine_triton(results, routes, residual)


quantized_experts = twins(quantized_experts_torch, quantized_experts_triton)
