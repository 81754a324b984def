"""Linear layers, and the MLP and output head made of them."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from engine.checkpoints.spec import DecoderSpec
from engine.checkpoints.weights import ALL, Weights
from engine.kernels.linear import linear
from engine.kernels.norm import rms_norm
from engine.kernels.packing import pack
from engine.layers.vocabulary import Vocabulary
from engine.parallel import ALONE, Team


@dataclass(frozen=True)
class Projection:
    weight: Tensor
    bias: Tensor | None

    @classmethod
    def load(
        cls,
        weights: Weights,
        outputs: dict[str, int],
        inputs: int,
        bias: bool = False,
        norm: Tensor | None = None,
        rows: Sequence[slice] = (),
        columns: slice = ALL,
    ) -> "Projection":
        """Stack the named linear layers, and fold in the weight of the norm that feeds them.

        A rank holds some `rows` of each layer, or some `columns`. Ranks that split the columns add up their outputs,
        so the first alone has the bias.
        """
        layers = list(zip(outputs, outputs.values(), rows or [ALL] * len(outputs), strict=True))
        parts = [weights.take(f"{name}.weight", n, inputs, scale=norm, part=(own, columns)) for name, n, own in layers]
        biases = [weights.take(f"{name}.bias", n, part=(own,)) for name, n, own in layers if bias]
        return cls(pack(torch.cat(parts)), torch.cat(biases) if bias and not columns.start else None)

    def __call__(
        self, x: Tensor, norm_eps: float | None = None, gated: bool = False, residual: Tensor | None = None
    ) -> Tensor:
        return linear(x, self.weight, self.bias, norm_eps, gated, residual)


class MLP:
    """A layer's second norm and its SwiGLU."""

    def __init__(self, weights: Weights, layer: str, spec: DecoderSpec, team: Team = ALONE) -> None:
        norm, own = weights.stored(f"{layer}.post_attention_layernorm.weight", spec.width), team.share(spec.mlp_width)
        both = {f"{layer}.mlp.gate_proj": spec.mlp_width, f"{layer}.mlp.up_proj": spec.mlp_width}
        self.gate_up = Projection.load(weights, both, spec.width, spec.mlp_bias, norm, rows=(own, own))
        down = {f"{layer}.mlp.down_proj": spec.width}
        self.down = Projection.load(weights, down, spec.mlp_width, spec.mlp_bias, columns=own)
        self.eps = spec.eps

    def __call__(self, hidden: Tensor, residual: Tensor | None) -> Tensor:
        return self.down(self.gate_up(hidden, norm_eps=self.eps, gated=True), residual=residual)


class Head:
    """The final norm and the vocabulary projection. The norm is not folded in, as the matrix is often shared."""

    def __init__(self, norm: Tensor, weight: Tensor, eps: float, vocabulary: Vocabulary | None = None) -> None:
        """With a `vocabulary`, `weight` is this rank's rows."""
        self.norm, self.weight, self.eps, self._packed, self._vocabulary = norm, weight, eps, pack(weight), vocabulary

    def features(self, hidden: Tensor, index: Tensor | None = None) -> Tensor:
        return rms_norm(hidden, self.eps, self.norm, index)

    def logits(self, features: Tensor) -> Tensor:
        logits = linear(features, self._packed, float_out=True)
        return logits if self._vocabulary is None else self._vocabulary.join(logits)

    def __call__(self, hidden: Tensor, index: Tensor | None = None) -> Tensor:
        """float32 logits of `hidden`, or of `hidden[index]`."""
        return self.logits(self.features(hidden, index))
