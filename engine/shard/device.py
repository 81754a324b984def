"""Settling `auto` for the device and the dtype."""

import torch

from engine.checkpoints.spec import DecoderSpec
from engine.errors import ConfigError


def pick_device(name: str) -> torch.device:
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise ConfigError("--device cuda needs an NVIDIA GPU and a CUDA build of torch; use --device cpu without them")
    if torch.cuda.get_device_capability() < (8, 0):
        raise ConfigError(f"the {torch.cuda.get_device_name()} is older than the kernels support; use --device cpu")
    return torch.device("cuda", torch.cuda.current_device())


def pick_dtype(name: str, spec: DecoderSpec, device: torch.device) -> torch.dtype:
    if name != "auto":
        return getattr(torch, name)
    if device.type == "cpu":
        return torch.float32
    return torch.float16 if spec.dtype == "float16" else torch.bfloat16
