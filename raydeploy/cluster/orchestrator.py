"""The scheduling loop of one engine: requests and results in, plans and tokens out."""

import logging
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from engine.errors import ContextLengthError, QueueFullError, RequestError
from engine.protocol import Output, StepResult
from engine.scheduler import Scheduler
from raydeploy.cluster.messages import (
    Abort,
    DraftNews,
    Ended,
    Heartbeat,
    Probe,
    Queued,
    Refused,
    Round,
    Running,
    SetPause,
    Stats,
    Stepped,
    Submit,
    SwapDraft,
    ToOrchestrator,
    Trial,
)
from raydeploy.cluster.sockets import Address, Inbox, Node, Outbox, Outboxes, encode
from raydeploy.cluster.suspects import RunningRequests
from raydeploy.cluster.watchdog import TICK_S

logger = logging.getLogger("engine")

_SILENCE_S = 10


@dataclass(slots=True, eq=False)
class _Caller:
    address: Address
    silent_ticks: int = 0
    outputs: list[Output] = field(default_factory=list)  # of the round being delivered


class Orchestrator:
    def __init__(
        self,
        scheduler: Scheduler,
        node: Node,
        inbox: Inbox[ToOrchestrator],
        shards: Sequence[Address],
        supervisor: Address,
        weights_id: str = "",
    ) -> None:
        self._weights_id = weights_id
        self._scheduler = scheduler
        self._inbox = inbox
        links = [Outbox(node, address) for address in shards]
        size = scheduler.config.group_size
        self._groups = [links[first : first + size] for first in range(0, len(links), size)]
        self._results: list[deque[StepResult]] = [deque() for _ in self._groups]
        self._supervisor = Outbox(node, supervisor)
        self._callers = Outboxes(node)
        self._known: dict[Address, _Caller] = {}
        self._routes: dict[str, _Caller] = {}
        """Each open request's caller."""
        self._on_trial: str | None = None
        self._running = RunningRequests()

    def run(self) -> None:
        while True:
            message = self._inbox.receive()
            self.handle(message)
            # Requests that arrive together are planned together, but the device is never kept waiting for them.
            if type(message) is Stepped or not self._inbox.ready():
                self.advance()

    def handle(self, message: ToOrchestrator) -> None:
        match message:
            case Stepped():
                self._results[message.group].append(message.result)
                if all(self._results):
                    self._scheduler.commit([results.popleft() for results in self._results])
            case Submit():
                self._submit(message)
            case Abort():
                self._abort([message.request_id])
            case Heartbeat():
                self._hear(message.caller)
            case DraftNews():
                self._scheduler.swaps.hear(message.status)
            case SwapDraft():
                self._scheduler.swaps.due.append(message.name)
            case SetPause():
                self._scheduler.paused = message.mode is not None
                if message.mode == "retract":
                    self._scheduler.preempt_all()
            case Probe():
                if message.flush:
                    self._scheduler.flush_cache()
                self._supervisor.send(Stats(self._scheduler.stats(), self._scheduler.meter))
                if message.tick:
                    self._drop_silent_callers()

    def advance(self) -> None:
        """Send every plan that can be made, and only then the outputs, because the device is waiting for plans."""
        while plans := self._scheduler.plan():
            self._announce_trial()
            self._announce_running()
            for shards, encoded in zip(self._groups, map(encode, plans), strict=True):
                for shard in shards:
                    shard.send_encoded(encoded)
        self._announce_trial()
        if outputs := self._scheduler.take_outputs():
            self._deliver(outputs)

    def _submit(self, message: Submit) -> None:
        request = message.request
        caller = message.reply_to
        try:
            self._scheduler.add(request)
        except (RequestError, QueueFullError) as error:
            full = isinstance(error, QueueFullError)
            param = error.param if isinstance(error, RequestError) else None
            context_length = error.context_length if isinstance(error, ContextLengthError) else None
            self._callers.send(caller, Refused(request.id, str(error), param, full, context_length))
            self._supervisor.send(Ended([request.id]))
        else:
            self._routes[request.id] = self._hear(caller)
            self._callers.send(caller, Queued(request.id, self._inbox.address, self._weights_id))

    def _abort(self, request_ids: list[str]) -> None:
        if open_ids := [each for each in request_ids if self._routes.pop(each, None)]:
            for request_id in open_ids:
                self._scheduler.abort(request_id)
            self._supervisor.send(Ended(open_ids))

    def _hear(self, address: Address) -> _Caller:
        caller = self._known.setdefault(address, _Caller(address))
        caller.silent_ticks = 0
        return caller

    def _drop_silent_callers(self) -> None:
        """Abort the requests of API replicas that seem dead. One that was only paused sends them again."""
        for caller in self._known.values():
            caller.silent_ticks += 1
        for silent in [caller for caller in self._known.values() if caller.silent_ticks * TICK_S > _SILENCE_S]:
            del self._known[silent.address]
            if orphans := [request_id for request_id, caller in self._routes.items() if caller is silent]:
                logger.warning("aborting %d requests of an API replica silent for %d s", len(orphans), _SILENCE_S)
                self._abort(orphans)

    def _announce_trial(self) -> None:
        if self._on_trial != self._scheduler.on_trial:
            self._on_trial = self._scheduler.on_trial
            self._supervisor.send(Trial(self._on_trial))

    def _announce_running(self) -> None:
        """Must precede the plan, which may be the one that brings the engine down."""
        started, stopped = self._running.update(self._scheduler.in_shards())
        changes: dict[_Caller, Running] = {}
        for request_id in started | stopped:
            if (caller := self._routes.get(request_id)) is not None:
                change = changes.setdefault(caller, Running([], []))
                (change.started if request_id in started else change.stopped).append(request_id)
        for caller, change in changes.items():
            self._callers.send(caller.address, change)

    def _deliver(self, outputs: list[Output]) -> None:
        ended = []
        for output in outputs:
            if (caller := self._routes.get(output.id)) is None:
                continue  # aborted: nobody is listening
            caller.outputs.append(output)
            if output.finish_reason is not None:
                del self._routes[output.id]
                ended.append(output.id)
        for caller in self._known.values():
            if caller.outputs:
                self._callers.send(caller.address, Round(caller.outputs))
                caller.outputs.clear()
        if ended:
            self._supervisor.send(Ended(ended))
