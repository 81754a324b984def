"""Starts one engine's actors, hands them requests, and notices when one of them dies or stalls."""

import asyncio
import contextlib
import logging
import os
import time
import uuid
from collections import deque
from collections.abc import Awaitable, Iterator
from typing import Any, TypeVar

from ray.exceptions import RayError, RayTaskError

from engine.config import EngineConfig
from engine.errors import ConfigError, OutriderError
from engine.protocol import SchedulerStats
from engine.text.tokenizer import TokenizerDigest
from raydeploy.cluster.actor_set import ORCHESTRATOR, ActorSet, Predecessor, summarize
from raydeploy.cluster.control import PauseMode
from raydeploy.cluster.messages import (
    Abort,
    Ended,
    EngineStatus,
    Loss,
    Probe,
    SetPause,
    ShardInfo,
    StandbyStatus,
    Stats,
    SwapDraft,
    ToSupervisor,
    Trial,
)
from raydeploy.cluster.placement import this_node
from raydeploy.cluster.sockets import Inbox, Outbox
from raydeploy.cluster.suspects import judge
from raydeploy.cluster.watchdog import until_stalled

logger = logging.getLogger("ray.serve")

T = TypeVar("T")

_PAUSE_POLL_S = 0.01


class EngineDownError(OutriderError):
    """No working engine has the request. Sending it again may succeed."""


