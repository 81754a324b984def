"""The two ways in which `bench rounds` drives an engine."""

import asyncio
import time
from collections.abc import Sequence
from typing import Protocol

from engine.config import EngineConfig
from engine.errors import ConfigError
from engine.protocol import Output, Request, ShardReport
from raydeploy.cluster.messages import Refused, Round, Submit, ToCaller
from raydeploy.cluster.sockets import Inbox, encode


class Engine(Protocol):
    report: ShardReport

    def submit(self, requests: Sequence[Request]) -> None: ...

    async def next_round(self) -> tuple[float, list[Output]]:
        """When the next outputs arrived, and what they were."""

    async def clear(self) -> None:
        """Abort every request and wait until the engine is idle."""


class InProcess:
    def __init__(self, config: EngineConfig) -> None:
        from engine import LLM

        self._llm = LLM(config)
        self._ids: list[str] = []
        self.report = self._llm.scheduler.report

    def submit(self, requests: Sequence[Request]) -> None:
        self._ids = [request.id for request in requests]
        for request in requests:
            self._llm.scheduler.add(request)

    async def next_round(self) -> tuple[float, list[Output]]:
        await asyncio.sleep(0)  # lets Ctrl-C in
        outputs = self._llm.step()
        return time.perf_counter(), outputs

    async def clear(self) -> None:
        for request_id in self._ids:
            self._llm.scheduler.abort(request_id)
        while not self._llm.scheduler.idle:
            self._llm.step()


class OnRay:
    """The orchestrator and shard actors of a real deployment. This process stands in for both of its replicas."""

    def __init__(self, config: EngineConfig) -> None:
        from raydeploy.cluster.actor_set import ActorSet
        from raydeploy.cluster.placement import Reservation, this_node
        from raydeploy.cluster.supervisor import Supervisor

        reservation = Reservation.of(gpus_per_shard=1 if config.device == "cuda" else 0, standby=False)
        self._supervisor = Supervisor(config, ActorSet(config, reservation))
        self._inbox: Inbox[ToCaller] = Inbox(this_node(), ToCaller)
        self._arrivals: asyncio.Queue[tuple[float, list[Output]] | BaseException] = asyncio.Queue()
        self._calls: dict[str, asyncio.Task[None]] = {}

    async def start(self) -> None:
        self._inbox.listen(self._handle)
        await self._supervisor.start()
        self.report = self._supervisor.report

    def submit(self, requests: Sequence[Request]) -> None:
        for request in requests:
            submit = encode(Submit(request, self._inbox.address))
            self._calls[request.id] = call = asyncio.create_task(self._supervisor.run(request.id, submit))
            call.add_done_callback(self._on_end)

    async def next_round(self) -> tuple[float, list[Output]]:
        if isinstance(arrival := await self._arrivals.get(), BaseException):
            raise arrival
        return arrival

    async def clear(self) -> None:
        calls, self._calls = self._calls, {}
        for call in calls.values():
            call.cancel()
        await asyncio.gather(*calls.values(), return_exceptions=True)
        while (stats := (await self._supervisor.status("")).scheduler).running or stats.waiting:
            await asyncio.sleep(0.01)
        self._arrivals = asyncio.Queue()

    def close(self) -> None:
        self._supervisor.close()
        self._inbox.close()

    def _handle(self, message: ToCaller) -> None:
        if isinstance(message, Round):
            outputs = [output for output in message.outputs if output.id in self._calls]
            self._arrivals.put_nowait((time.perf_counter(), outputs))
        elif isinstance(message, Refused):
            self._arrivals.put_nowait(ConfigError(message.reason))

    def _on_end(self, call: asyncio.Task[None]) -> None:
        if not call.cancelled() and (error := call.exception()) is not None:
            self._arrivals.put_nowait(error)
