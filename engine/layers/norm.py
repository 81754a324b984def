"""RMSNorm."""

from dataclasses import dataclass

from torch import Tensor

from engine.checkpoints.weights import Weights
from engine.kernels.norm import rms_norm


@dataclass(frozen=True)
class RMSNorm:
    weight: Tensor  # float32, so that neither an offset nor folding it into a matrix rounds it
    eps: float

    def __call__(self, x: Tensor, index: Tensor | None = None) -> Tensor:
        """The norm of `x`, or of `x[index]`."""
        return rms_norm(x, self.eps, self.weight, index)


@dataclass(frozen=True)
class NormSpec:
    eps: float
    offset: float = 0.0
    """Added to the stored weight: 1 for families whose norms scale by `1 + weight`."""

    def build(self, weights: Weights, module: str, size: int) -> RMSNorm:
        return RMSNorm(weights.stored(f"{module}.weight", size).float() + self.offset, self.eps)