class Supervisor:
    """Runs one `ActorSet` until it fails; a restart makes a new supervisor. Lives on one event loop."""

    def __init__(self, config: EngineConfig, actors: ActorSet, engines: int = 1, update_id: str = "") -> None:
        """`update_id` is that of the weight update which `config` loads, if any."""
        self.weights_id = update_id
        """Equal on two engines if they have the same weights. It is complete once the engine has started."""
        self.failure: str | None = None
        self.closed = asyncio.Event()
        self.start_seconds: dict[str, float] = {}
        self._on_trial: str | None = None
        self._orchestrator_at_fault = False
        self._config = config
        self._actors = actors
        self._engines = engines
        self._node = this_node()
        self._inbox: Inbox[ToSupervisor] = Inbox(self._node, ToSupervisor)
        self._watchers: list[asyncio.Task[None]] = []
        self._calls: dict[str, asyncio.Future[None]] = {}
        self._probes: deque[asyncio.Future[Stats | None]] = deque()

    async def start(self, watchdog_timeout: float | None = None, predecessor: Predecessor | None = None) -> None:
        """Return once the engine can serve. Raises `ConfigError` with the reason if it cannot."""
        self._inbox.listen(self._handle)
        try:
            stages = self._start_stages(predecessor)
            if predecessor is None or watchdog_timeout is None:
                await stages  # a first start may wait any time for its nodes
            else:
                await self._actors.watch_during(stages, watchdog_timeout)
        except BaseException as error:
            self.close()
            if isinstance(error, RayTaskError) and isinstance(error.cause, OutriderError):
                raise ConfigError(str(error.cause)) from None
            if isinstance(error, RayError) and not isinstance(error, RayTaskError):
                raise ConfigError(
                    f"a process of the engine died while loading, most often for lack of memory: {summarize(error)}"
                ) from None
            if isinstance(error, TimeoutError) and not isinstance(error, RayError):
                raise ConfigError("a process of the engine stopped answering while loading") from None
            raise
        if watchdog_timeout is not None:
            self._watchers.append(asyncio.create_task(self._watch_progress(watchdog_timeout)))

    async def run(self, request_id: str, submit: bytes) -> None:
        """Pass on an encoded `Submit` and wait until the request ends. Cancelling this aborts the request."""
        self.check()
        self._calls[request_id] = ended = asyncio.get_running_loop().create_future()
        self._orchestrator.send_encoded(submit)
        try:
            await ended
        except asyncio.CancelledError:
            if self.failure is None:
                self._orchestrator.send(Abort(request_id))
            raise
        finally:
            del self._calls[request_id]
        self.check()

    async def status(self, replica: str, restarts: int = 0, standby: StandbyStatus | None = None) -> EngineStatus:
        probed = await self.probe()
        meter = probed.meter
        places = self._actors.shard_places
        return EngineStatus(
            replica=replica,
            model=self._config.model,
            restarts=restarts,
            pid=os.getpid(),
            orchestrator_pid=self._actors.orchestrator_place.pid,
            shards=[ShardInfo(rank, place.node, place.pid) for rank, place in enumerate(places)],
            report=self.report,
            scheduler=probed.stats,
            tokens_per_round=meter.round_tokens / meter.round_requests if meter.round_requests else 1.0,
            standby=standby,
            start_seconds=self.start_seconds,
        )

    async def probe(self, tick: bool = False, flush: bool = False) -> Stats:
        """Ask for the scheduler's figures. An answer also shows that the scheduling loop is running."""
        self.check()
        self._probes.append(answer := asyncio.get_running_loop().create_future())
        self._orchestrator.send(Probe(tick, flush))
        if (stats := await answer) is None:
            raise EngineDownError(self.failure)
        return stats

    def set_pause(self, mode: PauseMode | None) -> None:
        if self.failure is None:
            self._orchestrator.send(SetPause(mode))

    async def until_no_step(self) -> None:
        """Wait for the steps that were in flight when a pause began."""
        while (stats := (await self.probe()).stats).paused and not stats.idle:
            await asyncio.sleep(_PAUSE_POLL_S)

    async def check_update(self, path: str, tokenizer: TokenizerDigest) -> EngineConfig:
        """The settings that would load this checkpoint. Raises `OutriderError` if it cannot replace the engine's."""
        self.check()
        return await self._checked(self._actors.check_update(path, tokenizer))

    async def load_draft(self, path: str) -> None:
        """Swap in the draft in a folder, under the running requests. Raises `OutriderError` if nothing has changed."""
        self.check()
        name = uuid.uuid4().hex
        if len(set(await self._checked(self._actors.stage_draft(name, path)))) > 1:
            raise ConfigError(f"the engine's ranks read different drafts in {path}")
        self.check()
        self._orchestrator.send(SwapDraft(name))
        while (status := (await self.probe()).stats.draft) is None or status.last_load != name:
            await asyncio.sleep(_PAUSE_POLL_S)
        if status.load_error is not None:
            raise ConfigError(status.load_error)

    async def _checked(self, check: Awaitable[T]) -> T:
        try:
            return await check
        except RayError as error:
            if isinstance(error, RayTaskError) and isinstance(error.cause, OutriderError):
                raise ConfigError(str(error.cause)) from None
            raise ConfigError(f"the checkpoint could not be checked: {summarize(error)}") from None

    @property
    def requests(self) -> int:
        return len(self._calls)

    def loss_of(self, request_id: str) -> Loss:
        """For a request that was in the engine when it failed."""
        return judge(request_id, str(self.failure), self._on_trial, self._orchestrator_at_fault)

    def as_predecessor(self) -> Predecessor:
        return Predecessor(self._actors.shard_places, self._actors.shard_reports)

    def check(self) -> None:
        if self.failure is not None:
            raise EngineDownError(self.failure)

    def close(self, reason: str = "the engine was shut down") -> None:
        """End the actors and fail whatever waits on them."""
        if self.closed.is_set():
            return
        self._inbox.drain()  # it may hold word of a trial, or of requests that have ended
        self.failure = self.failure or reason
        self.closed.set()
        for watcher in self._watchers:
            watcher.cancel()
        waiters: list[asyncio.Future[Any]] = [*self._calls.values(), *self._probes]
        for waiter in waiters:
            if not waiter.done():
                waiter.set_result(None)
        self._actors.kill()
        if self._watchers:
            self._orchestrator.close()
        self._inbox.close()

    async def _start_stages(self, predecessor: Predecessor | None) -> None:
        actors = self._actors
        with self._timed("prepare"):
            await actors.until_prepared()
        if predecessor is not None:
            with self._timed("free memory"):
                await actors.clear_out(predecessor)
        with self._timed("load"):
            parts = await actors.load(self._config, self._engines, predecessor)
        self.start_seconds |= {f"load.{part}": round(seconds, 3) for part, seconds in parts.items()}
        with self._timed("connect"):
            self.weights_id += await actors.fingerprint()
            self.report, address = await actors.connect(self._config, self._inbox.address, self.weights_id)
        self._orchestrator = Outbox(self._node, address)
        self._watchers = [asyncio.create_task(self._watch(name, loop)) for name, loop in actors.run(address).items()]

    @contextlib.contextmanager
    def _timed(self, stage: str) -> Iterator[None]:
        started = time.monotonic()
        yield
        self.start_seconds[stage] = round(time.monotonic() - started, 3)

    async def _watch(self, name: str, loop: Awaitable[None]) -> None:
        """The actors' loops never return, so their calls end only in failure."""
        try:
            await loop
        except RayError as error:
            if self.failure is None:
                logger.error("%s stopped: %s", name, error)
                raised = isinstance(error, RayTaskError)
                self._orchestrator_at_fault = raised and name == ORCHESTRATOR
                self.close(f"{name} failed: {summarize(error)}" if raised else f"{name} died")

    async def _pulse(self) -> SchedulerStats:
        """An idle engine has no steps to show that its shards respond, so they are pinged."""
        stats = (await self.probe(tick=True)).stats
        if stats.idle:
            with contextlib.suppress(RayError):  # `_watch` reports deaths
                await self._actors.ping()
        return stats

    async def _watch_progress(self, seconds: float) -> None:
        last = await until_stalled(self._pulse, seconds)
        self.failure = f"it made no progress within the --watchdog-timeout of {seconds:g} s"
        try:
            awaited = (last and last.awaited) or "no step"
            logger.error("the engine has stalled, waiting for %s\n%s", awaited, await self._actors.stacks())
            self._orchestrator_at_fault = bool(self._probes)  # it has left the watchdog's last probe unanswered
        finally:
            self.close()

    def _handle(self, message: ToSupervisor) -> None:
        if isinstance(message, Ended):
            for request_id in message.request_ids:
                if (call := self._calls.get(request_id)) is not None and not call.done():
                    call.set_result(None)
        elif isinstance(message, Trial):
            self._on_trial = message.request_id
        elif not (probe := self._probes.popleft()).done():
            probe.set_result(message)
