"""Reads request bodies, under a deadline and within a memory budget that all of an API replica's uploads share.

When the budget is full, the upload that has held the most memory for the longest is dropped to make room. A new
request therefore pushes a stalled one out, and never the other way round.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

from starlette.exceptions import HTTPException
from starlette.requests import Request

from raydeploy.api.http import limits
from raydeploy.api.http.errors import BodyTooLargeError
from raydeploy.api.metrics.traffic import Traffic

_TICK_S = 1.0
"""Time is counted in ticks, so that a pause of this process is not taken for the clients' silence."""


@dataclass(frozen=True, kw_only=True)
class UploadLimits:
    budget_bytes: int = 256 << 20
    """For the bodies that are arriving or being parsed."""
    large_bytes: int = 1 << 20
    reserved_bytes: int = 64 << 20
    """Large bodies cannot take this part of the budget, since they hold theirs while they queue for the tokenizer."""
    silence_s: int = 30
    total_s: int = 300

    slow_s: int = 5
    """An upload is slow once it has taken this long, and stalled once it has been silent for this long."""
    max_slow: int = 256
    """Behind Serve's proxy, each upload takes one of the replica's request slots. This many are always spare."""
    max_stalled: int = 64
    max_stalled_bytes: int = 32 << 20
    """With more stalled uploads or bytes than these, all stalled uploads are dropped without waiting `silence_s`."""


@dataclass(slots=True, eq=False)
class _Upload:
    interrupt: asyncio.Timeout
    """Expiring it wakes the task that waits for the next piece."""
    pieces: list[bytes] = field(default_factory=list)
    size: int = 0
    age: int = 0  # ticks
    silence: int = 0  # ticks since the last piece
    refusal: HTTPException | None = None


class Uploads:
    """The request bodies that one API replica holds in memory."""

    def __init__(self, traffic: Traffic, upload_limits: UploadLimits | None = None) -> None:
        self._traffic = traffic
        self._limits = upload_limits or UploadLimits()
        self._arriving: dict[_Upload, None] = {}
        """An ordered set, oldest first."""
        self._ticker: asyncio.TimerHandle | None = None

    @contextlib.asynccontextmanager
    async def read(self, request: Request) -> AsyncIterator[bytes]:
        """Yield the whole body. Parse it inside the block: it counts against the budget until the block ends."""
        declared = request.headers.get("content-length", "")
        if declared.isdecimal():
            _check_size(int(declared[:20]))
        upload = _Upload(asyncio.timeout(None))
        try:
            yield await self._receive(request, upload)
        finally:
            self._free(upload)

    async def _receive(self, request: Request, upload: _Upload) -> bytes:
        try:
            async with upload.interrupt:
                self._begin(upload)
                async for piece in request.stream():
                    self._add(upload, piece)
        except TimeoutError:
            if upload.refusal is None:
                raise
        finally:
            self._end(upload)
        if upload.refusal is not None:
            raise upload.refusal
        body = b"".join(upload.pieces)
        upload.pieces.clear()
        return body

    def _begin(self, upload: _Upload) -> None:
        self._arriving[upload] = None
        self._traffic.uploads_open = len(self._arriving)
        if self._ticker is None:
            self._ticker = asyncio.get_running_loop().call_later(_TICK_S, self._tick)

    def _end(self, upload: _Upload) -> None:
        self._arriving.pop(upload, None)
        self._traffic.uploads_open = len(self._arriving)

    def _free(self, upload: _Upload) -> None:
        self._traffic.upload_bytes -= upload.size
        upload.size = 0
        upload.pieces.clear()

    def _add(self, upload: _Upload, piece: bytes) -> None:
        if not piece or upload.refusal is not None:
            return
        _check_size(upload.size + len(piece))
        upload.pieces.append(piece)
        upload.size += len(piece)
        upload.silence = 0
        self._traffic.upload_bytes += len(piece)
        self._make_room(upload)

    def _make_room(self, upload: _Upload) -> None:
        """Drop uploads until `upload` fits, or has been dropped itself."""
        budget = self._limits.budget_bytes
        if upload.size > self._limits.large_bytes:
            budget -= self._limits.reserved_bytes
        while self._traffic.upload_bytes > budget and upload.refusal is None:
            costliest = max(self._arriving, key=lambda each: each.size * (each.age + 1))
            message = f"the server's {self._limits.budget_bytes} bytes for request bodies are in use; send it again"
            self._drop(costliest, "memory", HTTPException(429, message, {"Retry-After": "1"}))

    def _tick(self) -> None:
        limit = self._limits
        for upload in list(self._arriving):
            upload.age += 1
            upload.silence += 1
            if upload.silence > limit.silence_s:
                self._time_out(upload, f"none of the body arrived for {limit.silence_s} s")
            elif upload.age > limit.total_s:
                self._time_out(upload, f"the body did not arrive within {limit.total_s} s")
        self._thin_out()
        self._ticker = asyncio.get_running_loop().call_later(_TICK_S, self._tick) if self._arriving else None

    def _thin_out(self) -> None:
        """A few slow clients get the full deadlines. A crowd of them does not."""
        limit = self._limits
        stalled = [each for each in self._arriving if each.silence > limit.slow_s]
        if len(stalled) > limit.max_stalled or sum(each.size for each in stalled) > limit.max_stalled_bytes:
            for upload in stalled:
                self._time_out(upload, f"none of the body arrived for {limit.slow_s} s, and many uploads are stalled")
        slow = [each for each in self._arriving if each.age > limit.slow_s]
        for upload in slow[: -limit.max_slow]:
            self._time_out(upload, f"the body took over {limit.slow_s} s, and over {limit.max_slow} uploads are slow")

    def _time_out(self, upload: _Upload, reason: str) -> None:
        self._drop(upload, "timeout", HTTPException(408, f"{reason}; send it again", {"Connection": "close"}))

    def _drop(self, upload: _Upload, reason: str, refusal: HTTPException) -> None:
        upload.refusal = refusal
        upload.interrupt.reschedule(asyncio.get_running_loop().time())
        self._traffic.uploads_dropped[reason] += 1
        self._end(upload)
        self._free(upload)


def _check_size(size: int) -> None:
    if size > limits.BODY_BYTES:
        raise BodyTooLargeError(f"the body is too large; the limit is {limits.BODY_BYTES} bytes")
