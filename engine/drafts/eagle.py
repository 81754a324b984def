"""EAGLE and EAGLE-2, which share a checkpoint. Its layer has no input norm, and it ends in the target's own head."""

from dataclasses import replace

import torch
from torch import Tensor

from engine.config import EngineConfig
from engine.drafts.base import DraftContext
from engine.drafts.checkpoint import DraftFiles
from engine.drafts.stepwise import StepwiseDrafter, StepwiseSource
from engine.errors import ConfigError
from engine.layers.context import BuildContext
from engine.layers.linear import LinearSpec
from engine.layers.norm import RMSNorm
from engine.layers.vocabulary import LMHead
from engine.metadata import BatchMetadata
from engine.models import TargetSource
from engine.parallel import Ranks

_LAYER = "layers.0"


class EagleSource(StepwiseSource):
    algorithm = "eagle"

    @staticmethod
    def matches(files: DraftFiles) -> bool:
        named = files.architecture in ("EagleLlamaForCausalLM", "LlamaForCausalLMEagle")
        return named or files.original_eagle_version == 1

    def __init__(self, target: TargetSource, config: EngineConfig, files: DraftFiles) -> None:
        self.files = files
        self._target = target.spec
        self.layers = files.read_layers(target.spec)
        if (count := len(self.layers.attention)) != 1:
            raise ConfigError(f"{files.name} has {count} layers; only one-layer EAGLE drafts are supported")
        if config.speculative_taps is not None:
            raise ConfigError("an EAGLE draft always reads the target's last state; drop --speculative-taps")
        files.check_fit("hidden size", self.layers.hidden_size, target.spec.hidden_size)
        (attention,) = self.layers.attention
        super().__init__(
            replace(attention, window=0, qkv_bias=files.config.get("qkv_bias", attention.qkv_bias)), config
        )
        self.aux_layers: tuple[int, ...] = (target.spec.num_layers,)

    def weight_bytes(self, ranks: Ranks, dtype: torch.dtype) -> int:
        fc = 2 * self.layers.hidden_size**2 * dtype.itemsize
        return fc + self.files.weight_bytes(self.layers, self._target, ranks, dtype)

    def load(self, context: DraftContext) -> "Eagle":
        with self.files.open(context.options) as build:
            return Eagle(self, build, context)


class Eagle(StepwiseDrafter):
    def __init__(self, source: EagleSource, build: BuildContext, context: DraftContext) -> None:
        layers = source.layers
        weights = build.weights
        hidden_size = layers.hidden_size
        self.embedding = source.files.read_embedding(weights, hidden_size, context.target)
        matrix, vocabulary = source.files.read_head(weights, hidden_size, context.target)
        self.lm_head = LMHead(context.target.lm_head.norm, matrix)
        # Published configs disagree with their files about this bias, so the file decides.
        self.fc = build.linear(LinearSpec.single("fc", hidden_size, 2 * hidden_size, bias="fc.bias" in weights))
        identity = RMSNorm(torch.ones(hidden_size, device=weights.device), layers.norm.eps)
        attention = source.attention.build(build, _LAYER, identity)
        mlp_norm = layers.norm.build(weights, f"{_LAYER}.post_attention_layernorm", hidden_size)
        super().__init__(attention, layers.mlp.build(build, _LAYER, mlp_norm), vocabulary, source, context)

    def features(self, aux_hidden: Tensor) -> Tensor:
        return self.lm_head.norm(aux_hidden)

    def store_kv(self, tokens: Tensor, features: Tensor, metadata: BatchMetadata) -> tuple[Tensor, Tensor]:
        hidden = self.fc(torch.cat([self.embedding.index_select(0, tokens), features], dim=1))
        return hidden, self.attention.store_kv(hidden, metadata, normed=True)

    def output(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        return self.lm_head.logits(hidden), hidden
