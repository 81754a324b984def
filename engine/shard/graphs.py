"""The two ways to launch a step: kernel by kernel, or as captured CUDA graphs."""

from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, Protocol

import torch

from engine.shard.batch import Batch, Shape
from engine.shard.step import Stage, Step, StepOutputs, StepState
from engine.transfer import pinned, upload


class RunningStep:
    """A step whose stages the host launches in order. Its `outputs` hold until the next step starts."""

    def __init__(self, launches: Iterable[tuple[Stage, Callable[[], None]]], outputs: StepOutputs) -> None:
        """`launches` has, for each graph, its first stage and the call that launches it."""
        self._launches = deque(launches)
        self.outputs = outputs

    def launch_through(self, stage: Stage) -> None:
        """Launch whatever is left up to `stage`, along with any later stage that shares its graph."""
        while self._launches and self._launches[0][0] <= stage:
            _, launch = self._launches.popleft()
            launch()


class Launcher(Protocol):
    def start(self, packed: list[int]) -> RunningStep: ...


class Eager:
    def __init__(self, step: Step, shape: Shape, device: torch.device) -> None:
        self._step = step
        self._shape = shape
        self._device = device

    def start(self, packed: list[int]) -> RunningStep:
        state = StepState(Batch.unpack(upload(packed, self._device), self._shape))
        graphs = self._step.graph_stages(self._shape)
        return RunningStep([(stages[0], partial(self._step.run, stages, state)) for stages in graphs], state.outputs)


class Captured:
    """The graphs of one shape. All shapes can share one memory pool, since steps never interleave their stages."""

    def __init__(self, step: Step, shape: Shape, padding: list[int], memory_pool: Any, device: torch.device) -> None:
        self._packed = padding
        self._inputs = upload(padding, device)
        batch = Batch.unpack(self._inputs, shape)
        step.run(tuple(Stage), StepState(batch))  # kernels cannot be compiled or loaded during a capture

        state = StepState(batch)
        self._launches: list[tuple[Stage, Callable[[], None]]] = []
        for stages in step.graph_stages(shape):
            graph = torch.cuda.CUDAGraph()
            graph.capture_begin(memory_pool, capture_error_mode="thread_local")
            step.run(stages, state)
            graph.capture_end()
            self._launches.append((stages[0], graph.replay))
        self._outputs = state.outputs  # the rest of the state is freed, for other shapes to use its memory

    def start(self, packed: list[int]) -> RunningStep:
        if packed != self._packed:
            self._packed = packed
            self._inputs.copy_(pinned(packed, self._inputs.device), non_blocking=True)
        return RunningStep(self._launches, self._outputs)


def decode_buckets(max_requests: int) -> tuple[int, ...]:
    sizes = [1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, *range(64, 256, 32), *range(256, max_requests, 64)]
    return (*(size for size in sizes if size < max_requests), max_requests)


def prefill_buckets(chunk_size: int) -> tuple[int, ...]:
    """Larger steps need no graph: they keep the device busy for longer than Python takes to launch them."""
    sizes = [16, 32, *range(64, 640, 64), *range(640, 1025, 128)]
    return tuple(size for size in sizes if size <= max(chunk_size, sizes[0]))
