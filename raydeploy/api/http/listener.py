"""An HTTP server inside an API replica. `outrider serve` uses it in place of Serve's proxy where it can.

Through the proxy every chunk of a stream becomes a Ray object, which costs about as much as a whole round on a GPU.
"""

import asyncio
import contextlib
import errno
import socket
from collections.abc import Iterator
from functools import partial
from typing import Any

import uvicorn
from starlette.types import ASGIApp

from engine.errors import ConfigError
from raydeploy.api.http.connections import ConnectionLimits, IdleConnections, LimitedProtocol
from raydeploy.api.metrics.traffic import Traffic
from raydeploy.settings import ListenConfig

_BACKLOG = 4096


def open_port(listen: ListenConfig, shared: bool = False) -> socket.socket:
    """Several processes may open a `shared` port, and the kernel spreads connections over them."""
    address = (listen.host, listen.port)
    with _explaining_errors(listen):
        port = socket.create_server(address, family=_family(listen), backlog=_BACKLOG, reuse_port=shared)
    port.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    return port


@contextlib.contextmanager
def claim_port(listen: ListenConfig) -> Iterator[None]:
    """Keep a second `outrider serve` off this port, by holding the UDP port of the same number.

    Replicas open the port long after it was found free. If both servers' were shared, clients would reach either model.
    """
    with socket.socket(_family(listen), socket.SOCK_DGRAM) as claim:
        with _explaining_errors(listen):
            claim.bind((listen.host, listen.port))
        yield


def _family(listen: ListenConfig) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in listen.host else socket.AF_INET


@contextlib.contextmanager
def _explaining_errors(listen: ListenConfig) -> Iterator[None]:
    try:
        yield
    except (OSError, UnicodeError, TypeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise ConfigError(f"port {listen.port} is in use on {listen.host}; choose another with --port") from None
        raise ConfigError(f"cannot listen on --host {listen.host} --port {listen.port}: {error}") from None


class Listener:
    def __init__(self, app: ASGIApp, port: socket.socket, traffic: Traffic, limits: ConnectionLimits) -> None:
        protocol: Any = partial(LimitedProtocol, IdleConnections(traffic, limits))
        config = uvicorn.Config(
            app,
            http=protocol,
            lifespan="off",
            ws="none",
            log_config=None,
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            backlog=_BACKLOG,
            timeout_keep_alive=limits.keep_alive_s,
        )
        self._server = uvicorn.Server(config)
        self._serving = asyncio.create_task(self._server.serve([port]))

    def stop(self) -> None:
        """Take no more connections. Requests that have begun go on."""
        self._server.should_exit = True

    async def close(self) -> None:
        """Stop, and wait for the requests that have begun."""
        self.stop()
        await self._serving
