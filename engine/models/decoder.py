"""The decoder that all the supported families share."""

import logging
from functools import partial

import torch
from torch import Tensor
from tqdm import tqdm

from engine.checkpoints.spec import DecoderSpec
from engine.checkpoints.weights import Weights
from engine.layers.attention import Attention
from engine.layers.deltanet import DeltaNet
from engine.layers.experts import Experts
from engine.layers.gated_attention import GatedAttention
from engine.layers.pool import KVPool
from engine.layers.projection import MLP, Head
from engine.layers.rotary import rope_table
from engine.layers.states import StatePool
from engine.layers.vocabulary import Vocabulary
from engine.metadata import BatchMetadata
from engine.parallel import Exchange, Ranks
from engine.protocol import Padding

logger = logging.getLogger(__name__)


class Decoder:
    def __init__(
        self, weights: Weights, spec: DecoderSpec, positions: int, taps: tuple[int, ...], ranks: Ranks
    ) -> None:
        self.spec, self.taps, self.ranks = spec, taps, ranks
        self.vocabulary = vocabulary = Vocabulary(spec.vocab_size, ranks.group)
        self.embedding = output = vocabulary.load(weights, "model.embed_tokens.weight", spec.width)
        if not spec.tied or "lm_head.weight" in weights:
            output = vocabulary.load(weights, "lm_head.weight", spec.width)
            output = self.embedding if spec.tied and torch.equal(output, self.embedding) else output
        self.head = Head(weights.norm("model.norm.weight", spec.width, spec.norm_offset), output, spec.eps, vocabulary)
        if spec.hybrid:
            weights.skip("mtp.")  # the draft's
            if skipped := weights.skip("model.visual."):
                logger.warning("the model's %d vision tensors are skipped: it serves text alone", skipped)

        rope = rope_table(spec, positions, weights.device)
        attention = GatedAttention if spec.hybrid else Attention
        self.mixers: list[Attention | DeltaNet] = []
        self.mlps: list[MLP | Experts] = []
        windows = tqdm(spec.windows, desc="Loading weights", unit="layer", delay=2, disable=ranks.world.index > 0)
        for index, window in enumerate(windows):
            layer = f"model.layers.{index}"
            norm = weights.norm(f"{layer}.input_layernorm.weight", spec.width, spec.norm_offset, folded=True)
            if index in spec.delta.layers:
                self.mixers.append(DeltaNet(weights, layer, spec, norm, ranks.group))
            else:
                self.mixers.append(attention(weights, layer, spec, norm, rope, window, ranks.group))
            sparse = index in spec.expert_layers
            self.mlps.append(Experts(weights, layer, spec, ranks) if sparse else MLP(weights, layer, spec, ranks.world))
        self.pool = KVPool([each for each in self.mixers if isinstance(each, Attention)])
        self.states = StatePool([each for each in self.mixers if isinstance(each, DeltaNet)])

    def __call__(self, tokens: Tensor, rows: BatchMetadata, padding: Padding | None = None) -> tuple[Tensor, Tensor]:
        exchange = Exchange(self.ranks, padding, len(tokens))
        owners = exchange.gather(rows.token_slots) if self.spec.expert_layers else rows.token_slots
        hidden = self.vocabulary.embed(self.embedding, tokens)
        taps = hidden.new_empty(len(tokens), len(self.taps), self.spec.width)
        for index, (mixer, mlp) in enumerate(zip(self.mixers, self.mlps, strict=True)):
            if index in self.taps:
                taps[:, self.taps.index(index)] = hidden
            mixer.mix(hidden, rows)
            exchange.add_to(hidden, partial(mlp, owners=owners))
        if self.spec.layers in self.taps:
            taps[:, -1] = hidden
        return hidden, taps.flatten(1)
