"""The overlays, as kustomize builds them."""

import functools
import shutil
import subprocess

import pytest
import yaml

from tests.raydeploy.processes import ROOT

K8S = ROOT / "k8s"
OVERLAYS = sorted(folder.name for folder in (K8S / "overlays").iterdir())


def build_overlay(overlay):
    """Every object, in a copy that the caller may change."""
    if not shutil.which("kubectl"):
        pytest.skip("needs kubectl on the PATH")
    return list(yaml.safe_load_all(_kustomize(overlay)))


@functools.cache
def _kustomize(overlay):
    done = subprocess.run(["kubectl", "kustomize", K8S / "overlays" / overlay], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def service_of(objects):
    (service,) = (each for each in objects if each["kind"] == "RayService")
    return service


def groups_of(service):
    """The head and the worker groups, by name."""
    cluster = service["spec"]["rayClusterConfig"]
    return {"head": cluster["headGroupSpec"]} | {each["groupName"]: each for each in cluster["workerGroupSpecs"]}


def container_of(group):
    (container,) = group["template"]["spec"]["containers"]
    return container


def variables_of(group):
    """Those that are not secrets."""
    return {each["name"]: each["value"] for each in container_of(group)["env"] if "value" in each}


def ray_nodes_of(service):
    """Each group's resources and size, as Ray's own autoscaler reads them."""
    from ray.autoscaler._private.kuberay.autoscaling_config import _derive_autoscaling_config_from_ray_cr

    cluster = {"metadata": service["metadata"], "spec": service["spec"]["rayClusterConfig"]}
    return _derive_autoscaling_config_from_ray_cr(cluster)["available_node_types"]
