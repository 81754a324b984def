"""A whole model, described as data. Everything outside this package works from it, and not from the family's name."""

from dataclasses import dataclass
from functools import cached_property

import torch

from engine.cache import CacheSpec, RecurrentCacheSpec
from engine.checkpoints.quantization import Quantization
from engine.layers.attention import AttentionSpec
from engine.layers.decoder_layer import LayerSpec
from engine.layers.latent_attention import LatentAttentionSpec
from engine.layers.linear import find_linear_method
from engine.layers.moe import MoeSpec
from engine.layers.norm import NormSpec
from engine.layers.vocabulary import VocabShard
from engine.parallel import ONE_RANK, Ranks


@dataclass(frozen=True, kw_only=True)
class MtpSpec:
    """The multi-token prediction head that the family's checkpoints may carry, and its modules' names."""

    layer: LayerSpec
    prefix: str
    """Of all its tensors."""
    layer_module: str
    fc_module: str
    embedding_norm_module: str
    hidden_norm_module: str
    final_norm_module: str
    repeated_modules: tuple[str, ...] = ()
    """Copies of the target's embedding and LM head, which some checkpoints keep with it. They are not read."""


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    """As the config gives it, or 0. It is the default for a trained draft; each layer's spec has its own."""
    max_positions: int
    layers: tuple[LayerSpec, ...]
    final_norm: NormSpec
    tie_word_embeddings: bool
    dtype: str
    """The checkpoint's."""
    quantization: Quantization | None = None
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    logit_softcap: float | None = None
    mtp: MtpSpec | None = None
    vision_prefix: str | tuple[str, ...] | None = None
    """Tensors under it, or under any of them, are skipped, with a notice."""

    @property
    def num_layers(self) -> int:
        return len(self.layers)

    @property
    def attention(self) -> list[AttentionSpec]:
        """Of each layer that has grouped-query attention."""
        return [layer.mixer for layer in self.layers if isinstance(layer.mixer, AttentionSpec)]

    @property
    def latent_attention(self) -> list[LatentAttentionSpec]:
        return [layer.mixer for layer in self.layers if isinstance(layer.mixer, LatentAttentionSpec)]

    @property
    def has_experts(self) -> bool:
        return any(isinstance(layer.feed_forward, MoeSpec) for layer in self.layers)

    @cached_property
    def has_recurrent_state(self) -> bool:
        caches = self.cache_specs(ONE_RANK, torch.float32, torch.float32)
        return any(isinstance(cache, RecurrentCacheSpec) for cache in caches)

    def cache_specs(self, ranks: Ranks, dtype: torch.dtype, kv_dtype: torch.dtype) -> list[CacheSpec]:
        return [layer.mixer.cache_spec(ranks, dtype, kv_dtype) for layer in self.layers]

    def check_split(self, ranks: Ranks) -> str | None:
        """Why the model cannot be split over these ranks, or `None` if it can."""
        return next(filter(None, (layer.check_split(ranks) for layer in dict.fromkeys(self.layers))), None)

    def weight_bytes(self, ranks: Ranks, dtype: torch.dtype) -> int:
        """Of one rank's matrices."""
        method = find_linear_method(self.quantization, dtype)
        layers = sum(layer.weight_bytes(layer_prefix(index), ranks, method) for index, layer in enumerate(self.layers))
        embedding = VocabShard(self.vocab_size, ranks.attn_tp_group).num_rows * self.hidden_size * dtype.itemsize
        return layers + embedding * (1 if self.tie_word_embeddings else 2)


def layer_prefix(index: int) -> str:
    return f"model.layers.{index}"
