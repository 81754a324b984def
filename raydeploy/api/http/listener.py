"""An HTTP server inside an API replica, for when Serve's proxy has nothing to choose between.

Through the proxy every chunk of a stream becomes a Ray object, which costs about as much as a whole round on a GPU.
"""

import asyncio
import errno
import socket

import uvicorn
from starlette.types import ASGIApp

from engine.errors import ConfigError
from raydeploy.settings import ListenConfig

_BACKLOG = 4096
_KEEP_ALIVE_S = 90


def open_port(listen: ListenConfig, shared: bool = False) -> socket.socket:
    """The kernel deals connections out among the sockets of a `shared` port."""
    family = socket.AF_INET6 if ":" in listen.host else socket.AF_INET
    try:
        port = socket.create_server((listen.host, listen.port), family=family, backlog=_BACKLOG, reuse_port=shared)
    except (OSError, UnicodeError, TypeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise ConfigError(f"port {listen.port} is in use on {listen.host}; choose another with --port") from None
        raise ConfigError(f"cannot listen on --host {listen.host} --port {listen.port}: {error}") from None
    port.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    return port


class Listener:
    def __init__(self, app: ASGIApp, port: socket.socket) -> None:
        config = uvicorn.Config(
            app,
            lifespan="off",
            ws="none",
            log_config=None,
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            backlog=_BACKLOG,
            timeout_keep_alive=_KEEP_ALIVE_S,
        )
        self._server = uvicorn.Server(config)
        self._serving = asyncio.create_task(self._server.serve([port]))

    async def close(self) -> None:
        """Take no more connections, and wait for the open requests."""
        self._server.should_exit = True
        await self._serving
