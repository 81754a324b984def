"""Linear layers. A `LinearMethod` loads, splits and multiplies the weights of one format."""

import torch

from engine.checkpoints.quantization import BlockFp8
from engine.layers.linear.base import Experts, ExpertsSpec, Linear, LinearMethod, LinearPart, LinearSpec
from engine.layers.linear.dense import DenseMethod

__all__ = ["Experts", "ExpertsSpec", "Linear", "LinearMethod", "LinearPart", "LinearSpec", "find_linear_method"]


def find_linear_method(quantization: BlockFp8 | None, dtype: torch.dtype) -> LinearMethod:
    """The method for a checkpoint. Block FP8 is expanded as it is read, so it is dense too."""
    return DenseMethod(dtype)
