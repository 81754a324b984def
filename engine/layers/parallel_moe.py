"""Gemma 4's feed-forward block: routed experts beside a dense MLP, each branch with norms of its own."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from engine.checkpoints.quantization.fp8 import FLOAT_DTYPES
from engine.errors import ConfigError
from engine.kernels.gemm.activation import Activation
from engine.kernels.gemm.experts import route
from engine.kernels.gemm.linear import linear
from engine.kernels.post_norm import add_rms_norm
from engine.layers.context import BuildContext
from engine.layers.linear import ExpertsSpec
from engine.layers.moe import MoeNames, MoeSpec
from engine.layers.norm import NormSpec, RMSNorm
from engine.parallel import Ranks


@dataclass(frozen=True, kw_only=True)
class ParallelMoeSpec(MoeSpec):
    """`shared_expert` is the dense MLP. It belongs in a `SandwichLayerSpec`, whose layer merges the branches."""

    activation: Activation
    norm: NormSpec

    def build(self, context: BuildContext, layer: str, norm: RMSNorm) -> "ParallelMoE":
        return ParallelMoE(self, context, layer, norm)

    def activations_per_row(self, ranks: Ranks) -> int:
        unfused = 2 * self.top_k * self.intermediate_size
        return super().activations_per_row(ranks) + ranks.dp_group.size * (unfused + 4 * self.hidden_size)

    def experts(self, layer: str, names: MoeNames, ranks: Ranks) -> ExpertsSpec:
        return replace(super().experts(layer, names, ranks), module=f"{layer}.experts", activation=self.activation)


class ParallelMoE:
    def __init__(self, spec: ParallelMoeSpec, context: BuildContext, layer: str, norm: RMSNorm) -> None:
        assert spec.shared_expert is not None
        weights = context.weights
        hidden_size = spec.hidden_size
        experts = spec.experts(layer, spec.names[0], context.ranks)
        self.spec = spec
        self.mlp = spec.shared_expert.build(context, layer, norm)
        self.experts = context.linear_method.load_experts(weights, experts)
        self._local_experts = experts.local_experts
        self._before_experts = spec.norm.build(weights, f"{layer}.pre_feedforward_layernorm_2", hidden_size)
        self._after_mlp = spec.norm.build(weights, f"{layer}.post_feedforward_layernorm_1", hidden_size)
        self._after_experts = spec.norm.build(weights, f"{layer}.post_feedforward_layernorm_2", hidden_size)

        # The router's scale is the weight of a norm, so it is folded into the matrix as a norm's weight is.
        scale = weights.stored(f"{layer}.router.scale", hidden_size).float() * hidden_size**-0.5
        self.router = weights.take(f"{layer}.router.proj.weight", spec.num_experts, hidden_size, scale=scale)
        name = f"{layer}.router.per_expert_scale"
        self._expert_scales = weights.table(name, spec.num_experts, dtypes=FLOAT_DTYPES).float()
        if (self._expert_scales < 0).any():
            raise ConfigError(f"the tensor {name} in {weights.folder} has a negative scale, which is not supported")

    def __call__(self, hidden: Tensor, token_slots: Tensor, residual: Tensor | None = None) -> Tensor:
        """[rows, 2 * hidden_size]: both branches side by side, so that one collective sums them over the ranks."""
        assert residual is None
        spec = self.spec
        router_logits = linear(hidden, self.router, norm_eps=spec.norm.eps, float_out=True)
        routes = route(router_logits, token_slots, spec.top_k, True, self._local_experts, self._expert_scales)
        routed = self.experts(self._before_experts(hidden), routes, None)
        return torch.cat([self.mlp(hidden, token_slots), routed], dim=1)

    def merge(self, branches: Tensor) -> Tensor:
        """The block's output, from the sum over all ranks of what it returned."""
        dense, routed = branches.chunk(2, dim=1)
        return add_rms_norm(self._after_mlp(dense), routed, self._after_experts.eps, self._after_experts.weight)
