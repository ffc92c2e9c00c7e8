"""A real Kubernetes API server validates and admits what we ship. It has no nodes, so no pod runs."""

import contextlib
import json
import secrets
import subprocess
import time

import pytest
import yaml
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from tests.deploy.manifests import SIDECAR, TOKENIZE, VALUES, check_hook, helm, objects_of, server_of
from tests.support.servers import eventually, free_port
from tests.support.tools import tool

pytestmark = pytest.mark.slow

NAMESPACE = """
apiVersion: v1
kind: Namespace
metadata:
  name: training
  labels:
    pod-security.kubernetes.io/enforce: restricted
    pod-security.kubernetes.io/warn: restricted
"""

# Only the fields that the chart uses, so that any other is refused.
SERVICE_MONITORS = """
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: servicemonitors.monitoring.coreos.com}
spec:
  group: monitoring.coreos.com
  names: {kind: ServiceMonitor, plural: servicemonitors}
  scope: Namespaced
  versions:
    - name: v1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          type: object
          properties:
            spec:
              type: object
              required: [selector, endpoints]
              properties:
                selector:
                  type: object
                  properties: {matchLabels: {type: object, additionalProperties: {type: string}}}
                endpoints:
                  type: array
                  items: {type: object, properties: {port: {type: string}, interval: {type: string}}}
"""


class Cluster:
    def __init__(self, folder, address, token):
        self._folder = folder
        self.config = folder / "kubeconfig"
        authority = str(folder / "certs/apiserver.crt")
        config = {
            "clusters": [{"name": "t", "cluster": {"server": address, "certificate-authority": authority}}],
            "users": [{"name": "t", "user": {"token": token}}],
            "contexts": [{"name": "t", "context": {"cluster": "t", "user": "t", "namespace": "training"}}],
            "current-context": "t",
        }
        self.config.write_text(json.dumps({"apiVersion": "v1", "kind": "Config", **config}))
        self.config.chmod(0o600)

    def kubectl(self, *arguments, text=None):
        command = [tool("kubectl"), "--kubeconfig", self.config, "--cache-dir", self._folder / "cache"]
        return subprocess.run([*command, *arguments], input=text, capture_output=True, text=True)

    def submit(self, text):
        return self.kubectl("create", "--dry-run=server", "--warnings-as-errors", "-f", "-", text=text)


@contextlib.contextmanager
def running(folder, name, flags):
    command = [tool(name), *(f"--{flag}={value}" for flag, value in flags.items())]
    with open(folder / f"{name}.log", "w") as log:
        process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder, token, port = tmp_path_factory.mktemp("cluster"), secrets.token_hex(), free_port()
    key = rsa.generate_private_key(65537, 2048)
    pem = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    (folder / "accounts.key").write_bytes(key.private_bytes(*pem))
    (folder / "tokens.csv").write_text(f"{token},admin,1,system:masters\n")
    store = f"http://127.0.0.1:{free_port()}"
    etcd = {
        "data-dir": "etcd",
        "listen-client-urls": store,
        "advertise-client-urls": store,
        "listen-peer-urls": f"http://127.0.0.1:{free_port()}",
        "unsafe-no-fsync": "true",
    }
    api = {
        "etcd-servers": store,
        "bind-address": "127.0.0.1",
        "advertise-address": "127.0.0.1",
        "secure-port": port,
        "endpoint-reconciler-type": "none",
        "cert-dir": "certs",
        "token-auth-file": "tokens.csv",
        "authorization-mode": "RBAC",
        "service-cluster-ip-range": "10.96.0.0/24",
        "service-account-issuer": "https://localhost",
        "service-account-key-file": "accounts.key",
        "service-account-signing-key-file": "accounts.key",
    }
    cluster = Cluster(folder, f"https://127.0.0.1:{port}", token)
    with running(folder, "etcd", etcd), running(folder, "kube-apiserver", api) as process:

        def ready():
            time.sleep(0.5)  # each look starts a process, which would slow the server's start
            assert process.poll() is None, (folder / "kube-apiserver.log").read_text()
            return cluster.kubectl("get", "--raw", "/readyz").returncode == 0

        eventually(ready, 120)
        created = cluster.kubectl("create", "-f", "-", text=f"{NAMESPACE}---{SERVICE_MONITORS}")
        assert created.returncode == 0, created.stderr
        eventually(lambda: cluster.kubectl("get", "servicemonitors").returncode == 0)
        yield cluster


def test_the_sidecar_job_is_admitted_under_the_restricted_policy(cluster):
    result = cluster.submit(SIDECAR.read_text())
    assert result.returncode == 0, result.stderr
    assert "job.batch/train created" in result.stdout


def test_the_tokenizing_job_and_the_charts_check_are_admitted(cluster):
    hook = yaml.safe_dump_all(check_hook(VALUES["everything"]).values())
    for text in TOKENIZE.read_text(), hook.replace("namespace: default", "namespace: training"):
        result = cluster.submit(text)
        assert (result.returncode, "job.batch/" in result.stdout) == (0, True), result.stderr


@pytest.mark.parametrize("name", VALUES)
def test_the_chart_is_admitted_under_the_restricted_policy(cluster, name):
    rendered = helm("template", "--namespace", "training", "dry", values=VALUES[name])
    result = cluster.submit(rendered.stdout)
    assert result.returncode == 0, rendered.stderr + result.stderr
    assert "deployment.apps/dry-batchwire created" in result.stdout


@pytest.mark.parametrize("name", ["sidecar", "token"])
def test_the_policy_refuses_the_same_pods_with_more_privilege(cluster, name):
    objects = objects_of(name)
    server_of(objects)["securityContext"]["allowPrivilegeEscalation"] = True
    result = cluster.submit(yaml.safe_dump(objects.get("Job") or objects["Deployment"]))
    assert result.returncode != 0
    assert 'violate PodSecurity "restricted' in result.stderr


def test_helm_installs_and_upgrades_the_chart(cluster):
    release = "--kubeconfig", cluster.config, "--namespace", "training", "batchwire"
    installed = helm("install", *release, values=VALUES["token"])
    assert installed.returncode == 0, installed.stderr
    assert 'BATCHWIRE_SERVER, value: "batchwire.training.svc:7420"' in installed.stdout

    upgraded = helm("upgrade", *release, values=VALUES["everything"])
    assert upgraded.returncode == 0, upgraded.stderr
    assert "BATCHWIRE_TLS_CA" in upgraded.stdout
    config = json.loads(cluster.kubectl("get", "configmap/batchwire", "-o", "json").stdout)
    assert config["data"] == {"batchwire.toml": VALUES["everything"]["config"]}
