"""Weights in oneDNN's own layout, for a CPU.

torch's default product repacks the weights in every call, which at a round's few rows costs more than the arithmetic.
"""

import platform

import torch
from torch import Tensor

from engine.kernels import backend

_USUAL_ROWS = 8


def pack(weight: Tensor) -> Tensor:
    """`weight` in the form that `product` is fastest with. Only `product` may read the result."""
    onednn = torch.ops.mkldnn
    if backend.uses_triton(weight) or not torch.backends.mkldnn.is_available() or platform.machine() != "x86_64":
        return weight
    supported = {torch.bfloat16: onednn._is_mkldnn_bf16_supported, torch.float16: onednn._is_mkldnn_fp16_supported}
    if weight.dtype in supported and not supported[weight.dtype]():
        return weight
    return onednn._reorder_linear_weight(weight, _USUAL_ROWS)


def product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`x @ weight.T + bias`, whether or not `weight` is packed."""
    if weight.is_mkldnn:
        return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")
    return torch.nn.functional.linear(x, weight, bias)
