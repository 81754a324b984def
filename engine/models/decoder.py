"""The decoder that Llama, Mistral, Mixtral, Qwen2, Qwen3 and Qwen3-MoE share."""

from functools import partial

import torch
from torch import Tensor
from tqdm import tqdm

from engine.checkpoints.spec import DecoderSpec
from engine.checkpoints.weights import Weights
from engine.kernels.rows import Rows
from engine.layers.attention import Attention
from engine.layers.experts import Experts
from engine.layers.pool import KVPool
from engine.layers.projection import MLP, Head
from engine.layers.rotary import rope_table
from engine.layers.vocabulary import Vocabulary
from engine.parallel import Exchange, Ranks
from engine.protocol import Padding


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
        self.head = Head(weights.take("model.norm.weight", spec.width), output, spec.eps, vocabulary)

        rope = rope_table(spec, positions, weights.device)
        self.attentions: list[Attention] = []
        self.mlps: list[MLP | Experts] = []
        windows = tqdm(spec.windows, desc="Loading weights", unit="layer", delay=2, disable=ranks.world.index > 0)
        for index, window in enumerate(windows):
            layer = f"model.layers.{index}"
            norm = weights.stored(f"{layer}.input_layernorm.weight", spec.width)
            self.attentions.append(Attention(weights, layer, spec, norm, rope, window, ranks.group))
            sparse = index in spec.expert_layers
            self.mlps.append(Experts(weights, layer, spec, ranks) if sparse else MLP(weights, layer, spec, ranks.world))
        self.pool = KVPool(self.attentions)

    def __call__(self, tokens: Tensor, rows: Rows, padding: Padding | None = None) -> tuple[Tensor, Tensor]:
        exchange = Exchange(self.ranks, padding, len(tokens))
        owners = exchange.gather(rows.row_slots) if self.spec.expert_layers else rows.row_slots
        hidden = self.vocabulary.embed(self.embedding, tokens)
        taps = hidden.new_empty(len(tokens), len(self.taps), self.spec.width)
        for index, (attention, mlp) in enumerate(zip(self.attentions, self.mlps, strict=True)):
            if index in self.taps:
                taps[:, self.taps.index(index)] = hidden
            attention.add_to(hidden, attention.store(hidden, rows), rows)
            exchange.add_to(hidden, partial(mlp, owners=owners) if isinstance(mlp, Experts) else mlp)
        if self.spec.layers in self.taps:
            taps[:, -1] = hidden
        return hidden, taps.flatten(1)
