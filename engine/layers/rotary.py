"""RoPE tables."""

import math
from typing import Any

import torch
from torch import Tensor

from engine.checkpoints.spec import DecoderSpec


def rope_table(spec: DecoderSpec, positions: int, device: torch.device) -> Tensor:
    """[positions, head_dim] float32: the cosines and then the sines. Pairs beyond `rotary_dim` do not turn."""
    rope, gain, dim = spec.rope, 1.0, spec.rotary_dim
    frequencies = 1 / rope["rope_theta"] ** (torch.arange(0, dim, 2, device=device).float() / dim)
    if rope["rope_type"] != "default":
        # Every scaling slows each frequency by some share of one factor.
        slowed = torch.ones_like(frequencies)
        if rope["rope_type"] == "llama3":
            turns = rope["original_max_position_embeddings"] * frequencies / (2 * math.pi)
            slowed = (rope["high_freq_factor"] - turns) / (rope["high_freq_factor"] - rope["low_freq_factor"])
        elif rope["rope_type"] == "yarn":
            slowed, gain = _yarn_ramp(rope, dim).to(device), _yarn_gain(rope)
        frequencies = frequencies.lerp(frequencies / rope["factor"], slowed.clamp(0, 1))
    angles = torch.arange(positions, device=device).float().outer(frequencies)
    still = angles.new_zeros(positions, (spec.head_dim - dim) // 2)
    return torch.cat([angles.cos() * gain, still + 1, angles.sin() * gain, still], dim=1)


def lane_order(spec: DecoderSpec) -> Tensor:
    """Reorders a head that turns only its start, so that each pair lies half a head apart, as the table has them.

    Queries and keys that are both reordered give the same scores.
    """
    turning, still = torch.arange(spec.head_dim).tensor_split([spec.rotary_dim])
    return torch.cat([turning.view(2, -1), still.view(2, len(still) // 2)], dim=1).flatten()


def _yarn_ramp(rope: dict[str, Any], dim: int) -> Tensor:
    def pair_turning(times: float) -> float:
        """The pair that turns so many times over the trained context."""
        return dim / 2 * math.log(rope["original_max_position_embeddings"] / (2 * math.pi * times), rope["rope_theta"])

    first, last = pair_turning(rope.get("beta_fast") or 32), pair_turning(rope.get("beta_slow") or 1)
    if rope.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, dim - 1)
    return (torch.arange(dim // 2) - first) / (last - first or 1e-3)


def _yarn_gain(rope: dict[str, Any]) -> float:
    if rope.get("attention_factor") is not None:
        return rope["attention_factor"]
    growth = 0.1 * math.log(max(rope["factor"], 1))
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return (1 + growth * rope["mscale"]) / (1 + growth * rope["mscale_all_dim"])
    return 1 + growth
