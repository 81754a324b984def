"""The HTTP response that runs a request's choices."""

import asyncio

from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from raydeploy.api.client.engines import EngineClient
from raydeploy.api.client.generation import Generation
from raydeploy.api.dialects.formats import DONE, Format, event
from raydeploy.api.http.errors import describe, error_response, json_response
from raydeploy.api.metrics.traffic import ARRIVED

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
_KEEP_ALIVE = b": waiting for an engine\n\n"


class Reply(Response):
    """Holds the choices open for exactly as long as they are being sent, so that a client who leaves aborts them."""

    def __init__(self, client: EngineClient, form: Format) -> None:
        super().__init__()
        self._client, self._form = client, form
        self._live = list(form.choices)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        watcher, traffic = asyncio.create_task(self._watch_client(receive)), self._client.traffic
        for choice in self._live:
            choice.heard = scope[ARRIVED]
        traffic.open += 1
        try:
            await self._submit()
            # The status line waits for the first round, so that a refusal has its own status code even in a stream.
            await self._first_round()
            whole = None if self._form.streamed else await self._whole()
        except Exception as error:
            await error_response(error)(scope, receive, send)
        else:
            await (self._stream(send) if whole is None else whole(scope, receive, send))
        finally:
            watcher.cancel()
            for choice in self._live:
                self._client.release(choice)
            traffic.open -= 1
            traffic.add_reply(self._form.choices, scope[ARRIVED])

    async def _watch_client(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        for choice in self._live:
            choice.fail(ClientDisconnect())

    async def _submit(self) -> None:
        first = self._live[0]
        for choice in self._live:
            if choice.index:
                await asyncio.sleep(0)  # a call through Serve takes as long as several chunks of other streams
            if first.aborted:
                choice.abort()
            else:
                self._client.submit(choice)

    async def _first_round(self) -> None:
        changed, choices = self._form.changed, self._live
        while True:
            for choice in choices:
                if choice.error is not None and not choice.unread:
                    raise choice.error
            if any(each.unread for each in choices) and all(each.queued or each.unread for each in choices):
                return
            changed.clear()
            await changed.wait()

    async def _whole(self) -> Response:
        form = self._form
        while self._live:
            await form.changed.wait()
            form.changed.clear()
            for choice in tuple(self._live):
                choice.read()
                if choice.finished or choice.error is not None:
                    self._end(choice)
        if form.choices[0].request.params.logprobs is None:
            return json_response(form.whole())
        return await asyncio.to_thread(lambda: json_response(form.whole()))

    async def _stream(self, send: Send) -> None:
        form, live, changed = self._form, self._live, self._form.changed
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        events = form.opening()
        try:
            while True:
                changed.clear()
                for choice in tuple(live):
                    while choice.unread and not choice.finished:
                        scores_prompt = choice.unread[0].prompt_logprobs
                        text, drafted = choice.read_run() if form.marks_drafts else (choice.read(), False)
                        if scores_prompt:
                            events += await asyncio.to_thread(form.events, choice, text, drafted)
                        else:
                            events += form.events(choice, text, drafted)
                    if choice.finished or choice.error is not None:
                        self._end(choice)
                if not live:
                    break
                if not events and not all(choice.queued for choice in live):
                    events = _KEEP_ALIVE
                if events:
                    await send({"type": "http.response.body", "body": events, "more_body": True})
                    events = b""
                await changed.wait()
            events += form.closing()
        except Exception as error:
            events += event(describe(error)[1])
        await send({"type": "http.response.body", "body": events + DONE})

    def _end(self, choice: Generation) -> None:
        """At once, since after a stop string the engine is still at work on it."""
        if not choice.finished and choice.error is not None:
            raise choice.error
        self._live.remove(choice)
        self._client.release(choice)
