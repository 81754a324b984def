"""The checks of `outrider serve`, in a process of their own, so that Ray can start beside their slow imports."""

import contextlib
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import Any

from engine.checkpoints.hub import fetch_model
from engine.config import EngineConfig
from engine.errors import OutriderError
from engine.text import Tokenizer
from raydeploy.api.dialects.defaults import read_sampling_defaults
from raydeploy.embedded import count_gpus
from raydeploy.imports import quick_imports
from raydeploy.settings import ServeConfig


class Checks:
    """Call each method once, in order. Each waits for a stage of the checks, and raises that stage's error."""

    def __init__(self, results: Connection) -> None:
        self._results = results

    def wait_for_quick_ones(self) -> int:
        """The model's architecture and format are supported. Returns the number of GPUs that torch can use."""
        return self._receive()

    def wait_for_the_rest(self) -> bool:
        """The checkpoints are fetched and suit the settings. Returns whether the model has a chat template."""
        return self._receive()

    def _receive(self) -> Any:
        try:
            result = self._results.recv()
        except EOFError:
            raise OutriderError("the process that checks the model has died") from None
        if isinstance(result, OutriderError):
            raise result
        return result


@contextlib.contextmanager
def start_checks(config: EngineConfig, deployment: ServeConfig) -> Iterator[Checks]:
    """Call it before this process has other threads, since it forks."""
    context: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    results, theirs = context.Pipe(duplex=False)
    process = context.Process(target=_check, args=(config, deployment, theirs), daemon=True)
    process.start()
    theirs.close()
    try:
        yield Checks(results)
    finally:
        process.kill()
        process.join()
        results.close()


def _check(config: EngineConfig, deployment: ServeConfig, results: Connection) -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)  # the parent gets them too, and kills this process
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    with quick_imports():
        _send_results(config, deployment, results)


def _exit_with_parent() -> None:
    """Or a download would go on after the command was killed."""
    if (parent := multiprocessing.parent_process()) is not None:
        parent.join()
        os._exit(1)


def _send_results(config: EngineConfig, deployment: ServeConfig, results: Connection) -> None:
    from engine.preflight import check_support, preflight

    try:
        check_support(config)
        results.send(0 if config.device == "cpu" else count_gpus())
        preflight(config)
        folder = fetch_model(config)
        chats = bool(Tokenizer(folder, config.chat_template).hf.chat_template)
        read_sampling_defaults(folder, deployment)
        results.send(chats)
    except OutriderError as error:
        results.send(error)
