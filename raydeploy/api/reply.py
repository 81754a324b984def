"""The HTTP response that runs a generation."""

import asyncio

from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from raydeploy.api.client import EngineClient
from raydeploy.api.errors import describe, error_response, json_response
from raydeploy.api.formats import DONE, Format, event

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class Reply(Response):
    """Holds the request open for exactly as long as it is being sent, so that a client who leaves aborts it."""

    def __init__(self, client: EngineClient, form: Format, streamed: bool) -> None:
        super().__init__()
        self._client, self._form, self._streamed = client, form, streamed

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        generation = self._form.generation
        self._client.submit(generation)
        watcher = asyncio.create_task(self._watch_client(receive))
        try:
            # The status line waits for the first round, so that a refusal has its own status code even in a stream.
            text = await generation.read()
            while not self._streamed and generation.stream.finish_reason is None:
                await generation.read()
        except Exception as error:
            await error_response(error)(scope, receive, send)
        else:
            if self._streamed:
                await self._stream(text, send)
            else:
                await json_response(self._form.whole())(scope, receive, send)
        finally:
            watcher.cancel()
            self._client.release(generation)

    async def _watch_client(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._form.generation.fail(ClientDisconnect())

    async def _stream(self, text: str, send: Send) -> None:
        form, generation = self._form, self._form.generation
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        events = form.opening()
        try:
            while generation.stream.finish_reason is None:
                if text:
                    events += form.piece(text)
                if events:
                    await send({"type": "http.response.body", "body": events, "more_body": True})
                    events = b""
                text = await generation.read()
            events += form.closing(text)
        except Exception as error:
            events += event(describe(error)[1])
        await send({"type": "http.response.body", "body": events + DONE})
