"""The scheduling loop of one engine: requests and results in, plans and tokens out."""

from collections import deque
from collections.abc import Sequence

from engine.errors import QueueFullError, RequestError
from engine.protocol import Output, StepResult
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
from raydeploy.cluster.sockets import Address, Inbox, Node, Outbox, Outboxes, encode


class Orchestrator:
    def __init__(
        self,
        scheduler: Scheduler,
        node: Node,
        inbox: Inbox[ToOrchestrator],
        shards: Sequence[Address],
        supervisor: Address,
    ) -> None:
        self._scheduler = scheduler
        self._inbox = inbox
        links, size = [Outbox(node, address) for address in shards], scheduler.config.group_size
        self._groups = [links[first : first + size] for first in range(0, len(links), size)]
        self._results: list[deque[StepResult]] = [deque() for _ in self._groups]
        self._supervisor = Outbox(node, supervisor)
        self._callers = Outboxes(node)
        self._routes: dict[str, tuple[Address, int]] = {}
        """Each open request's caller and attempt."""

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
            case Abort() if self._routes.pop(message.request_id, None):
                self._scheduler.abort(message.request_id)
                self._supervisor.send(Ended([message.request_id]))
            case Probe():
                self._supervisor.send(Stats(self._scheduler.stats()))

    def advance(self) -> None:
        """Plans go first: the device is waiting for those."""
        while plans := self._scheduler.plan():
            for shards, encoded in zip(self._groups, map(encode, plans), strict=True):
                for shard in shards:
                    shard.send_encoded(encoded)
        if outputs := self._scheduler.take_outputs():
            self._deliver(outputs)

    def _submit(self, message: Submit) -> None:
        request, attempt, caller = message.request, message.attempt, message.reply_to
        try:
            self._scheduler.add(request)
        except (RequestError, QueueFullError) as error:
            full = isinstance(error, QueueFullError)
            self._callers.send(caller, Refused(request.id, attempt, str(error), getattr(error, "param", None), full))
            self._supervisor.send(Ended([request.id]))
        else:
            self._routes[request.id] = caller, attempt
            self._callers.send(caller, Queued(request.id, attempt, self._inbox.address))

    def _deliver(self, outputs: list[Output]) -> None:
        rounds: dict[Address, list[tuple[int, Output]]] = {}
        ended = []
        for output in outputs:
            if (route := self._routes.get(output.id)) is None:
                continue  # aborted: nobody is listening
            caller, attempt = route
            rounds.setdefault(caller, []).append((attempt, output))
            if output.finish_reason is not None:
                del self._routes[output.id]
                ended.append(output.id)
        for caller, each in rounds.items():
            self._callers.send(caller, Round(each))
        if ended:
            self._supervisor.send(Ended(ended))
