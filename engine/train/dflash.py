"""Training DFlash on many blocks of a conversation at once, and saving it in the z-lab layout."""

from typing import Any

import torch
from torch import Tensor, nn

from engine.drafts.dflash import default_aux_layers
from engine.kernels.attention.rope import rotate
from engine.train.config import TrainConfig
from engine.train.shape import ModelShape
from engine.train.student import Export, Guesses, Student
from engine.train.teacher import Lesson

_DEFAULT_LAYERS = 5
_DEFAULT_BLOCK = 16
_BLOCK_ROWS_PER_TOKEN = 2


class DFlashStudent(Student):
    tap_scale: Tensor
    layers: Any

    def __init__(self, target: ModelShape, config: TrainConfig) -> None:
        super().__init__(target, config)
        count, self.block = config.num_layers or _DEFAULT_LAYERS, config.block_size or _DEFAULT_BLOCK
        self.aux_layers = tuple(
            sorted({min(max(tap, 1), target.num_layers) for tap in default_aux_layers(target.num_layers, count)})
        )
        self.mask_token = target.vocab_size - 1  # any token serves, since the place in the block says which is real
        self.fc = nn.Linear(len(self.aux_layers) * target.hidden_size, target.hidden_size, bias=False)
        self.hidden_norm = self.new_norm()
        self.layers = nn.ModuleList(self.new_layer(target.hidden_size) for _ in range(count))
        for layer in self.layers:
            layer.self_attn.update({f"{name}_norm": self.new_norm(target.head_dim) for name in "qk"})
        self.register_buffer("tap_scale", torch.ones(self.fc.in_features))

    def calibrate(self, lesson: Lesson) -> None:
        # The format has no norm for each tap, so a fixed scale evens them out, and is folded into `fc` when saved.
        self.tap_scale = (lesson.aux_hidden[lesson.in_reply > 0].float().square().mean(0) + 1e-12).rsqrt()

    def guess(self, lesson: Lesson) -> list[Guesses]:
        count, length = lesson.tokens.shape
        blocks = min(-(-_BLOCK_ROWS_PER_TOKEN * length // self.block), length)
        anchors = (torch.rand_like(lesson.tokens, dtype=torch.float32) + lesson.in_reply).topk(blocks).indices
        offsets = torch.arange(self.block - 1, device=anchors.device)
        # A later draft counts only if the earlier ones were right.
        weights = (-offsets / (1 + 0.375 * self.block)).exp().repeat(blocks)
        rows = (anchors[:, :, None] + offsets).view(count, -1)
        return [Guesses(self(lesson, anchors)[:, :, 1:].flatten(1, 2), rows, weights)]

    def forward(self, lesson: Lesson, anchors: Tensor) -> Tensor:
        """The head's input, [batch, anchors, block, width]. A block sees itself and the context before its anchor."""
        (count, blocks), length, device = anchors.shape, lesson.tokens.shape[1], anchors.device
        context = self.hidden_norm(self.fc(lesson.aux_hidden * self.tap_scale).float())
        tokens = lesson.tokens.new_full((count, blocks, self.block), self.mask_token)
        tokens[:, :, 0] = lesson.tokens.gather(1, anchors)
        hidden = lesson.embedding[tokens.flatten(1)].float()

        rows, earlier = torch.arange(blocks * self.block, device=device), torch.arange(length, device=device)
        block = rows // self.block
        own = (block[:, None] == block).expand(count, -1, -1)
        visible = torch.cat([earlier < anchors[:, block, None], own], dim=2)[:, None]
        positions = torch.cat([earlier.expand(count, -1), anchors[:, block] + rows % self.block], dim=1)
        angles = self.spec.rope.table(length + self.block, device)[positions][:, None]

        for layer in self.layers:
            x = layer.input_layernorm(hidden)
            both = torch.cat([context, x], dim=1)
            query, key, value = self.heads(layer, "q", x), self.heads(layer, "k", both), self.heads(layer, "v", both)
            turn = angles.to(value.dtype)
            query = rotate(_norm_heads(query, layer.self_attn.q_norm), turn[:, :, length:])
            key = rotate(_norm_heads(key, layer.self_attn.k_norm), turn)
            hidden = self.finish_layer(layer, hidden, query, key, value, visible)
        return self.norm(hidden).unflatten(1, (blocks, self.block))

    def export(self, head: Tensor, vocabulary: Tensor) -> Export:
        config = {
            "architectures": ["DFlashDraftModel"],
            "model_type": "qwen3",
            "num_hidden_layers": len(self.layers),
            **self.decoder_config(),
            "num_target_layers": self.spec.num_layers,
            "block_size": self.block,
            "dflash_config": {
                "mask_token_id": self.mask_token,
                "target_layer_ids": [tap - 1 for tap in self.aux_layers],
            },
        }
        tensors = self.state_dict()
        tensors["fc.weight"] = tensors["fc.weight"] * tensors.pop("tap_scale")
        return Export(config, tensors)


def _norm_heads(x: Tensor, norm: nn.RMSNorm) -> Tensor:
    """In the dtype of `x`, and in the order that it has in memory."""
    x = x.transpose(1, 2)
    return nn.functional.rms_norm(x, x.shape[-1:], norm.weight.to(x.dtype), norm.eps).to(x.dtype).transpose(1, 2)
