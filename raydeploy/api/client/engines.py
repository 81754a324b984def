"""An API replica's link to the engines: requests leave by Serve's handle, and tokens come back over ZeroMQ."""

import asyncio
import logging
import math
import time
from dataclasses import dataclass, field
from typing import Any

from ray.serve.handle import DeploymentHandle

from engine.errors import QueueFullError, RequestError
from engine.protocol import ShardReport
from raydeploy.api.client.attempts import Attempts
from raydeploy.api.client.gather import any_answer, gather
from raydeploy.api.client.generation import Generation
from raydeploy.api.metrics.traffic import Traffic
from raydeploy.cluster.messages import (
    Abort,
    Destination,
    EngineFigures,
    EngineStatus,
    Heartbeat,
    Loss,
    Queued,
    Round,
    Submit,
    ToCaller,
)
from raydeploy.cluster.sockets import Address, Inbox, Node, Outboxes, encode
from raydeploy.cluster.supervisor import EngineDownError

logger = logging.getLogger("ray.serve")

_FRESH_ROUND_S = 0.5
_FRESH_REPORT_S = 10
_TICK_S = 0.5
_LAST_TOKENS_TICKS = 10
"""The last tokens take another path than the call's return, and should be just behind it."""


@dataclass(slots=True)
class _Open:
    generation: Generation
    attempts: Attempts = field(default_factory=Attempts)
    call: Any = None
    """`None` until the next tick sends it again."""
    abort_at: Address | None = None
    """Known once an orchestrator has the request."""
    returned: bool = False
    ticks: int = 0
    """Spent waiting for an engine to take it, or for its last tokens."""


