"""Linear layers, and the MLP and output head made of them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from engine.checkpoints.spec import DecoderSpec
from engine.checkpoints.weights import Weights
from engine.kernels.linear import linear
from engine.kernels.norm import rms_norm
from engine.kernels.packing import pack


@dataclass(frozen=True)
class Projection:
    weight: Tensor
    bias: Tensor | None

    @classmethod
    def load(
        cls, weights: Weights, outputs: dict[str, int], inputs: int, bias: bool = False, norm: Tensor | None = None
    ) -> "Projection":
        """Stack the named linear layers, and fold in the weight of the norm that feeds them."""
        parts = [weights.take(f"{name}.weight", size, inputs, scale=norm) for name, size in outputs.items()]
        return cls(
            pack(torch.cat(parts)),
            torch.cat([weights.take(f"{name}.bias", size) for name, size in outputs.items()]) if bias else None,
        )

    def __call__(
        self, x: Tensor, norm_eps: float | None = None, gated: bool = False, residual: Tensor | None = None
    ) -> Tensor:
        return linear(x, self.weight, self.bias, norm_eps, gated, residual)


class MLP:
    """A layer's second norm and its SwiGLU."""

    def __init__(self, weights: Weights, layer: str, spec: DecoderSpec) -> None:
        norm = weights.stored(f"{layer}.post_attention_layernorm.weight", spec.width)
        both = {f"{layer}.mlp.gate_proj": spec.mlp_width, f"{layer}.mlp.up_proj": spec.mlp_width}
        self.gate_up = Projection.load(weights, both, spec.width, spec.mlp_bias, norm)
        self.down = Projection.load(weights, {f"{layer}.mlp.down_proj": spec.width}, spec.mlp_width, spec.mlp_bias)
        self.eps = spec.eps

    def add_to(self, hidden: Tensor) -> None:
        self.down(self.gate_up(hidden, norm_eps=self.eps, gated=True), residual=hidden)


class Head:
    """The final norm and the vocabulary projection. The norm is not folded in, as the matrix is often shared."""

    def __init__(self, norm: Tensor, weight: Tensor, eps: float) -> None:
        self.norm, self.weight, self.eps, self._packed = norm, weight, eps, pack(weight)

    def features(self, hidden: Tensor, index: Tensor | None = None) -> Tensor:
        return rms_norm(hidden, self.eps, self.norm, index)

    def logits(self, features: Tensor) -> Tensor:
        return linear(features, self._packed, float_out=True)

    def __call__(self, hidden: Tensor, index: Tensor | None = None) -> Tensor:
        """float32 logits of `hidden`, or of `hidden[index]`."""
        return self.logits(self.features(hidden, index))
