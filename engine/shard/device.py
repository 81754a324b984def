"""Settling `auto` for the device, the dtype and the attention kernels."""

import torch

from engine.checkpoints.spec import DecoderSpec
from engine.errors import ConfigError
from engine.kernels import flash
from engine.kernels.attention import attention
from engine.layers.attention import Attend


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


def pick_attention(name: str, device: torch.device, dtype: torch.dtype) -> Attend:
    if name != "auto" and device.type == "cpu":
        raise ConfigError(f"--attention-backend {name} needs a GPU; drop the flag on a CPU")
    if name != "flash":
        return attention
    if not flash.is_installed():
        raise ConfigError("--attention-backend flash needs the vllm package: install Outrider's `flash` extra")
    if dtype == torch.float32 or torch.cuda.get_device_capability()[0] != 9:
        raise ConfigError("--attention-backend flash needs a Hopper GPU and a 16-bit --dtype; use triton")
    return flash.flash_attention
