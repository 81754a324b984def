"""The EAGLE-3 draft as a trainable module, whose parameters have the checkpoint's names."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention, silu

from engine.checkpoints.spec import DecoderSpec
from engine.drafts.eagle3_checkpoint import ARCHITECTURES, TAPS_KEY, default_taps
from engine.kernels.rope import rotate
from engine.layers.rotary import rope_table


def choose_taps(layers: int) -> tuple[int, ...]:
    return default_taps(layers) if layers >= 7 else tuple(range(1, layers + 1))[-3:]


class Eagle3Student(nn.Module):
    def __init__(self, target: DecoderSpec, taps: tuple[int, ...], mlp_width: int) -> None:
        super().__init__()
        rope = {"rope_type": "default", "rope_theta": target.rope["rope_theta"]}
        self.spec = spec = replace(target, mlp_width=mlp_width, rope=rope)
        self.taps = taps
        width, queries, keys = spec.width, spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim

        def linears(**shapes: tuple[int, int]) -> nn.ModuleDict:
            return nn.ModuleDict({f"{name}_proj": nn.Linear(*shape, bias=False) for name, shape in shapes.items()})

        # The taps differ in size by orders of magnitude, hence a norm for each.
        self.fc_norm = nn.ModuleList(nn.RMSNorm(width, spec.eps) for _ in taps)
        self.fc = nn.Linear(len(taps) * width, width, bias=False)
        self.midlayer: Any = nn.ModuleDict(
            {
                "input_layernorm": nn.RMSNorm(width, spec.eps),
                "hidden_norm": nn.RMSNorm(width, spec.eps),
                "self_attn": linears(
                    q=(2 * width, queries), k=(2 * width, keys), v=(2 * width, keys), o=(queries, width)
                ),
                "post_attention_layernorm": nn.RMSNorm(width, spec.eps),
                "mlp": linears(gate=(width, mlp_width), up=(width, mlp_width), down=(mlp_width, width)),
            }
        )
        self.norm = nn.RMSNorm(width, spec.eps)

    def forward(self, taps: Tensor, embeddings: Tensor, steps: int) -> list[Tensor]:
        """The head's input for each of `steps` drafts from every row, [batch, length, width] each.

        Step k of row t reads token t + 1 + k and predicts the one after it. As in serving, it sees the first step's
        keys up to row t, and the later steps' keys of row t alone. Rows whose token is past the end mean nothing.
        """
        layer, length, dim = self.midlayer, taps.shape[1], self.spec.head_dim
        parts = taps.float().chunk(len(self.taps), dim=-1)
        hidden = self.fc(torch.cat([norm(part) for norm, part in zip(self.fc_norm, parts, strict=True)], -1)).float()
        embeddings = layer.input_layernorm(embeddings.float())
        angles = rope_table(self.spec, length + steps, taps.device)
        own = torch.eye(length, dtype=torch.bool, device=taps.device)
        visible = torch.cat([torch.ones_like(own).tril(), *[own] * (steps - 1)], dim=1)

        keys, values, features = [], [], []
        for step in range(steps):
            x = torch.cat([embeddings.roll(-1 - step, 1), layer.hidden_norm(hidden)], dim=-1)
            query, key, value = (layer.self_attn[f"{n}_proj"](x).unflatten(2, (-1, dim)).transpose(1, 2) for n in "qkv")
            turn, group = angles[step : step + length].to(query.dtype), self.spec.heads // self.spec.kv_heads
            keys.append(rotate(key, turn).repeat_interleave(group, dim=1))
            values.append(value.repeat_interleave(group, dim=1))
            mixed = scaled_dot_product_attention(
                rotate(query, turn), torch.cat(keys, 2), torch.cat(values, 2), visible[:, : (step + 1) * length]
            )
            hidden = hidden + layer.self_attn.o_proj(mixed.transpose(1, 2).flatten(2))
            x = layer.post_attention_layernorm(hidden)
            hidden = hidden + layer.mlp.down_proj(silu(layer.mlp.gate_proj(x)) * layer.mlp.up_proj(x))
            features.append(self.norm(hidden))
        return features

    def checkpoint_config(self) -> dict[str, Any]:
        spec = self.spec
        return {
            "architectures": [ARCHITECTURES[0]],
            "model_type": "llama",
            "num_hidden_layers": 1,
            "hidden_size": spec.width,
            "intermediate_size": spec.mlp_width,
            "num_attention_heads": spec.heads,
            "num_key_value_heads": spec.kv_heads,
            "head_dim": spec.head_dim,
            "hidden_act": "silu",
            "rms_norm_eps": spec.eps,
            "rope_theta": spec.rope["rope_theta"],
            "max_position_embeddings": spec.max_positions,
            "vocab_size": spec.vocab_size,
            "tie_word_embeddings": False,
            "dtype": "bfloat16",
            "fc_norm": True,
            # Engines disagree on what the nested ids mean, so both forms are written, each in its own convention.
            TAPS_KEY: list(self.taps),
            "eagle_config": {"use_aux_hidden_state": True, TAPS_KEY: [tap - 1 for tap in self.taps]},
        }
