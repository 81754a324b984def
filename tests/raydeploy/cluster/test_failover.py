"""Streams outlive the processes of their engine."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest

from tests.raydeploy.processes import ROOT, START_S, Server, wait_for

SCHEMA = {"type": "array", "items": {"type": "integer", "minimum": 0, "maximum": 9}, "minItems": 900}
OPTIONS = [
    {"temperature": 0, "ignore_eos": True},
    {"seed": 1, "ignore_eos": True, "logprobs": 0},
    {"seed": 2, "temperature": 0.6, "frequency_penalty": 0.3, "repetition_penalty": 1.1, "ignore_eos": True},
    {"seed": 3, "json_schema": SCHEMA},
] * 2
TOKENS = 260
slow = pytest.mark.slow


def start(model, draft, *flags, env=None, standby=True):
    fixed = ("--device", "cpu", "--max-total-tokens", 8192, "--no-speculative-adaptive", "--watchdog-timeout", 8)
    return Server("--model", model, "--speculative-draft-model-path", draft, *fixed, *flags, env=env, standby=standby)


class Streams:
    def __init__(self, server, pool):
        self.lines = [[] for _ in OPTIONS]
        self._futures = [pool.submit(self._read, server, number) for number in range(len(OPTIONS))]

    def _read(self, server, number):
        body = {"prompt": f"Stream {number}", "max_tokens": TOKENS, "stream_options": {"include_usage": True}}
        with server.http.stream("POST", "/v1/completions", json=body | OPTIONS[number] | {"stream": True}) as stream:
            for line in stream.iter_lines():
                self.lines[number].append(line)

    def under_way(self):
        return all(self.lines)

    def finish(self):
        """Each stream's text, finish, scored tokens and counts."""
        results = []
        accepted = 0
        for future, lines in zip(self._futures, self.lines, strict=True):
            future.result()
            *events, last = (json.loads(line[6:]) for line in lines if line.startswith("data: {"))
            choices = [event["choices"][0] for event in events]
            usage = last["usage"]
            scored = [token for choice in choices for token in (choice["logprobs"] or {}).get("tokens", ())]
            drafts = usage["completion_tokens_details"]["accepted_prediction_tokens"]
            accepted += drafts
            assert drafts < usage["completion_tokens"] == TOKENS
            text = "".join(choice["text"] for choice in choices)
            counts = (usage["prompt_tokens"], usage["total_tokens"])
            results.append((text, choices[-1]["finish_reason"], scored, counts))
        assert accepted > 0
        return results


def strike(engine, victim):
    pids = {"replica": engine["pid"], "orchestrator": engine["orchestrator_pid"]}
    os.kill(pids.get(victim, engine["shards"][-1]["pid"]), signal.SIGSTOP if victim == "paused" else signal.SIGKILL)


def pids_of(engine):
    return [engine["orchestrator_pid"], *(shard["pid"] for shard in engine["shards"])]


def gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@slow
@pytest.mark.timeout(1500)
@pytest.mark.parametrize(
    ("ranks", "victims"),
    [(1, ["shard"]), (1, ["orchestrator", "paused", "replica"]), (2, ["shard", "orchestrator", "paused", "replica"])],
    ids=lambda value: value if isinstance(value, int) else "+".join(value),
)
def test_eight_streams_end_as_if_nothing_had_happened(tiny_model, tiny_draft, ranks, victims):
    with start(tiny_model, tiny_draft, "--tp", ranks) as server, ThreadPoolExecutor(8) as pool:
        expected = Streams(server.ready(), pool).finish()
        for victim in victims:
            standby = server.standby()
            old = server.engine()
            streams = Streams(server, pool)
            wait_for(streams.under_way)
            strike(old, victim)
            assert streams.finish() == expected, victim
            if victim == "replica":  # the only pause that is sure to be long enough
                assert all(any(line.startswith(":") for line in lines) for lines in streams.lines), "not kept alive"

            new = server.engine()
            stats = server.wait_until_idle()
            assert (new["replica"] == old["replica"]) == (victim != "replica")
            assert new["restarts"] == (0 if victim == "replica" else old["restarts"] + 1)
            assert (pids_of(new) == standby) == (victim != "replica")
            assert stats["free_pages"] + stats["cached_pages"] == new["report"]["pages"]
            assert all(map(gone, pids_of(old) + (standby if victim == "replica" else [])))
        if "paused" in victims:
            assert f"shard {ranks - 1}:\n  no answer" in server.logs()
        server.process.terminate()
        assert server.wait() == 0
        server.assert_left_nothing()


