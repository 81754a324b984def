"""An API replica's failover, against engines that are played by hand."""

import asyncio

import msgspec
import pytest

from engine.errors import QueueFullError
from engine.protocol import TRIAL_TOKENS, Output
from engine.sampling_params import SamplingParams
from raydeploy.api.client import engines as client_module
from raydeploy.api.client.attempts import Attempts, HarmfulRequestError
from raydeploy.api.client.engines import EngineClient
from raydeploy.api.client.generation import Generation
from raydeploy.api.metrics.traffic import Traffic
from raydeploy.cluster.messages import Loss, Queued, Refused, Round, Running, Submit
from raydeploy.cluster.sockets import Node
from raydeploy.cluster.supervisor import EngineDownError


class Engines:
    def __init__(self):
        self.calls = asyncio.Queue()

    def options(self, method_name):
        return self

    def remote(self, request_id, submit, to):
        call = asyncio.get_running_loop().create_future()
        self.calls.put_nowait((msgspec.msgpack.decode(submit, type=Submit).request, call))
        return call


@pytest.fixture
def play(tokenizer, monkeypatch):
    monkeypatch.setattr(client_module, "_TICK_S", 0.002)

    def run(scenario, patience=60):
        async def main():
            engines = Engines()
            generation = Generation(tokenizer, [5], SamplingParams())
            client = EngineClient(
                engines, Node("here", "127.0.0.1"), "m", Traffic("api"), capacity=1, patience=patience
            )
            client._orchestrators.send = lambda address, message: None
            client.submit(generation)

            async def take(*rounds):
                request, call = await engines.calls.get()
                client._handle(Queued(request.id, client._inbox.address))
                client._handle(Round([Output(request.id, at, tokens, None, 0, 0, 0, 0) for at, tokens in rounds]))
                return request, call

            try:
                await asyncio.wait_for(scenario(client, engines, generation, take), 30)
            finally:
                client.close()

        asyncio.run(main())

    return run


def test_a_gap_and_a_lost_end_are_mended_by_another_attempt_and_stale_tokens_are_dropped(play):
    async def scenario(client, engines, generation, take):
        first, _ = await take((0, [10]), (2, [12]), (1, [11]))
        second, call = await take((1, [11]))
        client._handle(Round([Output(first.id, 2, [99], None, 0, 0, 0, 0)]))
        call.set_result(None)
        third, _ = await take((2, [12]))
        assert (second.earlier.tokens, third.earlier.tokens) == ([10], [10, 11])
        assert (generation.received, generation.error) == ([10, 11, 12], None)

    play(scenario)


def test_a_reply_that_has_begun_waits_for_room_and_a_new_one_is_refused(play, tokenizer):
    async def scenario(client, engines, generation, take):
        _, call = await take((0, [10]))
        call.set_exception(OSError())
        request, _ = await engines.calls.get()
        client._handle(Refused(request.id, "full", None, queue_full=True))
        with pytest.raises(QueueFullError):
            client.submit(Generation(tokenizer, [5], SamplingParams()))
        await take((1, [11]))
        assert (generation.received, generation.error) == ([10, 11], None)

    play(scenario)


def test_waiting_for_an_engine_has_one_deadline_however_often_it_is_sent_back(play):
    async def scenario(client, engines, generation, take):
        while generation.error is None:
            if not engines.calls.empty() and not (call := engines.calls.get_nowait()[1]).done():
                call.set_result(Loss("restarting"))
            await asyncio.sleep(0)
        assert "--engine-timeout" in str(generation.error)

    play(scenario, patience=0.1)


@pytest.mark.parametrize("ran", [False, True])
def test_losing_two_replicas_puts_a_request_on_trial_only_if_it_was_running(play, ran):
    async def scenario(client, engines, generation, take):
        for _ in range(2):
            request, call = await take()
            client._handle(Running([request.id], []))
            if not ran:
                client._handle(Running([], [request.id]))
            call.set_exception(OSError())
        request, _ = await take()
        assert request.on_trial == ran

    play(scenario)


def test_a_request_that_was_held_for_a_restart_is_sent_again_without_waiting_for_a_tick(play):
    async def scenario(client, engines, generation, take):
        client._ticker.cancel()
        first, call = await engines.calls.get()
        call.set_result(Loss("restarting", waited=True))
        second, _ = await take((0, [10]))
        assert second.id != first.id
        assert generation.received == [10]

    play(scenario)


def test_attempts_are_bounded_and_only_progress_gives_them_back():
    attempts = Attempts()
    death = Loss("it died", suspect=True)
    assert [attempts.record(death, n * TRIAL_TOKENS) for n in range(1, 20)] == [None] * 19
    assert not attempts.on_trial
    assert [attempts.record(Loss("another was on trial"), attempts.tokens) for _ in range(20)] == [None] * 20
    assert [attempts.record(death, attempts.tokens + 1) for _ in range(3)] == [None] * 3
    assert attempts.on_trial
    assert type(attempts.record(death, attempts.tokens)) is EngineDownError
    assert type(Attempts().record(Loss("it died", suspect=True, proven=True), 0)) is HarmfulRequestError


def test_an_abort_ends_and_counts_every_unfinished_choice_submitted_or_not(play, tokenizer):
    async def scenario(client, engines, generation, take):
        running, unsubmitted, other = (Generation(tokenizer, [5], SamplingParams()) for _ in range(3))
        choices = [generation, running, unsubmitted]
        for choice in choices:
            choice.name = "mine"
        with client.replying(choices), client.replying([other]):
            request, _ = await take()
            client._handle(Round([Output(request.id, 0, [10], "length", 0, 0, 0, 0)]))
            client.submit(running)
            await take((0, [10]))
            assert [client.abort("mine"), client.abort("mine")] == [2, 0]
            client.submit(unsubmitted)
            assert engines.calls.empty()
            assert [choice.unread[-1].finish_reason for choice in choices] == ["length", "abort", "abort"]
            assert not other.ended
        assert client.abort(None) == 0

    play(scenario)
