"""The HTTP response that runs a request's choices, in any dialect."""

import asyncio

from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from engine.text.grammar import Grammars
from raydeploy.api.client.engines import EngineClient
from raydeploy.api.client.generation import Generation
from raydeploy.api.dialects.base import Format
from raydeploy.api.http.errors import describe, error_response, json_response
from raydeploy.api.metrics.traffic import ARRIVED

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
_MAX_UNCHECKED_TOKENS = 16384
"""A longer prompt is checked here, because receiving one that is far too long would hold up an engine's rounds."""


class Reply(Response):
    """Keeps the choices running for exactly as long as they are being sent, so a client that leaves aborts them."""

    def __init__(self, client: EngineClient, grammars: Grammars, form: Format) -> None:
        super().__init__()
        self._client = client
        self._grammars = grammars
        self._form = form
        self._live = list(form.choices)
        """The choices that have not finished."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._client.replying(self._form.choices):
            await self._run(scope, receive, send)

    async def _run(self, scope: Scope, receive: Receive, send: Send) -> None:
        traffic = self._client.traffic
        disconnect = asyncio.create_task(self._watch_client(receive))
        for choice in self._live:
            choice.heard = scope[ARRIVED]
        traffic.open += 1
        try:
            await self._check_prompts()
            if self._form.plan.needs_grammar:
                await self._compile_grammar(disconnect)
            await self._submit()
            # The status line waits for the first round, so that a refusal has its own status code even in a stream.
            await self._first_round()
            whole = None if self._form.streamed else await self._whole()
        except Exception as error:
            await self._refuse(error, scope, receive, send)
        else:
            if whole is None:
                await self._stream(send)
            else:
                await whole(scope, receive, send)
        finally:
            disconnect.cancel()
            traffic.open -= 1
            traffic.add_reply(self._form.choices, scope[ARRIVED])

    async def _watch_client(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        for choice in self._live:
            choice.fail(ClientDisconnect())

    async def _check_prompts(self) -> None:
        """Refuse here what an engine would, so that no choice starts if another is going to be refused."""
        choices = self._form.choices
        if len(choices) == 1 and len(choices[0].request.prompt) <= _MAX_UNCHECKED_TOKENS:
            return
        if report := await self._client.report():
            for choice in choices:
                if choice.request.choice == 0:
                    report.check(choice.request)

    async def _compile_grammar(self, disconnect: asyncio.Task[None]) -> None:
        """A client that leaves cancels the compilation."""
        plan = self._form.plan
        building = asyncio.create_task(
            self._grammars.build_async(plan.request.constraint, plan.tool_use, plan.thinking)
        )
        try:
            await asyncio.wait([building, disconnect], return_when=asyncio.FIRST_COMPLETED)
            if not building.done():
                raise ClientDisconnect
        finally:
            building.cancel()
        grammar = building.result()
        if len(plan.choices) == 1:
            plan.set_grammar(grammar)
        else:
            await asyncio.to_thread(plan.set_grammar, grammar)

    async def _submit(self) -> None:
        for choice in self._live:
            if choice.index:
                await asyncio.sleep(0)  # a call through Serve takes as long as several chunks of other streams
            self._client.submit(choice)

    async def _first_round(self) -> None:
        """Wait until engines have taken every choice, and one has given a round."""
        changed = self._form.changed
        choices = self._live
        while True:
            for choice in choices:
                if choice.error is not None and not choice.unread:
                    raise choice.error
            if any(each.unread for each in choices) and all(each.queued or each.unread for each in choices):
                return
            changed.clear()
            await changed.wait()

    async def _refuse(self, error: Exception, scope: Scope, receive: Receive, send: Send) -> None:
        """Report a failure that came before anything was sent."""
        form = self._form
        problem = describe(error)
        if form.streamed and form.fails_in_stream(problem):
            await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
            await send({"type": "http.response.body", "body": form.opening() + form.failure(problem)})
        else:
            await error_response(problem, scope)(scope, receive, send)

    async def _whole(self) -> Response:
        form = self._form
        while self._live:
            await form.changed.wait()
            form.changed.clear()
            for choice in tuple(self._live):
                choice.read()
                if choice.finished or choice.error is not None:
                    self._end(choice)
        params = form.plan.request.params
        if params.logprobs is None and params.prompt_logprobs is None:
            return json_response(form.whole())
        return await asyncio.to_thread(lambda: json_response(form.whole()))

    async def _stream(self, send: Send) -> None:
        form = self._form
        live = self._live
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        events = form.opening()
        try:
            while True:
                form.changed.clear()
                for choice in tuple(live):
                    while choice.unread and not choice.finished:
                        scores_prompt = choice.unread[0].prompt_logprobs
                        text, drafted = choice.read_run() if form.marks_drafts else (choice.read(), False)
                        if scores_prompt:  # writing a long prompt's scores would hold up other streams
                            events += await asyncio.to_thread(form.events, choice, text, drafted)
                        else:
                            events += form.events(choice, text, drafted)
                    if choice.finished or choice.error is not None:
                        self._end(choice)
                if not live:
                    break
                if not events and not all(choice.queued for choice in live):
                    events = form.keep_alive
                if events:
                    await send({"type": "http.response.body", "body": events, "more_body": True})
                    events = b""
                await form.changed.wait()
            events += form.closing()
        except Exception as error:
            events += form.failure(describe(error))
        await send({"type": "http.response.body", "body": events})

    def _end(self, choice: Generation) -> None:
        """Release a choice as soon as it ends: after a stop string, the engine is still working on it."""
        if not choice.finished and choice.error is not None:
            raise choice.error
        self._live.remove(choice)
        self._client.release(choice)
