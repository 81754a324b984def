"""Work on the engine's device in short slices, and the budget that spaces them out."""

import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

Work = Iterator[None]
"""It yields after each slice."""

_WARM_UP_RUNS = 2  # which create the optimizers' state and cuBLAS's workspaces; a capture can do neither


class Slicer:
    """On a GPU a task is one CUDA graph, and so one slice. A CPU is slower, and may stop wherever the task yields."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream() if device.type == "cuda" else None
        self._memory_pool = torch.cuda.graph_pool_handle() if device.type == "cuda" else None

    def prepare(self, task: Callable[[], Work]) -> Callable[[], Work]:
        """The task may be run here, so it must be harmless for now. Tasks share memory and must keep no tensors."""
        if self._stream is None:
            return task
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            for _ in range(_WARM_UP_RUNS):
                list(task())
        with torch.cuda.graph(graph, self._memory_pool, self._stream, capture_error_mode="thread_local"):
            list(task())

        def replay() -> Work:
            graph.replay()
            yield

        return replay


class Stopwatch:
    """Times what is launched inside the `with` block: on the host or on the device, whichever takes longer."""

    def __init__(self, device: torch.device) -> None:
        self._events = [torch.cuda.Event(enable_timing=True) for _ in range(2)] if device.type == "cuda" else []
        self._host_seconds = 0.0

    def __enter__(self) -> None:
        self._started = time.perf_counter()
        if self._events:
            self._events[0].record()

    def __exit__(self, *error: Any) -> None:
        if self._events:
            self._events[1].record()
        self._host_seconds = time.perf_counter() - self._started

    def ready(self) -> bool:
        return not self._events or self._events[1].query()

    def wait(self) -> float:
        if not self._events:
            return self._host_seconds
        self._events[1].synchronize()
        return max(self._events[0].elapsed_time(self._events[1]) / 1000, self._host_seconds)


class Budget:
    """Keeps the slices to a share of the time. Unused time is not saved up, so slices never come in a burst."""

    def __init__(self, share: float, clock: Callable[[], float] = time.perf_counter) -> None:
        self.is_unlimited = share == 1
        self._share = share
        self._clock = clock
        self._credit = 0.0
        self._credited_at = clock()

    def allows_slice(self, overhead: float = 0.0) -> bool:
        """`overhead` is the time spent on recording since the last call. It may take up to half of the share."""
        now = self._clock()
        earned = self._share * (now - self._credited_at)
        self._credit = min(self._credit + max(earned - overhead, earned / 2), 0)
        self._credited_at = now
        return self.is_unlimited or (self._share > 0 and self._credit == 0)

    def charge(self, seconds: float) -> None:
        self._credit -= seconds
