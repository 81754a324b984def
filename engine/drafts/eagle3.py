"""EAGLE-3, in the original, SpecForge and `speculators` layouts."""

import torch
from torch import Tensor

from engine.checkpoints.spec import DecoderSpec
from engine.checkpoints.weights import Weights
from engine.config import EngineConfig
from engine.drafts.checkpoint import DraftFiles
from engine.drafts.stepwise import StepwiseDrafter, TreeSize
from engine.errors import ConfigError
from engine.kernels.norm import rms_norm
from engine.layers.attention import Attention
from engine.layers.projection import MLP, Head, Projection
from engine.layers.rotary import rope_table
from engine.metadata import BatchMetadata
from engine.models.base import Target
from engine.sampling import Sampler

TAPS_KEY = "eagle_aux_hidden_state_layer_ids"


def default_taps(layers: int) -> tuple[int, ...]:
    return 2, layers // 2, layers - 3


class Eagle3Source:
    algorithm = "eagle3"
    kv_lookahead = 1

    def __init__(self, files: DraftFiles, target: DecoderSpec, config: EngineConfig) -> None:
        self.files, self.spec, self.size = files, files.read_spec(target), TreeSize.of(config)
        self.draft_length, self.scratch_rows = self.size.draft_length, self.size.scratch_rows
        nested = files.section("eagle_config")
        if self.spec.layers != 1:
            raise ConfigError(
                f"{files.name} has {self.spec.layers} layers; only one-layer EAGLE-3 drafts are supported"
            )
        if not nested.get("use_aux_hidden_state", True):
            raise ConfigError(f"{files.name} sets use_aux_hidden_state to false, which is not supported")
        # At the top level an id names a layer's input; under eagle_config, its output.
        listed = (files.config.get(TAPS_KEY), 0), (nested.get(TAPS_KEY), 1)
        self.taps = files.read_taps(listed, default_taps(target.layers), config.speculative_taps, target.layers)

    def load(self, target: Target, sampler: Sampler, positions: int) -> "Eagle3":
        with self.files.open(target.embedding) as weights:
            return Eagle3(self, weights, target, sampler, positions)


class Eagle3(StepwiseDrafter):
    def __init__(
        self, source: Eagle3Source, weights: Weights, target: Target, sampler: Sampler, positions: int
    ) -> None:
        files, spec, options = source.files, source.spec, source.files.config
        layer = "layers.0" if "layers.0.hidden_norm.weight" in weights else "midlayer"
        self.eps, self.embedding = spec.eps, files.read_embedding(weights, spec, target)

        taps, width = len(source.taps), target.spec.width
        self.joint_norm = weights.take("input_norm.weight", taps * width) if options.get("norm_before_fc") else None
        self.normed_tap_width, tap_norms = 0, None
        if options.get("fc_norm"):
            self.normed_tap_width = width
            tap_norms = torch.cat([weights.stored(f"fc_norm.{tap}.weight", width) for tap in range(taps)])
        self.fuse = Projection.load(weights, {"fc": spec.width}, taps * width, "fc.bias" in weights, tap_norms)

        norms = [weights.stored(f"{layer}.{name}.weight", spec.width) for name in ("input_layernorm", "hidden_norm")]
        self.residual_norm = norms[1].to(weights.dtype) if options.get("norm_before_residual") else None
        self.carries_normed = bool(options.get("norm_output"))
        matrix, vocabulary = files.read_head(weights, spec, target)
        self.head = Head(weights.take("norm.weight", spec.width), matrix, spec.eps)
        rope = rope_table(spec, positions, weights.device)
        attention = Attention(weights, layer, spec, torch.cat(norms), rope, spec.windows[0])
        super().__init__(attention, MLP(weights, layer, spec), vocabulary, sampler, source.size)

    def features(self, taps: Tensor) -> Tensor:
        if self.joint_norm is not None:
            taps = rms_norm(taps, self.eps, self.joint_norm)
        if self.normed_tap_width:
            taps = rms_norm(taps.view(-1, self.normed_tap_width), self.eps).view(taps.shape)
        return self.fuse(taps)

    def enter(self, tokens: Tensor, features: Tensor, rows: BatchMetadata) -> tuple[Tensor, Tensor]:
        both = features.new_empty(len(features), 2, features.shape[1])
        rms_norm(self.embedding, self.eps, index=tokens, out=both[:, 0])
        rms_norm(features, self.eps, out=both[:, 1])
        residual = features if self.residual_norm is None else rms_norm(features, self.eps, self.residual_norm)
        return residual, self.attention.store(both.flatten(1), rows, normed=True)

    def leave(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        normed = self.head.features(hidden)
        return self.head.logits(normed), normed if self.carries_normed else hidden
