"""How soon the death of an engine's process is noticed, and how long a stream then pauses.

    python -m benchmarks.recovery [FLAGS OF outrider serve]

Starts a server of its own, and kills each kind of process in it twice.
"""

import os
import signal
import socket
import subprocess
import sys
import time

import httpx

RUNS = 2
REQUEST = {"prompt": "Once upon a time", "max_tokens": 2000, "ignore_eos": True, "stream": True}
_LEFT_OVER_S = 2  # tokens that were already on their way arrive within this


def seconds_after_killing(http: httpx.Client, victim: str) -> tuple[float, float]:
    """Until `/health` fails, and until the stream goes on."""
    (engine,) = http.get("/server_info").json()["engines"]
    pids = {"shard": engine["shards"][0]["pid"], "orchestrator": engine["orchestrator_pid"], "replica": engine["pid"]}
    with http.stream("POST", "/v1/completions", json=REQUEST) as stream:
        events = (time.monotonic() for line in stream.iter_lines() if line.startswith("data:"))
        start = next(events)
        os.kill(pids[victim], signal.SIGKILL)
        while http.get("/health").is_success:
            time.sleep(0.02)
        noticed = time.monotonic()
        return noticed - start, next(at for at in events if at > noticed + _LEFT_OVER_S) - start


def main() -> None:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "raydeploy.cli", "serve", "--port", str(port), *sys.argv[1:]]
    with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=300, trust_env=False) as http:
        server = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        try:
            for line in server.stdout or ():
                print(line, end="")
                if line.startswith("Ready in"):
                    break
            else:
                sys.exit(server.wait())
            for victim in ("shard", "orchestrator", "replica"):
                for _ in range(RUNS):
                    noticed, resumed = seconds_after_killing(http, victim)
                    print(f"{victim}: noticed after {noticed:.2f} s, resumed after {resumed:.1f} s", flush=True)
        finally:
            server.terminate()
            server.communicate()


if __name__ == "__main__":
    main()
