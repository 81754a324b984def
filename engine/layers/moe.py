"""A mixture of experts with a softmax or a sigmoid top-k router, and optionally a shared expert."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from engine.checkpoints.weights import Weights
from engine.kernels.gemm.experts import Routes, route
from engine.kernels.gemm.router import norm_and_score
from engine.kernels.gemm.sigmoid_routes import SigmoidRouting, route_sigmoid
from engine.layers.base import FeedForward, indivisible
from engine.layers.context import BuildContext
from engine.layers.linear import ExpertsSpec, LinearMethod
from engine.layers.mlp import MlpSpec
from engine.layers.norm import RMSNorm
from engine.parallel import Ranks


class MoeNames(NamedTuple):
    """What a checkpoint calls the block, and each expert's gate, up and down projections."""

    module: str = "mlp"
    projections: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
    correction_bias: str = "gate.e_score_correction_bias"
    """A sigmoid router's, within the block."""


@dataclass(frozen=True, kw_only=True)
class MoeSpec:
    hidden_size: int
    intermediate_size: int
    """Of one routed expert."""
    num_experts: int
    top_k: int
    renormalize: bool = True
    """Whether a row's `top_k` weights are scaled to sum to 1."""
    sigmoid_routing: SigmoidRouting | None = None
    """`None` routes by a softmax."""
    shared_expert: MlpSpec | None = None
    shared_expert_gate: bool = True
    """Whether a sigmoid gate scales the shared expert's output."""
    transposed_stacks: bool = False
    """Whether the family's checkpoints may stack the experts' matrices as [experts, inputs, outputs]."""
    names: tuple[MoeNames, ...] = (MoeNames(),)
    """The namings that the family's checkpoints use, the usual one first."""

    def build(self, context: BuildContext, layer: str, norm: RMSNorm) -> FeedForward:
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
        module = f"{layer}.{names.module}"
        experts = spec.experts(layer, names, context.ranks)
        self.spec = spec
        self.norm = norm
        self.router = _load_router(weights, f"{module}.gate.weight", spec)
        if spec.sigmoid_routing is not None:
            self.correction_bias = weights.stored(f"{module}.{names.correction_bias}", spec.num_experts).float()
        if spec.transposed_stacks:
            _undo_transposition(weights, experts)
        self.experts = context.linear_method.load_experts(weights, experts)
        self._local_experts = experts.local_experts
        self.shared_expert = None
        self.shared_gate = None
        if spec.shared_expert is not None:
            self.shared_expert = spec.shared_expert.build(context, layer, norm=None)
            if spec.shared_expert_gate:
                self.shared_gate = weights.take(f"{module}.shared_expert_gate.weight", 1, spec.hidden_size).T

    def __call__(self, hidden: Tensor, token_slots: Tensor, residual: Tensor | None = None) -> Tensor:
        x, logits = norm_and_score(hidden, self.norm.eps, self.norm.weight, self.router)
        routes = self._route(logits, token_slots)
        if self.shared_expert is None:
            return self.experts(x, routes, residual)
        if self.shared_gate is None:
            # The shared expert goes first, so that its weights are prefetched while the rows are routed.
            return self.experts(x, routes, self.shared_expert(x, token_slots, residual))
        out = self.experts(x, routes, residual)
        return out.addcmul_(self.shared_expert(x, token_slots), (x @ self.shared_gate).sigmoid_())

    def _route(self, logits: Tensor, token_slots: Tensor) -> Routes:
        spec = self.spec
        choice = (spec.top_k, spec.renormalize, self._local_experts)
        if spec.sigmoid_routing is None:
            return route(logits, token_slots, *choice)
        return route_sigmoid(logits, self.correction_bias, token_slots, spec.sigmoid_routing, *choice)


def _load_router(weights: Weights, name: str, spec: MoeSpec) -> Tensor:
    """Sigmoid scores lie close together, so such a router stays in float32 if the checkpoint has it so."""
    shape = (spec.num_experts, spec.hidden_size)
    if spec.sigmoid_routing is not None and name in weights and weights.peek(name).dtype == torch.float32:
        return weights.stored(name, *shape)
    return weights.take(name, *shape)


def _undo_transposition(weights: Weights, spec: ExpertsSpec) -> None:
    """The shapes tell: one of the two matrices may be square, but not both."""
    names = (f"{spec.module}.gate_up_proj", f"{spec.module}.down_proj")
    transposed_shapes = [(spec.hidden_size, 2 * spec.intermediate_size), (spec.intermediate_size, spec.hidden_size)]
    if [weights.peek(name).shape[1:] for name in names if name in weights] == transposed_shapes:
        for name in names:
            weights.transpose(name)
