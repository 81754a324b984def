"""Compiles clients' grammars in other processes, where a crash or a limit ends only the request at fault.

Nothing tells a costly grammar from an ordinary one until it is compiled. So every compile starts in the first tier,
and moves to the next when it has used that tier's CPU time. Each tier has seats of its own, so costly grammars queue
behind each other and not in front of ordinary ones.
"""

import contextlib
import copy
import logging
import pickle
import signal
import socket
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from hashlib import blake2b
from multiprocessing.connection import wait
from typing import Any

from cachetools import LRUCache

from engine.errors import OutriderError, QueueFullError, RequestError
from engine.grammar import limits
from engine.grammar.forkserver import ForkServer, Worker
from engine.grammar.vocabulary import Vocabulary

logger = logging.getLogger(__name__)

OUTCOMES = ("compiled", "cached", "refused", "time_limit", "memory_limit", "crashed", "cancelled")

_SEATS = (2, 1, 1)
"""How many compiles each tier runs at once."""
_TICK_SECONDS = 0.02
_CACHE_BYTES = 64 << 20
_ENTRY_BYTES = 1024

Verdict = str | Exception
"""A grammar, or why there is none."""


@dataclass(eq=False)
class _Compile:
    key: bytes
    job: bytes
    param: str
    deadline: float
    callers: list[Future[str]] = field(default_factory=list)
    tier: int = 0
    worker: Worker | None = None
    cpu_before: float = 0.0
    """What the worker had used when it took this job."""


