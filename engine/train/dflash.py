"""Training DFlash on many blocks of a conversation at once, and saving it in the z-lab layout."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from engine.drafts.dflash import default_aux_layers
from engine.integers import ceil_div
from engine.kernels.attention.rope import rotate
from engine.train.config import TrainConfig
from engine.train.shape import ModelShape
from engine.train.student import Export, Predictions, Student
from engine.train.teacher import TrainingBatch

_DEFAULT_NUM_LAYERS = 5
_DEFAULT_BLOCK_SIZE = 16
_BLOCK_ROWS_PER_TOKEN = 2


class DFlashStudent(Student):
    tap_scale: Tensor  # scales the auxiliary hidden states; training folders store it under this name
    layers: Any

    def __init__(self, target: ModelShape, config: TrainConfig) -> None:
        super().__init__(target, config)
        num_layers = config.num_layers or _DEFAULT_NUM_LAYERS
        self.block_size = config.block_size or _DEFAULT_BLOCK_SIZE
        aux_layers = default_aux_layers(target.num_layers, num_layers)
        self.aux_layers = tuple(sorted({min(max(layer, 1), target.num_layers) for layer in aux_layers}))
        # Any token can be the mask, since a row's position in its block already says whether it is masked.
        self.mask_token = target.vocab_size - 1
        self.fc = nn.Linear(len(self.aux_layers) * target.hidden_size, target.hidden_size, bias=False)
        self.hidden_norm = self.new_norm()
        self.layers = nn.ModuleList(self.new_layer(target.hidden_size) for _ in range(num_layers))
        for layer in self.layers:
            layer.self_attn.update({f"{name}_norm": self.new_norm(target.head_dim) for name in "qk"})
        self.register_buffer("tap_scale", torch.ones(self.fc.in_features))

    def calibrate(self, batch: TrainingBatch) -> None:
        # The layers' hidden states differ greatly in size, and the format has no norm for each. So a fixed scale evens
        # them out, and `export` folds it into `fc`.
        self.tap_scale = (batch.aux_hidden[batch.in_reply > 0].float().square().mean(0) + 1e-12).rsqrt()

    def predict(self, batch: TrainingBatch) -> list[Predictions]:
        batch_size, length = batch.tokens.shape
        num_blocks = min(ceil_div(_BLOCK_ROWS_PER_TOKEN * length, self.block_size), length)
        # Each block starts at a random position, its anchor. Positions in the reply are taken first.
        anchors = (torch.rand_like(batch.tokens, dtype=torch.float32) + batch.in_reply).topk(num_blocks).indices
        offsets = torch.arange(self.block_size - 1, device=anchors.device)
        # A later draft weighs less, since it counts only if the earlier ones were right.
        weights = (-offsets / (1 + 0.375 * self.block_size)).exp().repeat(num_blocks)
        rows = (anchors[:, :, None] + offsets).view(batch_size, -1)
        return [Predictions(self(batch, anchors)[:, :, 1:].flatten(1, 2), rows, weights)]

    def forward(self, batch: TrainingBatch, anchors: Tensor) -> Tensor:
        """Return the LM head's input, [batch, anchors, block_size, hidden_size].

        A block attends to itself and to the context before its anchor.
        """
        batch_size, num_blocks = anchors.shape
        length = batch.tokens.shape[1]
        device = anchors.device
        context = self.hidden_norm(self.fc(batch.aux_hidden * self.tap_scale).float())
        tokens = batch.tokens.new_full((batch_size, num_blocks, self.block_size), self.mask_token)
        tokens[:, :, 0] = batch.tokens.gather(1, anchors)
        hidden = batch.embedding[tokens.flatten(1)].float()

        # The keys are the context's rows, followed by every block's.
        rows = torch.arange(num_blocks * self.block_size, device=device)
        context_positions = torch.arange(length, device=device)
        row_blocks = rows // self.block_size
        same_block = (row_blocks[:, None] == row_blocks).expand(batch_size, -1, -1)
        mask = torch.cat([context_positions < anchors[:, row_blocks, None], same_block], dim=2)[:, None]
        block_positions = anchors[:, row_blocks] + rows % self.block_size
        positions = torch.cat([context_positions.expand(batch_size, -1), block_positions], dim=1)
        rope_table = self.spec.rope.table(length + self.block_size, device)[positions][:, None]

        def attend(layer: Any, x: Tensor) -> Tensor:
            kv_input = torch.cat([context, x], dim=1)
            query = self.project_heads(layer, "q", x)
            key = self.project_heads(layer, "k", kv_input)
            value = self.project_heads(layer, "v", kv_input)
            cos_sin = rope_table.to(value.dtype)
            query = rotate(_norm_heads(query, layer.self_attn.q_norm), cos_sin[:, :, length:])
            key = rotate(_norm_heads(key, layer.self_attn.k_norm), cos_sin)
            return self.attend(layer, query, key, value, mask)

        for layer in self.layers:
            hidden = self.run_layer(layer, hidden, partial(attend, layer))
        return self.norm(hidden).unflatten(1, (num_blocks, self.block_size))

    def run_layer(self, layer: Any, hidden: Tensor, attend: Callable[[Tensor], Tensor]) -> Tensor:
        hidden = hidden + attend(layer.input_layernorm(hidden))
        return hidden + self.mlp(layer, layer.post_attention_layernorm(hidden))

    def export(self, head: Tensor, vocabulary: Tensor) -> Export:
        config = {
            "architectures": ["DFlashDraftModel"],
            "model_type": "qwen3",
            "num_hidden_layers": len(self.layers),
            **self.decoder_config(),
            "num_target_layers": self.spec.num_layers,
            "block_size": self.block_size,
            "dflash_config": {
                "mask_token_id": self.mask_token,
                "target_layer_ids": [layer - 1 for layer in self.aux_layers],
            },
        }
        tensors = self.state_dict()
        tensors["fc.weight"] = tensors["fc.weight"] * tensors.pop("tap_scale")
        return Export(config, tensors)


def _norm_heads(x: Tensor, norm: nn.RMSNorm) -> Tensor:
    """Normalise each head in the dtype of `x`. The transposes let the norm read `x` in its memory order."""
    x = x.transpose(1, 2)
    return nn.functional.rms_norm(x, x.shape[-1:], norm.weight.to(x.dtype), norm.eps).to(x.dtype).transpose(1, 2)
