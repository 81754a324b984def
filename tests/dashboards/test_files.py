"""The dashboards and Prometheus's files, without a server."""

import shutil
import subprocess
from itertools import combinations

import pytest
import yaml

from dashboards import FOLDER, render
from tests.dashboards.files import ALERTS, DASHBOARDS, PROMETHEUS
from tests.raydeploy.processes import ROOT

needs_promtool = pytest.mark.skipif(not shutil.which("promtool"), reason="needs promtool on the PATH")


def assert_promtool_passes(command, folder):
    done = subprocess.run(["promtool", *command.split()], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_committed_json_is_what_the_generator_gives():
    assert {path.name: path.read_text() for path in FOLDER.iterdir()} == render(), "run `make dashboards`"


@pytest.mark.parametrize("name", DASHBOARDS)
def test_every_panel_is_described_and_follows_the_variables(name):
    assert [each["name"] for each in DASHBOARDS[name]["templating"]["list"]] == ["datasource", "deployment"]
    for panel in DASHBOARDS[name]["panels"]:
        assert panel["description"] and panel["fieldConfig"]["defaults"]["unit"] and panel["targets"]
        assert {each["datasource"]["uid"] for each in (panel, *panel["targets"])} == {"${datasource}"}
        for target in panel["targets"]:
            assert target["expr"].count("outrider_") == target["expr"].count('instance="$deployment"') > 0


@pytest.mark.parametrize("name", DASHBOARDS)
def test_no_panel_covers_another(name):
    places = [panel["gridPos"] for panel in DASHBOARDS[name]["panels"]]
    cells = [{(at["x"] + x, at["y"] + y) for x in range(at["w"]) for y in range(at["h"])} for at in places]
    assert not any(one & other for one, other in combinations(cells, 2))


def test_every_alert_has_a_unit_test_that_fires_it_and_a_line_in_the_manual():
    tests = yaml.safe_load((PROMETHEUS / "alerts.test.yml").read_text())["tests"]
    assert {case["alertname"] for test in tests for case in test["alert_rule_test"] if case["exp_alerts"]} == {*ALERTS}
    manual = (ROOT / "docs" / "monitoring.md").read_text()
    assert [name for name in ALERTS if f"`{name}`" not in manual] == []


@needs_promtool
@pytest.mark.parametrize(
    "command",
    ["check config prometheus.yml", "check rules --lint-fatal alerts.yml", "test rules alerts.test.yml"],
)
def test_promtool_passes(command):
    assert_promtool_passes(command, PROMETHEUS)


@needs_promtool
def test_a_share_stays_within_its_whole_in_a_replicas_first_minute(tmp_path):
    (panel,) = (each for each in DASHBOARDS["serving"]["panels"] if each["title"] == "Prefix cache hits")
    query = panel["targets"][0]["expr"].replace("$deployment", "one").replace("$__rate_interval", "1m")
    counts = {"cached": "_ _ 6784 13552 19744", "prompt": "_ _ 7400 14356 20720"}
    test = {
        "interval": "15s",
        "input_series": [
            {"series": f'outrider_{name}_tokens_total{{instance="one"}}', "values": values}
            for name, values in counts.items()
        ],
        "promql_expr_test": [{"expr": f"{query} <= bool 1", "eval_time": "1m", "exp_samples": [{"value": 1}]}],
    }
    (tmp_path / "test.yml").write_text(yaml.safe_dump({"tests": [test]}))
    assert_promtool_passes("test rules test.yml", tmp_path)
