"""The CPU overlay on a real Ray cluster, with a node on this machine for each pod.

HAProxy has a port on every interface, so it is left out. Requests go where it would send them: to the
port that Serve opens in the API replica.
"""

import contextlib
import json
import re
import tempfile
from pathlib import Path

import httpx
import pytest
import yaml

from raydeploy.embedded import private_environment
from raydeploy.settings import API_KEY_VARIABLE
from tests.k8s.manifests import build_overlay, container_of, groups_of, ray_nodes_of, service_of, variables_of
from tests.raydeploy.processes import START_S, Command, free_port, wait_for

pytestmark = pytest.mark.slow

KEY = {"Authorization": "Bearer sesame"}
REQUEST = {"prompt": "Once", "temperature": 0, "ignore_eos": True}


class Cluster:
    def __init__(self, service, folder, stack):
        self._service = service
        self._stack = stack
        self._port = free_port()
        self._dashboard = free_port()
        self._private = private_environment(folder) | {"RAY_TMPDIR": str(folder), API_KEY_VARIABLE: "sesame"}
        token = {"Authorization": f"Bearer {(folder / 'token').read_text()}"}
        self._serve = httpx.Client(
            base_url=f"http://127.0.0.1:{self._dashboard}/api/serve", headers=token, timeout=60, trust_env=False
        )

    def start_pod(self, name):
        """Returns once it passes its probes, which carry no token."""
        group = groups_of(self._service)[name]
        agent = free_port()
        resources = ray_nodes_of(self._service)["headgroup" if name == "head" else name]["resources"]
        options = {
            "num_cpus": resources["CPU"],
            "resources": {key: amount for key, amount in resources.items() if key not in ("CPU", "memory")},
            "dashboard_agent_listen_port": agent,
        }
        if name == "head":
            options |= {"gcs_server_port": self._port, "include_dashboard": True, "dashboard_port": self._dashboard}
        else:
            options["gcs_address"] = f"127.0.0.1:{self._port}"
        variables = variables_of(group) | self._private | {"OMP_NUM_THREADS": "1,1"}
        variables["RAY_SERVE_ENABLE_DIRECT_INGRESS"] = variables.pop("RAY_SERVE_ENABLE_HA_PROXY")
        del variables["HF_HOME"], variables["TRITON_CACHE_DIR"]
        pod = self._stack.enter_context(Command(json.dumps(options), module="tests.k8s.node", env=variables))
        pod.wait_for_line("is up")
        pod.node = re.search(r"The node (\w+) is up", pod.output)[1]
        for probe in ("startupProbe", "livenessProbe"):
            url = f"http://127.0.0.1:{agent}{container_of(group)[probe]['httpGet']['path']}"
            wait_for(lambda url=url: answers(url))
        return pod

    def deploy(self, config):
        """As the operator does."""
        self._serve.put("applications/", json=config).raise_for_status()

    def status(self):
        return self._serve.get("applications/").json()

    def nodes_of(self, deployment):
        application = self.status()["applications"]["outrider"]
        assert application["status"] != "DEPLOY_FAILED", application
        replicas = application["deployments"].get(deployment, {}).get("replicas", [])
        return [each["node_id"] for each in replicas if each["state"] == "RUNNING"]


def answers(url):
    with contextlib.suppress(httpx.TransportError):
        return httpx.get(url, trust_env=False).status_code == 200


def test_replicas_take_their_own_pods_and_a_stream_outlasts_sigterm_to_its_engines(tiny_model):
    service = service_of(build_overlay("cpu"))
    config = yaml.safe_load(service["spec"]["serveConfigV2"])
    config["applications"][0]["args"]["model"] = str(tiny_model)
    config["http_options"] = {"host": "127.0.0.1", "port": free_port()}
    config["proxy_location"] = "HeadOnly"  # every node is this machine, which has the port once
    with tempfile.TemporaryDirectory(prefix="t") as folder, contextlib.ExitStack() as stack:
        cluster = Cluster(service, Path(folder), stack)
        _, api, engine = map(cluster.start_pod, ("head", "api", "engine"))
        cluster.deploy(config)
        assert wait_for(lambda: cluster.nodes_of("engine"), START_S) == [engine.node]
        assert wait_for(lambda: cluster.nodes_of("api"), START_S) == [api.node]
        (group,) = (each for each in cluster.status()["target_groups"] if each["protocol"] == "HTTP")
        (target,) = group["targets"]
        assert target["port"] != config["http_options"]["port"]
        http = httpx.Client(base_url=f"http://127.0.0.1:{target['port']}", timeout=120, trust_env=False)
        wait_for(lambda: answers(http.base_url.join("/health")), START_S)
        assert answers(http.base_url.join("/metrics"))
        assert http.post("/v1/completions", json=REQUEST).status_code == 401

        spare = cluster.start_pod("engine")
        body = REQUEST | {"max_tokens": 2500, "stream": True, "stream_options": {"include_usage": True}}
        with http.stream("POST", "/v1/completions", json=body, headers=KEY) as stream:
            events = (line.removeprefix("data: ") for line in stream.iter_lines() if line.startswith("data: {"))
            next(events)
            engine.process.terminate()
            assert json.loads([*events][-1])["usage"]["completion_tokens"] == 2500
        engine.wait()  # long before the drain's limit, since the node ends once it is empty
        assert wait_for(lambda: cluster.nodes_of("engine"), START_S) == [spare.node]
        assert http.post("/v1/completions", json=REQUEST, headers=KEY).json()["usage"]["completion_tokens"] == 16
        assert re.findall(r"^outrider_failovers_total.* (\S+)$", http.get("/metrics").text, re.MULTILINE) == ["0.0"]
