"""A mixture of experts with a softmax top-k router, and optionally a gated shared expert."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from engine.kernels.gemm.experts import route
from engine.kernels.gemm.linear import linear
from engine.layers.base import indivisible
from engine.layers.context import BuildContext
from engine.layers.linear import ExpertsSpec, LinearMethod
from engine.layers.mlp import MlpSpec
from engine.layers.norm import RMSNorm
from engine.parallel import Ranks


class MoeNames(NamedTuple):
    """What a checkpoint calls the block, and each expert's gate, up and down projections."""

    module: str = "mlp"
    projections: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")


@dataclass(frozen=True, kw_only=True)
class MoeSpec:
    hidden_size: int
    intermediate_size: int
    """Of one routed expert."""
    num_experts: int
    top_k: int
    renormalize: bool = True
    """Whether a row's `top_k` weights are scaled to sum to 1."""
    shared_expert: MlpSpec | None = None
    names: tuple[MoeNames, ...] = (MoeNames(),)
    """The namings that the family's checkpoints use, the usual one first."""

    def build(self, context: BuildContext, layer: str, norm: RMSNorm) -> "MoE":
        return MoE(self, context, layer, norm)

    def check_split(self, ranks: Ranks) -> str | None:
        shared_size = self.shared_expert.intermediate_size if self.shared_expert else 0
        return (
            indivisible(shared_size, "columns of the shared expert", ranks.tp_group.size)
            or indivisible(self.num_experts, "experts", ranks.ep_size)
            or indivisible(self.intermediate_size, "columns of an expert", ranks.moe_tp_group.size)
        )

    def weight_bytes(self, layer: str, ranks: Ranks, method: LinearMethod) -> int:
        shared = self.shared_expert.weight_bytes(layer, ranks, method) if self.shared_expert else 0
        return shared + method.experts_bytes(self.experts(layer, self.names[0], ranks))

    def activations_per_row(self, ranks: Ranks) -> int:
        routed = self.top_k * (self.hidden_size + self.intermediate_size) + 4 * self.num_experts
        shared = self.shared_expert.activations_per_row(ranks) if self.shared_expert else 0
        return ranks.dp_group.size * (routed + shared)  # the block runs on every group's rows

    def experts(self, layer: str, names: MoeNames, ranks: Ranks) -> ExpertsSpec:
        return ExpertsSpec(
            module=f"{layer}.{names.module}.experts",
            projections=names.projections,
            num_experts=self.num_experts,
            hidden_size=self.hidden_size,
            intermediate_size=self.intermediate_size,
            local_experts=ranks.moe_ep_group.partition(self.num_experts),
            local_columns=ranks.moe_tp_group.partition(self.intermediate_size),
        )


class MoE:
    def __init__(self, spec: MoeSpec, context: BuildContext, layer: str, norm: RMSNorm) -> None:
        weights = context.weights
        names = next((each for each in spec.names if f"{layer}.{each.module}.gate.weight" in weights), spec.names[0])
        experts = spec.experts(layer, names, context.ranks)
        self.spec = spec
        self.norm = norm
        self.router = weights.take(f"{layer}.{names.module}.gate.weight", spec.num_experts, spec.hidden_size)
        self.experts = context.linear_method.load_experts(weights, experts)
        self._local_experts = experts.local_experts
        self.shared_expert = None
        if spec.shared_expert is not None:
            self.shared_expert = spec.shared_expert.build(context, layer, norm=None)
            self.shared_gate = weights.take(f"{layer}.{names.module}.shared_expert_gate.weight", 1, spec.hidden_size).T

    def __call__(self, hidden: Tensor, token_slots: Tensor, residual: Tensor | None = None) -> Tensor:
        x = self.norm(hidden)
        router_logits = linear(x, self.router, float_out=True)
        routes = route(router_logits, token_slots, self.spec.top_k, self.spec.renormalize, self._local_experts)
        out = self.experts(x, routes, residual)
        if self.shared_expert is not None:
            out.addcmul_(self.shared_expert(x, token_slots), (x @ self.shared_gate).sigmoid_())
        return out
