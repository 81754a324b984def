"""Copies from the device to the host. The only waits for the device are here (I1)."""

import torch
from torch import Tensor


class Download:
    """Tensors on their way to the host, behind an event of their own."""

    def __init__(self, *tensors: Tensor) -> None:
        self._tensors, self._arrived = [each.to("cpu", non_blocking=True) for each in tensors], None
        if tensors[0].is_cuda:
            self._arrived = torch.cuda.Event()
            self._arrived.record()

    def ready(self) -> bool:
        return self._arrived is None or self._arrived.query()

    def wait(self) -> list[Tensor]:
        if self._arrived is not None:
            self._arrived.synchronize()
        return self._tensors
