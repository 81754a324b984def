"""What the training loop needs of a draft method, and the layers that the methods share."""

from abc import ABC, abstractmethod
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from engine.errors import ConfigError
from engine.train.batch import TrainingBatch
from engine.train.config import TrainConfig
from engine.train.fusion import Mask, masked_attention
from engine.train.labels import LABEL_TEMPERATURE, Labels
from engine.train.shape import ModelShape


class Predictions(NamedTuple):
    features: Tensor  # [batch, predictions, hidden_size]: the LM head's input
    rows: Tensor  # [batch, predictions]: the target's row that predicts the same token
    weights: Tensor  # [batch, predictions]: in the loss; 0 outside the reply


class Export(NamedTuple):
    config: dict[str, Any]
    tensors: dict[str, Tensor]
    shortlist: list[int] | None = None


class Student(nn.Module, ABC):
    """A draft as a trainable module, whose parameters have the checkpoint's names."""

    aux_layers: tuple[int, ...]
    label_temperature = LABEL_TEMPERATURE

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
        self.rope_table = cache(self.spec.rope.table)

    @abstractmethod
    def predict(self, batch: TrainingBatch, embedding: Tensor) -> list[Predictions]:
        """`embedding` is the target's."""

    @abstractmethod
    def export(self, head: Tensor, vocabulary: Tensor) -> Export:
        """`head` is the target's LM head, and `vocabulary` holds the ids of the most frequent tokens."""

    def loss(self, batch: TrainingBatch, labels: Labels, predictions: list[Predictions]) -> Tensor:
        """Summed over the predictions. Only its gradient has a meaning."""
        losses = [labels.loss(features, labels.logits(features), *rest) for features, *rest in predictions]
        return torch.stack(losses).sum()

    def calibrate(self, batch: TrainingBatch) -> None:
        """Called with the first batch of a new run, before any update."""

    def new_norm(self, size: int | None = None) -> nn.RMSNorm:
        return nn.RMSNorm(size or self.spec.hidden_size, self.spec.norm_eps)

    def new_layer(self, input_size: int) -> Any:
        """A decoder layer whose q, k and v projections read `input_size` features."""
        hidden_size = self.spec.hidden_size
        intermediate_size = self.spec.intermediate_size
        q_size = self.spec.num_heads * self.spec.head_dim
        kv_size = self.spec.num_kv_heads * self.spec.head_dim

        def linears(**shapes: tuple[int, int]) -> nn.ModuleDict:
            return nn.ModuleDict({f"{name}_proj": nn.Linear(*shape, bias=False) for name, shape in shapes.items()})

        parts = {
            "input_layernorm": self.new_norm(),
            "self_attn": linears(
                q=(input_size, q_size), k=(input_size, kv_size), v=(input_size, kv_size), o=(q_size, hidden_size)
            ),
            "post_attention_layernorm": self.new_norm(),
            "mlp": linears(
                gate=(hidden_size, intermediate_size),
                up=(hidden_size, intermediate_size),
                down=(intermediate_size, hidden_size),
            ),
        }
        return nn.ModuleDict(parts)

    def project_heads(self, layer: Any, name: str, x: Tensor) -> Tensor:
        """Apply the q, k or v projection, and return [batch, heads, rows, head_dim]."""
        return layer.self_attn[f"{name}_proj"](x).unflatten(2, (-1, self.spec.head_dim)).transpose(1, 2)

    def attend(self, layer: Any, query: Tensor, key: Tensor, value: Tensor, mask: Mask) -> Tensor:
        """Attention and its output projection."""
        attended = masked_attention(query, key, value, mask)
        return layer.self_attn.o_proj(attended.transpose(1, 2).flatten(2))

    def mlp(self, layer: Any, x: Tensor) -> Tensor:
        return layer.mlp.down_proj(silu(layer.mlp.gate_proj(x)) * layer.mlp.up_proj(x))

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
