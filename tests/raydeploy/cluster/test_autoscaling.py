"""The number of engines that the autoscaler asks for."""

from types import SimpleNamespace

import pytest

from raydeploy.app import build
from raydeploy.cluster.autoscaling import SLOT_SHARE


def engines_wanted(requests, metrics):
    """By the policy and the target of a real application, as Serve's controller would receive them."""
    application = build({"device": "cpu", "max_engines": 8, "max_running_requests": 100})
    config = application._bound_deployment.init_args[-1]._bound_deployment._deployment_config.autoscaling_config
    context = SimpleNamespace(config=config, total_num_requests=requests, aggregated_metrics=metrics)
    return config.policy.get_policy()(context)[0]


@pytest.mark.parametrize(
    ("metrics", "wanted"),
    [
        pytest.param(None, 2, id="no engine has reported"),
        pytest.param({SLOT_SHARE: {}}, 2, id="the reports have lapsed"),
        pytest.param({SLOT_SHARE: {"a": 1.0}}, 2, id="all slots"),
        pytest.param({SLOT_SHARE: {"a": 0.25}}, 8, id="a quarter of the slots"),
        pytest.param({SLOT_SHARE: {"a": 0.25, "b": 0.75}}, 4, id="engines that differ"),
    ],
)
def test_engines_are_added_at_seven_tenths_of_the_slots_that_they_really_have(metrics, wanted):
    assert engines_wanted(140, metrics) == pytest.approx(wanted)
