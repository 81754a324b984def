"""Changes of model on a real cluster under steady traffic, and SIGTERM."""

import json
import shutil
import threading
import time
from collections import Counter
from concurrent import futures
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.engine.support import greedy, make_llm
from tests.raydeploy.asking import read_events, scrape
from tests.raydeploy.clusters import SHORT, deploy, healthy, status, tiny_config
from tests.raydeploy.processes import START_S, Server, send_without_reading, wait_for
from tests.raydeploy.uploading import Upload

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1500)]
with_room_for_two = pytest.mark.parametrize("cluster", [2], indirect=True)

REQUEST = SHORT | {"model": "fixed", "max_tokens": 16}


def text_of(model):
    return make_llm(model, device="cpu").generate(["Once"], greedy(16))[0].text


@pytest.fixture
def other_model(tiny_model, tmp_path):
    """Its letters have other token ids, so a reply shows which tokenizer was used as well as which engine."""
    folder = shutil.copytree(tiny_model, tmp_path / "other")
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    vocab = tokenizer["model"]["vocab"]
    letters = "abcdefghijklmnopqrstuvwxyz"
    vocab |= dict(zip(letters, [vocab[letter] for letter in reversed(letters)], strict=True))
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    assert text_of(folder) != text_of(tiny_model)
    return folder


class Deployment:
    def __init__(self, cluster, environment, folder, model, **application):
        self._cluster = cluster
        self._environment = environment
        self._folder = folder
        self.http = None
        self.change(model, **application)
        wait_for(lambda: healthy(self.http), START_S)

    def change(self, model, revision=None, **application):
        args = {"served_model_name": "fixed", "standby": False} | ({"revision": revision} if revision else {})
        port = self.http and self.http.base_url.port
        path, self.http = tiny_config(self._folder, model, args, port, **application)
        deploy(self._cluster, path, self._environment)

    def gauge(self, name):
        time.sleep(1)
        return list(scrape(self.http)[name].values())

    def model(self):
        time.sleep(1)
        return self.http.get("/server_info").json()["settings"]["model"]

    def failure(self):
        """Waits until the new engine has failed, and returns why."""

        def engine_if_failed():
            engine = status(self._cluster, self._environment)["outrider"]["deployments"]["engine"]
            return engine["status"] == "DEPLOY_FAILED" and engine

        wait_for(lambda: self.gauge("rollout_failed") == [1], START_S)
        return wait_for(engine_if_failed, START_S)["message"]


class SteadyTraffic:
    """Clients that ask over and over, half of them for streams. `replies` counts their texts, and any failure."""

    def __init__(self, url):
        self.replies = Counter()
        self._url = url
        self._stop = threading.Event()
        self._pool = ThreadPoolExecutor(4)
        self._clients = [self._pool.submit(self._run, stream) for stream in (False, True) * 2]

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._stop.set()
        for client in self._clients:
            client.result()
        print(self.replies)

    def wait_for_more(self, text):
        so_far = self.replies[text]
        wait_for(lambda: self.replies[text] > so_far + 8, START_S)

    def _run(self, stream):
        with httpx.Client(base_url=self._url, timeout=START_S, trust_env=False) as http:
            while not self._stop.wait(0.2):
                reply = http.post("/v1/completions", json=REQUEST | {"stream": stream})
                if reply.status_code != 200:
                    self.replies[reply.status_code, reply.text] += 1
                    continue
                events = read_events(reply.text.removesuffix("data: [DONE]\n\n")) if stream else [reply.json()]
                self.replies["".join(event["choices"][0]["text"] for event in events)] += 1


