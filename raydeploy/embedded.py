"""A private Ray on this machine that stays on loopback, contacts nobody, and ends with the block that started it."""

import contextlib
import logging
import os
import secrets
import signal
import site
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from types import FrameType

import psutil

from engine.errors import ConfigError

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_EXIT_WAIT_S = 10
_OBJECT_STORE_BYTES = 256 << 20
"""Only HTTP bodies pass through it. Ray's default would set aside a third of the machine's memory."""


class Terminated(KeyboardInterrupt):
    """SIGTERM, which asks for an orderly end."""


def private_environment(folder: Path) -> dict[str, str]:
    """Variables for a Ray that keeps to itself. `folder` must be private, and last as long as that Ray."""
    # Even with usage statistics off, Ray asks the cloud providers' metadata addresses where it runs, unless it finds
    # this file in the home directory. So it gets a home of its own, and what lives in the real one is pointed back.
    (folder / "ray_bootstrap_config.yaml").write_text("{}\n")
    (folder / "token").write_text(secrets.token_hex(32))
    home = Path.home()
    kept = {
        "XDG_CACHE_HOME": home / ".cache",  # holds the Hugging Face cache and token
        "TRITON_HOME": home,
        "CUDA_CACHE_PATH": home / ".nv" / "ComputeCache",
        "PYTHONUSERBASE": site.getuserbase(),
        "RAY_TMPDIR": tempfile.gettempdir(),  # the logs outlive the run
    }
    return {name: os.environ.get(name) or str(path) for name, path in kept.items()} | {
        "HOME": str(folder),
        "TMPDIR": str(folder),  # so that killed processes leave no socket behind
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN_PATH": str(folder / "token"),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "disabled://",  # Ray would still report that reporting is off
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this makes the node's address loopback
        "RAY_worker_niceness": "0",  # at Ray's 15, any busy program on the machine starves the shards
        # Ray would start a worker for each core and wait for them all, though only Serve's controller could use one.
        "RAY_enable_worker_prestart": "0",
        "RAY_prestart_worker_first_driver": "0",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }


@contextlib.contextmanager
def embedded_ray(gpus: int) -> Iterator[Path]:
    """Start Ray and yield its log folder. For a command's main thread, once, before anything imports Ray."""
    with private_ray_environment(), private_ray(gpus) as logs:
        yield logs


@contextlib.contextmanager
def private_ray_environment() -> Iterator[None]:
    """The first half of `embedded_ray`. Inside it, Ray may be imported."""
    if "ray" in sys.modules:
        raise RuntimeError("Ray was imported before its environment was set, so it would not stay on loopback")
    with tempfile.TemporaryDirectory(prefix="outrider-", ignore_cleanup_errors=True) as folder:
        os.environ.update(private_environment(Path(folder)))
        tempfile.tempdir = folder
        yield


@contextlib.contextmanager
def private_ray(gpus: int) -> Iterator[Path]:
    """The second half of `embedded_ray`."""
    import ray

    others = set(psutil.Process().children(recursive=True))
    try:
        try:
            ray.init(
                address="local",
                num_gpus=gpus,
                object_store_memory=_OBJECT_STORE_BYTES,
                include_dashboard=False,
                log_to_driver=False,
                logging_level=logging.ERROR,
            )
        except Exception as error:
            raise ConfigError(f"Ray could not start: {error}") from error
        interrupt_on_signals()  # again, as Ray has installed a handler of its own
        context = ray.get_runtime_context()
        yield Path(context.get_temp_dir(), context.get_session_name(), "logs")
    finally:
        ignore_signals()
        # Listed first: a worker whose parent has gone is no longer among this process's descendants.
        started = set(psutil.Process().children(recursive=True)) - others
        ray.shutdown()
        _kill(started | set(psutil.Process().children(recursive=True)) - others)


def interrupt_on_signals() -> None:
    """Make SIGTERM and a closed terminal unwind the stack as Ctrl-C does."""

    def interrupt(number: int, frame: FrameType | None) -> None:
        raise Terminated if number == signal.SIGTERM else KeyboardInterrupt

    for number in _STOP_SIGNALS:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # respects nohup
            signal.signal(number, interrupt)


def ignore_signals() -> None:
    """A second Ctrl-C must not cut the cleaning up short."""
    for number in _STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


def count_gpus() -> int:
    """By asking torch, since a GPU that it cannot use is of no use to a shard."""
    import torch

    return torch.cuda.device_count()


def _kill(processes: set[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()
    deadline = time.monotonic() + _EXIT_WAIT_S
    while any(map(_alive, processes)) and time.monotonic() < deadline:
        time.sleep(0.02)


def _alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
