"""How many engines the load needs. Serve's controller gets this file alone, so import only Ray."""

from statistics import fmean
from typing import Any

from ray.serve.config import AutoscalingContext

SLOT_SHARE = "slot_share"
"""The autoscaling metric in which an engine reports its slots, as a share of --max-running-requests."""


def engines_for_load(context: AutoscalingContext) -> tuple[float, dict[str, Any]]:
    """Serve's default rule, with the target load scaled down for engines that memory left with fewer slots.

    Serve applies the bounds and the delays to the result.
    """
    config: Any = context.config
    shares = (context.aggregated_metrics or {}).get(SLOT_SHARE)
    share = fmean(shares.values()) if shares else 1.0
    return context.total_num_requests / (config.target_ongoing_requests * share), {}
