"""Linear layers. A `LinearMethod` loads, splits and multiplies the weights of one format."""

import torch

from engine.checkpoints.quantization import Quantization
from engine.layers.linear.base import Experts, ExpertsSpec, Linear, LinearMethod, LinearPart, LinearSpec
from engine.layers.linear.dense import DenseMethod
from engine.layers.linear.quantized import QuantizedMethod

__all__ = ["Experts", "ExpertsSpec", "Linear", "LinearMethod", "LinearPart", "LinearSpec", "find_linear_method"]


def find_linear_method(quantization: Quantization | None, dtype: torch.dtype) -> LinearMethod:
    return DenseMethod(dtype) if quantization is None else QuantizedMethod(quantization, dtype)
