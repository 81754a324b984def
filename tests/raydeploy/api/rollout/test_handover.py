"""Requests that wait for a replaced model, with the engines and the other API replicas played by hand."""

import asyncio

import httpx
import pytest
from starlette.requests import Request
from starlette.responses import PlainTextResponse

from raydeploy.api.rollout import handover as handover_module
from raydeploy.api.rollout.handover import Handover, HandOverRequests, replay


class OldReplica:
    """No engine ever takes its requests. It also stands in for the `EngineClient` that holds them."""

    def __init__(self, patience):
        self.models = {"old"}
        self.offers = []
        """What each offer to a peer meets: an exception, a refusal (`None`), or the peer's app."""
        self.polls = 0
        self._waiting = []
        self.handover = Handover("old", self._engine_models, self._ask_peer, patience)
        self.app = HandOverRequests(self._app, self.handover)
        self.http = httpx.AsyncClient(transport=httpx.ASGITransport(self.app), base_url="http://localhost")

    def waiting(self):
        return list(self._waiting)

    def fail(self, request, error):
        self._waiting.remove(request)
        request.set_result(str(error))

    async def _app(self, scope, receive, send):
        await Request(scope, receive).body()
        self._waiting.append(asyncio.get_running_loop().create_future())
        await PlainTextResponse(await self._waiting[-1], 503)(scope, receive, send)

    async def _engine_models(self):
        self.polls += 1
        return self.models

    async def _ask_peer(self, models, scope, body):
        offer = self.offers.pop(0) if self.offers else None
        if isinstance(offer, Exception):
            raise offer
        if offer is not None:
            async for message in replay(offer, scope, body):
                yield message


async def echo(scope, receive, send):
    request = Request(scope, receive)
    body = (await request.body()).decode()
    await PlainTextResponse(f"{request.url.path} {request.headers['authorization']} {body}")(scope, receive, send)


async def until(condition):
    while not condition():
        await asyncio.sleep(0.001)


@pytest.fixture
def play(monkeypatch):
    monkeypatch.setattr(handover_module, "_POLL_S", 0.001)

    async def main(scenario, patience):
        old = OldReplica(patience)
        watcher = asyncio.create_task(old.handover.watch(old))
        await asyncio.wait_for(scenario(old), 30)
        watcher.cancel()

    return lambda scenario, patience=30: asyncio.run(main(scenario, patience))


def post(old, content=b"body"):
    return asyncio.create_task(old.http.post("/generate", content=content, headers={"authorization": "key"}))


def test_a_request_is_replayed_whole_on_the_first_replica_that_takes_it(play):
    async def pieces():
        yield b"two "
        yield b"pieces"

    async def scenario(old):
        old.models = {"new"}
        old.offers = [None, OSError("it died"), echo]
        response = await post(old, pieces())
        assert (response.status_code, response.text) == (200, "/generate key two pieces")

    play(scenario)


@pytest.mark.parametrize("models", [{"old"}, {"old", "new"}, {None, "new"}, set()])
def test_a_request_stays_while_an_engine_of_its_model_may_come(play, models):
    async def scenario(old):
        old.models = models
        old.offers = [echo]
        response = post(old)
        await until(lambda: old.polls > 3)
        old.fail(old.waiting()[0], "its own timeout")
        assert ((await response).status_code, old.offers) == (503, [echo])

    play(scenario)


def test_with_no_replica_of_the_new_model_the_client_gets_the_503(play):
    async def scenario(old):
        old.models = {"new"}
        response = await post(old)
        assert (response.status_code, response.text) == (503, "the model was replaced; send the request again")

    play(scenario, patience=0.02)


def test_kept_bodies_are_bounded_and_the_oldest_goes_first(play, monkeypatch):
    monkeypatch.setattr(handover_module, "_KEPT_BYTES", 10)

    async def scenario(old):
        responses = [post(old) for _ in range(3)]
        await until(lambda: len(old.waiting()) == 3)
        old.offers = [echo] * 3
        old.models = {"new"}
        assert [(await each).status_code for each in responses] == [503, 200, 200]

    play(scenario)


def test_a_client_that_leaves_aborts_its_request_on_the_new_replica(play):
    async def scenario(old):
        messages = asyncio.Queue()
        aborted = asyncio.Event()

        async def endless(scope, receive, send):
            messages.put_nowait({"type": "http.disconnect"})
            try:
                await asyncio.Future()
            finally:
                aborted.set()

        old.models = {"new"}
        old.offers = [endless]
        messages.put_nowait({"type": "http.request", "body": b"body"})
        sent = asyncio.Queue()
        await old.app({"type": "http", "method": "POST", "path": "/generate"}, messages.get, sent.put)
        assert sent.get_nowait()["status"] == 499
        await aborted.wait()

    play(scenario)
