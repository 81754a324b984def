"""Replicas come and go under load, and `args` change, on a real cluster."""

import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import yaml

from tests.engine.support import greedy, make_llm
from tests.raydeploy.asking import read_events, scrape
from tests.raydeploy.clusters import SHORT, deploy, healthy, status, tiny_config
from tests.raydeploy.processes import START_S, wait_for

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1500), pytest.mark.parametrize("cluster", [2], indirect=True)]


class Streamers:
    """Clients that each ask again as soon as their stream has ended. Any reply but the expected one fails."""

    def __init__(self, url, count, tokens, expected):
        self._http = httpx.Client(base_url=url, timeout=START_S, trust_env=False, limits=httpx.Limits())
        self._stop = threading.Event()
        self._pool = ThreadPoolExecutor(count)
        self.finished = 0
        self._futures = [self._pool.submit(self._run, tokens, expected) for _ in range(count)]

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._stop.set()
        for future in self._futures:
            future.result()

    def _run(self, tokens, expected):
        while not self._stop.is_set():
            reply = self._http.post("/v1/completions", json=SHORT | {"max_tokens": tokens, "stream": True})
            lines = "".join(f"{line}\n\n" for line in reply.raise_for_status().text.split("\n\n") if "{" in line)
            assert "".join(event["choices"][0]["text"] for event in read_events(lines)) == expected
            self.finished += 1


def text_of(model, tokens):
    return make_llm(model, device="cpu").generate(["Once"], greedy(tokens))[0].text


def test_both_kinds_of_replica_scale_up_and_down_and_no_stream_or_count_is_lost(
    cluster, environment, tiny_model, tmp_path
):
    sizes = {"max_engines": 2, "max_api_replicas": 2, "max_running_requests": 4}
    apart = [{"name": "api", "max_replicas_per_node": 1}]  # so that one is not on the proxy's node
    delays = {"scale_up_delay": 3, "scale_down_delay": 3}
    path, http = tiny_config(tmp_path, tiny_model, sizes | delays, deployments=apart)
    deploy(cluster, path, environment)
    short = text_of(tiny_model, 100)
    long = text_of(tiny_model, 2500)
    highest = {}
    wait_for(lambda: healthy(http), START_S)

    def replicas():
        time.sleep(1)
        metrics = scrape(http)
        for name in ("output_tokens_total", "round_tokens_total"):
            for labels, value in metrics[name].items():
                assert value >= highest.get((name, labels), 0)
                highest[name, labels] = value
        return len(metrics["requests_open"]), len(metrics["engine_up"])

    assert replicas() == (1, 1)
    with Streamers(http.base_url, 1, 2500, long) as patient:
        with Streamers(http.base_url, 90, 100, short):
            wait_for(lambda: replicas() == (2, 2), START_S)
            wait_for(lambda: replicas() and sum(map(bool, highest.values())) == 4, START_S)
            assert [replicas() for _ in range(6)] == [(2, 2)] * 6, "whichever replica answers"
        wait_for(lambda: replicas() == (1, 1), START_S)
    assert patient.finished
    wait_for(lambda: status(cluster, environment)["outrider"]["status"] == "RUNNING")


def test_a_change_of_args_loses_no_stream_and_a_bad_one_leaves_the_old_replicas_serving(
    cluster, environment, tiny_model, tiny_draft, tmp_path
):
    path, http = tiny_config(tmp_path, tiny_model)
    deploy(cluster, path, environment)
    expected = text_of(tiny_model, 600)
    wait_for(lambda: healthy(http), START_S)

    def change(until, **args):
        deploy(cluster, tiny_config(tmp_path, tiny_model, args, http.base_url.port)[0], environment)
        return wait_for(lambda: (app := status(cluster, environment)["outrider"])["status"] == until and app, START_S)

    with Streamers(http.base_url, 4, 600, expected) as streamers:
        assert "did you mean max_engines?" in change("DEPLOY_FAILED", max_engine=2)["message"]
        change("RUNNING", speculative_draft_model_path=str(tiny_draft))
        info = http.get("/server_info").json()
        assert [engine["report"]["algorithm"] for engine in info["engines"]] == ["eagle3"]
        assert info["settings"]["speculative_draft_model_path"] == str(tiny_draft)
        so_far = streamers.finished
        wait_for(lambda: streamers.finished > so_far + 4, START_S)


def test_two_applications_share_a_cluster_and_conversations_return_to_their_engines(
    cluster, environment, tiny_model, tmp_path
):
    path, http = tiny_config(tmp_path, tiny_model)
    config = yaml.safe_load(path.read_text())
    (app,) = config["applications"]
    names = {"one": {}, "two": {"min_engines": 2, "min_api_replicas": 2}}
    config["applications"] = [
        app | {"name": name, "route_prefix": f"/{name}", "args": app["args"] | {"served_model_name": name} | args}
        for name, args in names.items()
    ]
    path.write_text(yaml.safe_dump(config))
    deploy(cluster, path, environment)
    wait_for(lambda: [app["status"] for app in status(cluster, environment).values()] == ["RUNNING"] * 2, START_S)
    one, two = (httpx.Client(base_url=f"{http.base_url}/{name}", trust_env=False, timeout=60) for name in names)
    assert one.post("/v1/completions", json=SHORT).json()["model"] == "one"

    chats = [[{"role": "user", "content": f"{number} is the number that we shall speak of"}] for number in range(16)]
    lengths = [0] * len(chats)
    for _, (number, messages) in itertools.product(range(3), enumerate(chats)):
        reply = two.post("/v1/chat/completions", json={"messages": messages, "max_tokens": 2}).json()
        assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] >= lengths[number] - 16
        lengths[number] = reply["usage"]["prompt_tokens"]
        messages += [{"role": "assistant", "content": "Very well"}, {"role": "user", "content": "Go on, then. " * 4}]

    first = scrape(one)
    second = scrape(two)
    assert [len(each["engine_up"]) for each in (first, second)] == [1, 2]
    assert all(second["round_requests_total"].values())
    assert (len(second["output_tokens_total"]), sum(second["output_tokens_total"].values())) == (2, 96)
    assert sum(first["output_tokens_total"].values()) == 16
    assert sum(n for labels, n in second["http_responses_total"].items() if "/v1/chat/completions" in labels) == 48
