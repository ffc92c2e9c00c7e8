"""What deploy/ holds, and the chart with several sets of values."""

import json
import subprocess
from pathlib import Path

import yaml

from tests.support.tools import tool

ROOT = Path(__file__).parents[2]
CHART = ROOT / "deploy/chart"
SIDECAR = ROOT / "deploy/sidecar-job.yaml"
TOKENIZE = ROOT / "deploy/tokenize-job.yaml"
COMPOSE = ROOT / "deploy/compose.yaml"

CONFIG = """
max_streams = 64

[datasets.train]
source = "/data/*.npy"

[tokens.vision]
file = "/etc/batchwire/tokens/vision"
datasets = ["train"]
"""

PLAINTEXT = {"allow": ["/data"], "tls": {"allowPlaintext": True}}
VALUES = {
    "token": {**PLAINTEXT, "auth": {"tokenSecret": "tokens"}},
    "direct": {**PLAINTEXT, "auth": {"tokenSecret": "tokens"}, "direct": {"enabled": True}},
    "certificates": {"allow": ["/data"], "tls": {"secret": "tls", "clientCASecret": "authority"}},
    "bare": {
        **PLAINTEXT,
        "auth": {"allowUnauthenticated": True},
        "serviceAccount": {"create": False},
        "disruptionBudget": {"enabled": False},
        "networkPolicy": {"clients": [], "monitoring": []},
        "logFormat": "text",
    },
    "everything": {
        "image": {"repository": "example/batchwire", "tag": "1", "pullSecrets": ["registry"]},
        "config": CONFIG,
        "auth": {"tokenSecret": "tokens", "tokenKey": ""},
        "tls": {"secret": "tls"},
        "s3": {"region": "eu-west-1", "endpoint": "http://127.0.0.1:1", "credentialsSecret": "s3"},
        "serviceAccount": {"name": "reader", "annotations": {"eks.amazonaws.com/role-arn": "a-role"}},
        "cache": {"size": "900Gi", "volumeSize": "1Ti", "storageClassName": "fast"},
        "autoscaling": {"enabled": True},
        "disruptionBudget": {"maxUnavailable": "25%"},
        "serviceMonitor": {"enabled": True, "labels": {"release": "prometheus"}},
        "extraArgs": ["--threads=2"],
        "env": [{"name": "TZ", "value": "UTC"}],
        "volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "data", "readOnly": True}}],
        "volumeMounts": [{"name": "data", "mountPath": "/data", "readOnly": True}],
        "priorityClassName": "system-cluster-critical",
        "podAnnotations": {"team": "vision"},
        "podLabels": {"team": "vision"},
        "nodeSelector": {"pool": "cpu"},
        "tolerations": [{"key": "spot", "operator": "Exists"}],
    },
}


def helm(*arguments, values):
    return subprocess.run(
        [tool("helm"), *arguments, CHART, "--values", "-"],
        input=json.dumps({"image": {"repository": "batchwire"}, **values}),
        capture_output=True,
        text=True,
    )


def render(values, namespace="training"):
    result = helm("template", "--namespace", namespace, "data", values=values)
    assert result.returncode == 0, result.stderr
    return by_kind(result.stdout)


def check_hook(values):
    """The Job that checks a config before an upgrade, and its ConfigMap."""
    result = helm(
        "template", "--show-only", "templates/check.yaml", values={**values, "checkBeforeUpgrade": True}
    )
    assert result.returncode == 0, result.stderr
    return by_kind(result.stdout)


def by_kind(text):
    objects = [each for each in yaml.safe_load_all(text) if each]
    kinds = {each["kind"]: each for each in objects}
    assert len(kinds) == len(objects)
    return kinds


def objects_of(name):
    """The sidecar Job's, or the chart's with the values of that name."""
    return by_kind(SIDECAR.read_text()) if name == "sidecar" else render(VALUES[name])


def pod_of(objects):
    return (objects.get("Deployment") or objects["Job"])["spec"]["template"]


def server_of(objects):
    spec = pod_of(objects)["spec"]
    (found,) = [c for c in spec.get("initContainers", []) + spec["containers"] if c["name"] == "batchwire"]
    return found


def flags_of(arguments):
    return {word.partition("=")[0]: word.partition("=")[2] for word in arguments}
