"""Linear layers, and the MLP and output head made of them."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from engine.checkpoints.spec import DecoderSpec
from engine.checkpoints.weights import ALL, Weights
from engine.kernels.gemm.cpu import Packed, pack
from engine.kernels.gemm.linear import linear
from engine.kernels.norm import rms_norm
from engine.layers.vocabulary import Vocabulary
from engine.parallel import SOLO_GROUP, ProcessGroup


def when_to_fold(norm: Tensor | None, dtype: torch.dtype) -> tuple[Tensor | None, Tensor | None]:
    """The scale for `Weights.take`, which rounds after it, and that for `pack`, which can then keep 16 bits."""
    return (None, norm) if dtype == torch.float32 else (norm, None)


@dataclass(frozen=True)
class Projection:
    weight: Packed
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
        order: Tensor | slice = ALL,
    ) -> "Projection":
        """Stack the named linear layers, and fold in the weight of the norm that feeds them.

        A rank holds some `rows` of each layer, or some `columns`. Ranks that split the columns add up their outputs,
        so the first alone has the bias. `order` rearranges the stacked rows.
        """
        layers = list(zip(outputs, outputs.values(), rows or [ALL] * len(outputs), strict=True))
        early, late = when_to_fold(norm, weights.dtype)
        parts = [weights.take(f"{name}.weight", n, inputs, scale=early, part=(own, columns)) for name, n, own in layers]
        biases = [weights.take(f"{name}.bias", n, part=(own,)) for name, n, own in layers if bias]
        weight = pack(torch.cat(parts)[order], late)
        return cls(weight, torch.cat(biases)[order] if bias and not columns.start else None)

    def __call__(
        self, x: Tensor, norm_eps: float | None = None, gated: bool = False, residual: Tensor | None = None
    ) -> Tensor:
        return linear(x, self.weight, self.bias, norm_eps, gated, residual)

    def add_to(self, hidden: Tensor, x: Tensor, team: ProcessGroup) -> None:
        """For a layer whose columns are split over `team`."""
        if team.size == 1:
            self(x, residual=hidden)
        else:
            hidden += team.sum(self(x))


def load_swiglu(
    weights: Weights, name: str, spec: DecoderSpec, inner: int, team: ProcessGroup, norm: Tensor | None = None
) -> tuple[Projection, Projection]:
    """This rank's part of the gate and the value together, and of the way down."""
    own, both = team.share(inner), {f"{name}.gate_proj": inner, f"{name}.up_proj": inner}
    gate_up = Projection.load(weights, both, spec.width, spec.mlp_bias, norm, rows=(own, own))
    return gate_up, Projection.load(weights, {f"{name}.down_proj": spec.width}, inner, spec.mlp_bias, columns=own)


class MLP:
    """A layer's second norm and its SwiGLU."""

    def __init__(self, weights: Weights, layer: str, spec: DecoderSpec, team: ProcessGroup = SOLO_GROUP) -> None:
        norm = weights.norm(f"{layer}.post_attention_layernorm.weight", spec.width, spec.norm_offset, folded=True)
        self.gate_up, self.down = load_swiglu(weights, f"{layer}.mlp", spec, spec.mlp_width, team, norm)
        self.eps = spec.eps

    def __call__(self, hidden: Tensor, residual: Tensor | None, owners: Tensor | None = None) -> Tensor:
        """Takes `owners` as experts do, and has no use for them."""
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
