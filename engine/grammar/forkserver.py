"""The processes in which the sandbox compiles.

Loading a vocabulary takes up to a second, and a compile a few milliseconds. So one server process loads it, and forks
a worker whenever one is needed. multiprocessing's fork server cannot hold such state, and would import the user's
main module again in every worker.
"""

import contextlib
import gc
import importlib
import os
import pickle
import resource
import signal
import socket
import struct
import subprocess
import sys
from collections.abc import Sequence
from multiprocessing.connection import Connection
from typing import Any

import psutil

from engine.errors import RequestError
from engine.grammar import limits
from engine.grammar.vocabulary import Vocabulary

_NUMBER = struct.Struct("q")
"""Every message on the control socket. The owner sends a pid to end, or 0 with a socket for a new worker."""
_ORPHAN_CPU_SECONDS = 30
"""A worker whose owner and server are both gone ends itself after so long."""


class Worker:
    """The owner's handle on one worker, which answers each pickled job with its result or its exception."""

    def __init__(self, server: "ForkServer", pid: int, connection: Connection) -> None:
        self.connection = connection
        self.pid = pid
        self._server = server
        self._process = psutil.Process(pid)

    def cpu_seconds(self) -> float:
        try:
            times = self._process.cpu_times()
        except psutil.NoSuchProcess:
            return 0.0
        return times.user + times.system

    def end(self) -> int:
        """Kill the worker if it still runs. Returns the signal that it died of."""
        self.connection.close()
        try:
            return self._server.ask(self.pid)
        except OSError:  # the server is dead, so nobody has the exit status
            with contextlib.suppress(psutil.NoSuchProcess):
                self._process.kill()
            return signal.SIGKILL


class ForkServer:
    """The owner's handle on the server, for one thread at a time. Its processes end when the owner does."""

    def __init__(self, tokenizer_json: str, eos_tokens: Sequence[int], preload: str) -> None:
        """`preload` is the module that jobs come from. Raises `ValueError` if llguidance cannot read the tokenizer."""
        self._control, theirs = socket.socketpair()
        environment = {"PYTHONPATH": os.pathsep.join(sys.path), "TOKENIZERS_PARALLELISM": "false"}
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno()), preload],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                env=os.environ | environment,
                start_new_session=True,  # Ctrl-C is for the owner, which may still have requests to finish
            )
        assert self._process.stdin and self._process.stdout
        with self._process.stdin as stdin:
            pickle.dump((tokenizer_json, eos_tokens), stdin)
        with self._process.stdout as stdout:
            problem = pickle.load(stdout)
        if problem is not None:
            self.close()
            raise ValueError(problem)

    def fork(self) -> Worker:
        """Raises `OSError` if the server is dead."""
        ours, theirs = socket.socketpair()
        with ours, theirs:
            pid = self.ask(0, [theirs.fileno()])
            return Worker(self, pid, Connection(ours.detach()))

    def ask(self, number: int, descriptors: Sequence[int] = ()) -> int:
        socket.send_fds(self._control, [_NUMBER.pack(number)], descriptors)
        answer = self._control.recv(_NUMBER.size, socket.MSG_WAITALL)
        if not answer:
            raise ConnectionResetError("the grammar sandbox's fork server has died")
        return _NUMBER.unpack(answer)[0]

    def close(self) -> None:
        with self._control, contextlib.suppress(OSError):
            self._control.shutdown(socket.SHUT_RDWR)
        self._process.wait()


def _serve(control: socket.socket, vocabulary: Vocabulary) -> None:
    """A worker is reaped only when the owner asks, so its pid cannot pass to another process before then."""
    workers: set[int] = set()
    try:
        while True:
            message, descriptors, _, _ = socket.recv_fds(control, _NUMBER.size, 1)
            if not message:
                return
            if descriptors:
                answer = os.fork()
                if answer == 0:
                    try:
                        control.close()
                        _work(Connection(descriptors[0]), vocabulary)
                    finally:
                        os._exit(0)
                os.close(descriptors[0])
                workers.add(answer)
            else:
                (pid,) = _NUMBER.unpack(message)
                workers.remove(pid)
                answer = _reap(pid)
            control.sendall(_NUMBER.pack(answer))
    finally:
        for pid in workers:
            _reap(pid)


def _reap(pid: int) -> int:
    os.kill(pid, signal.SIGKILL)
    _, status = os.waitpid(pid, 0)
    return os.WTERMSIG(status)


def _work(connection: Connection, vocabulary: Vocabulary) -> None:
    # A crash is reported to the client who caused it. It does not belong in the operator's log, or in a core file.
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
    _lower_limit(resource.RLIMIT_CORE, 0)
    _lower_limit(resource.RLIMIT_STACK, limits.COMPILE_STACK_BYTES)
    _lower_limit(resource.RLIMIT_AS, psutil.Process().memory_info().vms + limits.COMPILE_MEMORY_BYTES)
    while True:
        job = connection.recv_bytes()
        signal.setitimer(signal.ITIMER_PROF, _ORPHAN_CPU_SECONDS)
        answer: Any
        try:
            answer = pickle.loads(job)(vocabulary)
        except (RequestError, MemoryError, RecursionError) as error:
            answer = error.with_traceback(None)
        except BaseException as error:  # a panic in llguidance is no `Exception`
            answer = RuntimeError(f"{type(error).__name__}: {error}")
        connection.send(answer)


def _lower_limit(kind: int, value: int) -> None:
    _, hard = resource.getrlimit(kind)
    resource.setrlimit(kind, (value if hard == resource.RLIM_INFINITY else min(value, hard), hard))


def _main() -> None:
    control = socket.socket(fileno=int(sys.argv[1]))
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if the owner ignores it, exit statuses would be lost
    importlib.import_module(sys.argv[2])
    tokenizer_json, eos_tokens = pickle.load(sys.stdin.buffer)
    vocabulary = None
    problem = None
    try:
        vocabulary = Vocabulary(tokenizer_json, eos_tokens)
    except ValueError as error:
        problem = str(error)
    del tokenizer_json
    pickle.dump(problem, sys.stdout.buffer)
    sys.stdout.flush()
    if vocabulary is not None:
        gc.freeze()  # a collection in a worker would copy every page that it looks at
        with contextlib.suppress(ConnectionError):
            _serve(control, vocabulary)


if __name__ == "__main__":
    _main()
