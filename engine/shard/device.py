"""What `auto` means for the device and for the attention backend."""

import logging

import torch

from engine.errors import ConfigError
from engine.kernels.attention import flash
from engine.kernels.attention.paged import AttentionBackend, attention
from engine.shard.setup import ShardSetup

logger = logging.getLogger(__name__)


def pick_device(name: str) -> torch.device:
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise ConfigError("--device cuda needs an NVIDIA GPU and a CUDA build of torch; use --device cpu without them")
    if torch.cuda.get_device_capability() < (8, 0):
        raise ConfigError(f"the {torch.cuda.get_device_name()} is older than the kernels support; use --device cpu")
    return torch.device("cuda", torch.cuda.current_device())


def pick_attention(setup: ShardSetup) -> AttentionBackend:
    name = setup.config.attention_backend
    if name != "auto" and setup.device_type == "cpu":
        raise ConfigError(f"--attention-backend {name} needs a GPU; drop the flag on a CPU")
    if name == "triton" or setup.device_type == "cpu":
        return attention
    if setup.target.spec.latent_attention:
        if name == "flash":
            raise ConfigError(f"--attention-backend flash has no latent attention for {setup.target.name}; use triton")
        return attention  # for a draft
    head_dims = {layer.head_dim for layer in setup.target.spec.attention}
    lacking = next(
        filter(None, (flash.obstacle(setup.dtype, setup.kv_dtype, head_dim) for head_dim in head_dims)), None
    )
    if any(layer.sinks for layer in setup.target.spec.attention):
        lacking = "a model without attention sinks"
    if lacking is not None:
        if name == "flash":
            raise ConfigError(f"--attention-backend flash needs {lacking}; or use triton")
        if flash.is_installed():
            logger.info("attention runs on Triton, as FlashAttention needs %s", lacking)
        return attention
    if name == "auto":
        logger.info("attention runs on FlashAttention in large prefills, and on Triton in rounds, trees included")
        return flash.faster_attention
    if setup.config.speculative_eagle_topk > 1:
        logger.info("FlashAttention has no tree mask, so draft trees use the Triton kernel")
    return flash.flash_attention
