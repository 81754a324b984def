"""Ray's own tools, and `--address`, on a real cluster of two nodes on this machine."""

import json
import os
import signal

import psutil
import pytest
import yaml

from raydeploy.settings import API_KEY_VARIABLE
from tests.engine.support import greedy, make_llm
from tests.raydeploy.clusters import SHORT, deploy, healthy, serve_tool, status, tiny_config
from tests.raydeploy.processes import START_S, Command, Server, free_port, send_without_reading, wait_for

pytestmark = pytest.mark.slow


def test_serve_run_accepts_the_config_and_the_environments_key(environment, tiny_model, tmp_path):
    path, http = tiny_config(tmp_path, tiny_model)
    with serve_tool("run", "--address", "local", path, env=environment | {API_KEY_VARIABLE: "sesame"}):
        wait_for(lambda: healthy(http), START_S)
        assert http.post("/v1/completions", json=SHORT).status_code == 401
        http.headers["Authorization"] = "Bearer sesame"
        assert http.post("/v1/completions", json=SHORT).json()["usage"]["completion_tokens"] == 16


def test_serve_deploy_streams_to_an_api_replica_on_another_node(cluster, environment, tiny_model, tmp_path):
    on_the_edge = [{"name": "api", "ray_actor_options": {"num_cpus": 0, "resources": {"edge": 1}}}]
    path, http = tiny_config(tmp_path, tiny_model, deployments=on_the_edge)
    deploy(cluster, path, environment)
    wait_for(lambda: healthy(http), START_S)
    assert '"finish_reason":"length"' in http.post("/v1/completions", json=SHORT | {"stream": True}).text
    assert http.post("/v1/completions", json={}).status_code == 400

    def stats():
        return http.get("/server_info").json()["engines"][0]["scheduler"]

    for stream in (False, True):
        before = stats()["steps"]
        with send_without_reading(http.base_url.port, SHORT | {"max_tokens": 2500, "stream": stream}):
            wait_for(lambda: stats()["running"])
        wait_for(lambda: not stats()["running"])
        assert stats()["steps"] - before < 2500


def test_address_deploys_on_a_cluster_and_takes_only_its_own_away(cluster, environment, tiny_model):
    for _ in range(2):
        with Server("--model", tiny_model, "--max-total-tokens", 8192, "--address", cluster[0], env=environment) as run:
            assert run.ready().http.post("/v1/completions", json=SHORT).json()["usage"]["completion_tokens"] == 16
            run.process.terminate()
            assert run.wait() == 0
            wait_for(lambda: not healthy(run.http))


def shards_of(http):
    return [shard for engine in http.get("/server_info").json()["engines"] for shard in engine["shards"]]


@pytest.mark.parametrize("cluster", [1], indirect=True)
def test_ranks_that_fit_no_one_node_span_two(cluster, environment, tiny_model, tiny_draft, tmp_path):
    args = {"tp": 4, "attn_dp_size": 2, "speculative_draft_model_path": str(tiny_draft)}
    path, http = tiny_config(tmp_path, tiny_model, args | {"speculative_adaptive": False})
    deploy(cluster, path, environment)
    (expected,) = make_llm(tiny_model, device="cpu").generate(["Once"], greedy(16))
    wait_for(lambda: healthy(http), START_S)
    nodes = [shard["node"] for shard in shards_of(http)]
    assert (len(nodes), len(set(nodes)), nodes) == (4, 2, sorted(nodes))
    reply = http.post("/v1/completions", json=SHORT | {"n": 4}).json()
    assert [choice["text"] for choice in reply["choices"]] == [expected.text] * 4
    assert reply["usage"]["completion_tokens_details"]["accepted_prediction_tokens"] > 0


@pytest.mark.timeout(1200)
def test_no_deployment_leaves_a_reservation_behind(cluster, environment, tiny_model, tmp_path):
    """The cluster has room for one engine of two ranks, so any leak would keep the next from starting."""

    def reserved():
        with Command(cluster[0], module="tests.raydeploy.reservations", env=environment) as command:
            assert command.wait() == 0
            return json.loads(next(line for line in command.output.splitlines() if line.startswith("{")))

    port = free_port()
    pids = []
    for case in ("plain", "bad model", "plain", "dead shard", "plain"):
        path, http = tiny_config(tmp_path, tmp_path / "absent" if case == "bad model" else tiny_model, {"tp": 2}, port)
        deploy(cluster, path, environment)
        if case == "bad model":
            wait_for(lambda: status(cluster, environment)["outrider"]["status"] == "DEPLOY_FAILED", START_S)
        else:
            wait_for(lambda http=http: healthy(http), START_S)
            wait_for(lambda: reserved() == {"groups": 1, "cpus": 0.8, "shards": 4})  # two are the standby's
            pids += [shard["pid"] for shard in shards_of(http)]
            if case == "dead shard":
                os.kill(pids[-1], signal.SIGKILL)
                wait_for(lambda other=pids[-2]: not psutil.pid_exists(other))
                wait_for(lambda http=http: healthy(http), START_S)
            assert http.post("/v1/completions", json=SHORT).json()["usage"]["completion_tokens"] == 16
        path.write_text(yaml.safe_dump(yaml.safe_load(path.read_text()) | {"applications": []}))
        deploy(cluster, path, environment)
        wait_for(lambda: reserved() == {"groups": 0, "cpus": 0, "shards": 0}, START_S)
        assert not any(map(psutil.pid_exists, pids))
