"""The scheduling loop of one engine: requests and results in, plans and tokens out."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from engine.errors import QueueFullError, RequestError
from engine.protocol import Output
from engine.scheduler import Scheduler
from raydeploy.cluster.messages import (
    Abort,
    Ended,
    Probe,
    Queued,
    Refused,
    Round,
    Stats,
    Stepped,
    Submit,
    ToOrchestrator,
)
from raydeploy.cluster.sockets import Address, Inbox, Node, Outbox, encode

_IDLE_CALLER_S = 60


@dataclass(eq=False, slots=True)
class _Caller:
    """An API replica."""

    outbox: Outbox
    requests: int = 0
    last_sent: float = 0.0


class Orchestrator:
    def __init__(self, scheduler: Scheduler, node: Node, shards: Sequence[Address], supervisor: Address) -> None:
        self._scheduler = scheduler
        self._node = node
        self._shards = [Outbox(node, address) for address in shards]
        self._supervisor = Outbox(node, supervisor)
        self._callers: dict[Address, _Caller] = {}
        self._routes: dict[str, tuple[_Caller, int]] = {}
        """Each open request's caller and attempt."""

    def run(self, inbox: Inbox[ToOrchestrator]) -> None:
        while True:
            message = inbox.receive()
            self.handle(message)
            # Requests that arrive together are planned together, but the device is never kept waiting for them.
            if type(message) is Stepped or not inbox.ready():
                self.advance()

    def handle(self, message: ToOrchestrator) -> None:
        match message:
            case Stepped():
                self._scheduler.commit(message.result)
            case Submit():
                self._submit(message)
            case Abort():
                self._scheduler.abort(message.request_id)
                self._forget(message.request_id)
            case Probe():
                self._supervisor.send(Stats(self._scheduler.stats()))

    def advance(self) -> None:
        """Plans go first: the device is waiting for those."""
        while (plan := self._scheduler.plan()) is not None:
            encoded = encode(plan)
            for shard in self._shards:
                shard.send_encoded(encoded)
        if outputs := self._scheduler.take_outputs():
            self._deliver(outputs)

    def _submit(self, message: Submit) -> None:
        request, attempt = message.request, message.attempt
        caller = self._caller_at(message.reply_to)
        caller.last_sent = time.monotonic()
        try:
            self._scheduler.add(request)
        except (RequestError, QueueFullError) as error:
            full = isinstance(error, QueueFullError)
            caller.outbox.send(Refused(request.id, attempt, str(error), getattr(error, "param", None), full))
            self._supervisor.send(Ended([request.id]))
        else:
            caller.requests += 1
            self._routes[request.id] = caller, attempt
            caller.outbox.send(Queued(request.id, attempt))

    def _deliver(self, outputs: list[Output]) -> None:
        rounds: dict[_Caller, list[tuple[int, Output]]] = {}
        ended = []
        for output in outputs:
            if (route := self._routes.get(output.id)) is None:
                continue  # aborted: nobody is listening
            caller, attempt = route
            rounds.setdefault(caller, []).append((attempt, output))
            if output.finish_reason is not None:
                self._forget(output.id)
                ended.append(output.id)
        for caller, each in rounds.items():
            caller.outbox.send(Round(each))
        if ended:
            self._supervisor.send(Ended(ended))

    def _forget(self, request_id: str) -> None:
        if (route := self._routes.pop(request_id, None)) is not None:
            route[0].requests -= 1
            route[0].last_sent = time.monotonic()

    def _caller_at(self, address: Address) -> _Caller:
        if address not in self._callers:
            # API replicas come and go without notice, so each newcomer clears out the long silent.
            for old, caller in list(self._callers.items()):
                if not caller.requests and time.monotonic() - caller.last_sent > _IDLE_CALLER_S:
                    self._callers.pop(old).outbox.close()
            self._callers[address] = _Caller(Outbox(self._node, address))
        return self._callers[address]
