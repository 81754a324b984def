"""Limits on connections that are not running a request: slow or endless headers, and too many idle ones.

uvicorn has none of these. Its keep-alive timeout starts only after a response, and any byte cancels it.
"""

import asyncio
import resource
from dataclasses import dataclass
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from raydeploy.api.metrics.traffic import Traffic


@dataclass(frozen=True, kw_only=True)
class ConnectionLimits:
    header_s: float = 30
    """For a request's line and headers, from the connection's opening or from their first byte."""
    header_bytes: int = 32 << 10
    keep_alive_s: int = 90
    max_idle: int = 4096


class IdleConnections:
    """One listener's connections that are not running a request. When there are too many, the oldest is closed."""

    def __init__(self, traffic: Traffic, limits: ConnectionLimits) -> None:
        self.limits = limits
        self._traffic = traffic
        self._idle: dict[LimitedProtocol, None] = {}
        """An ordered set, oldest first."""
        descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        self._max_idle = min(limits.max_idle, descriptors // 2)

    def add(self, connection: "LimitedProtocol") -> None:
        self._idle[connection] = None
        if len(self._idle) > self._max_idle:
            self.drop(next(iter(self._idle)), "count")
        self._traffic.connections_idle = len(self._idle)

    def remove(self, connection: "LimitedProtocol") -> None:
        self._idle.pop(connection, None)
        self._traffic.connections_idle = len(self._idle)

    def drop(self, connection: "LimitedProtocol", reason: str) -> None:
        self.remove(connection)
        if not connection.transport.is_closing():
            self._traffic.connections_dropped[reason] += 1
            connection.transport.close()


class LimitedProtocol(HttpToolsProtocol):
    """One connection. uvicorn does all the HTTP; the overrides only follow which stage the connection is in."""

    def __init__(self, idle: IdleConnections, **uvicorn_arguments: Any) -> None:
        super().__init__(**uvicorn_arguments)
        self._idle = idle
        self._requests = 0  # more than one if the client pipelines them
        self._header_bytes = 0
        self._header_deadline: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._idle.add(self)
        self._start_deadline()

    def connection_lost(self, exc: Exception | None) -> None:
        self._idle.remove(self)
        self._cancel_deadline()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        # The parser buffers headers and trailers without limit. Whatever else it finds in `data` resets this count.
        self._header_bytes += len(data)
        super().data_received(data)
        if self._header_bytes > self._idle.limits.header_bytes:
            self._idle.drop(self, "size")
        elif not self._requests:
            self._start_deadline()

    def on_headers_complete(self) -> None:
        self._requests += 1
        self._header_bytes = 0
        self._idle.remove(self)
        self._cancel_deadline()
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        super().on_body(body)

    def on_response_complete(self) -> None:
        self._requests -= 1
        if not self._requests and not self.transport.is_closing():
            self._idle.add(self)
        super().on_response_complete()

    def _start_deadline(self) -> None:
        if self._header_deadline is None:
            loop = asyncio.get_running_loop()
            self._header_deadline = loop.call_later(self._idle.limits.header_s, self._idle.drop, self, "timeout")

    def _cancel_deadline(self) -> None:
        if self._header_deadline is not None:
            self._header_deadline.cancel()
            self._header_deadline = None
