"""Pauses and weight updates on real servers. Each expected text comes from a fresh engine on the same checkpoint."""

import json
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import httpx
import pytest
import torch

from raydeploy.settings import ADMIN_KEY_VARIABLE
from tests.engine.support import greedy, make_llm
from tests.raydeploy.asking import scrape
from tests.raydeploy.clusters import deploy, healthy, tiny_config
from tests.raydeploy.processes import START_S, Server, wait_for
from tests.tiny import edit_checkpoint, fine_tune

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1500)]

KEY = "ordinary-sesame"
ADMIN_KEY = "admin-sesame"
PROMPT = "Once upon a time, long ago and far away, there was"  # several pages, so that stale KV would show
SHORT = 40
LONG = 1200


@cache
def text_of(model, tokens):
    return make_llm(model, device="cpu").generate([PROMPT], greedy(tokens))[0].text


def body(tokens, **fields):
    return {"prompt": PROMPT, "temperature": 0, "ignore_eos": True, "max_tokens": tokens} | fields


def complete(http, tokens=SHORT):
    return (
        http.post("/v1/completions", json=body(tokens), timeout=START_S).raise_for_status().json()["choices"][0]["text"]
    )


def admin(http, route, **fields):
    return http.post(route, json=fields, headers={"Authorization": f"Bearer {ADMIN_KEY}"}, timeout=START_S)


def update(http, folder, **fields):
    return admin(http, "/update_weights_from_disk", model_path=str(folder), **fields)


class Stream:
    """A completion that is read in the background. The constructor returns at its first text."""

    def __init__(self, http, tokens=LONG, n=1):
        self.texts = [""] * n
        self.reasons = [None] * n
        self._thread = threading.Thread(target=self._read, args=(http, body(tokens, n=n, stream=True)))
        self._thread.start()
        wait_for(lambda: any(self.texts), START_S)

    def _read(self, http, request):
        with http.stream("POST", "/v1/completions", json=request, timeout=START_S) as response:
            for line in response.iter_lines():
                for choice in json.loads(line.removeprefix("data: "))["choices"] if "{" in line else ():
                    self.texts[choice["index"]] += choice["text"]
                    self.reasons[choice["index"]] = choice["finish_reason"]

    def finish(self):
        self._thread.join()
        return self.texts


def start(model, *flags, **options):
    flags = ("--model", model, "--dtype", "float32", "--max-total-tokens", 16384, "--admin-api-key", ADMIN_KEY, *flags)
    return Server(*flags, env={"OMP_NUM_THREADS": "1,1"}, **options)


@pytest.fixture(scope="module")
def tuned(tiny_model, tmp_path_factory):
    folder = fine_tune(tiny_model, tmp_path_factory.mktemp("tuned"))
    assert text_of(folder, SHORT) != text_of(tiny_model, SHORT)
    return folder


@pytest.fixture(scope="class")
def server(tiny_model, tiny_draft):
    flags = ("--api-key", KEY, "--speculative-draft-model-path", tiny_draft, "--watchdog-timeout", 4)
    with start(tiny_model, *flags, standby=True) as running:
        running.http.headers["Authorization"] = f"Bearer {KEY}"
        yield running.ready()


