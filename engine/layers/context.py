"""What a spec needs in order to build its block on one rank."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from engine.checkpoints.weights import Weights
from engine.kernels.attention.paged import AttentionBackend, attention
from engine.layers.linear import Linear, LinearMethod, LinearSpec, find_linear_method
from engine.layers.rotary import RopeSpec
from engine.parallel import ONE_RANK, Ranks


@dataclass(frozen=True, kw_only=True)
class BuildOptions:
    """The engine's choices, which hold for the target and its draft alike."""

    device: torch.device
    dtype: torch.dtype
    kv_dtype: torch.dtype
    max_positions: int
    attention_backend: AttentionBackend = attention


@dataclass
class BuildContext:
    weights: Weights
    options: BuildOptions
    ranks: Ranks = ONE_RANK
    _rope_tables: dict[RopeSpec, Tensor] = field(default_factory=dict)

    @property
    def linear_method(self) -> LinearMethod:
        return find_linear_method(self.weights.quantization, self.options.dtype)

    def linear(self, spec: LinearSpec, norm_weight: Tensor | None = None) -> Linear:
        return self.linear_method.load(self.weights, spec, norm_weight)

    def rope_table(self, spec: RopeSpec) -> Tensor:
        """Layers with equal specs share one table."""
        if spec not in self._rope_tables:
            self._rope_tables[spec] = spec.table(self.options.max_positions, self.options.device)
        return self._rope_tables[spec]
