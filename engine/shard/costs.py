"""What a round costs on this machine, for the scheduler's choice of depth."""

import time
from collections.abc import Callable
from functools import partial
from itertools import accumulate, pairwise

import torch

_ROWS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48)


def draft_length_ladder(most: int) -> tuple[int, ...]:
    """The depths to choose among. Speed is flat near the best one, so the rungs can widen."""
    return (*(rows - 1 for rows in _ROWS if rows <= most), most)


def measure(
    run: Callable[[int, int], None], sizes: tuple[int, ...], draft_lengths: tuple[int, ...], device: torch.device
) -> tuple[tuple[float, ...], ...]:
    """Seconds for `run(size, draft_length)`, by size and then by depth."""
    timer = _time_on_gpu if device.type == "cuda" else _time_on_cpu
    # The passes over one size lie apart, so that one spell of noise does not spoil both.
    passes = [[timer(partial(run, size), draft_lengths) for size in sizes] for _ in range(2)]
    # Noise only adds time, and no round costs more than a deeper one.
    return tuple(tuple(accumulate(map(min, *map(reversed, both)), min))[::-1] for both in zip(*passes, strict=True))


def _time_on_gpu(run: Callable[[int], None], draft_lengths: tuple[int, ...]) -> list[float]:
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(1 + len(draft_lengths))]
    # The first run is not timed; it lets the host get ahead of the device, as it is when serving.
    for mark, draft_length in zip(marks, (draft_lengths[0], *draft_lengths), strict=True):
        run(draft_length)
        mark.record()
    marks[-1].synchronize()
    return [start.elapsed_time(end) / 1000 for start, end in pairwise(marks)]


def _time_on_cpu(run: Callable[[int], None], draft_lengths: tuple[int, ...]) -> list[float]:
    marks = [time.perf_counter()]
    for draft_length in draft_lengths:
        run(draft_length)
        marks.append(time.perf_counter())
    return [end - start for start, end in pairwise(marks)]
