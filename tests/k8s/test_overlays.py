"""The overlays agree with the application, and with themselves."""

import re

import pytest
import yaml
from ray.serve._private.build_app import build_app
from ray.serve.schema import ServeDeploySchema

from raydeploy.app import build
from tests.k8s.manifests import (
    K8S,
    OVERLAYS,
    build_overlay,
    container_of,
    groups_of,
    ray_nodes_of,
    service_of,
    variables_of,
)
from tests.raydeploy.processes import ROOT

pytestmark = pytest.mark.parametrize("overlay", OVERLAYS)


def serve_config(overlay):
    return yaml.safe_load(
        yaml.safe_load((K8S / "overlays" / overlay / "serve.yaml").read_text())["spec"]["serveConfigV2"]
    )


def deployments_of(overlay):
    """What the application builds, and what the overlay overrides, by name."""
    (application,) = serve_config(overlay)["applications"]
    built = build_app(build(application["args"]), name="outrider", make_deployment_handle=lambda *names: None)
    return {each.name: each for each in built.deployments}, {each["name"]: each for each in application["deployments"]}


def test_the_serve_config_passes_serves_schema_and_ours(overlay):
    written = serve_config(overlay)
    config = ServeDeploySchema.model_validate(written)
    (application,) = config.applications
    assert application.import_path == "raydeploy.app:build"
    built, overrides = deployments_of(overlay)
    assert set(overrides) <= set(built)
    # Serve passes over a key that it does not know.
    assert set(written) <= set(ServeDeploySchema.model_fields)
    assert set(written["applications"][0]) <= set(type(application).model_fields)
    assert all(set(overrides[each.name]) <= set(type(each).model_fields) for each in application.deployments)


def test_moving_the_api_replicas_keeps_their_environment(overlay):
    built, overrides = deployments_of(overlay)
    assert overrides["api"]["ray_actor_options"]["runtime_env"] == built["api"].ray_actor_options["runtime_env"]


def test_each_replica_fills_one_pod_of_its_own_group_and_the_groups_can_double(overlay):
    service = service_of(build_overlay(overlay))
    built, overrides = deployments_of(overlay)
    assert yaml.safe_load(service["spec"]["serveConfigV2"]) == serve_config(overlay)
    bundles = overrides["engine"].get("placement_group_bundles")
    bundles = bundles or built["engine"]._replica_config.placement_group_bundles
    api = overrides["api"]["ray_actor_options"]
    needs = {
        "engine": {name: sum(bundle[name] for bundle in bundles) for name in bundles[0]},
        "api": api["resources"] | ({"CPU": api["num_cpus"]} if api["num_cpus"] else {}),
    }
    nodes = ray_nodes_of(service)
    for name, need in needs.items():
        room = {group: min(node["resources"].get(key, 0) // need[key] for key in need) for group, node in nodes.items()}
        assert {group: replicas for group, replicas in room.items() if replicas} == {name: 1}
        assert nodes[name]["max_workers"] >= 2 * built[name]._deployment_config.autoscaling_config.max_replicas


def test_nothing_cuts_the_drain_short(overlay):
    service = service_of(build_overlay(overlay))
    built, _ = deployments_of(overlay)
    drain = max(each._deployment_config.graceful_shutdown_timeout_s for each in built.values())
    assert service["spec"]["rayClusterDeletionDelaySeconds"] > drain
    for group in groups_of(service).values():
        variables = variables_of(group)
        grace = group["template"]["spec"]["terminationGracePeriodSeconds"]
        assert grace > int(variables["RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"]) > drain
        assert int(variables["RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S"]) > drain


def test_the_image_is_of_this_version_and_the_clusters_ray(overlay):
    service = service_of(build_overlay(overlay))
    version = re.search(r'^version = "(.+)"', (ROOT / "pyproject.toml").read_text(), re.MULTILINE)[1]
    assert {container_of(group)["image"] for group in groups_of(service).values()} == {f"outrider:{version}"}
    assert f"RAY_VERSION={service['spec']['rayClusterConfig']['rayVersion']}\n" in (K8S / "Dockerfile").read_text()


def test_pods_name_only_what_is_built_or_the_manual_creates(overlay):
    objects = build_overlay(overlay)
    holders = [*groups_of(service_of(objects)).values()]
    holders += [each["spec"] for each in objects if each["kind"] == "Deployment"]
    pods = [each["template"]["spec"] for each in holders]
    named = set()
    keys = set()
    for pod in pods:
        for volume in pod["volumes"]:
            if "configMap" in volume:
                named.add(("ConfigMap", volume["configMap"]["name"]))
            elif "persistentVolumeClaim" in volume:
                named.add(("PersistentVolumeClaim", volume["persistentVolumeClaim"]["claimName"]))
        secrets = [
            each["valueFrom"]["secretKeyRef"] for each in pod["containers"][0].get("env", []) if "valueFrom" in each
        ]
        keys |= {(each["name"], each["key"]) for each in secrets}
    stored = ("ConfigMap", "PersistentVolumeClaim", "Secret")
    assert named == {(each["kind"], each["metadata"]["name"]) for each in objects if each["kind"] in stored}
    keys.add((service_of(objects)["spec"]["rayClusterConfig"]["authOptions"]["secretName"], "auth_token"))
    manual = (ROOT / "docs" / "kubernetes.md").read_text()
    secret = re.search(r"create secret generic (\S+)", manual)[1]
    assert keys == {(secret, key) for key in re.findall(r"--from-literal=(\w+)=", manual)}


def test_prometheus_scrapes_the_service_once(overlay):
    objects = build_overlay(overlay)
    (files,) = (each["data"] for each in objects if "prometheus.yml" in each.get("data", {}))
    address = f"{service_of(objects)['metadata']['name']}-serve-svc:{serve_config(overlay)['http_options']['port']}"
    assert set(files) == {"prometheus.yml", "alerts.yml", "targets.yml"}
    assert yaml.safe_load(files["targets.yml"]) == [{"targets": [address]}]
