"""Ending a process of this node for certain."""

import contextlib
import time

import psutil

_EXIT_WAIT_S = 30
_POLL_S = 0.005
_CLOCK_SLACK_S = 2
"""Creation times count from the boot time, which each process reads for itself and to the second."""


def end_process(pid: int, started: float) -> None:
    """Kill the process that has this pid and creation time, and wait until its memory is free.

    `ray.kill` returns long before that, and a shard that sized its KV pool meanwhile would get a small one. The wait
    ends after `_EXIT_WAIT_S` in any case; loading then reports whatever memory is missing.
    """
    deadline = time.monotonic() + _EXIT_WAIT_S
    with contextlib.suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        if abs(process.create_time() - started) > _CLOCK_SLACK_S:
            return
        process.kill()
        while not _has_exited(process) and time.monotonic() < deadline:
            time.sleep(_POLL_S)


def _has_exited(process: psutil.Process) -> bool:
    """A process shows as a zombie once its main thread has ended, but its last thread is what frees the memory."""
    return process.status() == psutil.STATUS_ZOMBIE and process.num_threads() <= 1
