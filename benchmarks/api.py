"""The API process's CPU time per streamed chat request.

    python -m benchmarks.api [--profile FOLDER]

HTTP, the default model's template and tokenizer, and the ZeroMQ link are real. A second process has the clients, and a
scripted engine that gives each request 3 tokens a round. No Ray runs, so the call through Serve is left out.
"""

import argparse
import asyncio
import cProfile
import gc
import multiprocessing
import random
import socket
import statistics
import time
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import aiohttp
import uvloop

from engine.config import EngineConfig
from engine.protocol import Output
from raydeploy.api.client.engines import EngineClient
from raydeploy.api.dialects.planner import Planner
from raydeploy.api.http.connections import ConnectionLimits
from raydeploy.api.http.listener import Listener
from raydeploy.api.http.routes import Routes
from raydeploy.api.metrics.traffic import Traffic
from raydeploy.cluster.messages import Destination, Ended, Queued, Round, Submit, ToOrchestrator
from raydeploy.cluster.sockets import Address, Inbox, Node, Outbox, Outboxes
from raydeploy.settings import ServeConfig

RUNS = 3
TOKENS_PER_ROUND = 3
NODE = Node("benchmark", "127.0.0.1")
PROMPT = "A baker sells 14 loaves an hour for 6 hours, at 3 dollars each. How much does she take? Show your steps. " * 3


class Case(NamedTuple):
    name: str
    streams: int
    requests: int
    max_tokens: int
    round_seconds: float


CASES = (
    Case("one-round", 16, 320, 3, 0.001),  # all that a request costs besides its chunks
    Case("slow-rounds", 32, 64, 192, 0.01),  # as a large model's on a GPU
    Case("fast-rounds", 128, 384, 192, 0.002),  # as a small model's
)


class ScriptedEngine:
    def __init__(self, handle: Address) -> None:
        self.round_seconds = 0.0
        self.inbox = Inbox[ToOrchestrator](NODE, ToOrchestrator)
        self.inbox.listen(self._handle)
        self._handle_address = handle
        self._links = Outboxes(NODE)
        self._unsent: list[list[Output]] = []  # for each running request, last round first

    def _handle(self, message: ToOrchestrator) -> None:
        if not isinstance(message, Submit):
            return
        request = message.request
        self._links.send(message.reply_to, Queued(request.id, self.inbox.address))
        tokens = random.choices(range(1000, 1500), k=request.params.max_tokens or 1)
        outputs = [
            Output(request.id, offset, tokens[offset : offset + TOKENS_PER_ROUND], None, 0, 0, 0, 0)
            for offset in reversed(range(0, len(tokens), TOKENS_PER_ROUND))
        ]
        outputs[0].finish_reason = "length"
        if not self._unsent:
            asyncio.get_running_loop().call_later(self.round_seconds, self._run_round, message.reply_to)
        self._unsent.append(outputs)

    def _run_round(self, caller: Address) -> None:
        sent = [outputs.pop() for outputs in self._unsent]
        self._links.send(caller, Round(sent))
        if ended := [output.id for output in sent if output.finish_reason]:
            self._links.send(self._handle_address, Ended(ended))
        self._unsent = [outputs for outputs in self._unsent if outputs]
        if self._unsent:
            asyncio.get_running_loop().call_later(self.round_seconds, self._run_round, caller)


class ScriptedHandle:
    """Stands in for Serve's handle of the engines. A call stays open until its request ends."""

    engine: Outbox

    def __init__(self) -> None:
        self.inbox = Inbox[Ended](NODE, Ended)
        self.inbox.listen(self._end)
        self._calls: dict[str, asyncio.Future[None]] = {}

    def options(self, method_name: str) -> "ScriptedHandle":
        return self

    def remote(self, request_id: str, submit: bytes, to: Destination) -> asyncio.Future[None]:
        self.engine.send_encoded(submit)
        self._calls[request_id] = asyncio.get_running_loop().create_future()
        return self._calls[request_id]

    def _end(self, message: Ended) -> None:
        for request_id in message.request_ids:
            self._calls.pop(request_id).set_result(None)


async def send(url: str, case: Case) -> float:
    """Returns the number of events in a reply."""
    body = {"messages": [{"role": "user", "content": PROMPT}], "max_tokens": case.max_tokens, "stream": True}
    unsent = iter(range(case.requests))
    counts = []

    async def stream(session: aiohttp.ClientSession) -> None:
        for _ in unsent:
            async with session.post(url, json=body, raise_for_status=True) as response:
                counts.append((await response.read()).count(b"data:"))

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        await asyncio.gather(*(stream(session) for _ in range(case.streams)))
    return statistics.mean(counts)


async def run_engine_and_clients(pipe: Connection, url: str) -> None:
    engine = ScriptedEngine(pipe.recv())
    pipe.send(engine.inbox.address)
    while case := await asyncio.to_thread(pipe.recv):
        engine.round_seconds = case.round_seconds
        pipe.send(await send(url, case))
    engine.inbox.close()


async def run_api(pipe: Connection, port: socket.socket, profile_folder: str | None) -> None:
    handle: Any = ScriptedHandle()
    pipe.send(handle.inbox.address)
    handle.engine = Outbox(NODE, pipe.recv())
    config = EngineConfig()
    deployment = ServeConfig()
    traffic = Traffic("benchmark")
    client = EngineClient(handle, NODE, "", traffic, config.capacity, deployment.engine_timeout)
    peers: Any = None  # only other routes use them
    app = Routes(config, deployment, Planner(config, deployment), client, peers).app(None)
    listener = Listener(app, port, traffic, ConnectionLimits())
    gc.freeze()  # as Serve does once a replica has started

    async def measure(case: Case) -> tuple[float, float]:
        before = time.process_time()
        pipe.send(case)
        events = await asyncio.to_thread(pipe.recv)
        return 1000 * (time.process_time() - before) / case.requests, events

    for case in CASES:
        await measure(case._replace(requests=case.streams))
        milliseconds, events = sorted([await measure(case) for _ in range(RUNS)])[RUNS // 2]
        print(f"{case.name}: {milliseconds:.2f} ms of CPU a request, in {events:.0f} events", flush=True)
        if profile_folder:
            with cProfile.Profile() as profile:
                await measure(case)
            profile.dump_stats(f"{profile_folder}/{case.name}.prof")
    pipe.send(None)
    await listener.close()
    client.close()
    handle.inbox.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--profile", metavar="FOLDER", help="Also save a cProfile file of each case there.")
    args = parser.parse_args()
    port = socket.create_server((NODE.ip, 0), backlog=1024)
    port.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    url = f"http://{NODE.ip}:{port.getsockname()[1]}/v1/chat/completions"
    ours, theirs = multiprocessing.Pipe()
    context = multiprocessing.get_context("fork")
    other = context.Process(target=lambda: uvloop.run(run_engine_and_clients(theirs, url)), daemon=True)
    other.start()
    uvloop.run(run_api(ours, port, args.profile))
    other.join()


if __name__ == "__main__":
    main()
