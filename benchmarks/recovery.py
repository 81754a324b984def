"""How long a stream pauses when a process of its engine is killed, and what the standby costs in memory.

    python -m benchmarks.recovery [--victims shard orchestrator replica] [--kills N] [FLAGS OF outrider serve]

Starts a server with one engine, and kills each kind of process twice. Before each kill it waits for the standby to be
ready. With `--load-format dummy`, the model's folder needs only config.json.
"""

import argparse
import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path
from typing import Any

import httpx
import psutil
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from engine.checkpoints.hub import read_text_config

VICTIMS = ("shard", "orchestrator", "replica")
REQUEST = {"prompt": "Once upon a time", "max_tokens": 2000, "ignore_eos": True, "temperature": 0, "stream": True}
_CHUNKS_BEFORE_KILL = 8
_WAIT_S = 600


def engine_of(http: httpx.Client) -> dict[str, Any] | None:
    """The engine's entry in /server_info, or `None` while it is down."""
    engines = http.get("/server_info").json()["engines"]
    return engines[0] if engines else None


def wait_for_standby(http: httpx.Client) -> dict[str, Any]:
    deadline = time.monotonic() + _WAIT_S
    while time.monotonic() < deadline:
        engine = engine_of(http)
        if engine is not None and (engine["standby"] is None or engine["standby"]["ready"]):
            return engine
        time.sleep(0.2)
    sys.exit(f"no engine with a ready standby after {_WAIT_S} s")


def pause_after_killing(http: httpx.Client, pid: int) -> float:
    """Seconds from the kill to the first chunk that the next engine produced.

    Chunks that were already on their way arrive just after the kill, so the pause ends with the longest gap.
    """
    arrivals: list[float] = []
    with http.stream("POST", "/v1/completions", json=REQUEST) as stream, ThreadPoolExecutor(1) as pool:
        chunks = (line for line in stream.raise_for_status().iter_lines() if line.startswith("data:"))
        for _ in range(_CHUNKS_BEFORE_KILL):
            next(chunks)
        killed = time.monotonic()
        os.kill(pid, signal.SIGKILL)
        recovered = pool.submit(_wait_for_new_processes, http, pid)
        for chunk in chunks:
            if chunk.startswith('data: {"error"'):
                sys.exit(f"the stream failed: {chunk}")
            arrivals.append(time.monotonic())
            if recovered.done() and arrivals[-1] > recovered.result():
                break
        else:
            if arrivals[-1] < recovered.result() - 1:
                sys.exit("the reply ended before the kill could interrupt it")
    _, resumed = max(pairwise([killed, *arrivals]), key=lambda gap: gap[1] - gap[0])
    return resumed - killed


def _wait_for_new_processes(http: httpx.Client, killed_pid: int) -> float:
    """Asks rarely, so as not to take cores from the restart."""
    while True:
        time.sleep(1)
        if (engine := engine_of(http)) is not None and killed_pid not in _pids(engine).values():
            return time.monotonic()


def _pids(engine: dict[str, Any]) -> dict[str, int]:
    return {"shard": engine["shards"][0]["pid"], "orchestrator": engine["orchestrator_pid"], "replica": engine["pid"]}


def describe_standby(pids: list[int]) -> str:
    """Counts the memory that no other process shares, which is what --no-standby would save."""
    orchestrator, *shards = (psutil.Process(pid).memory_full_info().uss >> 20 for pid in pids)
    return f"standby: orchestrator {orchestrator} MiB, shards {shards} MiB"


def describe_gpu_users() -> str:
    """One entry for each CUDA context. The standby must add none."""
    query = ["nvidia-smi", "--query-compute-apps=used_memory", "--format=csv,noheader"]
    users = subprocess.run(query, capture_output=True, text=True, check=True).stdout.splitlines()
    return f"processes on the GPUs: {users}"


def with_tokenizer(model: Path, folder: Path) -> Path:
    """Copy a model's config, and add a byte-level tokenizer of its vocabulary's size, which a server needs."""
    shutil.copy(model / "config.json", folder)
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    size = read_text_config(model / "config.json")["vocab_size"]
    tokens = [*alphabet, *(f"t{number}" for number in range(len(alphabet), size))]
    tokenizer = Tokenizer(models.BPE({token: number for number, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": tokens[-1]}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


@contextlib.contextmanager
def serving(flags: list[str]) -> Iterator[httpx.Client]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "raydeploy.cli", "serve", "--port", str(port), *flags]
    server = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    try:
        for line in server.stdout or ():
            print(line, end="", flush=True)
            if line.startswith("Ready in"):
                break
        else:
            sys.exit(server.wait())
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=_WAIT_S, trust_env=False) as http:
            yield http
    finally:
        server.terminate()
        server.communicate()


def _stages(engine: dict[str, Any]) -> str:
    return ", ".join(f"{stage} {seconds:.2f}" for stage, seconds in engine["start_seconds"].items())


def measure(http: httpx.Client, victims: list[str], kills: int) -> None:
    engine = wait_for_standby(http)
    print(f"first start: {_stages(engine)}")
    if engine["standby"] is not None:
        print(describe_standby(engine["standby"]["pids"]), flush=True)
    if engine["report"]["device"] != "cpu":
        print(describe_gpu_users(), flush=True)
    for victim in victims:
        for number in range(1, kills + 1):
            pause = pause_after_killing(http, _pids(engine)[victim])
            resumed = time.monotonic()
            engine = wait_for_standby(http)
            refill = f"; standby ready {time.monotonic() - resumed:.0f} s later" if engine["standby"] else ""
            print(f"{victim}, kill {number}: the stream went on after {pause:.2f} s{refill}")
            print(f"  {_stages(engine)}; {engine['report']['pages']} KV pages", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--victims", nargs="+", choices=VICTIMS, default=VICTIMS, help="the processes to kill")
    parser.add_argument("--kills", type=int, default=2, help="how often to kill each")
    parser.add_argument("--model", "--model-path", help="as for outrider serve")
    options, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as scratch:
        model = options.model
        if model is not None and Path(model, "config.json").is_file() and not any(Path(model).glob("tokenizer*")):
            model = with_tokenizer(Path(model), Path(scratch))
        with serving(flags if model is None else ["--model", str(model), *flags]) as http:
            measure(http, options.victims, options.kills)


if __name__ == "__main__":
    main()
