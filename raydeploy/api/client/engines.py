"""An API replica's link to the engines: requests leave by Serve's handle, and tokens come back over ZeroMQ."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from ray.serve.handle import DeploymentHandle

from engine.errors import ContextLengthError, QueueFullError, RequestError
from engine.protocol import ShardReport
from raydeploy.api.client.attempts import Attempts
from raydeploy.api.client.gate import Gate
from raydeploy.api.client.gather import any_answer, gather
from raydeploy.api.client.generation import Generation, WeightsPin
from raydeploy.api.client.pacer import DIRECT_CHUNKS_PER_S, Pacer
from raydeploy.api.metrics.traffic import Traffic
from raydeploy.cluster.control import ControlState
from raydeploy.cluster.messages import (
    Abort,
    Destination,
    EngineFigures,
    EngineStatus,
    Heartbeat,
    Loss,
    Queued,
    Refused,
    Round,
    Running,
    Submit,
    ToCaller,
    model_key,
)
from raydeploy.cluster.sockets import Address, Inbox, Node, Outboxes, encode
from raydeploy.cluster.supervisor import EngineDownError

logger = logging.getLogger("ray.serve")

_FRESH_ROUND_S = 0.5
"""Tokens that came this recently show that an engine works."""
_FRESH_REPORT_S = 10
_TICK_S = 0.5
_LAST_TOKENS_TICKS = 10
"""How long to wait for a request's last tokens once its call has returned. The two travel by different paths."""


@dataclass(slots=True)
class _Open:
    """The current attempt of a submitted request."""

    generation: Generation
    attempts: Attempts = field(default_factory=Attempts)
    call: Any = None
    """The call to Serve's handle. `None` after a lost attempt, until the next tick sends the request again."""
    abort_at: Address | None = None
    """The inbox of the orchestrator that has the request, once one has."""
    weights_id: str = ""
    """Of that orchestrator's engine."""
    returned: bool = False
    """The call has returned, so only the last tokens are missing."""
    ticks: int = 0
    """Ticks spent waiting for an engine to take it, or for its last tokens."""


