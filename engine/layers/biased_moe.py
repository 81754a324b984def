"""gpt-oss's mixture of experts, whose router and experts have biases."""

from dataclasses import dataclass, replace

from torch import Tensor

from engine.integers import ceil_div
from engine.kernels.gemm.activation import Activation
from engine.kernels.gemm.experts import route
from engine.kernels.gemm.router import norm_and_score
from engine.layers.context import BuildContext
from engine.layers.linear import ExpertsSpec
from engine.layers.moe import MoeNames, MoeSpec
from engine.layers.norm import RMSNorm
from engine.parallel import Ranks

_MXFP4_GROUP = 32


@dataclass(frozen=True, kw_only=True)
class BiasedMoeSpec(MoeSpec):
    activation: Activation

    def build(self, context: BuildContext, layer: str, norm: RMSNorm) -> "BiasedMoE":
        return BiasedMoE(self, context, layer, norm)

    def activations_per_row(self, ranks: Ranks) -> int:
        unfused = 2 * self.top_k * self.intermediate_size
        return super().activations_per_row(ranks) + ranks.dp_group.size * unfused

    def experts(self, layer: str, names: MoeNames, ranks: Ranks) -> ExpertsSpec:
        plain = super().experts(layer, names, ranks)
        columns = self._whole_groups(ranks) or plain.local_columns
        return replace(plain, local_columns=columns, activation=self.activation, interleaved=True)

    def _whole_groups(self, ranks: Ranks) -> slice | None:
        """This rank's columns, cut between MXFP4's groups. The first rank's share is the largest.

        An eighth of gpt-oss's 2,880 columns would leave groups of 8, which no kernel reads.
        """
        group = ranks.moe_tp_group
        num_groups, remainder = divmod(self.intermediate_size, _MXFP4_GROUP)
        if remainder or num_groups < group.size:
            return None
        start = ceil_div(group.rank * num_groups, group.size)
        stop = ceil_div((group.rank + 1) * num_groups, group.size)
        return slice(start * _MXFP4_GROUP, stop * _MXFP4_GROUP)


class BiasedMoE:
    def __init__(self, spec: BiasedMoeSpec, context: BuildContext, layer: str, norm: RMSNorm) -> None:
        weights = context.weights
        experts = spec.experts(layer, spec.names[0], context.ranks)
        self.spec = spec
        self.norm = norm
        self.router = weights.take(f"{layer}.mlp.router.weight", spec.num_experts, spec.hidden_size)
        self.router_bias = weights.take(f"{layer}.mlp.router.bias", spec.num_experts)
        self.experts = context.linear_method.load_experts(weights, experts)
        self._local_experts = experts.local_experts

    def __call__(self, hidden: Tensor, token_slots: Tensor, residual: Tensor | None = None) -> Tensor:
        x, logits = norm_and_score(hidden, self.norm.eps, self.norm.weight, self.router, self.router_bias)
        # A softmax over the best experts equals one over all of them, renormalised.
        routes = route(logits, token_slots, self.spec.top_k, True, self._local_experts)
        return self.experts(x, routes, residual)
