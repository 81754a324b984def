"""EAGLE-3, in the original, SpecForge and `speculators` layouts."""

from dataclasses import replace

import torch
from torch import Tensor

from engine.config import EngineConfig
from engine.drafts.base import DraftContext
from engine.drafts.checkpoint import DraftFiles
from engine.drafts.stepwise import StepwiseDrafter, StepwiseSource
from engine.errors import ConfigError
from engine.kernels.norm import rms_norm
from engine.layers.attention import AttentionSpec
from engine.layers.context import BuildContext
from engine.layers.linear import LinearSpec
from engine.layers.norm import RMSNorm
from engine.layers.vocabulary import LMHead
from engine.metadata import BatchMetadata
from engine.models import TargetSource
from engine.parallel import Ranks

AUX_LAYERS_KEY = "eagle_aux_hidden_state_layer_ids"
_ARCHITECTURES = ("Eagle3LlamaForCausalLM", "Eagle3Qwen3ForCausalLM", "LlamaForCausalLMEagle3")


def default_aux_layers(num_layers: int) -> tuple[int, ...]:
    return 2, num_layers // 2, num_layers - 3


class Eagle3Source(StepwiseSource):
    algorithm = "eagle3"
    attention: AttentionSpec

    @staticmethod
    def matches(files: DraftFiles) -> bool:
        named = files.speculators_type == "eagle3" or files.architecture in _ARCHITECTURES
        return named or files.original_eagle_version == 3

    def __init__(self, target: TargetSource, config: EngineConfig, files: DraftFiles) -> None:
        self.files = files
        self._target = target.spec
        self.layers = files.read_layers(target.spec)
        # The layer's input is the token's embedding beside the features.
        super().__init__(replace(self.layers.attention[0], input_size=2 * self.layers.hidden_size), config)
        eagle_config = files.section("eagle_config")
        if (count := len(self.layers.attention)) != 1:
            raise ConfigError(f"{files.name} has {count} layers; only one-layer EAGLE-3 drafts are supported")
        if not eagle_config.get("use_aux_hidden_state", True):
            raise ConfigError(f"{files.name} sets use_aux_hidden_state to false, which is not supported")
        # At the top level an id names a layer's input; under eagle_config, its output.
        listed = [(files.config.get(AUX_LAYERS_KEY), 0), (eagle_config.get(AUX_LAYERS_KEY), 1)]
        num_layers = target.spec.num_layers
        default = default_aux_layers(num_layers)
        self.aux_layers = files.read_aux_layers(listed, default, config.speculative_taps, num_layers)

    def weight_bytes(self, ranks: Ranks, dtype: torch.dtype) -> int:
        fc = len(self.aux_layers) * self._target.hidden_size * self.layers.hidden_size * dtype.itemsize
        layers = self.layers._replace(attention=(self.attention,))
        return fc + self.files.weight_bytes(layers, self._target, ranks, dtype)

    def load(self, context: DraftContext) -> "Eagle3":
        with self.files.open(context.options) as build:
            return Eagle3(self, build, context)


class Eagle3(StepwiseDrafter):
    def __init__(self, source: Eagle3Source, build: BuildContext, context: DraftContext) -> None:
        files = source.files
        weights = build.weights
        hidden_size = source.layers.hidden_size
        layer = "layers.0" if "layers.0.hidden_norm.weight" in weights else "midlayer"

        def norm(module: str, size: int = hidden_size) -> RMSNorm:
            return source.layers.norm.build(weights, module, size)

        self.eps = source.layers.norm.eps
        self.embedding = files.read_embedding(weights, hidden_size, context.target)

        # `fc` reduces the auxiliary hidden states. Before it come one norm over all of them, a norm for each, or none.
        num_aux = len(source.aux_layers)
        self.target_size = context.target.spec.hidden_size
        aux_size = num_aux * self.target_size
        self.joint_norm = norm("input_norm", aux_size) if files.config.get("norm_before_fc") else None
        self.norms_each_aux = bool(files.config.get("fc_norm"))
        fc_norm_weight = None
        if self.norms_each_aux:
            fc_norm_weight = torch.cat([norm(f"fc_norm.{index}", self.target_size).weight for index in range(num_aux)])
        self.fc = build.linear(LinearSpec.single("fc", hidden_size, aux_size, "fc.bias" in weights), fc_norm_weight)

        embedding_norm = norm(f"{layer}.input_layernorm")
        hidden_norm = norm(f"{layer}.hidden_norm")
        self.residual_norm = hidden_norm if files.config.get("norm_before_residual") else None
        self.passes_normed_output = bool(files.config.get("norm_output"))
        matrix, vocabulary = files.read_head(weights, hidden_size, context.target)
        self.lm_head = LMHead(norm("norm"), matrix)
        input_norm = RMSNorm(torch.cat([embedding_norm.weight, hidden_norm.weight]), self.eps)
        attention = source.attention.build(build, layer, input_norm)
        mlp = source.layers.mlp.build(build, layer, norm(f"{layer}.post_attention_layernorm"))
        super().__init__(attention, mlp, vocabulary, source, context)

    def features(self, aux_hidden: Tensor) -> Tensor:
        if self.joint_norm is not None:
            aux_hidden = self.joint_norm(aux_hidden)
        if self.norms_each_aux:
            aux_hidden = rms_norm(aux_hidden.view(-1, self.target_size), self.eps).view(aux_hidden.shape)
        return self.fc(aux_hidden)

    def store_kv(self, tokens: Tensor, features: Tensor, metadata: BatchMetadata) -> tuple[Tensor, Tensor]:
        halves = features.new_empty(len(features), 2, features.shape[1])  # each is normed by itself
        rms_norm(self.embedding, self.eps, index=tokens, out=halves[:, 0])
        rms_norm(features, self.eps, out=halves[:, 1])
        residual = features if self.residual_norm is None else self.residual_norm(features)
        return residual, self.attention.store_kv(halves.flatten(1), metadata, normed=True)

    def output(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        normed = self.lm_head.norm(hidden)
        return self.lm_head.logits(normed), normed if self.passes_normed_output else hidden
