"""A real server whose draft learns, on two ranks."""

import os
import shutil
import signal

import pytest

from tests.engine.support import random_prompts
from tests.raydeploy.api.admin.test_admin import Stream, admin, complete, start, text_of, update
from tests.raydeploy.asking import scrape
from tests.raydeploy.processes import START_S, wait_for
from tests.tiny import fine_tune

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1500)]

LONG = 2000


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("learned")


@pytest.fixture(scope="module")
def server(tiny_model, directory):
    flags = ("--speculative-learn", "--speculative-learn-dir", directory, "--speculative-learn-share", 1)
    with start(tiny_model, *flags, "--tp-size", 2, "--no-speculative-adaptive") as running:
        yield running.ready()


def status(server):
    engines = server.http.get("/server_info").json()["engines"]
    return (engines and engines[0]["scheduler"]["draft"]) or {"version": -1}


def saved_version(directory):
    return int((directory / "latest").readlink().name.split("-")[1])


def send_traffic(server):
    body = {"prompt": random_prompts(*[6] * 16), "max_tokens": 100, "temperature": 0, "ignore_eos": True}
    server.http.post("/v1/completions", json=body, timeout=START_S).raise_for_status()


class TestLearning:
    """These share a server, and each leaves it as the next expects it."""

    def test_no_route_samples_a_request_that_is_salted_or_opts_out(self, server):
        chat = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 16, "ignore_eos": True}
        bodies = {
            "/v1/completions": {"prompt": "Hello", "max_tokens": 16, "ignore_eos": True},
            "/v1/chat/completions": chat,
            "/v1/messages": chat,
            "/v1/responses": {"input": "Hello", "max_output_tokens": 16, "ignore_eos": True},
            "/generate": {"text": "Hello", "sampling_params": {"max_new_tokens": 16, "ignore_eos": True}},
        }
        for route, body in bodies.items():
            for private in ({"learn": False}, {"cache_salt": "tenant"}):
                server.http.post(route, json=body | private).raise_for_status()
        server.http.post("/v1/completions", json=bodies["/v1/completions"] | {"max_tokens": 200}).raise_for_status()
        wait_for(lambda: status(server)["learning"]["sample_tokens"] >= 199)
        assert status(server)["learning"]["sample_tokens"] < 199 + 15

    def test_a_stream_keeps_its_text_through_swaps_and_a_failover(self, server, tiny_model, directory):
        send_traffic(server)
        stream = Stream(server.http, LONG)
        first = status(server)["version"]
        wait_for(lambda: status(server)["version"] >= first + 2, START_S)
        wait_for(lambda: saved_version(directory) >= first + 2)
        assert stream.reasons == [None]
        os.kill(server.engine()["shards"][0]["pid"], signal.SIGKILL)
        assert stream.finish() == [text_of(tiny_model, LONG)]
        assert server.engine()["restarts"] == 1
        assert status(server)["version"] >= first + 2

    def test_it_learns_while_idle_and_the_metrics_show_it(self, server):
        send_traffic(server)
        before = status(server)["version"]
        wait_for(lambda: status(server)["version"] > before, START_S)
        metrics = scrape(server.http)
        (replica,) = metrics["draft_version"]
        assert metrics["draft_version"][replica] > before
        assert 0 < metrics["learn_held_out_acceptance"][replica] < 1
        assert metrics["learn_seconds_total"][*replica, "idle"] > 0

    def test_an_admin_loads_a_draft_under_a_stream(self, server, tiny_model, tiny_draft, directory, tmp_path):
        copy = shutil.copytree(directory / "latest", tmp_path / "copy")
        assert server.http.post("/update_draft_from_disk", json={"draft_path": str(copy)}).status_code == 401
        stream = Stream(server.http, 400)
        refused = admin(server.http, "/update_draft_from_disk", draft_path=str(tiny_draft))
        assert refused.status_code == 400 and "redeploy" in refused.json()["message"]
        before = status(server)["version"]
        assert admin(server.http, "/update_draft_from_disk", draft_path=str(copy)).json()["success"]
        assert status(server)["version"] > before
        assert stream.finish() == [text_of(tiny_model, 400)]

    def test_learning_goes_on_after_a_weight_update(self, server, tiny_model, directory, tmp_path):
        tuned = fine_tune(tiny_model, tmp_path / "tuned")
        saved = saved_version(directory)
        assert update(server.http, tuned).json()["success"]
        assert complete(server.http) == text_of(tuned, 40)
        wait_for(lambda: status(server)["version"] >= saved)
