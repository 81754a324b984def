"""One engine without a server in front of it, for `outrider batch` and `outrider bench rounds`."""

import asyncio
import time
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import replace
from typing import Any, Protocol

from engine.config import EngineConfig
from engine.errors import ConfigError, OutriderError
from engine.preflight import preflight
from engine.protocol import Output, Request, ShardReport
from raydeploy.cluster.messages import Refused, Round, Submit, ToCaller
from raydeploy.cluster.sockets import Inbox, encode
from raydeploy.embedded import count_gpus, embedded_ray, interrupt_on_signals
from raydeploy.foreground import absolute_folders
from raydeploy.settings import ServeConfig, settle


class Engine(Protocol):
    report: ShardReport

    def submit(self, requests: Sequence[Request]) -> None:
        """A request that the scheduler refuses gets one output, whose finish reason is "error"."""

    async def next_round(self) -> tuple[float, list[Output]]:
        """The next outputs, and the `perf_counter` time at which they arrived."""

    def abort(self, request_id: str) -> None:
        """Call this for every request that is no longer wanted, whether or not it has finished."""

    async def clear(self) -> None:
        """Abort every request and wait until the engine is idle."""


Work = Callable[[Engine], Coroutine[Any, Any, None]]


def run_with_engine(config: EngineConfig, work: Work, in_process: bool) -> None:
    """Start an engine, run `work` with it, and stop it. Unless `in_process`, it runs in actors on a private Ray."""
    if config.engines > 1:
        raise ConfigError(
            f"this command runs one engine, not {config.engines}; drop --dp-size, or add --enable-dp-attention"
        )
    config = absolute_folders(config)
    preflight(config)
    if in_process:
        asyncio.run(work(InProcess(config)))
        return
    gpus = 0 if config.device == "cpu" else count_gpus()
    if config.device == "cuda" and not gpus:
        raise ConfigError("torch finds no GPU on this machine; use --device cpu")
    interrupt_on_signals()
    with embedded_ray(gpus):
        asyncio.run(_run_on_ray(replace(config, device="cuda" if gpus else "cpu"), work))


async def _run_on_ray(config: EngineConfig, work: Work) -> None:
    from raydeploy.cluster.placement import find_shortage  # imports Ray, which had to wait for its environment

    shortage = find_shortage(*settle(config, ServeConfig()))
    if shortage is not None:
        raise ConfigError(shortage)
    engine = OnRay(config)
    try:
        await engine.start()
        await work(engine)
    finally:
        engine.close()


def _refusal(request_id: str, reason: str) -> Output:
    return Output(request_id, 0, [], "error", cached_tokens=0, rounds=0, drafted=0, accepted=0, error=reason)


class InProcess:
    """The scheduler and one shard, in this process."""

    def __init__(self, config: EngineConfig) -> None:
        from engine import LLM

        self._llm = LLM(config)
        self._submitted: set[str] = set()
        self._refusals: list[Output] = []
        self.report = self._llm.scheduler.report

    def submit(self, requests: Sequence[Request]) -> None:
        for request in requests:
            try:
                self._llm.scheduler.add(request)
            except OutriderError as error:
                self._refusals.append(_refusal(request.id, str(error)))
            else:
                self._submitted.add(request.id)

    async def next_round(self) -> tuple[float, list[Output]]:
        await asyncio.sleep(0)  # gives Ctrl-C a chance to cancel the task
        outputs = self._refusals + self._llm.step()
        self._refusals = []
        return time.perf_counter(), outputs

    def abort(self, request_id: str) -> None:
        self._submitted.discard(request_id)
        self._llm.scheduler.abort(request_id)

    async def clear(self) -> None:
        for request_id in list(self._submitted):
            self.abort(request_id)
        while not self._llm.scheduler.idle:
            self._llm.step()


class OnRay:
    """The orchestrator and shard actors of a real deployment. This process takes the place of Serve's replicas."""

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
            call = asyncio.create_task(self._supervisor.run(request.id, submit))
            call.add_done_callback(self._on_end)
            self._calls[request.id] = call

    async def next_round(self) -> tuple[float, list[Output]]:
        arrival = await self._arrivals.get()
        if isinstance(arrival, BaseException):
            raise arrival
        return arrival

    def abort(self, request_id: str) -> None:
        if call := self._calls.pop(request_id, None):
            call.cancel()

    async def clear(self) -> None:
        calls = self._calls
        self._calls = {}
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
            self._arrivals.put_nowait((time.perf_counter(), [_refusal(message.request_id, message.reason)]))

    def _on_end(self, call: asyncio.Task[None]) -> None:
        if not call.cancelled() and (error := call.exception()) is not None:
            self._arrivals.put_nowait(error)