@slow
def test_a_dead_or_paused_standby_is_replaced_and_the_engine_goes_on(tiny_model, tiny_draft):
    with start(tiny_model, tiny_draft) as server, ThreadPoolExecutor(8) as pool:
        expected = Streams(server.ready(), pool).finish()
        engine = server.engine()
        for victim, number in ((0, signal.SIGKILL), (1, signal.SIGSTOP)):
            old = server.standby()
            streams = Streams(server, pool)
            os.kill(old[victim], number)
            assert streams.finish() == expected
            wait_for(lambda old=old: all(map(gone, old)))
            assert set(server.standby()).isdisjoint(old)
        assert pids_of(server.engine()) == pids_of(engine)
        assert f'outrider_standby_ready{{replica="{engine["replica"]}"}} 1.0' in server.http.get("/metrics").text

        # Both at once: the restart must not wait for the standby's paused shard.
        streams = Streams(server, pool)
        wait_for(streams.under_way)
        os.kill(server.standby()[1], signal.SIGSTOP)
        strike(engine, "shard")
        assert streams.finish() == expected
        assert server.engine()["restarts"] == 1


@slow
def test_streams_move_to_the_other_engine_while_theirs_restarts(tiny_model, tiny_draft):
    with start(tiny_model, tiny_draft, "--min-engines", 2, standby=False) as server, ThreadPoolExecutor(8) as pool:
        expected = Streams(server.ready(), pool).finish()
        streams = Streams(server, pool)
        wait_for(streams.under_way)
        engine = max(server.http.get("/server_info").json()["engines"], key=lambda each: each["scheduler"]["running"])
        strike(engine, "shard")
        assert streams.finish() == expected
        wait_for(lambda: len(server.http.get("/server_info").json()["engines"]) == 2, START_S)
        restarted = next(each for each in server.http.get("/server_info").json()["engines"] if each["restarts"])
        assert restarted["scheduler"]["steps"] == 0


@slow
@pytest.mark.timeout(1500)
def test_a_request_that_kills_engines_is_found_out_and_a_hung_shard_shows_its_stack(tiny_model, tiny_draft):
    faulty = {"PYTHONPATH": os.pathsep.join([str(ROOT / "tests" / "raydeploy" / "faulty"), str(ROOT)])}
    with start(tiny_model, tiny_draft, env=faulty) as server, ThreadPoolExecutor(8) as pool:
        expected = Streams(server.ready(), pool).finish()
        streams = Streams(server, pool)
        wait_for(streams.under_way)
        reply = server.http.post("/v1/completions", json={"prompt": [101, 102, 103, 104]}, timeout=START_S)
        assert (reply.status_code, reply.json()["error"]["code"]) == (422, "request_fails_engines")
        assert streams.finish() == expected
        assert server.engine()["restarts"] == 3

        with pytest.raises(httpx.ReadTimeout):
            server.http.post("/v1/completions", json={"prompt": [111, 112, 113, 114]}, timeout=2)
        wait_for(lambda: "the engine has stalled" in server.logs())
        assert "prefill chunks [4]" in server.logs()
        assert "in hang_in_the_test" in server.logs()


@slow
def test_a_shard_that_is_paused_while_idle_fails_the_health_check_and_is_replaced(tiny_model, tiny_draft):
    with start(tiny_model, tiny_draft, standby=False) as server:
        strike(server.ready().engine(), "paused")
        wait_for(lambda: not server.healthy())
        wait_for(server.healthy, START_S)
        assert server.engine()["restarts"] == 1


@slow
def test_a_frozen_engine_replica_does_not_hide_the_other(tiny_model, tiny_draft):
    with start(tiny_model, tiny_draft, "--min-engines", 2) as server:
        frozen, other = server.ready().http.get("/server_info").json()["engines"]
        process = psutil.Process(frozen["pid"])
        process.suspend()
        try:
            assert server.healthy()
            assert [each["replica"] for each in server.http.get("/server_info").json()["engines"]] == [other["replica"]]
            assert other["replica"] in server.http.get("/metrics").text
        finally:
            process.resume()


@slow
def test_a_silent_api_replicas_requests_are_aborted_and_go_on_if_it_wakes(tiny_model, tiny_draft):
    body = {"prompt": "Once", "max_tokens": 2500, "ignore_eos": True, "temperature": 0, "n": 3, "speculate": False}
    with start(tiny_model, tiny_draft, "--max-running-requests", 1) as server, ThreadPoolExecutor() as pool:
        reply = pool.submit(server.ready().http.post, "/v1/completions", json=body, timeout=START_S)
        wait_for(lambda: server.stats()["waiting"] == 2)
        (api,) = (each for each in server.processes() if "ServeReplica:outrider:api" in each.cmdline()[0])
        api.suspend()
        wait_for(lambda: "requests of an API replica silent" in server.logs())
        api.resume()
        assert len({choice["text"] for choice in reply.result().json()["choices"]}) == 1
        assert reply.result().json()["usage"]["completion_tokens"] == 7500


@slow
def test_sigterm_lets_open_streams_finish(tiny_model, tiny_draft):
    with start(tiny_model, tiny_draft, "--max-running-requests", 8) as server, ThreadPoolExecutor(8) as pool:
        expected = Streams(server.ready(), pool).finish()
        streams = Streams(server, pool)
        wait_for(streams.under_way)
        server.process.terminate()
        assert streams.finish() == expected
        assert server.wait() == 0
        server.assert_left_nothing()
