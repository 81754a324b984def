"""EAGLE and EAGLE-2, which share a checkpoint. Its layer has no input norm, and it ends in the target's own head."""

from dataclasses import replace

import torch
from torch import Tensor

from engine.checkpoints.spec import DecoderSpec
from engine.checkpoints.weights import Weights
from engine.config import EngineConfig
from engine.drafts.checkpoint import DraftFiles
from engine.drafts.stepwise import StepwiseDrafter, TreeSize
from engine.errors import ConfigError
from engine.layers.attention import Attention
from engine.layers.projection import MLP, Head, Projection
from engine.layers.rotary import rope_table
from engine.metadata import BatchMetadata
from engine.models.base import Target
from engine.sampling import Sampler


class EagleSource:
    algorithm = "eagle"
    kv_lookahead = 1
    taps: tuple[int, ...]

    def __init__(self, files: DraftFiles, target: DecoderSpec, config: EngineConfig) -> None:
        spec = files.read_spec(target)
        if spec.layers != 1:
            raise ConfigError(f"{files.name} has {spec.layers} layers; only one-layer EAGLE drafts are supported")
        if config.speculative_taps is not None:
            raise ConfigError("an EAGLE draft always reads the target's last state; drop --speculative-taps")
        files.check_fit("hidden size", spec.width, target.width)
        self.files, self.size, self.taps = files, TreeSize.of(config), (target.layers,)
        self.spec = replace(spec, qkv_bias=files.config.get("qkv_bias", spec.qkv_bias))
        self.draft_length, self.scratch_rows = self.size.draft_length, self.size.scratch_rows

    def load(self, target: Target, sampler: Sampler, positions: int) -> "Eagle":
        with self.files.open(target.embedding) as weights:
            return Eagle(self, weights, target, sampler, positions)


class Eagle(StepwiseDrafter):
    def __init__(self, source: EagleSource, weights: Weights, target: Target, sampler: Sampler, positions: int) -> None:
        spec = source.spec
        self.embedding = source.files.read_embedding(weights, spec, target)
        matrix, vocabulary = source.files.read_head(weights, spec, target)
        self.head = Head(target.head.norm, matrix, target.head.eps)
        # Configs disagree with their files about this bias, so the file decides.
        self.fuse = Projection.load(weights, {"fc": spec.width}, 2 * spec.width, bias="fc.bias" in weights)
        no_norm, rope = target.embedding.new_ones(spec.width), rope_table(spec, positions, weights.device)
        attention = Attention(weights, "layers.0", spec, no_norm, rope)
        super().__init__(attention, MLP(weights, "layers.0", spec), vocabulary, sampler, source.size)

    def features(self, taps: Tensor) -> Tensor:
        return self.head.features(taps)

    def enter(self, tokens: Tensor, features: Tensor, rows: BatchMetadata) -> tuple[Tensor, Tensor]:
        hidden = self.fuse(torch.cat([self.embedding.index_select(0, tokens), features], dim=1))
        return hidden, self.attention.store(hidden, rows, normed=True)

    def leave(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        return self.head.logits(hidden), hidden
