"""The Muon optimizer. It has the state of torch's, but batches its matrices and can be captured in a graph."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

_MOMENTUM = 0.95
_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
_NUM_ITERATIONS = 5
_ADAMW_RMS = 0.2  # updates are scaled to this root mean square, so that both optimizers take one learning rate


class Muon(torch.optim.Optimizer):
    def __init__(self, matrices: list[Tensor], lr: Tensor, weight_decay: float | Tensor) -> None:
        super().__init__(matrices, {"lr": lr, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        by_shape = defaultdict(list)
        for matrix in group["params"]:
            by_shape[matrix.shape].append(matrix)
            if "momentum_buffer" not in self.state[matrix]:
                self.state[matrix]["momentum_buffer"] = torch.zeros_like(matrix)
        for shape, matrices in by_shape.items():
            gradients = [matrix.grad for matrix in matrices]
            momenta = [self.state[matrix]["momentum_buffer"] for matrix in matrices]
            torch._foreach_lerp_(momenta, gradients, 1 - _MOMENTUM)
            directions = _orthogonalize(torch.stack(gradients).lerp_(torch.stack(momenta), _MOMENTUM))
            updates = directions * (_ADAMW_RMS * max(shape) ** 0.5) + torch.stack(matrices) * group["weight_decay"]
            torch._foreach_sub_(matrices, list(updates * group["lr"]))


def _orthogonalize(matrices: Tensor) -> Tensor:
    """Bring each matrix's singular values near 1. `matrices` is [count, rows, columns]."""
    if matrices.shape[1] > matrices.shape[2]:
        return _orthogonalize(matrices.mT).mT
    a, b, c = _NEWTON_SCHULZ
    x = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    if x.is_cuda or torch.is_autocast_enabled("cpu"):
        x = x.bfloat16()
    for _ in range(_NUM_ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.float()
