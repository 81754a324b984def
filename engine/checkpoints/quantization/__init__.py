"""Quantised checkpoints: which format a config gives each module, and how each format's tensors are read."""

from engine.checkpoints.quantization.config import read_quantization
from engine.checkpoints.quantization.scheme import Quantization, WeightFormat

__all__ = ["Quantization", "WeightFormat", "read_quantization"]
