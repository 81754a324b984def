"""Runs commands as a user would, each in a session of its own, so that whatever it leaves behind can be found."""

import contextlib
import ipaddress
import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import openai
import psutil

ROOT = Path(__file__).parents[2]
START_S = 300


def free_port():
    """Above Ray's worker ports and below the kernel's ephemeral ones, so that neither takes it while a server loads."""
    for port in random.SystemRandom().sample(range(20000, 32768), 100):
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise AssertionError("no free port")


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still not so after {seconds} s"
        time.sleep(0.05)
    return value


class Command:
    def __init__(self, *arguments, module="raydeploy.cli", env=None):
        # Not pytest's folder, whose path is too long to hold Ray's sockets.
        self.temp = Path(tempfile.mkdtemp(prefix="t"))
        self._log = self.temp / "output"
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-m", module, *map(str, arguments)],
                cwd=ROOT,
                env=os.environ | {"TMPDIR": str(self.temp)} | (env or {}),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def __enter__(self):
        return self

    def __exit__(self, *error):
        print(self.output)
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                process.kill()
        self.process.wait()
        shutil.rmtree(self.temp, ignore_errors=True)

    @property
    def output(self):
        return self._log.read_text()

    def processes(self):
        """The command and all that it started, orphans included."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(OSError, psutil.Error):
                if os.getsid(process.pid) == self.process.pid and process.status() != psutil.STATUS_ZOMBIE:
                    found.append(process)
        return found

    def wait(self):
        return self.process.wait(START_S)

    def logs(self):
        """All that Ray's processes have logged."""
        files = [
            *self.temp.glob("ray/session_latest/logs/worker-*"),
            *self.temp.glob("ray/session_latest/logs/serve/*"),
        ]
        texts = []
        for file in files:
            with contextlib.suppress(FileNotFoundError):  # Ray may move a log between the listing and the read
                texts.append(file.read_text(errors="replace"))
        return "".join(texts)

    def wait_for_line(self, text):
        wait_for(lambda: text in self.output or self.process.poll() is not None, START_S)
        assert text in self.output, self.output

    def press_ctrl_c(self):
        os.killpg(self.process.pid, signal.SIGINT)

    def assert_left_nothing(self):
        assert self.processes() == []
        assert list(self.temp.glob("outrider-*")) == []

    def assert_fails_cleanly(self, message):
        assert self.wait() == 1
        assert message in self.output.splitlines()[-1]
        assert self.output.splitlines()[-1].startswith("error: ")
        assert "Traceback" not in self.output
        self.assert_left_nothing()

    def assert_stays_on_loopback(self):
        def is_loopback(ip):
            return ipaddress.ip_address(ip.removeprefix("::ffff:")).is_loopback

        connections = [(each, process) for process in self.processes() for each in process.net_connections()]
        assert all(is_loopback(each.raddr.ip) for each, _ in connections if each.raddr)
        exposed = [process.cmdline()[0] for each, process in connections if not is_loopback(each.laddr.ip)]
        # Serve gives each replica one port on every interface, guarded by Ray's token.
        assert len(exposed) == len(set(exposed))
        assert all("ServeReplica" in name for name in exposed)


class Server(Command):
    def __init__(self, *flags, port=None, env=None, standby=False):
        """A standby costs seconds of CPU, so only the tests that ask for one have it."""
        flags = flags if standby else ("--no-standby", *flags)
        self.port = port or free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.http = httpx.Client(base_url=self.url, timeout=120, trust_env=False)
        super().__init__("serve", "--port", self.port, *flags, env=env)

    def ready(self):
        self.wait_for_line("Ready in")
        return self

    def openai(self, key="unused"):
        return openai.OpenAI(base_url=self.url + "/v1", api_key=key, max_retries=0)

    def healthy(self):
        return self.http.get("/health").status_code == 200

    def engine(self):
        (engine,) = self.http.get("/server_info").json()["engines"]
        return engine

    def standby(self):
        """The pids of the one engine's standby, once it is ready: the orchestrator's and then the shards'."""

        def ready_pids():
            engines = self.http.get("/server_info").json()["engines"]
            return engines and engines[0]["standby"]["pids"]

        return wait_for(ready_pids, START_S)

    def stats(self):
        return self.engine()["scheduler"]

    def wait_until_idle(self):
        return wait_for(lambda: (stats := self.stats())["running"] + stats["waiting"] == 0 and stats)


def send_without_reading(port, body):
    """A connection on which a completion has been asked for. Closing it is a client that leaves."""
    request = httpx.Request("POST", "http://localhost", json=body)
    connection = socket.create_connection(("127.0.0.1", port))
    head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(request.content)}\r\n\r\n"
    connection.sendall(head.encode() + request.content)
    return connection
