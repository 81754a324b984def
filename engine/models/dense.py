"""The dense decoder that Llama, Mistral, Qwen2 and Qwen3 share."""

import torch
from torch import Tensor
from tqdm import tqdm

from engine.checkpoints.spec import DecoderSpec
from engine.checkpoints.weights import Weights
from engine.kernels.rows import Rows
from engine.layers.attention import Attention
from engine.layers.pool import KVPool
from engine.layers.projection import MLP, Head
from engine.layers.rotary import rope_table


class DenseDecoder:
    def __init__(self, weights: Weights, spec: DecoderSpec, positions: int, taps: tuple[int, ...]) -> None:
        self.spec, self.taps = spec, taps
        self.embedding = output = weights.take("model.embed_tokens.weight", spec.vocab_size, spec.width)
        if not spec.tied or "lm_head.weight" in weights:
            output = weights.take("lm_head.weight", spec.vocab_size, spec.width)
            output = self.embedding if spec.tied and torch.equal(output, self.embedding) else output
        self.head = Head(weights.take("model.norm.weight", spec.width), output, spec.eps)

        rope = rope_table(spec, positions, weights.device)
        self.attentions: list[Attention] = []
        self.mlps: list[MLP] = []
        for index, window in enumerate(tqdm(spec.windows, desc="Loading weights", unit="layer", delay=2)):
            layer = f"model.layers.{index}"
            norm = weights.stored(f"{layer}.input_layernorm.weight", spec.width)
            self.attentions.append(Attention(weights, layer, spec, norm, rope, window))
            self.mlps.append(MLP(weights, layer, spec))
        self.pool = KVPool(self.attentions)

    def __call__(self, tokens: Tensor, rows: Rows) -> tuple[Tensor, Tensor]:
        hidden = self.embedding.index_select(0, tokens)
        taps = hidden.new_empty(len(tokens), len(self.taps), self.spec.width)
        for index, (attention, mlp) in enumerate(zip(self.attentions, self.mlps, strict=True)):
            if index in self.taps:
                taps[:, self.taps.index(index)] = hidden
            attention.add_to(hidden, attention.store(hidden, rows), rows)
            mlp.add_to(hidden)
        if self.spec.layers in self.taps:
            taps[:, -1] = hidden
        return hidden, taps.flatten(1)
