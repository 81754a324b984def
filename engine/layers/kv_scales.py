"""The scales of an FP8 KV cache, as a checkpoint's calibration gives them."""

import torch
from torch import Tensor

from engine.checkpoints.weights import Weights
from engine.errors import ConfigError

# Under `self_attn`, as compressed-tensors, ModelOpt, vLLM's own exports and older FP8 checkpoints name them.
_KEY_NAMES = ("k_scale", "k_proj.k_scale", "attn.k_scale", "kv_scale")
_VALUE_NAMES = ("v_scale", "v_proj.v_scale", "attn.v_scale", "kv_scale")
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def read_kv_scales(weights: Weights, layer: str, num_kv_heads: int, own_heads: slice) -> Tensor:
    """[2, own heads] float32: the key scales and the value scales. A scale that the checkpoint lacks is 1."""
    scales = torch.ones(2, num_kv_heads, dtype=torch.float32, device=weights.device)
    for row, spellings in enumerate((_KEY_NAMES, _VALUE_NAMES)):
        names = (f"{layer}.self_attn.{spelling}" for spelling in spellings)
        name = next((name for name in names if name in weights), None)
        if name is None:
            continue
        count = 1 if weights.peek(name).numel() == 1 else num_kv_heads
        scales[row] = weights.table(name, count, dtypes=_DTYPES)
        if not (scales[row] > 0).all():
            raise ConfigError(
                f"the KV cache scale {name} in {weights.folder} is not positive; use --kv-cache-dtype auto"
            )
    return scales[:, own_heads].contiguous()
