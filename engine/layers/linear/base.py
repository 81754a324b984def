"""The interface between the layers, which say what they need of a weight, and the formats, which supply it."""

from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from engine.checkpoints.quantization.codes import ALL
from engine.checkpoints.weights import Weights
from engine.kernels.gemm.activation import SWIGLU, Activation
from engine.kernels.gemm.experts import ExpertParams, Routes


def length_of(part: slice, size: int) -> int:
    return len(range(size)[part])


class LinearPart(NamedTuple):
    """This rank's rows of one of the checkpoint's linear modules."""

    module: str  # such as "model.layers.0.self_attn.q_proj"
    out_features: int  # of the whole module
    rows: slice = ALL


@dataclass(frozen=True)
class LinearSpec:
    """One rank's shard of a linear layer. Several parts with the same input are fused, as q, k and v are."""

    parts: tuple[LinearPart, ...]
    in_features: int  # of the whole modules
    bias: bool = False
    columns: slice = field(default_factory=lambda: ALL)
    """A row-parallel layer holds some input columns. Its ranks' outputs are summed, so only the first adds bias."""
    row_order: Tensor | None = None
    """A permutation of the fused rows."""

    @classmethod
    def single(
        cls, module: str, out_features: int, in_features: int, bias: bool = False, columns: slice = ALL
    ) -> "LinearSpec":
        return cls((LinearPart(module, out_features),), in_features, bias, columns)

    @property
    def local_shape(self) -> tuple[int, int]:
        rows = sum(length_of(part.rows, part.out_features) for part in self.parts)
        return rows, length_of(self.columns, self.in_features)


@dataclass(frozen=True, kw_only=True)
class ExpertsSpec:
    """One rank's shard of a layer's routed experts, each a gated MLP."""

    module: str  # such as "model.layers.0.mlp.experts"
    projections: tuple[str, str, str]  # the names of an expert's gate, up and down modules
    num_experts: int
    hidden_size: int
    intermediate_size: int
    local_experts: slice
    local_columns: slice  # of the intermediate dimension
    activation: Activation = SWIGLU
    interleaved: bool = False
    """gpt-oss's layout: stacked, with biases. Gate and up rows alternate, and 16-bit matrices are [inputs, outputs]."""

    @property
    def local_shape(self) -> tuple[int, int]:
        """(experts, intermediate size)."""
        return length_of(self.local_experts, self.num_experts), length_of(self.local_columns, self.intermediate_size)

    @property
    def stacked_rows(self) -> tuple[slice, slice]:
        """This rank's gate rows and up rows, in a checkpoint that stacks them as `gate_up_proj`."""
        gate = self.local_columns
        if self.interleaved:
            return slice(2 * gate.start, 2 * gate.stop, 2), slice(2 * gate.start + 1, 2 * gate.stop, 2)
        return gate, slice(self.intermediate_size + gate.start, self.intermediate_size + gate.stop)


class Linear(Protocol):
    def __call__(
        self, x: Tensor, norm_eps: float | None = None, gated: bool = False, residual: Tensor | None = None
    ) -> Tensor:
        """`(x * norm_weight) @ weight.T + bias`, for contiguous `x`.

        `norm_eps` first scales each row of `x` to unit RMS. `gated` applies SwiGLU to the output, whose first half is
        the gate. With `residual`, the output is added to it in place, and it is returned.
        """


class Experts(Protocol):
    def __call__(self, x: Tensor, routes: Routes, residual: Tensor | None) -> Tensor:
        """Each row's weighted sum of its experts' outputs. `residual` is as for `Linear`."""


class LinearMethod(Protocol):
    @property
    def dtype(self) -> torch.dtype:
        """Of the weights that are not quantised."""

    def load(self, weights: Weights, spec: LinearSpec, norm_weight: Tensor | None = None) -> Linear:
        """`norm_weight`, [local columns] float32, is that of the RMSNorm before the layer. The method applies it."""

    def load_experts(self, weights: Weights, spec: ExpertsSpec) -> Experts: ...

    def weight_bytes(self, spec: LinearSpec) -> int:
        """What `load` will hold on the device, without bias."""

    def experts_bytes(self, spec: ExpertsSpec) -> int: ...


def load_expert_params(weights: Weights, spec: ExpertsSpec) -> ExpertParams:
    """The same in every format. The ranks' shares of an expert are summed, so only the first adds the last bias."""
    if not spec.interleaved:
        return ExpertParams(spec.activation)
    gate_up_shape = (spec.num_experts, 2 * spec.intermediate_size)
    halves = [
        weights.take(f"{spec.module}.gate_up_proj_bias", *gate_up_shape, part=(spec.local_experts, rows))
        for rows in spec.stacked_rows
    ]
    down = weights.take(f"{spec.module}.down_proj_bias", spec.num_experts, spec.hidden_size, part=(spec.local_experts,))
    return ExpertParams(spec.activation, torch.cat(halves, dim=1), None if spec.local_columns.start else down)


def load_bias(weights: Weights, spec: LinearSpec) -> Tensor | None:
    """The same in every format."""
    if not spec.bias:
        return None
    parts = [weights.take(f"{part.module}.bias", part.out_features, part=(part.rows,)) for part in spec.parts]
    if spec.columns.start:
        return None
    bias = torch.cat(parts)
    return bias if spec.row_order is None else bias[spec.row_order]