@with_room_for_two
def test_a_failed_model_change_and_then_a_good_one_lose_no_request(
    cluster, environment, tiny_model, other_model, tmp_path
):
    truncated = shutil.copytree(other_model, tmp_path / "truncated")
    weights = truncated / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[: weights.stat().st_size // 2])
    old_text = text_of(tiny_model)
    new_text = text_of(other_model)
    deployment = Deployment(cluster, environment, tmp_path, tiny_model)
    with SteadyTraffic(deployment.http.base_url) as traffic:
        deployment.change(truncated)
        assert "model.safetensors" in deployment.failure()
        traffic.wait_for_more(old_text)
        assert deployment.model() == str(tiny_model)
        assert deployment.gauge("engine_up") == deployment.gauge("usable_engines") == [1]

        # This request reaches an old API replica, and its body is complete only when the old engine has gone.
        with Upload(deployment.http.base_url.port, REQUEST) as upload:
            wait_for(lambda: sum(deployment.gauge("uploads_open")))
            deployment.change(other_model)
            wait_for(lambda: upload.send_padding() or deployment.model() == str(other_model), START_S)
            code, reply = upload.finish()
        assert (code, reply["choices"][0]["text"]) == (200, new_text)
        traffic.wait_for_more(new_text)
    assert set(traffic.replies) == {old_text, new_text}
    wait_for(lambda: deployment.gauge("rollout_in_progress") == deployment.gauge("rollout_failed") == [0], START_S)

    # Behind the proxy, a client that leaves is no server error.
    with send_without_reading(deployment.http.base_url.port, REQUEST | {"max_tokens": 2500}):
        wait_for(lambda: sum(scrape(deployment.http)["requests_running"].values()))

    def statuses():
        return {labels[-1] for labels in scrape(deployment.http)["http_responses_total"] if "/v1/completions" in labels}

    wait_for(lambda: statuses() != {"200"})
    assert statuses() == {"200", "499"}


@with_room_for_two
def test_a_model_that_only_the_api_cannot_load_leaves_the_old_engine_serving(
    cluster, environment, tiny_model, other_model, tmp_path
):
    (other_model / "generation_config.json").write_text(json.dumps({"do_sample": True, "top_p": 7}))
    old_text = text_of(tiny_model)
    deployment = Deployment(cluster, environment, tmp_path, tiny_model)
    with SteadyTraffic(deployment.http.base_url) as traffic:
        deployment.change(other_model)
        assert "top_p" in deployment.failure()
        traffic.wait_for_more(old_text)

        deployment.change(tiny_model)  # rolling back is deploying the old config again
        wait_for(lambda: deployment.gauge("rollout_in_progress") == deployment.gauge("rollout_failed") == [0], START_S)
    assert set(traffic.replies) == {old_text}


@with_room_for_two
def test_without_room_the_old_model_serves_and_without_surge_requests_wait_for_the_new_one(
    cluster, environment, tiny_model, other_model, tmp_path
):
    old_text = text_of(tiny_model)
    new_text = text_of(other_model)
    deployment = Deployment(cluster, environment, tmp_path, tiny_model)
    with SteadyTraffic(deployment.http.base_url) as traffic:
        deployment.change(other_model, deployments=[{"name": "engine", "max_surge_percent": 0}])
        traffic.wait_for_more(new_text)
        wait_for(lambda: deployment.gauge("rollout_in_progress") == [0], START_S)

        roomless = {"name": "engine", "max_surge_percent": 100, "placement_group_bundles": [{"CPU": 64}]}
        deployment.change(tiny_model, deployments=[roomless])
        wait_for(lambda: deployment.gauge("rollout_in_progress") == [1], START_S)
        time.sleep(30)  # long enough for a new API replica to load its tokenizer
        traffic.wait_for_more(new_text)
        assert (deployment.model(), healthy(deployment.http)) == (str(other_model), True)
    assert set(traffic.replies) == {old_text, new_text}


@with_room_for_two
def test_a_change_of_revision_ends_a_pause_and_each_request_keeps_to_one_version(
    cluster, environment, tiny_model, other_model, tmp_path
):
    """A folder has no revisions, so its files are swapped as the Hugging Face cache would give others."""
    old_text = text_of(tiny_model)
    new_text = text_of(other_model)
    served = shutil.copytree(tiny_model, tmp_path / "served")
    runtime_env = {"env_vars": {"OUTRIDER_ADMIN_API_KEY": "sesame"}}
    deployment = Deployment(cluster, environment, tmp_path, served, runtime_env=runtime_env)
    http = deployment.http
    http.post("/pause_generation", headers={"Authorization": "Bearer sesame"}).raise_for_status()
    with ThreadPoolExecutor(1) as pool, Upload(http.base_url.port, REQUEST) as upload:
        queued = pool.submit(http.post, "/v1/completions", json=REQUEST, timeout=START_S)
        wait_for(lambda: sum(deployment.gauge("requests_waiting")) and sum(deployment.gauge("uploads_open")))
        shutil.copy(other_model / "tokenizer.json", served)
        deployment.change(served, revision="v2", runtime_env=runtime_env)
        wait_for(lambda: upload.send_padding() or futures.wait([queued], timeout=1).done, START_S)
        assert queued.result().json()["choices"][0]["text"] == old_text
        code, reply = upload.finish()
    assert (code, reply["choices"][0]["text"]) == (200, new_text)


@pytest.mark.parametrize("flags", [(), ("--max-api-replicas", 2)], ids=["direct", "proxied"])
def test_sigterm_keeps_the_engine_for_a_request_that_is_still_uploading(tiny_model, flags):
    def refuses():
        try:
            return server.http.post("/v1/completions", json=SHORT).status_code == 503
        except httpx.TransportError:
            return not flags  # the replica's own listener has closed

    with Server("--model", tiny_model, "--max-total-tokens", 8192, "--engine-timeout", 5, *flags) as server:
        with Upload(server.ready().port, SHORT) as upload:
            wait_for(lambda: sum(scrape(server.http)["uploads_open"].values()))
            server.process.terminate()
            wait_for(refuses)
            time.sleep(4)  # an idle engine would have stopped by now
            code, reply = upload.finish()
        assert (code, reply["choices"][0]["text"]) == (200, text_of(tiny_model))
        assert server.wait() == 0
        server.assert_left_nothing()


def test_a_second_signal_does_not_wait_for_an_upload(tiny_model):
    with (
        Server("--model", tiny_model, "--max-total-tokens", 8192) as server,
        Upload(server.ready().port, SHORT) as upload,
    ):
        wait_for(lambda: sum(scrape(server.http)["uploads_open"].values()))
        server.process.terminate()
        server.wait_for_line("Stopping once")
        server.process.terminate()
        with pytest.raises(ConnectionError):  # rather than the 408 that it would get in the end
            upload.response()
        assert server.wait() == 0
        server.assert_left_nothing()
