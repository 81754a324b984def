"""The Serve application. Name `raydeploy.app:build` as the `import_path` of a Serve config."""

import uuid
from typing import Any

from ray import serve
from ray.serve.config import RequestRouterConfig

from engine.config import EngineConfig
from engine.text.settings import check_chat_settings
from raydeploy.api.admin.engine import FollowingEngineReplica
from raydeploy.api.http.key import digest_of
from raydeploy.api.http.router import ApiRouter
from raydeploy.api.replica import ApiReplica
from raydeploy.api.rollout.drain import DRAIN_S
from raydeploy.api.rollout.state import API, ENGINE
from raydeploy.cluster.autoscaling import engines_for_load
from raydeploy.cluster.placement import API_CPUS, REPLICA_CPUS, engine_bundles
from raydeploy.cluster.router import EngineRouter
from raydeploy.settings import ListenConfig, ServeConfig, find_admin_key, find_api_key, parse_args, settle, uses_haproxy

__all__ = ["build"]

_HEADROOM = 256
"""Calls that a replica takes beyond its capacity, so that Serve never queues a probe or a request due a 429."""
_SCALE_AT = 0.7
"""The autoscaler's target, as a share of an engine's slots."""
_STREAMS_PER_API_REPLICA = 64
_LOOK_BACK_S = 30
_ENGINE_POLICY = {"policy_function": engines_for_load}
_ROUTING: dict[str, Any] = {"request_router_class": EngineRouter, "request_routing_stats_period_s": 1}

# Our replicas never block, so they run on one event loop. With Serve's default of three, every chunk crosses threads,
# and an API replica cannot tell that it is falling behind and should merge chunks.
_ONE_LOOP = {"RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0", "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0"}


def build(args: dict[str, Any]) -> serve.Application:
    """Build the application from the flags of `outrider serve`, given as keys. Touches no model and no hardware."""
    return bind(*parse_args(args), api_key=find_api_key(), admin_key=find_admin_key())


def bind(
    config: EngineConfig,
    deployment: ServeConfig,
    listen: ListenConfig | None = None,
    api_key: str | None = None,
    admin_key: str | None = None,
) -> serve.Application:
    """With `listen`, the API replicas take HTTP on that port themselves, and need no proxy."""
    config, deployment = settle(check_chat_settings(config), deployment)
    capacity = config.capacity
    max_engines = deployment.max_engines or deployment.min_engines
    engine_target = _SCALE_AT * config.max_running_requests
    common: dict[str, Any] = {
        "graceful_shutdown_timeout_s": DRAIN_S,
        "graceful_shutdown_wait_loop_s": 0.5,
        "health_check_period_s": 1,
        # A replica fails to start because of its settings or its machine, so a retry would fail in the same way.
        "max_constructor_retry_count": 1,
        "logging_config": {"enable_access_log": False},
    }
    engine = serve.deployment(
        FollowingEngineReplica,
        name=ENGINE,
        ray_actor_options={"num_cpus": REPLICA_CPUS, "runtime_env": {"env_vars": _ONE_LOOP}},
        placement_group_bundles=engine_bundles(config.tp_size, deployment.gpus_per_shard or 0),
        placement_group_strategy="PACK",
        request_router_config=RequestRouterConfig(**_ROUTING),
        max_ongoing_requests=capacity + _HEADROOM,
        **_scaling(deployment, deployment.min_engines, max_engines, engine_target, policy=_ENGINE_POLICY),
        **common,
    )
    api = serve.deployment(
        ApiReplica,
        name=API,
        ray_actor_options={"num_cpus": API_CPUS, "runtime_env": {"env_vars": _ONE_LOOP}},
        max_surge_percent=100,  # they need no GPU, so there is always room for new ones before the old ones go
        max_ongoing_requests=2 * max_engines * (capacity + _HEADROOM),
        **_scaling(deployment, deployment.min_api_replicas, deployment.max_api_replicas, _STREAMS_PER_API_REPLICA),
        **_api_routing(deployment),
        **common,
    )
    deploy_id = uuid.uuid4().hex
    engines = engine.bind(config, deployment, deploy_id)
    return api.bind(config, deployment, listen, digest_of(api_key), digest_of(admin_key), deploy_id, engines)


def _api_routing(deployment: ServeConfig) -> dict[str, Any]:
    """HAProxy does its own balancing, and Serve then refuses a router."""
    alone = (deployment.max_api_replicas or deployment.min_api_replicas) == 1
    if alone or uses_haproxy():
        return {}
    routing: dict[str, Any] = {"request_router_class": ApiRouter}
    return {"request_router_config": RequestRouterConfig(**routing)}


def _scaling(deployment: ServeConfig, least: int, most: int | None, target: float, **more: Any) -> dict[str, Any]:
    if most is None or most == least:
        return {"num_replicas": least}
    look_back = min(_LOOK_BACK_S, deployment.scale_up_delay, deployment.scale_down_delay)
    return {
        "autoscaling_config": {
            "min_replicas": least,
            "max_replicas": most,
            "target_ongoing_requests": target,
            "upscale_delay_s": deployment.scale_up_delay,
            "downscale_delay_s": deployment.scale_down_delay,
            "look_back_period_s": look_back,
            "metrics_interval_s": look_back / 3,
            **more,
        }
    }
