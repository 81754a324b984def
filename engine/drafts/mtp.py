"""The multi-token prediction head that a hybrid model carries in its own checkpoint."""

import torch
from torch import Tensor

from engine.checkpoints.weights import DummyWeights, Weights
from engine.config import EngineConfig
from engine.drafts.stepwise import StepwiseDrafter, TreeSize
from engine.errors import ConfigError
from engine.kernels.norm import rms_norm
from engine.layers.experts import Experts
from engine.layers.gated_attention import GatedAttention
from engine.layers.projection import MLP, Head, Projection
from engine.layers.rotary import rope_table
from engine.metadata import BatchMetadata
from engine.models import TargetSource
from engine.models.base import Target
from engine.parallel import ONE_RANK
from engine.sampling import Sampler

_LAYER = "mtp.layers.0"


def has_mtp(target: TargetSource) -> bool:
    """By the tensors: a checkpoint that transformers has saved again keeps the config's word, and loses them."""
    return target.spec.hybrid and "mtp.fc.weight" in Weights(target.folder, torch.float32, torch.device("cpu"))


class MtpSource:
    algorithm = "mtp"
    kv_lookahead = 1
    taps: tuple[int, ...]

    def __init__(self, target: TargetSource, config: EngineConfig) -> None:
        dummy = config.load_format == "dummy"
        if not (target.spec.hybrid if dummy else has_mtp(target)):
            raise ConfigError(
                f"{target.name} is not a Qwen3-Next or Qwen3.5 checkpoint with mtp.* tensors; "
                "drop --speculative-algorithm mtp, or use ngram"
            )
        if config.speculative_taps is not None:
            raise ConfigError("an MTP head always reads the target's last state; drop --speculative-taps")
        self._folder, self._reader = target.folder, DummyWeights if dummy else Weights
        self.size, self.taps = TreeSize.of(config), (target.spec.layers,)
        self.draft_length, self.scratch_rows = self.size.draft_length, self.size.scratch_rows

    def load(self, target: Target, sampler: Sampler, positions: int) -> "Mtp":
        with self._reader(self._folder, target.embedding.dtype, target.embedding.device).exactly("mtp.") as weights:
            return Mtp(weights, target, sampler, positions, self.size)


class Mtp(StepwiseDrafter):
    def __init__(self, weights: Weights, target: Target, sampler: Sampler, positions: int, size: TreeSize) -> None:
        spec, self._target_head = target.spec, target.head

        def norm(name: str) -> Tensor:
            return weights.norm(f"{name}.weight", spec.width, spec.norm_offset)

        self.embedding = target.vocabulary.whole(target.embedding)
        matrix = (
            self.embedding if target.head.weight is target.embedding else target.vocabulary.whole(target.head.weight)
        )
        self.head = Head(norm("mtp.norm"), matrix, spec.eps)
        norms = torch.cat([norm("mtp.pre_fc_norm_embedding"), norm("mtp.pre_fc_norm_hidden")])
        self.fuse = Projection.load(weights, {"mtp.fc": spec.width}, 2 * spec.width, norm=norms)
        rope = rope_table(spec, positions, weights.device)
        attention = GatedAttention(weights, _LAYER, spec, norm(f"{_LAYER}.input_layernorm"), rope)
        mlp = Experts(weights, _LAYER, spec, ONE_RANK) if spec.expert_layers else MLP(weights, _LAYER, spec)
        super().__init__(attention, mlp, None, sampler, size)

    def features(self, taps: Tensor) -> Tensor:
        return self._target_head.features(taps)

    def enter(self, tokens: Tensor, features: Tensor, rows: BatchMetadata) -> tuple[Tensor, Tensor]:
        both = features.new_empty(len(features), 2, features.shape[1])
        rms_norm(self.embedding, self.head.eps, index=tokens, out=both[:, 0])
        rms_norm(features, self.head.eps, out=both[:, 1])
        hidden = self.fuse(both.flatten(1))
        return hidden, self.attention.store(hidden, rows)

    def leave(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        normed = self.head.features(hidden)
        return self.head.logits(normed), normed
