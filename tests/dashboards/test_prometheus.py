"""A real Prometheus, with the committed config, scrapes a server under load and answers every committed query."""

import contextlib
import math
import re
import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import httpx
import pytest

from tests.dashboards.files import ALERTS, DASHBOARDS, PROMETHEUS
from tests.raydeploy.processes import Server, free_port, wait_for

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("prometheus"), reason="needs prometheus on the PATH"),
]

CLIENTS = 6
PANELS = {
    f"{name}: {panel['title']}: {target['refId']}": target
    for name, dashboard in DASHBOARDS.items()
    for panel in dashboard["panels"]
    for target in panel["targets"]
}


class Prometheus:
    def __init__(self, port):
        self.http = httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False)
        self.deployment = self.moment = None

    def ready(self):
        with contextlib.suppress(httpx.TransportError):
            return self.http.get("/-/ready").status_code == 200

    def get(self, path, **params):
        reply = self.http.get(f"/api/v1/{path}", params=params)
        assert reply.status_code == 200, reply.text
        return reply.json()["data"]

    def query(self, text):
        """With Grafana's variables filled in. Like a panel, it shows no series whose value is not a number."""
        for variable, value in (("$deployment", self.deployment), ("$__rate_interval", "1m"), ("$__range", "1h")):
            text = text.replace(variable, value)
        found = self.get("query", query=text, time=self.moment or time.time())["result"]
        return [(each["metric"], value) for each in found if math.isfinite(value := float(each["value"][1]))]


@contextlib.contextmanager
def scraping(server, folder):
    shutil.copytree(PROMETHEUS, folder, dirs_exist_ok=True)
    targets = folder / "targets.yml"
    port = free_port()
    targets.write_text(targets.read_text().replace("127.0.0.1:8000", f"127.0.0.1:{server.port}"))
    command = ["prometheus", "--config.file=prometheus.yml", "--storage.tsdb.path=data"]
    with subprocess.Popen([*command, f"--web.listen-address=127.0.0.1:{port}"], cwd=folder) as process:
        try:
            prometheus = Prometheus(port)
            prometheus.deployment = f"127.0.0.1:{server.port}"
            wait_for(prometheus.ready)
            yield prometheus
        finally:
            process.kill()


def keep_busy(server, client, stop):
    body = {"prompt": f"Once upon a time there were {client} bears. " * 4, "temperature": 0, "ignore_eos": True}
    headers = {"Authorization": "Bearer sesame"}
    while not stop.is_set():
        server.http.post("/v1/completions", json=body | {"max_tokens": 40}, headers=headers).raise_for_status()
        assert server.http.post("/v1/completions", json=body).status_code == 401


@pytest.fixture(scope="module")
def prometheus(tiny_model, tiny_draft, tmp_path_factory):
    """It answers for a moment at which scrapes of the load fill a rate's minute, so that nothing is extrapolated far.

    It has no API key, and the server needs one.
    """
    flags = ("--model", tiny_model, "--speculative-draft-model-path", tiny_draft, "--max-total-tokens", 8192)
    parallel = ("--tp", 2, "--dp", 2, "--enable-dp-attention", "--min-api-replicas", 2)
    flags += ("--no-speculative-adaptive",)  # the tuner might verify no draft between two scrapes
    with contextlib.ExitStack() as stack:
        with Server(*flags, *parallel, "--api-key", "sesame", env={"OMP_NUM_THREADS": "1,1"}, standby=True) as server:
            prometheus = stack.enter_context(scraping(server.ready(), tmp_path_factory.mktemp("prometheus")))
            stop = Event()
            scrapes = "count_over_time(outrider_engine_up[5m]) >= 5"
            with ThreadPoolExecutor(CLIENTS) as pool:
                clients = [pool.submit(keep_busy, server, client, stop) for client in range(CLIENTS)]
                try:
                    wait_for(lambda: time.sleep(1) or prometheus.query(scrapes), 150)
                    prometheus.moment = time.time()
                finally:
                    stop.set()
            for client in clients:
                client.result()
        yield prometheus


@pytest.mark.parametrize("name", PANELS)
def test_a_panels_query_returns_data_with_the_labels_of_its_legend(prometheus, name):
    found = prometheus.query(PANELS[name]["expr"])
    assert found
    assert all(set(re.findall(r"{{(\w+)}}", PANELS[name]["legendFormat"])) <= set(labels) for labels, _ in found)


def test_a_query_of_a_misspelt_metric_returns_none(prometheus):
    query = PANELS["serving: Output tokens a second: A"]["expr"]
    assert prometheus.query(query) and not prometheus.query(query.replace("output_tokens", "output_token"))


def test_the_figures_are_those_of_the_load(prometheus):
    def shown(title):
        ((_, value),) = prometheus.query(PANELS[f"{title}: A"]["expr"])
        return value

    assert (shown("cluster: Working engines"), shown("cluster: API replicas"), shown("cluster: Restarts")) == (1, 2, 0)
    assert shown("serving: Output tokens a second") / shown("serving: Requests") == pytest.approx(40, rel=0.2)
    assert 0.5 < shown("serving: Prefix cache hits") < 1
    assert shown("speculation: Rounds with no drafts") == 0
    assert 0 < shown("speculation: First draft accepted") < 1
    assert shown("speculation: Tokens a round") == pytest.approx(
        1 / (1 - shown("speculation: Output from drafts")), rel=0.1
    )
    assert 1 < shown("speculation: Batch size") <= CLIENTS


@pytest.mark.parametrize("name", DASHBOARDS)
def test_the_deployment_variable_offers_the_server(prometheus, name):
    metric, label = re.fullmatch(
        r"label_values\((.+), (\w+)\)", DASHBOARDS[name]["templating"]["list"][1]["query"]
    ).groups()
    assert {labels[label] for labels, _ in prometheus.query(metric)} == {prometheus.deployment}


@pytest.mark.parametrize("name", ALERTS)
def test_an_alert_is_loaded_and_what_it_selects_exists(prometheus, name):
    (rule,) = (rule for group in prometheus.get("rules")["groups"] for rule in group["rules"] if rule["name"] == name)
    assert rule["health"] == "ok"
    selectors = re.findall(r"\b(?:outrider_\w+|up)\b(?:{.*?})?", ALERTS[name])
    assert selectors
    for selector in selectors:
        # A status has no series until it is first sent, and this load draws neither a 429 nor a 5xx.
        assert prometheus.query(re.sub(r'status=~?"[^"]+"', 'status!=""', selector)), selector
