"""What is committed under dashboards/."""

import json

import yaml

from dashboards import FOLDER
from tests.raydeploy.processes import ROOT

PROMETHEUS = ROOT / "dashboards" / "prometheus"
DASHBOARDS = {name: json.loads((FOLDER / f"{name}.json").read_text()) for name in ("serving", "speculation", "cluster")}
ALERTS = {
    rule["alert"]: rule["expr"]
    for group in yaml.safe_load((PROMETHEUS / "alerts.yml").read_text())["groups"]
    for rule in group["rules"]
}
