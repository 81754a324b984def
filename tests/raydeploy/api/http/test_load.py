"""Many requests, impatient clients and slow readers."""

import asyncio
import random
import socket
from collections import Counter

import aiohttp
import pytest

from tests.raydeploy.processes import Server, send_without_reading, wait_for

ENDLESS = {"prompt": "Once", "max_tokens": 2500, "ignore_eos": True}


def post_all(server, bodies, at_once):
    """The status and the text of each reply."""

    async def main():
        connector = aiohttp.TCPConnector(limit=at_once)
        patience = aiohttp.ClientTimeout(total=None, sock_read=600)
        async with aiohttp.ClientSession(server.url, connector=connector, timeout=patience) as session:

            async def post(body):
                async with session.post("/v1/completions", json=body) as reply:
                    return reply.status, await reply.text()

            return await asyncio.gather(*map(post, bodies))

    return asyncio.run(main())


def assert_pool_is_whole(server):
    stats = server.wait_until_idle()
    assert stats["free_pages"] + stats["cached_pages"] == server.engine()["report"]["pages"]


def test_200_clients_that_leave_at_any_stage_leave_nothing_running(server):
    rng = random.Random(0)
    before = server.stats()["steps"]
    for _ in range(5):
        # More choices than slots, and prompts of several chunks: some are queued, some half prefilled, some streaming.
        bodies = [
            ENDLESS
            | {"prompt": rng.choices(range(3, 259), k=rng.choice([5, 700])), "n": 1 + n % 2, "stream": n % 3 > 0}
            for n in range(40)
        ]
        connections = [send_without_reading(server.port, body) for body in bodies]
        wait_for(lambda: (stats := server.stats())["running"] > 3 and stats["waiting"])
        for connection in connections:
            connection.close()
        assert_pool_is_whole(server)
    assert server.stats()["steps"] - before < 1000
    assert "Traceback" not in server.logs()


def test_a_reader_that_never_reads_holds_up_neither_the_engine_nor_other_clients(server):
    body = ENDLESS | {"max_tokens": 400, "n": 16, "logprobs": 20, "stream": True}
    with send_without_reading(server.port, body) as stuck:
        stuck.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        wait_for(lambda: server.stats()["running"])
        assert server.http.post("/v1/completions", json={"prompt": "Once"}).status_code == 200
        assert_pool_is_whole(server)


@pytest.mark.slow
def test_a_busy_engine_is_not_restarted_and_each_timeout_is_a_504(tiny_model):
    flags = ("--max-running-requests", 4, "--watchdog-timeout", 5, "--waiting-timeout", 40, "--running-timeout", 2)
    rng = random.Random(0)
    bodies = [ENDLESS | {"prompt": rng.choices(range(3, 259), k=500), "max_tokens": 2000} for _ in range(1000)]
    with Server("--model", tiny_model, "--device", "cpu", "--max-total-tokens", 16384, *flags) as server:
        replies = post_all(server.ready(), bodies, 1000)
        kinds = Counter((status, "--waiting-timeout" in text, "--running-timeout" in text) for status, text in replies)
        assert kinds.keys() - {(200, False, False)} == {(504, True, False), (504, False, True)}
        assert server.engine()["restarts"] == 0
        assert_pool_is_whole(server)


@pytest.mark.slow
@pytest.mark.timeout(1500)
def test_memory_stays_flat_over_10000_requests(tiny_model, tiny_draft):
    rng = random.Random(0)
    flags = ("--speculative-draft-model-path", tiny_draft, "--max-total-tokens", 8192)
    options = [{}, {"stream": True}, {"logprobs": 1}, {"regex": "[a-z]{3}"}, {"stop": "a", "presence_penalty": 1}]
    with Server("--model", tiny_model, "--device", "cpu", *flags) as server:
        server.ready()

        def resident_after(count):
            prompts = (rng.choices(range(3, 259), k=rng.randint(1, 40)) for _ in range(count))
            bodies = [{"prompt": prompt, "max_tokens": 3} | rng.choice(options) for prompt in prompts]
            assert {status for status, _ in post_all(server, bodies, 64)} == {200}
            return {(each.pid, each.cmdline()[0][-40:]): each.memory_info().rss >> 20 for each in server.processes()}

        before = resident_after(3000)
        after = resident_after(10000)
        growth = {process: after[process] - before[process] for process in before.keys() & after.keys()}
        print(growth)
        assert len(growth) > 8
        assert max(growth.values()) < 20, growth  # in MiB: 2 KiB a request
        assert_pool_is_whole(server)


@pytest.mark.gpu
def test_512_long_requests_at_once_all_finish_through_preemption():
    rng = random.Random(0)
    flags = ("--max-running-requests", 256, "--max-total-tokens", 200000)
    bodies = [
        {"prompt": rng.choices(range(100, 40000), k=1000), "max_tokens": 1000, "ignore_eos": True, "stream": True}
        | {"top_p": rng.choice([0.5, 0.9, 1]), "temperature": 0.7, "stream_options": {"include_usage": True}}
        for _ in range(512)
    ]
    with Server(*flags, "--watchdog-timeout", 20) as server:
        for status, text in post_all(server.ready(), bodies, 512):
            assert status == 200
            assert '"completion_tokens":1000' in text
        engine = server.engine()
        assert (engine["restarts"], engine["report"]["algorithm"]) == (0, "dflash2")
        assert engine["scheduler"]["preemptions"] > 0
        assert_pool_is_whole(server)
