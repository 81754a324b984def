"""What a round costs on this machine, for the scheduler's choice of draft length."""

import time
from collections.abc import Callable
from functools import partial
from itertools import pairwise

import torch

_VERIFY_ROWS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48)


def draft_length_ladder(longest: int) -> tuple[int, ...]:
    """The draft lengths to choose among. Speed is flat near the best one, so the gaps can widen."""
    return (*(rows - 1 for rows in _VERIFY_ROWS if rows <= longest), longest)


def measure(
    run: Callable[[int, int], None], sizes: tuple[int, ...], draft_lengths: tuple[int, ...], device: torch.device
) -> tuple[tuple[float, ...], ...]:
    """Seconds for `run(size, draft_length)`, by size and then by draft length."""
    timer = _time_on_gpu if device.type == "cuda" else _time_on_cpu
    # Two whole passes, so that one spell of noise does not spoil both timings of a size.
    first_pass, second_pass = ([timer(partial(run, size), draft_lengths) for size in sizes] for _ in range(2))
    return tuple(map(_denoise, first_pass, second_pass))


def _denoise(first: list[float], second: list[float]) -> tuple[float, ...]:
    """Noise only adds time, and no round costs more than one with a longer draft."""
    return tuple(min(first[index:] + second[index:]) for index in range(len(first)))


def _time_on_gpu(run: Callable[[int], None], draft_lengths: tuple[int, ...]) -> list[float]:
    events = [torch.cuda.Event(enable_timing=True) for _ in range(1 + len(draft_lengths))]
    # The first run is not timed. It lets the host get ahead of the device, as it is when serving.
    for event, draft_length in zip(events, (draft_lengths[0], *draft_lengths), strict=True):
        run(draft_length)
        event.record()
    events[-1].synchronize()
    return [start.elapsed_time(end) / 1000 for start, end in pairwise(events)]


def _time_on_cpu(run: Callable[[int], None], draft_lengths: tuple[int, ...]) -> list[float]:
    times = [time.perf_counter()]
    for draft_length in draft_lengths:
        run(draft_length)
        times.append(time.perf_counter())
    return [end - start for start, end in pairwise(times)]
