"""The sizes of a model and of its first attention layer, from which a draft takes its own."""

from dataclasses import dataclass

from engine.layers.rotary import RopeSpec
from engine.models.spec import ModelSpec


@dataclass(frozen=True, kw_only=True)
class ModelShape:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    norm_eps: float
    rope_theta: float
    max_positions: int

    @classmethod
    def of(cls, spec: ModelSpec) -> "ModelShape":
        attention = spec.attention[0]
        return cls(
            vocab_size=spec.vocab_size,
            hidden_size=spec.hidden_size,
            # The config of a model with experts in every layer may give none.
            intermediate_size=spec.intermediate_size or 3 * spec.hidden_size,
            num_layers=spec.num_layers,
            num_heads=attention.num_heads,
            num_kv_heads=attention.num_kv_heads,
            head_dim=attention.head_dim,
            norm_eps=spec.final_norm.eps,
            rope_theta=attention.rope.parameters["rope_theta"],
            max_positions=spec.max_positions,
        )

    @property
    def rope(self) -> RopeSpec:
        """A draft's RoPE is never scaled, whatever its target's is."""
        return RopeSpec(self.head_dim, self.head_dim, {"rope_type": "default", "rope_theta": self.rope_theta})
