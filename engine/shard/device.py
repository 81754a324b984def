"""Settling `auto` for the device, the dtype and the attention kernels."""

import logging

import torch

from engine.checkpoints.spec import DecoderSpec
from engine.config import EngineConfig
from engine.errors import ConfigError
from engine.kernels.attention import flash
from engine.kernels.attention.paged import attention
from engine.layers.attention import Attend

logger = logging.getLogger(__name__)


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


def pick_attention(config: EngineConfig, device: torch.device, dtype: torch.dtype, head_dim: int) -> Attend:
    name = config.attention_backend
    if name != "auto" and device.type == "cpu":
        raise ConfigError(f"--attention-backend {name} needs a GPU; drop the flag on a CPU")
    if name == "triton" or device.type == "cpu":
        return attention
    if (lacking := flash.obstacle(dtype, head_dim)) is not None:
        if name == "flash":
            raise ConfigError(f"--attention-backend flash needs {lacking}; or use triton")
        if flash.is_installed():
            logger.info("attention runs on Triton, as FlashAttention needs %s", lacking)
        return attention
    if name == "auto":
        logger.info("attention runs on FlashAttention in large prefills, and on Triton in rounds, trees included")
        return flash.faster_attention
    if config.speculative_eagle_topk > 1:
        logger.info("FlashAttention has no tree mask, so draft trees use the Triton kernel")
    return flash.flash_attention