class Sandbox:
    """`submit` may be called from any thread. One thread of its own does everything else."""

    def __init__(self, tokenizer_json: str, eos_tokens: Sequence[int], preload: str) -> None:
        """Takes a second or two. Raises `ValueError` if llguidance cannot read the tokenizer."""
        self.counts = dict.fromkeys(OUTCOMES, 0)
        self._start_server = lambda: ForkServer(tokenizer_json, eos_tokens, preload)
        self._server = self._start_server()
        self._idle_workers: list[Worker] = []
        self._starts = [0] * len(_SEATS)
        self._closed = False
        # Guards the next two, `counts` and each compile's callers. The garbage collector may call `close` under it.
        self._lock = threading.RLock()
        self._compiles: dict[bytes, _Compile] = {}  # oldest first
        self._verdicts: LRUCache[bytes, Verdict] = LRUCache(_CACHE_BYTES, lambda each: _ENTRY_BYTES + len(str(each)))
        self._wakeups, self._waker = socket.socketpair()
        self._waker.setblocking(False)
        self._thread = threading.Thread(target=self._run, name="grammar-sandbox", daemon=True)
        self._thread.start()

    def submit(self, job: Callable[[Vocabulary], str], param: str) -> Future[str]:
        """Run a picklable job that returns a grammar. `param` is the field that errors name.

        Equal jobs share one compile, which is killed when all of their futures have been cancelled.
        """
        pickled = pickle.dumps(job)
        key = blake2b(pickled).digest()
        future: Future[str] = Future()
        with self._lock:
            if self._closed:
                raise QueueFullError("the server is shutting down")
            if (verdict := self._verdicts.get(key)) is not None:
                self.counts["cached"] += 1
                _answer(future, verdict)
                return future
            if key not in self._compiles:
                deadline = time.monotonic() + limits.COMPILE_DEADLINE_SECONDS
                self._compiles[key] = _Compile(key, pickled, param, deadline)
            self._compiles[key].callers.append(future)
        self._wake()
        return future

    def close(self) -> None:
        """Refuse the compiles that are left, and end the processes."""
        with self._lock:
            self._closed = True
        self._wake()
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _wake(self) -> None:
        with contextlib.suppress(OSError):  # full of earlier wakeups, or closed
            self._waker.send(b"!")

    def _run(self) -> None:
        while not self._closed:
            try:
                self._advance()
            except Exception as error:  # such as a machine that can start no more processes
                logger.exception("the grammar sandbox failed")
                self._fail_all(RuntimeError(f"the grammar sandbox failed: {error}"))
        self._fail_all(QueueFullError("the server is shutting down"))
        for worker in self._idle_workers:
            worker.end()
        self._server.close()
        self._wakeups.close()
        self._waker.close()

    def _advance(self) -> None:
        """Wait for an answer, a new job or the next tick. Then apply the limits, and fill the seats."""
        compiles = self._unfinished()
        running = [each.worker.connection for each in compiles if each.worker]
        ready = wait([self._wakeups, *running], _TICK_SECONDS if compiles else None)
        if self._wakeups in ready:
            self._wakeups.recv(4096)
        now = time.monotonic()
        for each in self._unfinished():
            if each.worker and each.worker.connection in ready:
                self._receive(each, each.worker)
            elif self._drop_if_abandoned(each):
                continue
            elif now > each.deadline:
                self._finish(each, "time_limit", _past_deadline(each), remember=False)
            elif each.worker and each.worker.cpu_seconds() - each.cpu_before > limits.COMPILE_TIERS[each.tier]:
                self._move_to_next_tier(each)
        for tier in range(len(_SEATS)):
            self._fill_seats(tier)

    def _unfinished(self) -> list[_Compile]:
        with self._lock:
            return list(self._compiles.values())

    def _free_seats(self, tier: int) -> int:
        return _SEATS[tier] - sum(each.tier == tier and each.worker is not None for each in self._unfinished())

    def _fill_seats(self, tier: int) -> None:
        """Take the smallest job and the newest by turns, so that a backlog holds up neither kind."""
        waiting = [each for each in self._unfinished() if each.tier == tier and each.worker is None]
        for _ in range(min(len(waiting), self._free_seats(tier))):
            self._starts[tier] += 1
            chosen = min(waiting, key=lambda each: len(each.job)) if self._starts[tier] % 2 else waiting[-1]
            waiting.remove(chosen)
            chosen.worker = self._idle_workers.pop() if self._idle_workers else self._fork()
            chosen.cpu_before = chosen.worker.cpu_seconds()
            with contextlib.suppress(OSError):  # a dead worker is noticed when its answer is read
                chosen.worker.connection.send_bytes(chosen.job)

    def _fork(self) -> Worker:
        try:
            return self._server.fork()
        except OSError:
            logger.warning("the grammar sandbox's fork server has died; starting another")
            self._server.close()
            self._server = self._start_server()
            return self._server.fork()

    def _move_to_next_tier(self, compile: _Compile) -> None:
        if compile.tier == len(_SEATS) - 1:
            problem = f"takes too long to compile; the limit is {limits.COMPILE_TIERS[-1]:g} s of CPU time"
            self._finish(compile, "time_limit", _refusal(compile, problem))
            return
        if not self._free_seats(compile.tier + 1):
            _end_worker(compile)  # it starts again when its turn comes, and holds no memory until then
        compile.tier += 1

    def _receive(self, compile: _Compile, worker: Worker) -> None:
        answer: Any
        try:
            answer = worker.connection.recv()
        except (EOFError, OSError):
            death = _end_worker(compile)
            if death == signal.SIGKILL:
                return  # killed from outside, which says nothing about the grammar: it is compiled again
            # Rust aborts when an allocation fails.
            answer = MemoryError() if death == signal.SIGABRT else RecursionError()
        if compile.tier == 0 and isinstance(answer, str | RequestError):
            # Only a worker that has done little is used again. The others may hold a large heap.
            self._idle_workers.append(worker)
            compile.worker = None
        if isinstance(answer, str):
            self._finish(compile, "compiled", limits.mark_costly(answer) if compile.tier else answer)
        elif isinstance(answer, RequestError):
            self._finish(compile, "refused", answer)
        elif isinstance(answer, MemoryError):
            problem = f"needs too much memory to compile; the limit is {limits.COMPILE_MEMORY_BYTES >> 20} MiB"
            self._finish(compile, "memory_limit", _refusal(compile, problem))
        elif isinstance(answer, RecursionError):
            problem = (
                f"is too long or too deep to compile; the limit is {limits.COMPILE_STACK_BYTES >> 20} MiB of stack"
            )
            self._finish(compile, "crashed", _refusal(compile, problem))
        else:
            logger.error("a grammar's compile raised %.400r", answer)
            self._finish(compile, "crashed", _refusal(compile, f"could not be compiled: {answer!s:.200}"))

    def _drop_if_abandoned(self, compile: _Compile) -> bool:
        with self._lock:
            if not all(caller.cancelled() for caller in compile.callers):
                return False
            del self._compiles[compile.key]
        _end_worker(compile)
        with self._lock:
            self.counts["cancelled"] += 1
        return True

    def _finish(self, compile: _Compile, outcome: str, verdict: Verdict, remember: bool = True) -> None:
        with self._lock:
            del self._compiles[compile.key]
            self.counts[outcome] += 1
            if remember:
                with contextlib.suppress(ValueError):  # larger than the whole cache
                    self._verdicts[compile.key] = verdict
        for caller in compile.callers:
            _answer(caller, verdict)
        _end_worker(compile)

    def _fail_all(self, error: Exception) -> None:
        for each in self._unfinished():
            self._finish(each, "crashed", error, remember=False)


def _end_worker(compile: _Compile) -> int | None:
    worker = compile.worker
    compile.worker = None
    return worker.end() if worker else None


def _refusal(compile: _Compile, problem: str) -> RequestError:
    return RequestError(f"{compile.param} {problem}. Make it smaller or simpler", compile.param)


def _past_deadline(compile: _Compile) -> OutriderError:
    limit = f"the limit is {limits.COMPILE_DEADLINE_SECONDS:g} s"
    if compile.tier == 0:
        return QueueFullError(f"{compile.param} waited too long behind other grammars; {limit}. Try again")
    return _refusal(compile, f"takes too long to compile, with its wait behind other costly grammars; {limit}")


def _answer(future: Future[str], verdict: Verdict) -> None:
    if not future.set_running_or_notify_cancel():
        return
    if isinstance(verdict, str):
        future.set_result(verdict)
    else:
        # A raised exception holds its traceback, and so the whole request. The cache must not keep that.
        future.set_exception(copy.copy(verdict))
