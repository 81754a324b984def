"""Compile kernels in parallel at start-up. Otherwise each would compile at its first launch, one after another.

This is the one module that uses Triton's undocumented interfaces: the active driver, a kernel's `params` and `warmup`,
and indexing a compiled kernel to load it. pyproject.toml bounds Triton's version for that reason.
"""

import contextlib
import os
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from engine.kernels.backend import launch_hook, triton

_MAX_THREADS = 8  # more would not help, since a part of each compilation holds the GIL


class _ZeroEmptyTensors(TorchFunctionMode):
    """Zero each new `empty` tensor. A skipped kernel leaves its output unwritten, and torch may use it as an index."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        return result.zero_() if func in (torch.empty, torch.empty_like, Tensor.new_empty) else result


def _specialization(parameter: Any, value: Any) -> object:
    """The properties of an argument for which Triton compiles a separate kernel, apart from a pointer's alignment."""
    if isinstance(value, Tensor):
        return value.dtype
    if isinstance(value, int) and not parameter.do_not_specialize:
        return value == 1, value % 16 == 0
    return type(value)


@contextlib.contextmanager
def skipping_kernels(hook: Callable[..., None]) -> Iterator[None]:
    """Call `hook` with each kernel and its arguments in place of launching it. torch's operations still run."""
    token = launch_hook.set(hook)
    try:
        with _ZeroEmptyTensors():
            yield
    finally:
        launch_hook.reset(token)


@contextlib.contextmanager
def precompile() -> Iterator[None]:
    """Kernels that are launched inside do not run. By the end they are compiled and loaded.

    An error in compiling one is not raised here, but at its first real launch.
    """
    seen: set[Hashable] = set()
    device = triton.runtime.driver.active.get_current_device()  # this also starts the driver, before threads need it
    num_threads = min(os.cpu_count() or 1, _MAX_THREADS)
    pool = ThreadPoolExecutor(num_threads, "compile", initializer=torch.cuda.set_device, initargs=(device,))

    def submit(kernel: Any, *args: Any, **options: Any) -> None:
        key = (kernel, *map(_specialization, kernel.params, args), *options.items())
        if key in seen:
            return
        seen.add(key)
        # Triton takes a dtype in place of a tensor, so the queue keeps no tensor alive.
        signature = [arg.dtype if isinstance(arg, Tensor) else arg for arg in args]
        # Indexing a compiled kernel with a grid loads it and builds its launcher.
        pool.submit(lambda: kernel.warmup(*signature, grid=None, **options)[1, 1, 1])

    try:
        with skipping_kernels(submit):
            yield
        pool.shutdown()
    finally:
        pool.shutdown(cancel_futures=True)
