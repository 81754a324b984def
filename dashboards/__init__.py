"""The source of grafana/json/. After a change, run `make dashboards`."""

import json
from pathlib import Path

from grafana_foundation_sdk.cog.encoder import JSONEncoder

from dashboards.cluster import cluster
from dashboards.serving import serving
from dashboards.speculation import speculation

FOLDER = Path(__file__).parent / "grafana" / "json"


def render() -> dict[str, str]:
    """The text of each file, by name."""
    return {
        f"{make.__name__}.json": json.dumps(make(), cls=JSONEncoder, indent=2, sort_keys=True) + "\n"
        for make in (serving, speculation, cluster)
    }
