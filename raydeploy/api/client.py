"""An API replica's link to the engines: requests leave by Serve's handle, and tokens come back over ZeroMQ."""

import asyncio
import logging
import uuid
from typing import Any

from ray.serve.handle import DeploymentHandle

from engine.errors import QueueFullError, RequestError
from engine.protocol import Output, Request, SamplingParams
from engine.text import TextStream, Tokenizer
from raydeploy.cluster.messages import EngineStatus, Queued, Round, Submit, ToCaller
from raydeploy.cluster.sockets import Inbox, Node, encode
from raydeploy.cluster.supervisor import EngineDownError

logger = logging.getLogger("ray.serve")

ENGINE_WAIT_S = 30
"""How long a request waits for an engine to take it, as while one is being replaced."""
STATUS_WAIT_S = 5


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
        self._error: Exception | None = None
        self._changed = asyncio.Event()

    async def read(self) -> str:
        """Wait for a round, then return the text of all rounds not yet read. It may be empty."""
        while not self._unread:
            if self._error is not None:
                raise self._error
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
        if self._error is not None:
            return
        if output.offset != self._received:
            self.fail(EngineDownError("tokens were lost between the engine and the API; send the request again"))
            return
        self._received += len(output.tokens)
        self.left_engine = output.finish_reason is not None
        self._unread.append(output)
        self._changed.set()

    def fail(self, error: Exception) -> None:
        """`read` raises this after the rounds that came before it."""
        self._error = self._error or error
        self._changed.set()


class EngineClient:
    def __init__(self, engines: DeploymentHandle, node: Node) -> None:
        self._engines = engines
        self._generate = engines.options(method_name="generate")
        self._open: dict[str, tuple[Generation, Any, asyncio.TimerHandle]] = {}
        self._watchers: set[asyncio.Task[None]] = set()
        self._inbox: Inbox[ToCaller] = Inbox(node, ToCaller)
        self._inbox.listen(self._handle)

    def submit(self, generation: Generation) -> None:
        """Must be followed by `release`, however the request ends."""
        request = generation.request
        call = self._generate.remote(request.id, encode(Submit(request, generation.attempt, self._inbox.address)))
        late = EngineDownError(f"no engine took the request within {ENGINE_WAIT_S} seconds")
        deadline = asyncio.get_running_loop().call_later(ENGINE_WAIT_S, generation.fail, late)
        self._open[request.id] = generation, call, deadline
        self._watchers.add(watcher := asyncio.create_task(self._watch(generation, call)))
        watcher.add_done_callback(self._watchers.discard)

    def release(self, generation: Generation) -> None:
        """Forget the request, and abort it if an engine still has it."""
        _, call, deadline = self._open.pop(generation.request.id)
        deadline.cancel()
        if not generation.left_engine:
            call.cancel()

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

    async def _watch(self, generation: Generation, call: Any) -> None:
        try:
            failure = await call
        except Exception as error:
            if generation.request.id not in self._open:
                return
            logger.warning("request %s lost its engine: %s", generation.request.id, type(error).__name__)
            failure = "its replica died or cannot be reached"
        if failure is not None:
            generation.fail(EngineDownError(f"the engine stopped ({failure}); send the request again"))

    def _handle(self, message: ToCaller) -> None:
        if isinstance(message, Round):
            for attempt, output in message.outputs:
                if (entry := self._open.get(output.id)) is not None and entry[0].attempt == attempt:
                    entry[0].receive(output)
        elif (entry := self._open.get(message.request_id)) is not None and entry[0].attempt == message.attempt:
            generation, _, deadline = entry
            deadline.cancel()
            if not isinstance(message, Queued):
                generation.left_engine = True
                reason = message.reason
                generation.fail(QueueFullError(reason) if message.queue_full else RequestError(reason, message.param))
