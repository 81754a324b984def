"""A dense product with a quantised weight, with what surrounds it: RMSNorm before; bias, SwiGLU and residual after."""

import torch
from torch import Tensor

from engine.kernels.backend import twins
from engine.kernels.gemm.linear import linear_tiled
from engine.kernels.gemm.swiglu import swiglu_torch
from engine.kernels.norm import rms_norm_torch, rms_norm_triton
from engine.kernels.quantized.activations import quantize_torch, quantize_triton
from engine.kernels.quantized.expand import QuantizedWeight, expands_in_tiles
from engine.kernels.quantized.fp8 import Fp8Weight
from engine.kernels.quantized.fp8_gemm import cublas_multiplies, fp8_gemm_cublas
from engine.kernels.quantized.product import kernel_family, multiply, quantizes_activations
from engine.kernels.quantized.tiles import finish
from engine.kernels.quantized.tilings import Tiling, linear_tiling
from engine.kernels.quantized.weight_only import expand_triton

MAX_EXPANDED_BYTES = 1 << 30
"""With many rows, a weight-only product expands its weight into a scratch buffer, unless that would be larger."""


def quantized_linear_torch(
    x: Tensor,
    weight: QuantizedWeight,
    bias: Tensor | None = None,
    norm_eps: float | None = None,
    norm_weight: Tensor | None = None,
    gated: bool = False,
    residual: Tensor | None = None,
    float_out: bool = False,
) -> Tensor:
    """`x @ weight.T + bias`, for contiguous `x`.

    `norm_eps` first applies RMSNorm to `x`, with `norm_weight` [inputs] if that is given too.
    `gated` applies SwiGLU, where `weight` holds the gate's rows and then the up projection's.
    `residual` is added to in place and returned. `float_out` returns float32.
    """
    if quantizes_activations(weight, x.dtype):
        values = quantize_torch(x, norm_eps, norm_weight).dequantize()[: len(x)]
    else:
        values = x if norm_eps is None else rms_norm_torch(x, norm_eps, norm_weight)
    out = values.float() @ weight.dequantize().T
    if bias is not None:
        out += bias
    if gated:
        out = swiglu_torch(out)
    if residual is not None:
        return residual.add_(out)
    return out.to(torch.float32 if float_out else x.dtype)


def quantized_linear_triton(
    x: Tensor,
    weight: QuantizedWeight,
    bias: Tensor | None = None,
    norm_eps: float | None = None,
    norm_weight: Tensor | None = None,
    gated: bool = False,
    residual: Tensor | None = None,
    float_out: bool = False,
) -> Tensor:
    family = kernel_family(weight, x.dtype, gated)
    tiling = None
    if family is not None:
        outputs, inputs = weight.shape
        can_expand = outputs * inputs * x.element_size() <= MAX_EXPANDED_BYTES
        use_cublas = cublas_multiplies(outputs) if family == "fp8" else can_expand
        tiling = linear_tiling(family, len(x), outputs, inputs, gated, use_cublas)
    return quantized_linear_tiled(tiling, x, weight, bias, norm_eps, norm_weight, gated, residual, float_out)


def quantized_linear_tiled(
    tiling: Tiling | None,
    x: Tensor,
    weight: QuantizedWeight,
    bias: Tensor | None = None,
    norm_eps: float | None = None,
    norm_weight: Tensor | None = None,
    gated: bool = False,
    residual: Tensor | None = None,
    float_out: bool = False,
) -> Tensor:
    """`quantized_linear_triton` at a given tiling, or through cuBLAS for `None`."""
    if tiling is None and not quantizes_activations(weight, x.dtype):
        expanded = expand_triton(weight, x.dtype) if expands_in_tiles(weight) else weight.dequantize().to(x.dtype)
        if norm_eps is not None:
            x = rms_norm_triton(x, norm_eps, norm_weight)
        return linear_tiled(None, x, expanded, bias, None, gated, residual, float_out)

    add = residual is not None
    out_dtype = torch.float32 if float_out else x.dtype
    out_shape = (len(x), weight.shape[0] // 2 if gated else weight.shape[0])
    if tiling is not None:
        out = x.new_empty(out_shape, dtype=out_dtype) if residual is None else residual
        multiply(tiling, x, weight, out, bias, norm_eps, norm_weight, add)
        return out

    assert isinstance(weight, Fp8Weight)
    sums, row_scales = fp8_gemm_cublas(quantize_triton(x, norm_eps, norm_weight), weight, out_dtype)
    sums = sums[: len(x)]
    if row_scales is None and bias is None and not gated and not add:
        return sums
    out = x.new_empty(out_shape, dtype=out_dtype) if residual is None else residual
    finish(sums[None], row_scales, bias, out, add)
    return out


quantized_linear = twins(quantized_linear_torch, quantized_linear_triton)
