"""How an API replica keeps each reply on one set of weights, against engines that are played by hand."""

import asyncio

import pytest

from engine.protocol import Output
from engine.sampling_params import SamplingParams
from raydeploy.api.admin.member import Backlog, Member
from raydeploy.api.client import engines as client_module
from raydeploy.api.client import gate
from raydeploy.api.client.engines import EngineClient
from raydeploy.api.client.generation import Generation
from raydeploy.api.metrics.traffic import Traffic
from raydeploy.cluster.control import ControlState
from raydeploy.cluster.messages import Loss, Queued, Round
from raydeploy.cluster.sockets import Node

TICK_S = 0.002


class Engines:
    def __init__(self):
        self.calls = asyncio.Queue()

    def options(self, method_name):
        return self

    def remote(self, request_id, submit, to):
        call = asyncio.get_running_loop().create_future()
        self.calls.put_nowait((to, call))
        return call


def answer(client, choice, weights_id, token=None):
    """An engine with these weights takes the choice's latest attempt, and may give it a token."""
    request_id = choice.request.id
    client._handle(Queued(request_id, client._inbox.address, weights_id))
    if token is not None:
        client._handle(Round([Output(request_id, len(choice.received), [token], None, 0, 0, 0, 0)]))


@pytest.fixture
def play(tokenizer, monkeypatch):
    monkeypatch.setattr(client_module, "_TICK_S", TICK_S)

    def run(scenario):
        async def main():
            engines = Engines()
            client = EngineClient(engines, Node("here", "127.0.0.1"), "m", Traffic("api"), 9, patience=20 * TICK_S)
            client._orchestrators.send = lambda address, message: None
            choices = [Generation(tokenizer, [5], SamplingParams()) for _ in range(2)]
            try:
                await asyncio.wait_for(scenario(client, engines.calls, *choices), 30)
            finally:
                client.close()

        asyncio.run(main())

    return run


def test_a_choice_that_starts_on_other_weights_than_its_sibling_is_sent_again(play):
    async def scenario(client, calls, first, second):
        with client.replying([first, second]):
            for choice in (first, second):
                client.submit(choice)
                assert calls.get_nowait()[0].weights_id is None
            answer(client, first, "old", 10)
            answer(client, second, "new", 20)
            to, _ = await calls.get()
            assert (to.weights_id, second.received) == ("old", [])
            answer(client, second, "old", 11)
            assert second.received == [11]

    play(scenario)


def test_a_failover_asks_for_the_same_weights_and_fails_if_they_are_gone(play):
    async def scenario(client, calls, choice, _):
        client.submit(choice)
        answer(client, choice, "old", 10)
        calls.get_nowait()[1].set_result(Loss("shard 0 died"))
        to, call = await calls.get()
        assert to.weights_id == "old"
        choice.changed.clear()
        call.set_result(Loss("other weights", weights_gone=True))
        while choice.error is None:
            await asyncio.sleep(0)
        assert "no longer being served" in str(choice.error)

    play(scenario)


def test_an_update_holds_replies_without_tokens_past_their_timeout_and_lets_the_others_go_on(play):
    async def scenario(client, calls, begun, queued):
        member = Member(client)
        with client.replying([begun]), client.replying([queued]):
            client.submit(begun)
            client.submit(queued)
            answer(client, begun, "old", 10)
            answer(client, queued, "old")
            _, call = calls.get_nowait()
            _ = calls.get_nowait()
            assert member.hold("update", recall=True) == Backlog(begun=1, held=1)
            assert member.hold("another", recall=True) is None

            call.set_result(Loss("shard 0 died"))
            assert (await calls.get())[0].weights_id == "old"
            answer(client, begun, "old", 11)
            for _ in range(40):
                await asyncio.sleep(TICK_S)
            assert (calls.empty(), queued.error) == (True, None)

            member.release("update", ControlState(client.control.deploy_id, serial=1))
            to, _ = calls.get_nowait()
            assert (to.weights_id, to.serial) == (None, 1)
            assert client.traffic.failovers == 1
            member.hold("update", recall=False)  # a renewal that arrives late
            assert not client.gate.closed

    play(scenario)


def test_the_gate_opens_by_itself_if_the_operation_is_not_heard_from(play, monkeypatch):
    monkeypatch.setattr(gate, "_LEASE_S", 0.2)

    async def scenario(client, calls, choice, _):
        Member(client).hold("dies", recall=True)
        client.submit(choice)
        assert calls.empty()
        await calls.get()

    play(scenario)
