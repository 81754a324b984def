"""An API replica's link to the engines: requests leave by Serve's handle, and tokens come back over ZeroMQ."""

import asyncio
import logging
import math
import time
import uuid
from dataclasses import dataclass
from typing import Any

from ray.serve.handle import DeploymentHandle

from engine.errors import QueueFullError, RequestError
from engine.protocol import Output, Request, SamplingParams
from engine.text import TextStream, Tokenizer
from raydeploy.cluster.messages import Abort, EngineStatus, Queued, Round, Submit, ToCaller
from raydeploy.cluster.sockets import Address, Inbox, Node, Outboxes, encode
from raydeploy.cluster.supervisor import EngineDownError

logger = logging.getLogger("ray.serve")

ENGINE_WAIT_S = 30
"""How long a request waits for an engine to take it, as while one is being replaced."""
STATUS_WAIT_S = 5
_FRESH_ROUND_S = 0.5
_LOST_TOKENS = "tokens were lost between the engine and the API; send the request again"


class Generation:
    """One request, from its submission to its last text."""

    stream: TextStream
    last: Output
    """The latest round read, for its counters. Like `stream`, it exists once `read` has returned."""

    def __init__(self, tokenizer: Tokenizer, prompt: list[int], params: SamplingParams) -> None:
        self.request = Request(uuid.uuid4().hex, prompt, params)
        self.attempt = 0
        self.left_engine = False
        self._tokenizer = tokenizer
        self._received = 0
        self._unread: list[Output] = []
        self.error: Exception | None = None
        self._changed = asyncio.Event()

    async def read(self) -> str:
        """Wait for a round, then return the text of all rounds not yet read. It may be empty."""
        while not self._unread:
            if self.error is not None:
                raise self.error
            self._changed.clear()
            await self._changed.wait()
        outputs, self._unread = self._unread, []
        if outputs[0].offset == 0:
            # Only now is the prompt known to hold valid ids.
            self.stream = TextStream(self._tokenizer, self.request.prompt, self.request.params.stop)
        text = ""
        for self.last in outputs:
            text += self.stream.push(self.last.tokens, self.last.finish_reason)
            if self.stream.finish_reason is not None:
                break
        return text

    def receive(self, output: Output) -> None:
        if self.error is not None:
            return
        if output.offset != self._received:
            self.fail(EngineDownError(_LOST_TOKENS))
            return
        self._received += len(output.tokens)
        self.left_engine = output.finish_reason is not None
        self._unread.append(output)
        self._changed.set()

    def fail(self, error: Exception) -> None:
        """`read` raises this after the rounds that came before it."""
        self.error = self.error or error
        self._changed.set()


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
        """Forget the request, and abort it if an engine still has it."""
        entry = self._open.pop(generation.request.id)
        entry.deadline.cancel()
        if generation.left_engine:
            return
        if entry.abort_at is None:
            # Serve can lose a cancellation that meets the call on its way, so `_handle` has the last word.
            entry.call.cancel()
        else:
            self._orchestrators.send(entry.abort_at, Abort(generation.request.id))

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
            entry.deadline = _fail_later(entry.generation, _LOST_TOKENS)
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
        else:
            entry.generation.left_engine = True
            reason = message.reason
            entry.generation.fail(QueueFullError(reason) if message.queue_full else RequestError(reason, message.param))


def _fail_later(generation: Generation, reason: str) -> asyncio.TimerHandle:
    return asyncio.get_running_loop().call_later(ENGINE_WAIT_S, generation.fail, EngineDownError(reason))
