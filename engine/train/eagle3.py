"""Training EAGLE-3 on its own unrolled steps, and saving it in the SpecForge layout."""

import torch
from torch import Tensor, nn

from engine.config import DEFAULT_DRAFT_LENGTH
from engine.drafts.eagle3 import AUX_LAYERS_KEY, default_aux_layers
from engine.kernels.attention.rope import rotate
from engine.train.batch import TrainingBatch
from engine.train.config import TrainConfig
from engine.train.fusion import attention_mask
from engine.train.shape import ModelShape
from engine.train.student import Export, Predictions, Student

_STEP_DECAY = 0.8  # a later draft weighs less, since it counts only if the earlier ones were right


class Eagle3Student(Student):
    # Variants that published drafts have.
    norms_residual = False
    passes_normed_output = False

    def __init__(self, target: ModelShape, config: TrainConfig) -> None:
        super().__init__(target, config)
        self.aux_layers = (
            default_aux_layers(target.num_layers)
            if target.num_layers >= 7
            else tuple(range(1, target.num_layers + 1))[-3:]
        )
        self.borrows_head = config.borrow_head
        # The auxiliary hidden states differ in size by orders of magnitude, so each has its own norm.
        self.fc_norm = nn.ModuleList(self.new_norm() for _ in self.aux_layers)
        self.fc = nn.Linear(len(self.aux_layers) * target.hidden_size, target.hidden_size, bias=False)
        self.midlayer = self.new_layer(2 * target.hidden_size)
        self.midlayer["hidden_norm"] = self.new_norm()

    def predict(self, batch: TrainingBatch, embedding: Tensor) -> list[Predictions]:
        """Step k of row t reads token t + 1 + k and predicts the one after it.

        As in serving, it attends to the first step's keys up to row t, and to the later steps' keys of row t alone.
        """
        layer = self.midlayer
        batch_size, length = batch.tokens.shape
        device = batch.tokens.device
        parts = batch.aux_hidden.float().chunk(len(self.aux_layers), dim=-1)
        hidden = self.fc(torch.cat([norm(part) for norm, part in zip(self.fc_norm, parts, strict=True)], -1)).float()
        embeddings = layer.input_layernorm(embedding[batch.tokens].float())
        rope_table = self.rope_table(length + DEFAULT_DRAFT_LENGTH, device)
        rows = torch.arange(length, device=device)
        origins = rows.expand(batch_size, -1).contiguous()

        keys = []
        values = []
        predictions = []
        for step in range(DEFAULT_DRAFT_LENGTH):
            normed = layer.hidden_norm(hidden)
            x = torch.cat([embeddings.roll(-1 - step, 1), normed], dim=-1)
            query, key, value = (self.project_heads(layer, name, x) for name in "qkv")
            cos_sin = rope_table[step : step + length].to(query.dtype)
            keys.append(rotate(key, cos_sin))
            values.append(value)
            mask = attention_mask(batch.starts, origins + 1, rows.repeat(step + 1))
            query = rotate(query, cos_sin)
            residual = normed if self.norms_residual else hidden
            hidden = residual + self.attend(layer, query, torch.cat(keys, 2), torch.cat(values, 2), mask)
            hidden = hidden + self.mlp(layer, layer.post_attention_layernorm(hidden))
            target_rows, counted = batch.ahead(origins, 1 + step)
            predictions.append(Predictions(self.norm(hidden), target_rows, counted * _STEP_DECAY**step))
            if self.passes_normed_output:
                hidden = predictions[-1].features
        return predictions

    def export(self, head: Tensor, vocabulary: Tensor) -> Export:
        config = {
            "architectures": ["LlamaForCausalLMEagle3"],
            "model_type": "llama",
            "num_hidden_layers": 1,
            **self.decoder_config(),
            "draft_vocab_size": None if self.borrows_head else len(vocabulary),
            "fc_norm": True,
            # Engines disagree on what the nested ids mean, so both forms are written, each in its own convention.
            AUX_LAYERS_KEY: list(self.aux_layers),
            "eagle_config": {"use_aux_hidden_state": True, AUX_LAYERS_KEY: [layer - 1 for layer in self.aux_layers]},
        }
        if self.borrows_head:
            return Export(config, self.state_dict(), vocabulary.tolist())
        ids = torch.arange(len(head), device=vocabulary.device)
        head_tensors = {
            "lm_head.weight": head[vocabulary],
            "d2t": vocabulary - ids[: len(vocabulary)],
            "t2d": torch.isin(ids, vocabulary),
        }
        return Export(config, self.state_dict() | head_tensors)
