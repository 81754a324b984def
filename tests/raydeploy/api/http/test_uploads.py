"""The deadlines and the memory budget of request bodies, with a clock that the tests turn."""

import asyncio

import pytest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request

from raydeploy.api.http import uploads as uploads_module
from raydeploy.api.http.uploads import UploadLimits, Uploads
from raydeploy.api.metrics.traffic import Traffic

LIMITS = {"budget_bytes": 1000, "large_bytes": 100, "reserved_bytes": 200, "max_stalled_bytes": 500, "max_slow": 4}


async def settle():
    for _ in range(5):
        await asyncio.sleep(0)


class Client:
    """One upload. After it has arrived it is held, as if it were being parsed, until `parsed` is set."""

    def __init__(self, uploads):
        self.messages = asyncio.Queue()
        self.parsed = asyncio.Event()
        self.body = None
        self.task = asyncio.create_task(self._read(uploads))

    async def _read(self, uploads):
        async with uploads.read(Request({"type": "http", "headers": []}, self.messages.get)) as self.body:
            await self.parsed.wait()

    async def send(self, size, last=False):
        self.messages.put_nowait({"type": "http.request", "body": b"x" * size, "more_body": not last})
        await settle()
        return self

    @property
    def refusal(self):
        error = self.task.exception() if self.task.done() else None
        return error.status_code if isinstance(error, HTTPException) else error


class Replica:
    def __init__(self):
        self.traffic = Traffic("api")
        self.uploads = Uploads(self.traffic, UploadLimits(**LIMITS))
        self.clients = []

    async def start(self, size, last=False):
        self.clients.append(Client(self.uploads))
        return await self.clients[-1].send(size, last)

    async def wait(self, seconds):
        for _ in range(seconds):
            self.uploads._tick()
            await settle()


@pytest.fixture
def play(monkeypatch):
    """Runs a scenario, and then checks that the whole budget comes back."""
    monkeypatch.setattr(uploads_module, "_TICK_S", 1e6)

    async def main(scenario):
        replica = Replica()
        await scenario(replica)
        for client in replica.clients:
            client.task.cancel()
        await asyncio.gather(*(client.task for client in replica.clients), return_exceptions=True)
        assert (replica.traffic.upload_bytes, replica.traffic.uploads_open) == (0, 0)

    return lambda scenario: asyncio.run(main(scenario))


def test_a_silent_upload_times_out_and_one_that_only_pauses_does_not(play):
    async def scenario(replica):
        silent = await replica.start(10)
        pausing = await replica.start(10)
        await replica.wait(30)
        assert (silent.refusal, replica.traffic.uploads_open, replica.traffic.upload_bytes) == (None, 2, 20)
        await pausing.send(10)
        await replica.wait(1)
        await pausing.send(10, last=True)
        assert (silent.refusal, pausing.body) == (408, b"x" * 30)
        assert replica.traffic.uploads_dropped == {"timeout": 1, "memory": 0}

    play(scenario)


def test_a_trickle_meets_the_total_deadline(play):
    async def scenario(replica):
        trickle = await replica.start(1)
        for _ in range(15):
            await replica.wait(20)
            await trickle.send(1)
        assert trickle.refusal is None
        await replica.wait(1)
        assert trickle.refusal == 408

    play(scenario)


@pytest.mark.parametrize("size", [50, 400], ids=["small", "large"])
def test_stalled_uploads_that_fill_the_budget_give_way_to_a_new_request(play, size):
    async def scenario(replica):
        stalled = [await replica.start(100) for _ in range(30)]
        assert replica.traffic.upload_bytes == 1000
        assert [each.refusal for each in stalled] == [429] * 20 + [None] * 10
        await replica.wait(4)
        assert (await replica.start(size, last=True)).body == b"x" * size
        assert replica.traffic.upload_bytes <= 1000

    play(scenario)


def test_large_bodies_that_wait_to_be_parsed_leave_room_for_small_ones(play):
    async def scenario(replica):
        waiting = [await replica.start(400, last=True) for _ in range(3)]
        assert [each.refusal for each in waiting] == [None, None, 429]
        assert (await replica.start(100, last=True)).body
        waiting[0].parsed.set()
        await settle()
        assert (await replica.start(300, last=True)).body

    play(scenario)


def test_stalled_uploads_that_hold_much_memory_are_dropped_early(play):
    async def scenario(replica):
        stalled = [await replica.start(200) for _ in range(3)]
        moving = await replica.start(1)
        await replica.wait(5)
        await moving.send(1)
        assert [each.refusal for each in stalled] == [None] * 3
        await replica.wait(1)
        assert [each.refusal for each in [*stalled, moving]] == [408, 408, 408, None]

    play(scenario)


def test_only_so_many_uploads_may_be_slow_but_any_number_may_be_quick(play):
    async def scenario(replica):
        trickles = [await replica.start(1) for _ in range(10)]
        await replica.wait(5)
        for each in trickles:
            await each.send(1)
        assert replica.traffic.uploads_open == 10
        await replica.wait(1)
        assert [each.refusal for each in trickles] == [408] * 6 + [None] * 4

    play(scenario)


def test_a_client_that_leaves_gives_its_memory_back(play):
    async def scenario(replica):
        client = await replica.start(100)
        client.messages.put_nowait({"type": "http.disconnect"})
        await settle()
        assert isinstance(client.refusal, ClientDisconnect)
        assert replica.traffic.upload_bytes == 0

    play(scenario)
