"""Reads request bodies."""

import contextlib
from collections.abc import AsyncIterator

from starlette.requests import Request

from raydeploy.api.http import limits
from raydeploy.api.http.errors import BodyTooLargeError
from raydeploy.api.metrics.traffic import Traffic


class Uploads:
    """The request bodies that one API replica holds in memory."""

    def __init__(self, traffic: Traffic) -> None:
        self._traffic = traffic

    @contextlib.asynccontextmanager
    async def read(self, request: Request) -> AsyncIterator[bytes]:
        """Yield the whole body. Parse it inside the block: it counts as held in memory until the block ends."""
        declared = request.headers.get("content-length", "")
        if declared.isdecimal():
            _check_size(int(declared[:20]))
        body = bytearray()
        async for piece in request.stream():
            _check_size(len(body) + len(piece))
            body += piece
        yield bytes(body)


def _check_size(size: int) -> None:
    if size > limits.BODY_BYTES:
        raise BodyTooLargeError(f"the body is too large; the limit is {limits.BODY_BYTES} bytes")
