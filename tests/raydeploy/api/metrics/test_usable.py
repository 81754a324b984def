"""The gauges that tell whether the API replicas and the engines fit together."""

from collections import defaultdict

import pytest
from prometheus_client.parser import text_string_to_metric_families

from raydeploy.api.metrics.prometheus import metrics_response
from raydeploy.api.metrics.traffic import Traffic
from raydeploy.cluster.messages import EngineFigures, Stats
from tests.engine.support import make_llm


def gauges(apis, engines):
    found = defaultdict(dict)
    for family in text_string_to_metric_families(metrics_response(apis, engines).body.decode()):
        for sample in family.samples:
            found[sample.name.removeprefix("outrider_")][sample.labels["replica"]] = sample.value
    return found


def test_an_engine_is_up_only_if_it_works_and_an_api_replica_has_its_model(tiny_model):
    scheduler = make_llm(tiny_model).scheduler
    working = Stats(scheduler.stats(), scheduler.meter)
    engines = [
        EngineFigures("stranded", 0, working, model="old"),
        EngineFigures("serving", 0, working, model="new"),
        EngineFigures("restarting", 0, None, model="new"),
    ]
    found = gauges([Traffic("served", "new"), Traffic("waiting", "newest")], engines)
    assert found["engine_up"] == {"stranded": 0, "serving": 1, "restarting": 0}
    assert found["usable_engines"] == {"served": 1, "waiting": 0}


@pytest.mark.parametrize(
    ("status", "in_progress", "failed"), [("RUNNING", 0, 0), ("DEPLOYING", 1, 0), ("DEPLOY_FAILED", 0, 1)]
)
def test_the_rollout_gauges_follow_serves_status(status, in_progress, failed):
    found = gauges([Traffic("api", serve_status=status)], [])
    assert (found["rollout_in_progress"], found["rollout_failed"]) == ({"api": in_progress}, {"api": failed})
