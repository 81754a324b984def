"""What the training loop needs of a draft method, and the layers that the methods share."""

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention, silu

from engine.errors import ConfigError
from engine.train.config import TrainConfig
from engine.train.shape import ModelShape
from engine.train.teacher import Lesson

# Not cuDNN, which plans anew for each shape, and nearly every batch has its own.
_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Guesses(NamedTuple):
    features: Tensor  # [batch, guesses, width]: the head's input
    rows: Tensor  # [batch, guesses]: the target's row that predicts the same token; may be past the end
    weights: Tensor | float


class Export(NamedTuple):
    config: dict[str, Any]
    tensors: dict[str, Tensor]
    shortlist: list[int] | None = None


class Student(nn.Module, ABC):
    """A draft as a trainable module, whose parameters have the checkpoint's names."""

    aux_layers: tuple[int, ...]

    def __init__(self, target: ModelShape, config: TrainConfig) -> None:
        super().__init__()
        kv_heads = config.num_kv_heads or target.num_kv_heads
        if target.num_heads % kv_heads:
            raise ConfigError(
                f"--num-kv-heads {kv_heads} does not divide the model's {target.num_heads} attention heads"
            )
        self.spec = replace(
            target, intermediate_size=config.intermediate_size or target.intermediate_size, num_kv_heads=kv_heads
        )
        self.norm = self.new_norm()

    @abstractmethod
    def guess(self, lesson: Lesson) -> list[Guesses]: ...

    @abstractmethod
    def export(self, head: Tensor, vocabulary: Tensor) -> Export:
        """`head` is the target's, and `vocabulary` the commonest of its rows."""

    def calibrate(self, lesson: Lesson) -> None:
        """Sees the first batch of a new run, before any update."""

    def new_norm(self, width: int | None = None) -> nn.RMSNorm:
        return nn.RMSNorm(width or self.spec.hidden_size, self.spec.norm_eps)

    def new_layer(self, inputs: int) -> Any:
        spec = self.spec
        queries, keys, wide = spec.num_heads * spec.head_dim, spec.num_kv_heads * spec.head_dim, spec.intermediate_size

        def linears(**shapes: tuple[int, int]) -> nn.ModuleDict:
            return nn.ModuleDict({f"{name}_proj": nn.Linear(*shape, bias=False) for name, shape in shapes.items()})

        parts = {
            "input_layernorm": self.new_norm(),
            "self_attn": linears(
                q=(inputs, queries), k=(inputs, keys), v=(inputs, keys), o=(queries, spec.hidden_size)
            ),
            "post_attention_layernorm": self.new_norm(),
            "mlp": linears(gate=(spec.hidden_size, wide), up=(spec.hidden_size, wide), down=(wide, spec.hidden_size)),
        }
        return nn.ModuleDict(parts)

    def heads(self, layer: Any, name: str, x: Tensor) -> Tensor:
        """[batch, heads, rows, head_dim]."""
        return layer.self_attn[f"{name}_proj"](x).unflatten(2, (-1, self.spec.head_dim)).transpose(1, 2)

    def finish_layer(
        self, layer: Any, hidden: Tensor, query: Tensor, key: Tensor, value: Tensor, visible: Tensor
    ) -> Tensor:
        if (group := self.spec.num_heads // self.spec.num_kv_heads) > 1:
            key, value = key.repeat_interleave(group, dim=1), value.repeat_interleave(group, dim=1)
        with sdpa_kernel(_BACKENDS):
            mixed = scaled_dot_product_attention(query, key, value, visible)
        hidden = hidden + layer.self_attn.o_proj(mixed.transpose(1, 2).flatten(2))
        x = layer.post_attention_layernorm(hidden)
        return hidden + layer.mlp.down_proj(silu(layer.mlp.gate_proj(x)) * layer.mlp.up_proj(x))

    def decoder_config(self) -> dict[str, Any]:
        spec = self.spec
        return {
            "hidden_size": spec.hidden_size,
            "intermediate_size": spec.intermediate_size,
            "num_attention_heads": spec.num_heads,
            "num_key_value_heads": spec.num_kv_heads,
            "head_dim": spec.head_dim,
            "hidden_act": "silu",
            "rms_norm_eps": spec.norm_eps,
            "rope_theta": spec.rope_theta,
            "max_position_embeddings": spec.max_positions,
            "vocab_size": spec.vocab_size,
            "tie_word_embeddings": False,
            "dtype": "bfloat16",
        }
