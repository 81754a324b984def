"""A real kube-apiserver on loopback, with KubeRay's CRD, judges the overlays. It has no node, so nothing runs."""

import contextlib
import gzip
import json
import os
import secrets
import shutil
import subprocess

import pytest
import yaml

from tests.k8s.manifests import OVERLAYS, build_overlay, container_of, groups_of, service_of
from tests.raydeploy.processes import free_port, wait_for

CRD = os.environ.get("KUBERAY_CRD")
MISSING = [name for name in ("etcd", "kube-apiserver", "kubectl", "openssl") if not shutil.which(name)]

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(bool(MISSING), reason=f"needs {', '.join(MISSING)} on the PATH"),
    pytest.mark.skipif(not CRD, reason="needs KUBERAY_CRD, the path of KubeRay's RayService CRD"),
]

STRICTLY = ("--server-side", "--validate=strict", "--warnings-as-errors", "-f", "-")


@contextlib.contextmanager
def running(program, folder, flags):
    command = [program, *(f"--{name}={value}" for name, value in flags.items())]
    with subprocess.Popen(command, cwd=folder) as process:
        try:
            yield
        finally:
            process.kill()


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kubernetes")
    token = secrets.token_hex()
    port = free_port()
    store, peer = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    subprocess.run(["openssl", "genrsa", "-out", folder / "accounts.key", "2048"], check=True)
    (folder / "tokens.csv").write_text(f"{token},admin,1,system:masters\n")
    etcd = {
        "listen-client-urls": store,
        "advertise-client-urls": store,
        "listen-peer-urls": peer,
        "initial-advertise-peer-urls": peer,
        "initial-cluster": f"default={peer}",
    }
    apiserver = {
        "etcd-servers": store,
        "bind-address": "127.0.0.1",
        "advertise-address": "127.0.0.1",
        "endpoint-reconciler-type": "none",  # it would refuse to advertise loopback
        "secure-port": port,
        "cert-dir": folder,
        "token-auth-file": "tokens.csv",
        "authorization-mode": "RBAC",
        "service-account-issuer": "https://127.0.0.1",
        "service-account-key-file": "accounts.key",
        "service-account-signing-key-file": "accounts.key",
        "service-cluster-ip-range": "10.0.0.0/24",
    }
    connection = [f"--server=https://127.0.0.1:{port}", f"--certificate-authority={folder}/apiserver.crt"]
    connection += [f"--token={token}", f"--kubeconfig={os.devnull}", f"--cache-dir={folder}/cache"]

    def kubectl(*arguments, objects=()):
        manifest = json.dumps({"apiVersion": "v1", "kind": "List", "items": objects})
        return subprocess.run(["kubectl", *connection, *arguments], input=manifest, capture_output=True, text=True)

    with running("etcd", folder, etcd), running("kube-apiserver", folder, apiserver):
        wait_for(lambda: kubectl("get", "--raw=/readyz").returncode == 0, 120)
        with (gzip.open if CRD.endswith(".gz") else open)(CRD, "rb") as file:
            assert_accepts(kubectl("apply", "--server-side", "-f", "-", objects=[yaml.safe_load(file)]))
        wait_for(lambda: kubectl("get", "rayservices").returncode == 0)
        namespace = [each for each in build_overlay(OVERLAYS[0]) if each["kind"] == "Namespace"]
        assert_accepts(kubectl("apply", *STRICTLY, objects=namespace))
        # No controller runs here to make it.
        assert_accepts(kubectl("create", "serviceaccount", "default", "--namespace=outrider"))
        yield kubectl


def assert_accepts(done):
    assert done.returncode == 0, done.stderr


def pods_of(service):
    """The CRD checks only a template's shape. As a pod it meets every rule, and the namespace's security level."""
    return [
        {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name, "namespace": "outrider"}} | group["template"]
        for name, group in groups_of(service).items()
    ]


@pytest.mark.parametrize("overlay", OVERLAYS)
def test_the_overlay_and_its_pods_are_accepted(kubectl, overlay):
    objects = build_overlay(overlay)
    service = service_of(objects)
    assert_accepts(kubectl("apply", *STRICTLY, objects=objects))
    stored = json.loads(kubectl("get", "rayservice", "outrider", "--namespace=outrider", "--output=json").stdout)
    assert stored["spec"]["serveConfigV2"] == service["spec"]["serveConfigV2"]
    assert_accepts(kubectl("apply", "--dry-run=server", *STRICTLY, objects=pods_of(service)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"livenesProbe": {}}, "livenesProbe"),
        ({"ports": [{"containerPort": "http"}]}, "containerPort"),
        ({"volumeMounts": [{"name": "absent", "mountPath": "/models"}]}, 'Not found: "absent"'),
        ({"resources": {"requests": {"nvidia.com/gpu": 1}}}, "Limit must be set"),
        ({"securityContext": {}}, "PodSecurity"),
    ],
)
def test_a_mistake_in_a_container_is_refused(kubectl, change, message):
    service = service_of(build_overlay("single-gpu"))
    container_of(groups_of(service)["engine"]).update(change)
    done = kubectl("apply", "--dry-run=server", *STRICTLY, objects=[service, *pods_of(service)])
    assert done.returncode != 0 and message in done.stderr


def test_a_field_that_the_crd_lacks_is_refused(kubectl):
    service = service_of(build_overlay("cpu"))
    service["spec"]["rayClusterConfig"]["enableAutoscaling"] = True
    done = kubectl("apply", "--dry-run=server", *STRICTLY, objects=[service])
    assert done.returncode != 0 and "enableAutoscaling" in done.stderr
