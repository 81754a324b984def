"""One-way ZeroMQ links. Each process reads one `Inbox`, and writes to others' through an `Outbox` each.

On one node a link is a Unix socket in a private directory. Between nodes it is TCP under CURVE, whose handshake needs
the inbox's key. That key travels only inside an `Address`, through Ray, so whoever can connect is in the cluster.
"""

import asyncio
import shutil
import tempfile
import time
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import msgspec
import zmq

M = TypeVar("M")

encode = msgspec.msgpack.Encoder().encode

_UNUSED_LINK_S = 60
# Plain ints: arithmetic on pyzmq's enums costs more than the calls that they are passed to.
_EVENTS = int(zmq.EVENTS)
_POLLIN = int(zmq.POLLIN)
_NOBLOCK = int(zmq.NOBLOCK)


class Node(msgspec.Struct, frozen=True):
    id: str
    ip: str


class Address(msgspec.Struct, frozen=True, array_like=True, cache_hash=True):
    node_id: str
    ipc: str
    tcp: str
    key: bytes

    def __repr__(self) -> str:
        return f"Address({self.tcp})"  # keeps the key out of logs


class Inbox(Generic[M]):
    def __init__(self, node: Node, message_type: Any) -> None:
        self._decode: Callable[[bytes], M] = msgspec.msgpack.Decoder(message_type).decode
        self._loop: asyncio.AbstractEventLoop | None = None
        self._folder = tempfile.mkdtemp(prefix="outrider-")
        self._socket = socket = _open(zmq.PULL)
        ipc = f"ipc://{self._folder}/in"
        socket.bind(ipc)
        # Socket options apply only to later binds, so the Unix socket above is not encrypted.
        key, socket.curve_secretkey = zmq.curve_keypair()
        socket.curve_server = True
        socket.ipv6 = ":" in node.ip
        socket.bind(f"tcp://[{node.ip}]:*" if ":" in node.ip else f"tcp://{node.ip}:*")
        self.address = Address(node.id, ipc, socket.getsockopt_string(zmq.LAST_ENDPOINT), key)

    def ready(self) -> bool:
        """Whether `receive` would return at once."""
        events: Any = self._socket.get(_EVENTS)
        return bool(events & _POLLIN)

    def wait(self, seconds: float) -> bool:
        """Whether a message is there, or arrives within this time."""
        return bool(self._socket.poll(int(1000 * seconds), _POLLIN))

    def receive(self) -> M:
        return self._decode(self._socket.recv())

    def listen(self, handle: Callable[[M], None]) -> None:
        """Call `handle` on the running event loop for each message, until closed."""
        self._handle = handle
        self._loop = loop = asyncio.get_running_loop()
        # ZeroMQ's descriptor is edge-triggered, so each wake-up must read everything.
        loop.add_reader(self._socket.fileno(), self.drain)
        loop.call_soon(self.drain)

    def drain(self) -> None:
        """If listening, handle now every message that has arrived."""
        while self._loop is not None and not self._socket.closed and self.ready():
            try:
                self._handle(self.receive())
            except Exception as error:
                self._loop.call_exception_handler({"message": "a message was dropped", "exception": error})

    def close(self) -> None:
        if self._loop is not None and not self._socket.closed:
            self._loop.remove_reader(self._socket.fileno())
        self._socket.close()
        shutil.rmtree(self._folder, ignore_errors=True)


class Outbox:
    """Never blocks: messages queue in memory while the reader is slow or not yet connected."""

    def __init__(self, node: Node, address: Address) -> None:
        self._socket = socket = _open(zmq.PUSH)
        if address.node_id == node.id:
            socket.connect(address.ipc)
        else:
            socket.curve_publickey, socket.curve_secretkey = zmq.curve_keypair()
            socket.curve_serverkey = address.key
            socket.ipv6 = "[" in address.tcp
            socket.connect(address.tcp)

    def send(self, message: msgspec.Struct) -> None:
        self.send_encoded(encode(message))

    def send_encoded(self, message: bytes) -> None:
        try:  # noqa: SIM105  (`suppress` would double the cost of a send)
            self._socket.send(message, _NOBLOCK)
        except zmq.Again:
            pass  # ZeroMQ gave the link up after a failed handshake: the reader is gone, and another has its port

    def close(self) -> None:
        self._socket.close()


class Outboxes:
    """Links to peers that come and go without notice. Opening a new link closes those that have long been unused."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._links: dict[Address, Outbox] = {}
        self._last_used: dict[Address, float] = {}

    def send(self, address: Address, message: msgspec.Struct) -> None:
        self._last_used[address] = now = time.monotonic()
        if (link := self._links.get(address)) is None:
            for old in [each for each, used in self._last_used.items() if now - used > _UNUSED_LINK_S]:
                del self._last_used[old]
                self._links.pop(old).close()
            link = self._links[address] = Outbox(self._node, address)
        link.send(message)


def _open(kind: int) -> "zmq.Socket[bytes]":
    socket: zmq.Socket[bytes] = zmq.Context.instance().socket(kind)
    socket.linger = 0
    socket.sndhwm = 0  # no limit on queued messages
    socket.rcvhwm = 0
    return socket