class TestOneEngine:
    """These share a server, and each leaves it as the next expects it."""

    def test_only_the_admin_key_opens_the_admin_routes_and_it_opens_no_others(self, server):
        def status(route, key, method="POST"):
            headers = {"Authorization": f"Bearer {key}"} if key else {}
            return httpx.request(method, server.url + route, headers=headers, trust_env=False).status_code

        for route in ("/pause_generation", "/continue_generation", "/update_weights_from_disk", "/flush_cache"):
            assert [status(route, key) for key in (KEY, "wrong", None)] == [403, 401, 401]
        assert [status(route, ADMIN_KEY) for route in ("/continue_generation", "/flush_cache")] == [200, 200]
        assert [status("/model_info", key, "GET") for key in (KEY, ADMIN_KEY, None)] == [200, 401, 401]

    @pytest.mark.parametrize("mode", ["in_place", "retract"])
    def test_a_paused_stream_goes_on_with_its_text_and_trips_no_check(self, server, tiny_model, mode):
        http = server.http
        stream = Stream(http)
        assert admin(http, "/pause_generation", mode=mode).json()["status"] == "ok"
        paused = server.engine()
        with ThreadPoolExecutor() as pool:
            queued = pool.submit(complete, http)
            time.sleep(6)  # longer than the watchdog's timeout
            assert server.healthy()
            assert http.get("/health_generate").status_code == 200
            assert [*scrape(http)["engine_paused"].values()] == [1]
            assert admin(http, "/flush_cache").status_code == (200 if mode == "retract" else 400)
            later = server.engine()
            assert (later["restarts"], later["scheduler"]["steps"]) == (
                paused["restarts"],
                paused["scheduler"]["steps"],
            )
            assert (stream.reasons, queued.done()) == ([None], False)
            admin(http, "/continue_generation").raise_for_status()
            assert queued.result() == text_of(tiny_model, SHORT)
        assert stream.finish() == [text_of(tiny_model, LONG)]

    def test_a_pause_aborts_by_default_and_outlasts_a_restart(self, server):
        stream = Stream(server.http)
        admin(server.http, "/pause_generation").raise_for_status()
        stream.finish()
        assert stream.reasons == ["abort"]
        before = server.engine()
        os.kill(before["shards"][0]["pid"], signal.SIGKILL)
        wait_for(lambda: [*scrape(server.http)["engine_restarts_total"].values()] > [before["restarts"]], START_S)
        assert server.stats()["paused"]
        admin(server.http, "/continue_generation").raise_for_status()

    def test_a_broken_update_leaves_the_old_model_serving(self, server, tiny_model, tmp_path):
        http = server.http
        shard = server.engine()["shards"]
        cut = fine_tune(tiny_model, tmp_path / "cut")
        os.truncate(cut / "model.safetensors", 1000)
        for path, cause in ((cut, "incomplete"), (tmp_path / "absent", "not a folder"), ("a\0b", "")):
            response = update(http, path)
            assert (response.status_code, response.json()["success"]) == (400, False)
            assert cause in response.json()["message"]
        assert server.engine()["shards"] == shard, "the check refused these, so the engine was left alone"

        diverged = fine_tune(tiny_model, tmp_path / "diverged")
        edit_checkpoint(diverged, tensors={"model.norm.weight": torch.full((64,), torch.nan)})
        response = update(http, diverged, weight_version="bad")
        assert (response.status_code, "NaN" in response.json()["message"]) == (400, True)
        assert complete(http) == text_of(tiny_model, SHORT)
        assert http.get("/model_info").json()["weight_version"] == "default"
        assert {labels[1]: count for labels, count in scrape(http)["weight_loads_total"].items()}["failed"] == 1

    def test_an_update_finishes_paused_replies_on_the_old_weights_and_stays_paused(self, server, tiny_model, tuned):
        http = server.http
        stream = Stream(http, n=2)
        admin(http, "/pause_generation", mode="in_place").raise_for_status()
        with ThreadPoolExecutor() as pool:
            queued = pool.submit(complete, http)
            wait_for(lambda: server.stats()["waiting"])
            reply = update(http, tuned, weight_version="v2").json()
            assert (reply["success"], reply["num_paused_requests"]) == (True, 1)
            assert stream.finish() == [text_of(tiny_model, LONG)] * 2
            assert (server.stats()["paused"], queued.done()) == (True, False)
            admin(http, "/continue_generation").raise_for_status()
            assert queued.result() == text_of(tuned, SHORT)
        info = http.get("/model_info").json()
        assert (info["model_path"], info["weight_version"]) == (str(tuned), "v2")
        assert server.engine()["report"]["algorithm"] == "eagle3"

    def test_the_update_outlasts_a_killed_shard_and_a_killed_engine_replica(self, server, tuned):
        update(server.http, tuned).raise_for_status()
        for victim in (lambda engine: engine["shards"][0]["pid"], lambda engine: engine["pid"]):
            pid = victim(server.engine())
            stream = Stream(server.http)
            os.kill(pid, signal.SIGKILL)
            assert stream.finish() == [text_of(tuned, LONG)]
            assert complete(server.http) == text_of(tuned, SHORT)

    def test_an_update_can_abort_and_can_reuse_its_folder(self, server, tiny_model, tmp_path):
        folder = fine_tune(tiny_model, tmp_path / "latest", seed=1)
        update(server.http, folder).raise_for_status()
        first = complete(server.http)
        fine_tune(tiny_model, folder, seed=2)
        stream = Stream(server.http, n=2)
        admin(server.http, "/pause_generation", mode="in_place").raise_for_status()  # so that it cannot finish first
        update(server.http, folder, abort_all_requests=True).raise_for_status()
        admin(server.http, "/continue_generation").raise_for_status()
        stream.finish()
        assert set(stream.reasons) == {"abort"}
        assert complete(server.http) == text_of(folder, SHORT) != first

    def test_the_admin_key_is_in_no_log_or_reply_and_sigterm_ends_a_paused_server(self, server):
        assert ADMIN_KEY not in server.output + server.logs() + server.http.get("/server_info").text
        stream = Stream(server.http)
        admin(server.http, "/pause_generation", mode="in_place").raise_for_status()
        server.process.terminate()
        stream.finish()
        assert (stream.reasons, server.wait()) == (["abort"], 0)


