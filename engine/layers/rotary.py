"""Rotary position embeddings."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

ROPE_TYPES = ("default", "linear", "llama3", "yarn", "proportional")


@dataclass(frozen=True)
class RopeSpec:
    head_dim: int
    rotary_dim: int
    """How many of a head's leading dimensions rotate. Below `head_dim`, this is partial RoPE."""
    parameters: dict[str, Any] = field(hash=False)
    """As transformers' `rope_parameters`."""

    def table(self, num_positions: int, device: torch.device) -> Tensor:
        """[num_positions, head_dim] float32: the cosines, then the sines. Pairs that do not rotate get 1 and 0."""
        exponents = torch.arange(0, self.rotary_dim, 2, device=device).float() / self.rotary_dim
        inv_freq = 1 / self.parameters["rope_theta"] ** exponents
        if self.parameters["rope_type"] == "proportional":
            # The slowest pairs stand still. Unlike in partial RoPE, the others keep a whole head's frequencies.
            inv_freq[int(self.parameters.get("partial_rotary_factor", 1) * self.rotary_dim // 2) :] = 0
            inv_freq /= self.parameters.get("factor", 1)
        elif self.parameters["rope_type"] != "default":
            inv_freq = inv_freq.lerp(inv_freq / self.parameters["factor"], self._interpolated(inv_freq).clamp(0, 1))
        mscale = self._yarn_mscale() if self.parameters["rope_type"] == "yarn" else 1.0
        angles = torch.arange(num_positions, device=device).float().outer(inv_freq)
        zeros = angles.new_zeros(num_positions, (self.head_dim - self.rotary_dim) // 2)
        return torch.cat([angles.cos() * mscale, zeros + 1, angles.sin() * mscale, zeros], dim=1)

    def head_order(self) -> Tensor:
        """A permutation of a head that puts each rotating pair half a head apart, as the kernel expects.

        It lets one kernel serve partial RoPE too. Permuting queries and keys alike leaves their scores unchanged.
        """
        rotating, fixed = torch.arange(self.head_dim).tensor_split([self.rotary_dim])
        return torch.cat([rotating.view(2, -1), fixed.view(2, len(fixed) // 2)], dim=1).flatten()

    def _interpolated(self, inv_freq: Tensor) -> Tensor:
        """For each frequency, how far it moves from its own value (0) to that value over the factor (1)."""
        rope = self.parameters
        if rope["rope_type"] == "llama3":
            rotations = rope["original_max_position_embeddings"] * inv_freq / (2 * math.pi)
            return (rope["high_freq_factor"] - rotations) / (rope["high_freq_factor"] - rope["low_freq_factor"])
        if rope["rope_type"] == "yarn":
            return self._yarn_ramp().to(inv_freq.device)
        return torch.ones_like(inv_freq)

    def _yarn_ramp(self) -> Tensor:
        rope = self.parameters

        def pair_that_rotates(times: float) -> float:
            """The index of the pair that rotates so many times over the original context."""
            wavelength = rope["original_max_position_embeddings"] / (2 * math.pi * times)
            return self.rotary_dim / 2 * math.log(wavelength, rope["rope_theta"])

        low = pair_that_rotates(rope.get("beta_fast") or 32)
        high = pair_that_rotates(rope.get("beta_slow") or 1)
        if rope.get("truncate", True):
            low = math.floor(low)
            high = math.ceil(high)
        low = max(low, 0)
        high = min(high, self.rotary_dim - 1)
        return (torch.arange(self.rotary_dim // 2) - low) / (high - low or 1e-3)

    def _yarn_mscale(self) -> float:
        rope = self.parameters
        if rope.get("attention_factor") is not None:
            return rope["attention_factor"]
        growth = 0.1 * math.log(max(rope["factor"], 1))
        if rope.get("mscale") and rope.get("mscale_all_dim"):
            return (1 + growth * rope["mscale"]) / (1 + growth * rope["mscale_all_dim"])
        return 1 + growth
