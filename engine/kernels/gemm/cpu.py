"""Weights in the layout that a CPU multiplies fastest.

torch's default product repacks the weights in every call, which at a round's few rows costs more than the arithmetic.
Reading them is most of what is left, so those that came in 16 bits stay in 16 bits, whatever the engine's dtype.
"""

import math
import platform
from dataclasses import dataclass
from typing import TypeAlias

import torch
from torch import Tensor

from engine.kernels import backend

_USUAL_ROWS = 8
_NATIVE = {torch.bfloat16: "avx512_bf16", torch.float16: "avx512_fp16"}  # the instructions that compute in each


@dataclass(frozen=True)
class Fp16Packed:
    """A matrix stored as float16 for FBGEMM, which computes in float32."""

    cells: torch.ScriptObject
    scale: Tensor  # [columns] float32: what the stored columns are to be multiplied by
    dtype: torch.dtype
    device: torch.device


Packed: TypeAlias = Tensor | Fp16Packed


def pack(weight: Tensor, scale: Tensor | None = None) -> Packed:
    """`weight * scale` in the form that `product` is fastest with. Only `product` may read the result."""
    x86 = not backend.uses_triton(weight) and platform.machine() == "x86_64"
    native = x86 and weight.dtype in _NATIVE and torch.cpu.get_capabilities().get(_NATIVE[weight.dtype], False)
    if x86 and not native and (halves := _halve(weight, scale)):
        return halves
    if scale is not None:
        weight = (weight * scale).to(weight.dtype)
    if x86 and (native or weight.dtype == torch.float32) and torch.backends.mkldnn.is_available():
        return torch.ops.mkldnn._reorder_linear_weight(weight, _USUAL_ROWS)
    return weight


def _halve(weight: Tensor, scale: Tensor | None) -> Fp16Packed | None:
    """`None` if float16 would round the weights."""
    if torch.backends.quantized.engine not in ("x86", "fbgemm") or not torch.cpu.get_capabilities().get("avx2"):
        return None
    # With the largest just under 2**15, every bfloat16 down to 2**-32 of it is a float16. The others lose 2**-39 of it.
    _, exponent = math.frexp(max(abs(float(end)) for end in torch.aminmax(weight)))
    if abs(exponent) > 32:  # the inputs, which take the opposite shift, could leave float32's range
        return None
    shift = 2.0 ** (15 - exponent)
    shifted = weight.float() * shift
    if not shifted.half().float().sub_(shifted).abs_().max() <= 2**-25:
        return None
    columns = torch.ones(weight.shape[1], device=weight.device) if scale is None else scale.float()
    return Fp16Packed(torch.ops.quantized.linear_prepack_fp16(shifted), columns / shift, weight.dtype, weight.device)


def product(x: Tensor, weight: Packed, bias: Tensor | None) -> Tensor:
    """`x @ weight.T + bias`, whether or not `weight` is packed. `x` and the result may be float32, in any dtype."""
    if isinstance(weight, Fp16Packed):
        out = torch.ops.quantized.linear_dynamic_fp16(x * weight.scale, weight.cells)
        return out if bias is None else out.add_(bias)
    x = x.to(weight.dtype)
    if weight.is_mkldnn:
        return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")
    return torch.nn.functional.linear(x, weight, bias)