@pytest.mark.parametrize(
    "layout",
    [("--dp-size", 2, "--min-api-replicas", 2), ("--tp-size", 2, "--dp-size", 2, "--enable-dp-attention")],
    ids=["replicas", "dp-attention"],
)
def test_under_traffic_no_request_is_lost_and_no_reply_mixes_weights(tiny_model, tuned, layout):
    old = text_of(tiny_model, SHORT)
    new = text_of(tuned, SHORT)
    updated = threading.Event()

    def ask_until_updated(url):
        seen = set()
        while True:
            last = updated.is_set()
            # A new connection each time, so that every API replica gets some.
            reply = httpx.post(f"{url}/v1/completions", json=body(SHORT, n=4), timeout=START_S, trust_env=False)
            (text,) = {choice["text"] for choice in reply.raise_for_status().json()["choices"]}
            seen.add(text)
            if last:
                assert text == new
                return seen

    with start(tiny_model, *layout) as server, ThreadPoolExecutor() as pool:
        assert complete(server.ready().http) == old
        assert [load["dp_rank"] for load in server.http.get("/v1/loads").json()["loads"]] == [0, 1]
        clients = [pool.submit(ask_until_updated, server.url) for _ in range(3)]
        try:
            updating = pool.submit(update, server.http, tuned)
            wait_for(lambda: not all(scrape(server.http)["engine_up"].values()), START_S)
            assert admin(server.http, "/pause_generation").status_code == 409
            assert server.healthy()
            updating.result().raise_for_status()
        finally:
            updated.set()
        assert set().union(*(client.result() for client in clients)) == {old, new}


@pytest.fixture
def environment(environment):
    return environment | {ADMIN_KEY_VARIABLE: ADMIN_KEY}


@pytest.mark.parametrize("cluster", [2], indirect=True)
def test_an_added_engine_loads_the_update_and_a_redeploy_forgets_it(cluster, environment, tiny_model, tuned, tmp_path):
    def redeploy(args, engines):
        deployments = [{"name": "engine", "num_replicas": engines}]
        path, client = tiny_config(tmp_path, tiny_model, {"standby": False} | args, port, deployments=deployments)
        deploy(cluster, path, environment)
        return client

    port = None
    http = redeploy({}, 1)
    port = http.base_url.port
    wait_for(lambda: healthy(http), START_S)
    update(http, tuned, weight_version="v2").raise_for_status()

    redeploy({}, 2)  # as the autoscaler does, this changes the number of replicas and rebuilds nothing
    engines = wait_for(lambda: len(found := http.get("/server_info").json()["engines"]) == 2 and found, START_S)
    assert [engine["weight_version"] for engine in engines] == ["v2", "v2"]
    assert {complete(http) for _ in range(8)} == {text_of(tuned, SHORT)}

    redeploy({"max_running_requests": 7}, 1)

    def is_redeployed():
        info = http.get("/server_info").json()
        versions = [engine["weight_version"] for engine in info["engines"]]
        return info["max_running_requests"] == 7 and versions == ["default"]

    wait_for(is_redeployed, START_S)
    assert complete(http) == text_of(tiny_model, SHORT)
    assert http.get("/model_info").json()["weight_version"] == "default"
