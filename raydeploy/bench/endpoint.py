"""A streaming client for OpenAI-compatible servers. To stay cheap, it decodes only the fields that it measures."""

import contextlib
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import aiohttp
import msgspec
from msgspec import Struct

from engine.checkpoints.hub import read_json
from engine.errors import OutriderError
from raydeploy.bench.settings import LoadConfig
from raydeploy.settings import bearer_header


class _Delta(Struct):
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None


class _Choice(Struct):
    delta: _Delta | None = None
    text: str | None = None

    def has_text(self) -> bool:
        delta = self.delta
        return bool(self.text or (delta and (delta.content or delta.reasoning_content or delta.reasoning)))


class _Details(Struct):
    accepted_prediction_tokens: int | None = None


class _Usage(Struct):
    completion_tokens: int
    completion_tokens_details: _Details | None = None


class _Event(Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None


class _Model(Struct):
    id: str


class _Models(Struct):
    data: list[_Model]


_decode_event = msgspec.json.Decoder(_Event).decode


@dataclass(slots=True)
class Timing:
    """One streamed request. Times are from `time.perf_counter`."""

    sent: float
    events: list[float] = field(default_factory=list)
    """When each event with text arrived."""
    ended: float = 0.0
    tokens: int = 0
    accepted: int | None = None
    """How many of the tokens were accepted draft tokens, if the server reports it."""


class Endpoint:
    def __init__(self, session: aiohttp.ClientSession, bench: LoadConfig) -> None:
        self.model = bench.model
        self._session = session
        self._bench = bench
        self._schema = None if bench.schema is None else read_json(Path(bench.schema))
        self._headers = bearer_header()
        self._base = bench.url.rstrip("/").removesuffix("/v1") + "/v1"

    @classmethod
    async def find(cls, session: aiohttp.ClientSession, bench: LoadConfig) -> "Endpoint":
        """Without --model, asks the server which models it has and takes the first."""
        endpoint = cls(session, bench)
        if endpoint.model is None:
            async with endpoint._call("GET", "models") as response:
                models = msgspec.json.decode(await response.read(), type=_Models).data
            if not models:
                raise OutriderError(f"{bench.url} lists no model; name one with --model")
            endpoint.model = models[0].id
        return endpoint

    async def time_request(self, prompt: str | list[int], max_tokens: int) -> Timing:
        bench = self._bench
        body: dict[str, Any] = {
            "model": self.model,
            "max_tokens": max_tokens,
            "temperature": bench.temperature,
            "top_p": bench.top_p,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        if bench.completions:
            route = "completions"
            body["prompt"] = prompt
        else:
            route = "chat/completions"
            body["messages"] = [{"role": "user", "content": prompt}]
        if bench.ignore_eos:
            body["ignore_eos"] = True
        if self._schema is not None:
            body["response_format"] = {"type": "json_schema", "json_schema": {"name": "reply", "schema": self._schema}}
        timing = Timing(sent=time.perf_counter())
        usage = None
        partial_line = b""
        async with self._call("POST", route, body) as response:
            async for data in response.content.iter_any():
                now = time.perf_counter()
                *lines, partial_line = (partial_line + data).split(b"\n")
                for line in lines:
                    if not line.startswith(b"data:") or line[5:12].lstrip().startswith(b"[DONE]"):
                        continue
                    event = _decode_event(line[5:])
                    if event.error is not None:
                        raise OutriderError(f"{bench.url} failed a stream: {event.error!s:.500}")
                    if event.choices and event.choices[0].has_text():
                        timing.events.append(now)
                    usage = event.usage or usage
        if usage is None:
            raise OutriderError(f"{bench.url} ended a stream without usage, so its tokens cannot be counted")
        timing.ended = time.perf_counter()
        timing.tokens = usage.completion_tokens
        if usage.completion_tokens_details is not None:
            timing.accepted = usage.completion_tokens_details.accepted_prediction_tokens
        return timing

    @contextlib.asynccontextmanager
    async def _call(self, method: str, route: str, body: Any = None) -> AsyncIterator[aiohttp.ClientResponse]:
        url = f"{self._base}/{route}"
        try:
            async with self._session.request(method, url, json=body, headers=self._headers) as response:
                if response.status != 200:
                    raise OutriderError(
                        f"{url} answered {response.status}: {await response.text(errors='replace'):.500}"
                    )
                yield response
        except (aiohttp.ClientError, TimeoutError) as error:
            raise OutriderError(f"no answer from {url}: {error or 'timed out'}") from None
        except msgspec.DecodeError as error:
            raise OutriderError(f"{url} does not answer as an OpenAI endpoint does: {error}") from None