class EngineClient:
    """Sends requests to the engines, and sends them again if their engine is lost."""

    def __init__(
        self,
        engines: DeploymentHandle,
        node: Node,
        model: str,
        traffic: Traffic,
        capacity: int,
        patience: float,
        chunks_per_s: float = DIRECT_CHUNKS_PER_S,
    ) -> None:
        """`capacity` is what all engines hold together, and `patience` is how long a request may wait for one."""
        self.traffic = traffic
        self.capacity = capacity
        self.control = ControlState(deploy_id="")
        """This replica's copy. Each request carries its serial number, so no engine that is behind it takes one."""
        self.gate = Gate()
        """While it is closed, only replies that have begun are sent to engines."""
        self._engines = engines
        self._model = model
        self._patience = patience
        self._pacer = Pacer(chunks_per_s)
        self._generate = engines.options(method_name="generate")
        self._open: dict[str, _Open] = {}
        """By request id, which is new for each attempt."""
        self._choices: set[Generation] = set()
        """The choices of every reply under way, submitted or not."""
        self._watchers: set[asyncio.Task[None]] = set()
        self._orchestrators = Outboxes(node)
        self._last_round = -math.inf
        self._report_asked = -math.inf
        self._report: ShardReport | None = None
        self._inbox: Inbox[ToCaller] = Inbox(node, ToCaller)
        self._inbox.listen(self._handle)
        self._ticker = asyncio.get_running_loop().call_later(_TICK_S, self._tick)

    @contextlib.contextmanager
    def replying(self, choices: Sequence[Generation]) -> Iterator[None]:
        """Submit a reply's choices inside this block. `abort` finds all of them, and leaving releases all of them."""
        pin = WeightsPin()
        for choice in choices:
            choice.pin = pin
        self._choices.update(choices)
        try:
            yield
        finally:
            self._choices.difference_update(choices)
            for choice in choices:
                self.release(choice)

    def submit(self, generation: Generation) -> None:
        """Send a choice to an engine, unless it was aborted or failed while it waited for its turn."""
        if generation.ended:
            return
        if len(self._open) >= self.capacity:
            raise QueueFullError(f"the server is full, with {self.capacity} requests running or waiting")
        entry = _Open(generation)
        self._open[generation.request.id] = entry
        self._send(entry)

    def release(self, generation: Generation) -> None:
        """Forget the request, and abort it if an engine still has it. It does no harm to repeat this."""
        if (entry := self._open.pop(generation.request.id, None)) is None:
            return
        if entry.abort_at is not None:
            self._orchestrators.send(entry.abort_at, Abort(generation.request.id))
        elif entry.call is not None:
            # Serve can lose this cancellation. If an engine takes the request anyway, `_handle_queued` aborts it.
            entry.call.cancel()

    def abort(self, name: str | None) -> int:
        """End the unfinished choices of the reply with this id, or of every reply. Returns how many there were."""
        chosen = [choice for choice in self._choices if name in (None, choice.name) and not choice.ended]
        for generation in chosen:
            generation.abort()
            self.release(generation)
        return len(chosen)

    def waiting(self) -> list[Generation]:
        """The submitted choices that no engine holds at the moment."""
        return [entry.generation for entry in self._open.values() if not entry.generation.queued]

    def count_begun(self) -> int:
        """The unfinished choices of replies that have tokens."""
        return sum(choice.pin.weights_id is not None and not choice.ended for choice in self._choices)

    def recall(self) -> None:
        """Take back from the engines the replies that have no tokens yet. They wait for the gate to open."""
        for entry in list(self._open.values()):
            if entry.call is not None and self._is_held(entry):
                self._withdraw(entry)

    def send_waiting(self) -> None:
        """Send what the gate held back, without waiting for the next tick."""
        for entry in self._open.values():
            if entry.call is None:
                self._send(entry)

    def fail(self, generation: Generation, error: Exception) -> None:
        self.release(generation)
        generation.fail(error)

    async def report(self) -> ShardReport | None:
        """A recent report from the engine with the longest context. `None` if no engine has answered."""
        if self._report is None or time.monotonic() - self._report_asked > _FRESH_REPORT_S:
            self._report_asked = time.monotonic()
            reports = [status.report for status in await self.statuses()]
            self._report = max(reports, key=lambda report: report.context_length, default=None)
        return self._report

    async def healthy(self) -> bool:
        """Recent tokens count as an answer, because under heavy load a call to a working engine can take seconds."""
        if self.tokens_flow() or self.gate.closed:  # engines are down during a weight update, and requests wait for it
            return True
        return await any_answer(self._engines, "status", self._works) or self.tokens_flow()

    def tokens_flow(self) -> bool:
        return time.monotonic() - self._last_round < _FRESH_ROUND_S

    async def statuses(self) -> list[EngineStatus]:
        """The statuses of the engines that work and have this replica's model."""
        statuses = await gather(self._engines, "status", EngineStatus)
        return sorted(filter(self._works, statuses), key=lambda each: each.replica)

    async def figures(self) -> list[EngineFigures]:
        return await gather(self._engines, "figures", EngineFigures)

    def close(self) -> None:
        self._ticker.cancel()
        self._inbox.close()

    def _works(self, status: object) -> bool:
        return isinstance(status, EngineStatus) and model_key(status.model, status.revision) == self._model

    def _is_held(self, entry: _Open) -> bool:
        return entry.generation.pin.weights_id is None and self.gate.closed

    def _send(self, entry: _Open) -> None:
        if self._is_held(entry):
            return
        generation = entry.generation
        request = generation.request
        submit = encode(Submit(request, self._inbox.address))
        destination = Destination(
            model=self._model,
            conversation=generation.conversation,
            weights_id=generation.pin.weights_id,
            deploy_id=self.control.deploy_id,
            serial=self.control.serial,
        )
        entry.call = self._generate.remote(request.id, submit, to=destination)
        watcher = asyncio.create_task(self._watch(request.id, entry.call))
        self._watchers.add(watcher)
        watcher.add_done_callback(self._watchers.discard)

    async def _watch(self, request_id: str, call: Any) -> None:
        try:
            loss = await call
        except Exception as error:
            taken = request_id in self._open and self._open[request_id].generation.queued
            loss = Loss(f"its replica was lost ({type(error).__name__})", suspect=taken, spares_waiting=True)
        if loss is not None:
            self._inbox.drain()  # the engine's last messages decide whether the request was running
        if (entry := self._open.get(request_id)) is None:
            return
        if loss is None:
            entry.returned = True
            entry.ticks = 0
        elif loss.weights_gone:
            reason = "the weights that began this reply are no longer being served; send the request again"
            self.fail(entry.generation, EngineDownError(reason))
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
            tokens = len(generation.received)
            logger.warning("request %r goes on after %d tokens, as %s", generation.name, tokens, loss.reason)
        generation.renew(entry.attempts.on_trial)
        renewed = _Open(generation, entry.attempts, ticks=ticks)
        self._open[generation.request.id] = renewed
        if loss.waited:
            self._send(renewed)  # the restart may end at any moment, well before the next tick

    def _withdraw(self, entry: _Open) -> None:
        """End an attempt that has given no tokens and is not at fault. The next tick sends the request again."""
        generation = entry.generation
        self.release(generation)
        generation.renew(entry.attempts.on_trial)
        entry.attempts.running = False
        self._open[generation.request.id] = _Open(generation, entry.attempts)

    def _tick(self) -> None:
        """Waits are counted in ticks rather than seconds, so that a pause of this process times no request out."""
        self._ticker = asyncio.get_running_loop().call_later(_TICK_S, self._tick)
        for address in {entry.abort_at for entry in self._open.values() if entry.abort_at}:
            self._orchestrators.send(address, Heartbeat(self._inbox.address))
        for entry in [each for each in self._open.values() if each.returned or not each.generation.queued]:
            entry.ticks = 0 if entry.call is None and self._is_held(entry) else entry.ticks + 1
            entry.generation.changed.set()  # makes a stream send its keep-alive comment
            if entry.returned:
                if entry.ticks > _LAST_TOKENS_TICKS:
                    self._retry(entry, Loss("its last tokens did not arrive", suspect=True))
            elif entry.ticks * _TICK_S > self._patience:
                reason = f"no engine took the request within the --engine-timeout of {self._patience:g} s"
                self.fail(entry.generation, EngineDownError(reason))
            elif entry.call is None:
                self._send(entry)

    def _handle(self, message: ToCaller) -> None:
        match message:
            case Round():
                self._handle_round(message)
            case Queued():
                self._handle_queued(message)
            case Refused():
                self._handle_refused(message)
            case Running():
                self._mark_running(message.started, True)
                self._mark_running(message.stopped, False)

    def _mark_running(self, request_ids: list[str], running: bool) -> None:
        for request_id in request_ids:
            if (entry := self._open.get(request_id)) is not None:
                entry.attempts.running = running

    def _handle_round(self, message: Round) -> None:
        now = time.monotonic()
        for output in message.outputs:
            if (entry := self._open.get(output.id)) is None:
                continue
            if output.offset != len(entry.generation.received):
                self._retry(entry, Loss("some of its tokens did not arrive", suspect=True))
                continue
            pin = entry.generation.pin
            if pin.weights_id is None:
                pin.weights_id = entry.weights_id
            elif pin.weights_id != entry.weights_id:  # another choice began first, on an engine with other weights
                self._withdraw(entry)
                continue
            self._last_round = now
            self.traffic.add_round(entry.generation, output, now)
            is_urgent = not output.offset or output.finish_reason is not None
            entry.generation.receive(output, notify=is_urgent)
            if not is_urgent:
                self._pacer.add(entry.generation.changed)
            elif output.finish_reason is not None:
                del self._open[output.id]
        self._pacer.wake()

    def _handle_queued(self, message: Queued) -> None:
        if (entry := self._open.get(message.request_id)) is None:
            self._orchestrators.send(message.abort_at, Abort(message.request_id))
            return
        entry.abort_at = message.abort_at
        entry.weights_id = message.weights_id
        entry.generation.queued = True

    def _handle_refused(self, message: Refused) -> None:
        if (entry := self._open.get(message.request_id)) is None:
            return
        if message.queue_full and entry.generation.received:
            self._retry(entry, Loss(message.reason))  # a reply that has begun waits for room
            return
        del self._open[message.request_id]
        if message.queue_full:
            entry.generation.fail(QueueFullError(message.reason))
        elif message.context_length is not None:
            entry.generation.fail(ContextLengthError(len(entry.generation.request.prompt), message.context_length))
        else:
            entry.generation.fail(RequestError(message.reason, message.param))
