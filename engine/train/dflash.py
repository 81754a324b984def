"""Training DFlash on many blocks of a conversation at once, and saving it in the z-lab layout."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from engine.drafts.dflash import default_aux_layers
from engine.integers import ceil_div
from engine.kernels.attention.rope import rotate
from engine.train.batch import TrainingBatch
from engine.train.config import TrainConfig
from engine.train.fusion import Mask, aligned, attention_mask, fused
from engine.train.shape import ModelShape
from engine.train.student import Export, Predictions, Student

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
        self._is_pretrained = False

    def start_from(self, tensors: dict[str, Tensor], head: Tensor) -> None:
        """Take the weights of an earlier draft, before the first step. `head` is the target's LM head."""
        self.load_state_dict(tensors, strict=False)
        self._is_pretrained = True

    def calibrate(self, batch: TrainingBatch) -> None:
        # The layers' hidden states differ greatly in size, and the format has no norm for each. So a fixed scale evens
        # them out, and `export` folds it into `fc`.
        self.tap_scale = (batch.aux_hidden[batch.in_reply > 0].float().square().mean(0) + 1e-12).rsqrt()
        if self._is_pretrained:
            self.fc.weight.data /= self.tap_scale

    def predict(self, batch: TrainingBatch, embedding: Tensor) -> list[Predictions]:
        length = batch.tokens.shape[1]
        device = batch.tokens.device
        num_blocks = aligned(ceil_div(_BLOCK_ROWS_PER_TOKEN * length, self.block_size), self.block_size, device)
        # Each block starts at a random position, its anchor. Positions in a reply are taken first. They are sorted so
        # that neighbouring blocks read the same keys.
        priority = torch.rand_like(batch.tokens, dtype=torch.float32) + batch.in_reply
        anchors = priority.topk(num_blocks).indices.sort().values
        offsets = torch.arange(self.block_size - 1, device=device).repeat(num_blocks)
        rows, counted = batch.ahead(anchors.repeat_interleave(self.block_size - 1, dim=1), offsets)
        # A later draft weighs less, since it counts only if the earlier ones were right.
        weights = counted * (-offsets / (1 + 0.375 * self.block_size)).exp()
        return [Predictions(self(batch, embedding, anchors)[:, :, 1:].flatten(1, 2), rows, weights)]

    def forward(self, batch: TrainingBatch, embedding: Tensor, anchors: Tensor) -> Tensor:
        """Return the LM head's input, [batch, anchors, block_size, hidden_size].

        A block attends to itself and to its conversation before its anchor.
        """
        batch_size, num_blocks = anchors.shape
        length = batch.tokens.shape[1]
        device = anchors.device
        context = self.hidden_norm(self.fc(batch.aux_hidden * self.tap_scale.to(batch.aux_hidden.dtype)).float())
        tokens = batch.tokens.new_full((batch_size, num_blocks, self.block_size), self.mask_token)
        tokens[:, :, 0] = batch.tokens.gather(1, anchors)
        # With a gradient, the first layer's input is like the others', and all layers share their compiled code.
        hidden = embedding[tokens.flatten(1)].float().requires_grad_()

        # The keys are the context's rows, followed by every block's.
        rows = torch.arange(num_blocks * self.block_size, device=device)
        row_blocks = rows // self.block_size
        row_anchors = anchors[:, row_blocks]
        key_groups = nn.functional.pad(row_blocks, (length, 0), value=-1)
        mask = attention_mask(batch.starts.gather(1, row_anchors), row_anchors, key_groups)
        context_positions = torch.arange(length, device=device).expand(batch_size, -1)
        positions = torch.cat([context_positions, row_anchors + rows % self.block_size], dim=1)
        cos_sin = self.rope_table(length + self.block_size, device)[positions][:, None]
        for layer in self.layers:
            hidden = self._run_on_blocks(layer, hidden, context, cos_sin, mask)
        return self.norm(hidden).unflatten(1, (num_blocks, self.block_size))

    @fused
    def _run_on_blocks(self, layer: Any, hidden: Tensor, context: Tensor, cos_sin: Tensor, mask: Mask) -> Tensor:
        def attend(x: Tensor) -> Tensor:
            kv_input = torch.cat([context, x], dim=1)
            query = _norm_heads(self.project_heads(layer, "q", x), layer.self_attn.q_norm)
            key = _norm_heads(self.project_heads(layer, "k", kv_input), layer.self_attn.k_norm)
            value = self.project_heads(layer, "v", kv_input)
            query = rotate(query, cos_sin[:, :, context.shape[1] :])
            return self.attend(layer, query, rotate(key, cos_sin), value, mask)

        return self.run_layer(layer, hidden, attend)

    def run_layer(self, layer: Any, hidden: Tensor, attend: Callable[[Tensor], Tensor]) -> Tensor:
        hidden = hidden + attend(layer.input_layernorm(hidden))
        return hidden + self.mlp(layer, layer.post_attention_layernorm(hidden))

    def dflash_config(self) -> dict[str, Any]:
        return {"mask_token_id": self.mask_token, "target_layer_ids": [layer - 1 for layer in self.aux_layers]}

    def export(self, head: Tensor, vocabulary: Tensor) -> Export:
        config = {
            "architectures": ["DFlashDraftModel"],
            "model_type": "qwen3",
            "num_hidden_layers": len(self.layers),
            **self.decoder_config(),
            "num_target_layers": self.spec.num_layers,
            "block_size": self.block_size,
            "dflash_config": self.dflash_config(),
        }
        tensors = self.state_dict()
        tensors["fc.weight"] = tensors["fc.weight"] * tensors.pop("tap_scale")
        return Export(config, tensors)


def _norm_heads(x: Tensor, norm: nn.RMSNorm) -> Tensor:
    """Normalise each head in the dtype of `x`. The transposes let the norm read `x` in its memory order."""
    x = x.transpose(1, 2)
    return nn.functional.rms_norm(x, x.shape[-1:], norm.weight.to(x.dtype), norm.eps).to(x.dtype).transpose(1, 2)
