"""The listener's limits on connections that run no request, over real sockets."""

import asyncio
import contextlib
import socket

from starlette.requests import Request
from starlette.responses import PlainTextResponse

from raydeploy.api.http.connections import ConnectionLimits
from raydeploy.api.http.listener import Listener
from raydeploy.api.metrics.traffic import Traffic

GET = b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n"


async def app(scope, receive, send):
    if scope["path"] == "/slow":
        await asyncio.sleep(0.5)
    size = 0 if scope["path"] == "/unread" else len(await Request(scope, receive).body())
    await PlainTextResponse(f"{size} bytes.")(scope, receive, send)


class Connection:
    def __init__(self, reader, writer):
        self.reader = reader
        self.writer = writer

    async def ask(self, request=GET):
        self.writer.write(request)
        return (await self.reader.readuntil(b" bytes.")).rpartition(b"\n")[2]

    async def closed(self):
        with contextlib.suppress(ConnectionError):
            assert await self.reader.read() == b""


def play(scenario, **limits):
    """Returns the counts of dropped connections."""

    async def main():
        traffic = Traffic("api")
        port = socket.create_server(("127.0.0.1", 0))
        address = port.getsockname()
        listener = Listener(app, port, traffic, ConnectionLimits(**limits))
        connections = []

        async def connect():
            connections.append(Connection(*await asyncio.open_connection(*address)))
            return connections[-1]

        try:
            await asyncio.wait_for(scenario(connect), 30)
        finally:
            for each in connections:
                each.writer.close()
            await listener.close()
        assert traffic.connections_idle == 0
        return {reason: count for reason, count in traffic.connections_dropped.items() if count}

    return asyncio.run(main())


def test_headers_have_a_deadline_but_replies_and_pauses_between_requests_do_not():
    async def scenario(connect):
        kept = await connect()
        await kept.ask()
        second_request = await connect()
        await second_request.ask()
        second_request.writer.write(GET[:20])
        silent = await connect()
        slow_reply = await connect()
        assert await slow_reply.ask(GET.replace(b"/", b"/slow", 1)) == b"0 bytes."
        await silent.closed()
        await second_request.closed()
        assert await kept.ask() == b"0 bytes."

    assert play(scenario, header_s=0.3) == {"timeout": 2}


def test_endless_headers_are_cut_and_long_bodies_are_not():
    def post(path):
        return b"POST %s HTTP/1.1\r\nHost: localhost\r\nContent-Length: 3000000\r\n\r\n" % path + b"x" * 3000000

    async def scenario(connect):
        connection = await connect()
        assert await connection.ask(post(b"/")) == b"3000000 bytes."
        assert await connection.ask(post(b"/unread")) == b"0 bytes."
        assert await connection.ask() == b"0 bytes."
        connection.writer.write(b"GET / HTTP/1.1\r\nCookie: " + b"x" * 40000)
        await connection.closed()

    assert play(scenario) == {"size": 1}


def test_the_oldest_idle_connection_gives_way_and_a_busy_one_never_does():
    async def scenario(connect):
        busy = await connect()
        await busy.ask()
        busy.writer.write(b"POST / HTTP/1.1\r\nHost: localhost\r\nExpect: 100-continue\r\nContent-Length: 2\r\n\r\n")
        await busy.reader.readuntil(b"100 Continue")
        idle = []
        for _ in range(5):
            idle.append(await connect())
            await idle[-1].ask()
        await idle[0].closed()
        await idle[1].closed()
        assert await idle[4].ask() == b"0 bytes."
        idle[4].writer.close()
        await idle[4].closed()
        assert await idle[3].ask() == b"0 bytes."
        assert await busy.ask(b"xx") == b"2 bytes."

    assert play(scenario, max_idle=3) == {"count": 2}
