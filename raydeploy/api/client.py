"""An API replica's link to the engines: requests leave by Serve's handle, and tokens come back over ZeroMQ."""

import asyncio
import logging
import math
import time
from dataclasses import dataclass
from typing import Any

from ray.serve.handle import DeploymentHandle

from engine.errors import QueueFullError, RequestError
from engine.protocol import ShardReport
from raydeploy.api.generation import LOST_TOKENS, Generation
from raydeploy.cluster.messages import Abort, EngineStatus, Queued, Round, Submit, ToCaller
from raydeploy.cluster.sockets import Address, Inbox, Node, Outboxes, encode
from raydeploy.cluster.supervisor import EngineDownError

logger = logging.getLogger("ray.serve")

ENGINE_WAIT_S = 30
"""How long a request waits for an engine to take it, as while one is being replaced."""
STATUS_WAIT_S = 5
_FRESH_ROUND_S = 0.5


@dataclass(slots=True)
class _Open:
    generation: Generation
    call: Any
    deadline: asyncio.TimerHandle
    abort_at: Address | None = None
    """Known once an orchestrator has the request."""


class EngineClient:
    def __init__(self, engines: DeploymentHandle, node: Node) -> None:
        self._engines = engines
        self._generate = engines.options(method_name="generate")
        self._open: dict[str, _Open] = {}
        self._watchers: set[asyncio.Task[None]] = set()
        self._orchestrators = Outboxes(node)
        self._last_round = -math.inf
        self._report: ShardReport | None = None
        self._inbox: Inbox[ToCaller] = Inbox(node, ToCaller)
        self._inbox.listen(self._handle)

    def submit(self, generation: Generation) -> None:
        """Must be followed by `release`, however the request ends."""
        request = generation.request
        call = self._generate.remote(request.id, encode(Submit(request, generation.attempt, self._inbox.address)))
        deadline = _fail_later(generation, f"no engine took the request within {ENGINE_WAIT_S} seconds")
        self._open[request.id] = _Open(generation, call, deadline)
        self._watchers.add(watcher := asyncio.create_task(self._watch(request.id, call)))
        watcher.add_done_callback(self._watchers.discard)

    def release(self, generation: Generation) -> None:
        """Forget the request, and abort it if an engine still has it. It does no harm to repeat this."""
        if (entry := self._open.pop(generation.request.id, None)) is None:
            return
        entry.deadline.cancel()
        if generation.left_engine:
            return
        if entry.abort_at is None:
            # Serve can lose a cancellation that meets the call on its way, so `_handle` has the last word.
            entry.call.cancel()
        else:
            self._orchestrators.send(entry.abort_at, Abort(generation.request.id))

    def abort(self, name: str | None) -> int:
        """End the generations of the reply with this id, or of every reply. Returns how many there were."""
        chosen = [entry.generation for entry in self._open.values() if name in (None, entry.generation.name)]
        for generation in chosen:
            generation.abort()
            self.release(generation)
        return len(chosen)

    async def report(self) -> ShardReport | None:
        """Of the engine with the longest context, as first seen. `None` if no engine has answered yet."""
        if self._report is None:
            reports = [status.report for status in await self.statuses()]
            self._report = max(reports, key=lambda report: report.context_length, default=None)
        return self._report

    async def healthy(self) -> bool:
        """Flowing tokens settle it: in a flood of requests, Serve's calls to a working engine can take seconds."""
        return self._tokens_flow() or bool(await self.statuses()) or self._tokens_flow()

    async def statuses(self) -> list[EngineStatus]:
        """Of the engines that work."""
        try:
            async with asyncio.timeout(STATUS_WAIT_S):
                answers = await self._engines.broadcast("status").results_async(return_exceptions=True)
        except Exception as error:  # Serve has several ways to say that a deployment has no replica
            logger.warning("no engine gave its status: %r", error)
            return []
        return sorted((each for each in answers if isinstance(each, EngineStatus)), key=lambda each: each.replica)

    def close(self) -> None:
        self._inbox.close()

    def _tokens_flow(self) -> bool:
        return time.monotonic() - self._last_round < _FRESH_ROUND_S

    async def _watch(self, request_id: str, call: Any) -> None:
        try:
            failure = await call
        except Exception as error:
            failure = f"its replica was lost: {type(error).__name__}"
        if failure is not None:
            self._last_round = -math.inf
        if (entry := self._open.get(request_id)) is None or entry.generation.left_engine:
            return
        if failure is None:
            # The last tokens take another path than the call's return, and should be just behind it.
            entry.deadline.cancel()
            entry.deadline = _fail_later(entry.generation, LOST_TOKENS)
        else:
            entry.generation.fail(EngineDownError(f"the engine stopped ({failure}); send the request again"))

    def _handle(self, message: ToCaller) -> None:
        if isinstance(message, Round):
            now = time.monotonic()
            for attempt, output in message.outputs:
                if (entry := self._open.get(output.id)) is not None and entry.generation.attempt == attempt:
                    entry.generation.receive(output)
                    # An orchestrator outlives its replica by a moment, and what it sends then proves nothing.
                    if entry.generation.error is None:
                        self._last_round = now
        elif (entry := self._open.get(message.request_id)) is None or entry.generation.attempt != message.attempt:
            if isinstance(message, Queued):
                self._orchestrators.send(message.abort_at, Abort(message.request_id))
        elif isinstance(message, Queued):
            entry.deadline.cancel()
            entry.abort_at = message.abort_at
            entry.generation.queued = True
        else:
            entry.generation.left_engine = True
            reason = message.reason
            entry.generation.fail(QueueFullError(reason) if message.queue_full else RequestError(reason, message.param))


def _fail_later(generation: Generation, reason: str) -> asyncio.TimerHandle:
    return asyncio.get_running_loop().call_later(ENGINE_WAIT_S, generation.fail, EngineDownError(reason))
