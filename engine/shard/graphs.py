"""The two ways to launch a step: kernel by kernel, or as captured CUDA graphs."""

from typing import Any, Protocol

import torch
from torch import Tensor

from engine.kernels.backend import stage, upload
from engine.shard.batch import Batch, Shape
from engine.shard.step import Step


class Launcher(Protocol):
    def verify(self, packed: list[int]) -> Tensor:
        """Launch the first half. The tensor of emitted tokens holds until the next step is launched."""

    def catch_up(self) -> None: ...


class Eager:
    def __init__(self, step: Step, shape: Shape, device: torch.device) -> None:
        self._step, self._shape, self._device = step, shape, device

    def verify(self, packed: list[int]) -> Tensor:
        self._verified = self._step.verify(Batch.unpack(upload(packed, self._device), self._shape))
        return self._verified.accepted.emitted

    def catch_up(self) -> None:
        self._step.catch_up(self._verified)


class Captured:
    """The graphs of one shape. All shapes can share one memory pool, since a step's halves always run in a row."""

    def __init__(self, step: Step, shape: Shape, padding: list[int], pool: Any, device: torch.device) -> None:
        self._packed, self._inputs = padding, upload(padding, device)
        batch = Batch.unpack(self._inputs, shape)
        step.catch_up(step.verify(batch))  # Kernels cannot be compiled during a capture.

        self._first = torch.cuda.CUDAGraph()
        self._first.capture_begin(pool, capture_error_mode="thread_local")
        verified = step.verify(batch)
        self._first.capture_end()
        self._emitted = verified.accepted.emitted
        self._second = None
        if step.drafter is not None:
            self._second = torch.cuda.CUDAGraph()
            self._second.capture_begin(pool, capture_error_mode="thread_local")
            step.catch_up(verified)
            self._second.capture_end()

    def verify(self, packed: list[int]) -> Tensor:
        if packed != self._packed:
            self._packed = packed
            self._inputs.copy_(stage(packed, self._inputs.device), non_blocking=True)
        self._first.replay()
        return self._emitted

    def catch_up(self) -> None:
        if self._second is not None:
            self._second.replay()


def decode_buckets(max_requests: int) -> tuple[int, ...]:
    sizes = [1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, *range(64, 256, 32), *range(256, max_requests, 64)]
    return (*(size for size in sizes if size < max_requests), max_requests)


def prefill_buckets(chunk_size: int) -> tuple[int, ...]:
    """Larger steps keep the device busy for longer than Python takes to launch them."""
    sizes = [16, 32, *range(64, 640, 64), *range(640, 1025, 128)]
    return tuple(size for size in sizes if size <= max(chunk_size, sizes[0]))
