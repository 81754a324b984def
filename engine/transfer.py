"""Copies between the host and the device. `Download.wait` is the only place where a step waits for the device."""

from typing import Any

import torch
from torch import Tensor


def pinned(values: Any, device: torch.device, dtype: torch.dtype = torch.int32) -> Tensor:
    """Host values in pinned memory, so that copying them does not block. torch frees it once the copy is done."""
    return torch.tensor(values, dtype=dtype, pin_memory=device.type == "cuda")


def upload(values: Any, device: torch.device, dtype: torch.dtype = torch.int32) -> Tensor:
    return pinned(values, device, dtype).to(device, non_blocking=True)


class Download:
    """Tensors on their way to the host, with an event of their own, so that later kernels do not delay them."""

    def __init__(self, *tensors: Tensor) -> None:
        self._tensors = [tensor.to("cpu", non_blocking=True, copy=True) for tensor in tensors]
        self._arrived = None
        if tensors[0].is_cuda:
            self._arrived = torch.cuda.Event()
            self._arrived.record()

    def ready(self) -> bool:
        return self._arrived is None or self._arrived.query()

    def wait(self) -> list[Tensor]:
        if self._arrived is not None:
            self._arrived.synchronize()
        return self._tensors
