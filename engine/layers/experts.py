"""A mixture of experts, in place of a layer's MLP."""

import torch
from torch import Tensor

from engine.checkpoints.spec import DecoderSpec
from engine.checkpoints.weights import ALL, Weights
from engine.kernels.gemm.experts import fused_experts, route
from engine.kernels.gemm.linear import linear
from engine.kernels.norm import rms_norm
from engine.layers.projection import load_swiglu
from engine.parallel import Ranks


class Experts:
    """A layer's second norm, its router, and this rank's part of its experts."""

    def __init__(self, weights: Weights, layer: str, spec: DecoderSpec, ranks: Ranks) -> None:
        self.spec, (sharing, splitting) = spec, ranks.expert_teams()
        self.held, columns = sharing.share(spec.experts), splitting.share(spec.expert_width)
        self.norm = weights.norm(f"{layer}.post_attention_layernorm.weight", spec.width, spec.norm_offset)
        mixtral = f"{layer}.block_sparse_moe.gate.weight" in weights
        block = f"{layer}.block_sparse_moe" if mixtral else f"{layer}.mlp"
        self.router = weights.take(f"{block}.gate.weight", spec.experts, spec.width)
        if f"{block}.experts.gate_up_proj" in weights:
            self.gate_up, self.down = self._load_stacked(weights, f"{block}.experts", columns)
        else:
            names = ("w1", "w3", "w2") if mixtral else ("gate_proj", "up_proj", "down_proj")
            self.gate_up, self.down = self._load_each(weights, f"{block}.experts", names, columns)
        if spec.shared_width:
            self.shared = load_swiglu(weights, f"{block}.shared_expert", spec, spec.shared_width, ranks.world)
            self.shared_gate = weights.take(f"{block}.shared_expert_gate.weight", 1, spec.width).T

    def _load_stacked(self, weights: Weights, name: str, columns: slice) -> tuple[Tensor, Tensor]:
        count, width, inner = self.spec.experts, self.spec.width, self.spec.expert_width
        halves = [
            weights.take(f"{name}.gate_up_proj", count, 2 * inner, width, part=(self.held, rows))
            for rows in (columns, slice(inner + columns.start, inner + columns.stop))
        ]
        down = weights.take(f"{name}.down_proj", count, width, inner, part=(self.held, ALL, columns))
        return torch.cat(halves, dim=1), down

    def _load_each(self, weights: Weights, name: str, parts: tuple[str, ...], columns: slice) -> tuple[Tensor, Tensor]:
        width, inner, gate_ups, downs = self.spec.width, self.spec.expert_width, [], []
        for expert in range(self.spec.experts):
            gate, up, down = (f"{name}.{expert}.{part}.weight" for part in parts)
            if self.held.start <= expert < self.held.stop:
                gate_ups.append(torch.cat([weights.take(each, inner, width, part=(columns,)) for each in (gate, up)]))
                downs.append(weights.take(down, width, inner, part=(ALL, columns)))
            else:
                weights.leave(gate, up, down)
        return torch.stack(gate_ups), torch.stack(downs)

    def __call__(self, hidden: Tensor, residual: Tensor | None, owners: Tensor) -> Tensor:
        """`owners` holds each row's slot, by which pad rows are known."""
        spec, x = self.spec, rms_norm(hidden, self.spec.eps, self.norm)
        logits = linear(x, self.router, float_out=True)
        routes = route(logits, owners, spec.active_experts, spec.renormalised, self.held)
        out = fused_experts(x, routes, self.gate_up, self.down, residual)
        if spec.shared_width:
            gate_up, down = self.shared
            out.addcmul_(down(gate_up(x, gated=True)), (x @ self.shared_gate).sigmoid_())
        return out
