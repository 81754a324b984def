"""The two ways to launch a step: kernel by kernel, or as captured CUDA graphs."""

from typing import Any, Protocol

import torch

from engine.shard.batch import Batch, Shape
from engine.shard.step import Stages, Step
from engine.transfer import pinned, upload


class Launcher(Protocol):
    def launch(self, packed: list[int]) -> Stages:
        """The tensors that a stage gives hold until the next step is launched."""


class Eager:
    def __init__(self, step: Step, shape: Shape, device: torch.device) -> None:
        self._step, self._shape, self._device = step, shape, device

    def launch(self, packed: list[int]) -> Stages:
        return self._step.run(Batch.unpack(upload(packed, self._device), self._shape))


class Captured:
    """The graphs of one shape. All shapes can share one memory pool, since a step's stages always run in a row."""

    def __init__(self, step: Step, shape: Shape, padding: list[int], pool: Any, device: torch.device) -> None:
        self._packed, self._inputs = padding, upload(padding, device)
        batch = Batch.unpack(self._inputs, shape)
        self._graphs = [torch.cuda.CUDAGraph() for _ in step.run(batch)]  # Kernels cannot be compiled in a capture.
        self._outputs, stages = [], step.run(batch)
        for graph in self._graphs:
            graph.capture_begin(pool, capture_error_mode="thread_local")
            self._outputs.append(next(stages))
            graph.capture_end()

    def launch(self, packed: list[int]) -> Stages:
        if packed != self._packed:
            self._packed = packed
            self._inputs.copy_(pinned(packed, self._inputs.device), non_blocking=True)
        for graph, outputs in zip(self._graphs, self._outputs, strict=True):
            graph.replay()
            yield outputs


def decode_buckets(max_requests: int) -> tuple[int, ...]:
    sizes = [1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, *range(64, 256, 32), *range(256, max_requests, 64)]
    return (*(size for size in sizes if size < max_requests), max_requests)


def prefill_buckets(chunk_size: int) -> tuple[int, ...]:
    """Larger steps keep the device busy for longer than Python takes to launch them."""
    sizes = [16, 32, *range(64, 640, 64), *range(640, 1025, 128)]
    return tuple(size for size in sizes if size <= max(chunk_size, sizes[0]))
