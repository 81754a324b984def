"""Compiling kernels side by side. Left to their first launches, they would compile one after another."""

import contextlib
import os
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from engine.kernels.backend import stand_in, triton

_MAX_THREADS = 8  # a part of each compilation holds the GIL


class _Zeroed(TorchFunctionMode):
    """What a skipped kernel would have filled may be used as an index."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        return result.zero_() if func in (torch.empty, torch.empty_like, Tensor.new_empty) else result


def _variant(parameter: Any, value: Any) -> object:
    """As much of an argument as Triton compiles a kernel anew for, but for a pointer's alignment."""
    if isinstance(value, Tensor):
        return value.dtype
    if isinstance(value, int) and not parameter.do_not_specialize:
        return value == 1, value % 16 == 0
    return type(value)


@contextlib.contextmanager
def skipping_kernels(instead: Callable[..., None]) -> Iterator[None]:
    """Call `instead` with each kernel and its arguments. torch's own operations still run, on zeros."""
    token = stand_in.set(instead)
    try:
        with _Zeroed():
            yield
    finally:
        stand_in.reset(token)


@contextlib.contextmanager
def precompile() -> Iterator[None]:
    """Kernels launched inside do not run, and are compiled and loaded by the end. Any error waits for a real launch."""
    seen: set[Hashable] = set()
    device = triton.runtime.driver.active.get_current_device()
    pool = ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_THREADS), "compile", torch.cuda.set_device, (device,))

    def prepare(kernel: Any, *args: Any, **options: Any) -> None:
        if (key := (kernel, *map(_variant, kernel.params, args), *options.items())) not in seen:
            seen.add(key)
            kinds = [each.dtype if isinstance(each, Tensor) else each for each in args]  # so that tensors can be freed
            # Giving a compiled kernel a grid loads it, and builds its launcher.
            pool.submit(lambda: kernel.warmup(*kinds, grid=None, **options)[1, 1, 1])

    try:
        with skipping_kernels(prepare):
            yield
        pool.shutdown()
    finally:
        pool.shutdown(cancel_futures=True)