class EngineClient:
    """Keeps each request going through the loss of its engine. Open requests are held under their attempts' ids."""

    def __init__(
        self, engines: DeploymentHandle, node: Node, model: str, traffic: Traffic, capacity: int, patience: float
    ) -> None:
        """`capacity` is what all engines hold together, and `patience` is how long a request may wait for one."""
        self._engines, self._capacity, self._patience = engines, capacity, patience
        self._model, self.traffic = model, traffic
        self._generate = engines.options(method_name="generate")
        self._open: dict[str, _Open] = {}
        self._watchers: set[asyncio.Task[None]] = set()
        self._orchestrators = Outboxes(node)
        self._last_round = self._report_asked = -math.inf
        self._report: ShardReport | None = None
        self._inbox: Inbox[ToCaller] = Inbox(node, ToCaller)
        self._inbox.listen(self._handle)
        self._ticker = asyncio.get_running_loop().call_later(_TICK_S, self._tick)

    def submit(self, generation: Generation) -> None:
        """Must be followed by `release`, however the request ends."""
        if len(self._open) >= self._capacity:
            raise QueueFullError(f"the server is full, with {self._capacity} requests running or waiting")
        self._open[generation.request.id] = entry = _Open(generation)
        self._send(entry)

    def release(self, generation: Generation) -> None:
        """Forget the request, and abort it if an engine still has it. It does no harm to repeat this."""
        if (entry := self._open.pop(generation.request.id, None)) is None:
            return
        if entry.abort_at is not None:
            self._orchestrators.send(entry.abort_at, Abort(generation.request.id))
        elif entry.call is not None:
            # Serve can lose a cancellation that meets the call on its way, so `_handle` has the last word.
            entry.call.cancel()

    def abort(self, name: str | None) -> int:
        """End the generations of the reply with this id, or of every reply. Returns how many there were."""
        chosen = [entry.generation for entry in self._open.values() if name in (None, entry.generation.name)]
        for generation in chosen:
            generation.abort()
            self.release(generation)
        return len(chosen)

    async def report(self) -> ShardReport | None:
        """Of the engine with the longest context, lately. `None` if none has answered."""
        if self._report is None or time.monotonic() - self._report_asked > _FRESH_REPORT_S:
            self._report_asked = time.monotonic()
            reports = [status.report for status in await self.statuses()]
            self._report = max(reports, key=lambda report: report.context_length, default=None)
        return self._report

    async def healthy(self) -> bool:
        """Flowing tokens settle it: in a flood of requests, Serve's calls to a working engine can take seconds."""
        return self._tokens_flow() or await any_answer(self._engines, "status", self._works) or self._tokens_flow()

    async def statuses(self) -> list[EngineStatus]:
        """Of the engines that work, and have this model."""
        statuses = await gather(self._engines, "status", EngineStatus)
        return sorted(filter(self._works, statuses), key=lambda each: each.replica)

    async def figures(self) -> list[EngineFigures]:
        return await gather(self._engines, "figures", EngineFigures)

    def close(self) -> None:
        self._ticker.cancel()
        self._inbox.close()

    def _works(self, status: object) -> bool:
        return isinstance(status, EngineStatus) and status.model == self._model

    def _tokens_flow(self) -> bool:
        return time.monotonic() - self._last_round < _FRESH_ROUND_S

    def _send(self, entry: _Open) -> None:
        request = entry.generation.request
        submit = encode(Submit(request, self._inbox.address))
        entry.call = self._generate.remote(
            request.id, submit, to=Destination(self._model, entry.generation.conversation)
        )
        self._watchers.add(watcher := asyncio.create_task(self._watch(request.id, entry.call)))
        watcher.add_done_callback(self._watchers.discard)

    async def _watch(self, request_id: str, call: Any) -> None:
        try:
            loss = await call
        except Exception as error:
            taken = request_id in self._open and self._open[request_id].generation.queued
            loss = Loss(f"its replica was lost ({type(error).__name__})", suspect=taken)
        if (entry := self._open.get(request_id)) is None:
            return
        if loss is None:
            entry.returned, entry.ticks = True, 0
        else:
            self._last_round = -math.inf
            self._retry(entry, loss)

    def _retry(self, entry: _Open, loss: Loss) -> None:
        generation = entry.generation
        self.release(generation)
        if (error := entry.attempts.record(loss, len(generation.received))) is not None:
            generation.fail(error)
            return
        ticks = 0 if generation.queued else entry.ticks
        if generation.queued:
            self.traffic.failovers += 1
            name, tokens = generation.name, len(generation.received)
            logger.warning("request %r goes on after %d tokens, as %s", name, tokens, loss.reason)
        generation.renew(entry.attempts.on_trial)
        self._open[generation.request.id] = _Open(generation, entry.attempts, ticks=ticks)

    def _tick(self) -> None:
        """Time is counted in ticks, so that a spell in which this process is held up fails no request."""
        self._ticker = asyncio.get_running_loop().call_later(_TICK_S, self._tick)
        for address in {entry.abort_at for entry in self._open.values() if entry.abort_at}:
            self._orchestrators.send(address, Heartbeat(self._inbox.address))
        for entry in [each for each in self._open.values() if each.returned or not each.generation.queued]:
            entry.ticks += 1
            entry.generation.changed.set()  # so that a stream shows its client that it lives
            if entry.returned:
                if entry.ticks > _LAST_TOKENS_TICKS:
                    self._retry(entry, Loss("its last tokens did not arrive", suspect=True))
            elif entry.ticks * _TICK_S > self._patience:
                self.release(entry.generation)
                reason = f"no engine took the request within the --engine-timeout of {self._patience:g} s"
                entry.generation.fail(EngineDownError(reason))
            elif entry.call is None:
                self._send(entry)

    def _handle(self, message: ToCaller) -> None:
        if isinstance(message, Round):
            now = time.monotonic()
            for output in message.outputs:
                if (entry := self._open.get(output.id)) is None:
                    continue
                if output.offset != len(entry.generation.received):
                    self._retry(entry, Loss("some of its tokens did not arrive", suspect=True))
                    continue
                self._last_round = now
                self.traffic.add_round(entry.generation, output, now)
                entry.generation.receive(output)
                if output.finish_reason is not None:
                    del self._open[output.id]
        elif (entry := self._open.get(message.request_id)) is None:
            if isinstance(message, Queued):
                self._orchestrators.send(message.abort_at, Abort(message.request_id))
        elif isinstance(message, Queued):
            entry.abort_at, entry.generation.queued = message.abort_at, True
        elif message.queue_full and entry.generation.received:
            self._retry(entry, Loss(message.reason))  # a reply that has begun waits for room
        else:
            del self._open[message.request_id]
            reason = message.reason
            entry.generation.fail(QueueFullError(reason) if message.queue_full else RequestError(reason, message.param))
