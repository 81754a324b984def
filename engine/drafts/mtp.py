"""The multi-token prediction (MTP) head that some models carry in their own checkpoint."""

from typing import cast

import torch
from torch import Tensor

from engine.checkpoints.quantization.config import index_names
from engine.checkpoints.weights import DummyWeights, Weights
from engine.config import EngineConfig
from engine.drafts.base import DraftContext
from engine.drafts.stepwise import StepwiseDrafter, StepwiseSource
from engine.errors import ConfigError
from engine.kernels.norm import rms_norm
from engine.layers.attention import AttentionSpec
from engine.layers.context import BuildContext
from engine.layers.latent_attention import LatentAttentionSpec
from engine.layers.linear import LinearSpec, find_linear_method
from engine.layers.moe import MoeSpec
from engine.layers.norm import RMSNorm
from engine.layers.vocabulary import LMHead
from engine.metadata import BatchMetadata
from engine.models import TargetSource
from engine.models.spec import MtpSpec
from engine.parallel import ONE_RANK, Ranks


def has_mtp(target: TargetSource) -> bool:
    """Goes by the tensors: when transformers saves a model again, it keeps the config's MTP keys but not the head."""
    mtp = target.spec.mtp
    if mtp is None:
        return False
    if not target.has_weights:  # only planning, which assumes the head unless an index shows that it is missing
        names = index_names(target.folder)
        return not names or any(name.startswith(mtp.prefix) for name in names)
    names = Weights(target.folder, torch.float32, torch.device("cpu")).names
    return any(name.startswith(f"{mtp.fc_module}.") for name in names)


def _fc(spec: MtpSpec, hidden_size: int) -> LinearSpec:
    return LinearSpec.single(spec.fc_module, hidden_size, 2 * hidden_size)


class MtpSource(StepwiseSource):
    algorithm = "mtp"

    def __init__(self, target: TargetSource, config: EngineConfig) -> None:
        dummy = config.load_format == "dummy"
        if target.spec.mtp is None or not (dummy or has_mtp(target)):
            raise ConfigError(
                f"{target.name} has no MTP head (mtp.* tensors or an extra layer, in a family that has one); "
                "drop --speculative-algorithm mtp, or use ngram"
            )
        if config.speculative_taps is not None:
            raise ConfigError("an MTP head always reads the target's last state; drop --speculative-taps")
        if config.speculative_eagle_topk > 1 and config.groups > 1:
            raise ConfigError("an MTP head drafts no trees under DP attention; drop --speculative-eagle-topk")
        self.spec = target.spec.mtp
        super().__init__(cast(AttentionSpec | LatentAttentionSpec, self.spec.layer.mixer), config)
        self.aux_layers: tuple[int, ...] = (target.spec.num_layers,)
        self._target = target
        self._reader = DummyWeights if dummy else Weights

    def layer_ranks(self, ranks: Ranks) -> Ranks:
        """A layer with experts is as large as one of the target's, and is split in the same way."""
        return ranks if isinstance(self.spec.layer.feed_forward, MoeSpec) else ONE_RANK

    def weight_bytes(self, ranks: Ranks, dtype: torch.dtype) -> int:
        target = self._target.spec
        method = find_linear_method(target.quantization, dtype)
        total = self.spec.layer.weight_bytes(self.spec.layer_module, self.layer_ranks(ranks), method)
        total += method.weight_bytes(_fc(self.spec, target.hidden_size))
        if ranks.attn_tp_group.size > 1:  # the embedding and the head are gathered into copies
            total += (1 if target.tie_word_embeddings else 2) * target.vocab_size * target.hidden_size * dtype.itemsize
        return total

    def load(self, context: DraftContext) -> "Mtp":
        options = context.options
        weights = self._reader(self._target.folder, options.dtype, options.device, self._target.spec.quantization)
        weights.skip(tuple(f"{module}." for module in self.spec.repeated_modules))
        with weights.exactly(self.spec.prefix):
            return Mtp(self, BuildContext(weights, options, self.layer_ranks(context.target.ranks)), context)


class Mtp(StepwiseDrafter):
    def __init__(self, source: MtpSource, build: BuildContext, context: DraftContext) -> None:
        spec = source.spec
        target = context.target
        hidden_size = target.spec.hidden_size

        def norm(module: str) -> RMSNorm:
            return spec.layer.norm.build(build.weights, module, hidden_size)

        self.eps = spec.layer.norm.eps
        self.target_norm = target.lm_head.norm
        self.embedding = target.vocab_shard.gather_matrix(target.embedding)
        tied = target.lm_head.weight is target.embedding
        matrix = self.embedding if tied else target.vocab_shard.gather_matrix(target.lm_head.weight)
        self.lm_head = LMHead(norm(spec.final_norm_module), matrix)
        fc_norm_weight = torch.cat([norm(spec.embedding_norm_module).weight, norm(spec.hidden_norm_module).weight])
        self.fc = build.linear(_fc(spec, hidden_size), fc_norm_weight)
        layer = spec.layer_module
        attention = source.attention.build(build, layer, norm(f"{layer}.input_layernorm"))
        feed_forward = spec.layer.feed_forward.build(build, layer, norm(f"{layer}.post_attention_layernorm"))
        super().__init__(attention, feed_forward, None, source, context)

    def features(self, aux_hidden: Tensor) -> Tensor:
        return self.target_norm(aux_hidden)

    def store_kv(self, tokens: Tensor, features: Tensor, metadata: BatchMetadata) -> tuple[Tensor, Tensor]:
        halves = features.new_empty(len(features), 2, features.shape[1])  # each is normed by itself
        rms_norm(self.embedding, self.eps, index=tokens, out=halves[:, 0])
        rms_norm(features, self.eps, out=halves[:, 1])
        hidden = self.fc(halves.flatten(1))
        return hidden, self.attention.store_kv(hidden, metadata)

    def output(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        normed = self.lm_head.norm(hidden)
        return self.lm_head.logits(normed), normed
