"""The gated MLP."""

from dataclasses import dataclass

from torch import Tensor

from engine.kernels.gemm.activation import SWIGLU, Activation, activate
from engine.layers.base import indivisible
from engine.layers.context import BuildContext
from engine.layers.linear import LinearMethod, LinearPart, LinearSpec
from engine.layers.norm import RMSNorm
from engine.parallel import ProcessGroup, Ranks


@dataclass(frozen=True, kw_only=True)
class MlpSpec:
    hidden_size: int
    intermediate_size: int
    bias: bool = False
    activation: Activation = SWIGLU
    module: str = "mlp"
    """Its name within the layer."""

    def build(self, context: BuildContext, layer: str, norm: RMSNorm | None) -> "MLP":
        return MLP(self, context, layer, norm)

    def check_split(self, ranks: Ranks) -> str | None:
        return indivisible(self.intermediate_size, "columns of an MLP", ranks.tp_group.size)

    def weight_bytes(self, layer: str, ranks: Ranks, method: LinearMethod) -> int:
        group = ranks.tp_group
        return method.weight_bytes(self.gate_up_proj(layer, group)) + method.weight_bytes(self.down_proj(layer, group))

    def activations_per_row(self, ranks: Ranks) -> int:
        return 3 * self.intermediate_size

    def gate_up_proj(self, layer: str, group: ProcessGroup) -> LinearSpec:
        rows = group.partition(self.intermediate_size)
        gate = LinearPart(f"{layer}.{self.module}.gate_proj", self.intermediate_size, rows)
        up = LinearPart(f"{layer}.{self.module}.up_proj", self.intermediate_size, rows)
        return LinearSpec((gate, up), self.hidden_size, self.bias)

    def down_proj(self, layer: str, group: ProcessGroup) -> LinearSpec:
        module = f"{layer}.{self.module}.down_proj"
        columns = group.partition(self.intermediate_size)
        return LinearSpec.single(module, self.hidden_size, self.intermediate_size, self.bias, columns)


class MLP:
    """Without a `norm`, its input has been normed already."""

    def __init__(self, spec: MlpSpec, context: BuildContext, layer: str, norm: RMSNorm | None) -> None:
        group = context.ranks.tp_group
        self.gate_up_proj = context.linear(spec.gate_up_proj(layer, group), norm.weight if norm else None)
        self.down_proj = context.linear(spec.down_proj(layer, group))
        self._eps = norm.eps if norm else None
        self._activation = spec.activation

    def __call__(self, hidden: Tensor, token_slots: Tensor, residual: Tensor | None = None) -> Tensor:
        fused = self._activation == SWIGLU
        inner = self.gate_up_proj(hidden, norm_eps=self._eps, gated=fused)
        return self.down_proj(inner if fused else activate(inner, self._activation), residual=residual)
