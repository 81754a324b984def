"""The two ways to launch a step: kernel by kernel, or as captured CUDA graphs."""

from array import array
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, Protocol

import torch

from engine.shard.batch import Batch, Shape
from engine.shard.dealer import Dealer, DealShape
from engine.shard.step import Stage, Step, StepOutputs, StepState
from engine.transfer import upload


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


class _Inputs:
    """The tensor that a graph reads its packed batch from."""

    def __init__(self, padding: list[int], device: torch.device) -> None:
        self._packed = padding
        self.tensor = upload(padding, device)

    def write(self, packed: list[int]) -> None:
        if packed != self._packed:
            self._packed = packed
            # Several times faster than `torch.tensor`, for the thousands of values of a step that prefills.
            values = torch.frombuffer(array("i", packed), dtype=torch.int32)
            self.tensor.copy_(values.pin_memory(), non_blocking=True)


def _capture(run: Callable[[], None], memory_pool: Any) -> Callable[[], None]:
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(memory_pool, capture_error_mode="thread_local")
    run()
    graph.capture_end()
    return graph.replay


class Captured:
    """The graphs of one shape. All shapes can share one memory pool, since steps never interleave their stages."""

    def __init__(self, step: Step, shape: Shape, padding: list[int], memory_pool: Any, device: torch.device) -> None:
        self._inputs = _Inputs(padding, device)
        batch = Batch.unpack(self._inputs.tensor, shape)
        step.run(tuple(Stage), StepState(batch))  # kernels cannot be compiled or loaded during a capture

        state = StepState(batch)
        graphs = step.graph_stages(shape)
        self._launches = [(stages[0], _capture(partial(step.run, stages, state), memory_pool)) for stages in graphs]
        self._outputs = state.outputs  # the rest of the state is freed, for other shapes to use its memory

    def start(self, packed: list[int]) -> RunningStep:
        self._inputs.write(packed)
        return RunningStep(self._launches, self._outputs)


class CapturedDeal:
    """The dealer's graph for one shape."""

    def __init__(self, dealer: Dealer, shape: DealShape, memory_pool: Any, device: torch.device) -> None:
        self._inputs = _Inputs(shape.pack(0, []), device)
        run = partial(dealer.run, shape, self._inputs.tensor)
        run()
        self._replay = _capture(run, memory_pool)

    def launch(self, packed: list[int]) -> None:
        self._inputs.write(packed)
        self._replay()
