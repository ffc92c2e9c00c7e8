"""The parts of each deployment agree with one another, and the chart refuses values that cannot work."""

import pytest
import yaml

import batchwire
from tests.deploy.manifests import (
    CHART,
    COMPOSE,
    CONFIG,
    ROOT,
    VALUES,
    flags_of,
    helm,
    objects_of,
    pod_of,
    render,
    server_of,
)
from tests.support.internals import parse_size

pytestmark = pytest.mark.slow


def port_of(address):
    return int(address.rpartition(":")[2])


@pytest.mark.parametrize("name", VALUES)
def test_the_chart_passes_lint(name):
    result = helm("lint", "--strict", values=VALUES[name])
    assert result.returncode == 0, result.stdout


def test_the_chart_has_the_version_of_the_package():
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == batchwire.__version__


@pytest.mark.parametrize("name", ["sidecar", *VALUES])
def test_probes_ports_and_volumes_agree_with_the_arguments(name):
    objects = objects_of(name)
    server = server_of(objects)
    flags = flags_of(server["args"])

    listeners = {"grpc": "--listen"} | {name: f"--{name}-listen" for name in ("health", "metrics", "direct")}
    for port in server["ports"]:
        assert flags[listeners[port["name"]]] == f"0.0.0.0:{port['containerPort']}"
    probes = [probe for key, probe in server.items() if key.endswith("Probe")]
    assert {f"0.0.0.0:{probe['grpc']['port']}" for probe in probes} == {flags["--health-listen"]}

    assert server["securityContext"]["readOnlyRootFilesystem"]
    writable = {mount["mountPath"] for mount in server["volumeMounts"] if not mount.get("readOnly")}
    assert writable == {flags["--cache-dir"], "/tmp"}
    assert (
        f"USER {pod_of(objects)['spec']['securityContext']['runAsUser']}:"
        in (ROOT / "Dockerfile").read_text()
    )


def test_the_trainer_waits_for_a_sidecar_that_only_its_pod_can_reach():
    objects = objects_of("sidecar")
    server, (trainer,) = server_of(objects), pod_of(objects)["spec"]["containers"]
    assert server["restartPolicy"] == "Always" and "startupProbe" in server
    address = flags_of(server["args"])["--listen"]
    assert address.startswith("127.0.0.1:")
    assert {"name": "BATCHWIRE_SERVER", "value": address} in trainer["env"]


def test_every_object_points_at_the_replicas_and_their_ports():
    objects = objects_of("everything")
    pod, service = pod_of(objects), objects["Service"]
    ports = {port["name"]: port["containerPort"] for port in server_of(objects)["ports"]}

    assert service["spec"]["clusterIP"] == "None"
    # A headless Service maps no ports: clients dial the pod's own.
    assert all(port["port"] == ports[port["targetPort"]] for port in service["spec"]["ports"])
    policy = objects["NetworkPolicy"]["spec"]
    assert [rule["ports"] for rule in policy["ingress"]] == [
        [{"port": ports[n]}] for n in ("grpc", "metrics")
    ]
    for selector in (
        service["spec"]["selector"],
        policy["podSelector"]["matchLabels"],
        objects["PodDisruptionBudget"]["spec"]["selector"]["matchLabels"],
    ):
        assert selector and selector.items() <= pod["metadata"]["labels"].items()

    monitor = objects["ServiceMonitor"]["spec"]
    assert monitor["selector"]["matchLabels"].items() <= service["metadata"]["labels"].items()
    assert monitor["endpoints"][0]["port"] in {port["name"] for port in service["spec"]["ports"]}
    target = objects["HorizontalPodAutoscaler"]["spec"]["scaleTargetRef"]
    assert target["name"] == objects["Deployment"]["metadata"]["name"]
    assert "replicas" not in objects["Deployment"]["spec"]
    assert pod["spec"]["serviceAccountName"] == objects["ServiceAccount"]["metadata"]["name"]


def test_the_direct_port_is_open_to_clients_only_when_it_is_enabled():
    objects = objects_of("direct")
    assert {"name": "direct", "port": 7423, "targetPort": "direct"} in objects["Service"]["spec"]["ports"]
    assert objects["NetworkPolicy"]["spec"]["ingress"][0]["ports"] == [{"port": 7420}, {"port": 7423}]
    assert "7423" not in str(objects_of("token"))


def test_the_cache_and_spill_files_fit_their_volume():
    cache = {"size": "1000Mi", "volumeSize": "2000Mi"}
    flags = flags_of(server_of(render({**VALUES["token"], "cache": cache}))["args"])
    assert (flags["--cache-size"], flags["--spill-size"]) == ("1000Mi", "900Mi")


def test_a_network_policy_with_no_peers_admits_no_one():
    policy = objects_of("bare")["NetworkPolicy"]["spec"]
    assert policy["policyTypes"] == ["Ingress"] and not policy["ingress"]


@pytest.mark.parametrize("name", VALUES)
def test_the_chart_does_without_credentials_only_when_asked(name):
    assert ("--allow-unauthenticated" in server_of(objects_of(name))["args"]) == (name == "bare")


def test_the_chart_does_without_tls_only_when_asked():
    assert "--allow-plaintext" not in server_of(objects_of("everything"))["args"]
    result = helm("template", values={**VALUES["token"], "tls": {}})
    assert result.returncode != 0 and "tls.allowPlaintext" in result.stderr


def test_datasets_and_grants_reload_in_place_and_other_changes_restart():
    def pod(config, **values):
        return pod_of(render({**VALUES["token"], "config": config, **values}))

    first = pod(CONFIG)
    assert "--watch-config" in first["spec"]["containers"][0]["args"]
    assert pod(CONFIG, replicas=5) == first
    for same in (
        CONFIG + 'max_streams = 3\n[datasets.more]\nsource = "/more"',
        '# a comment\nallow = [\n  "/a",\n]\n' + CONFIG.replace("*.npy", "*.npz"),
        'max_streams = 64\ndatasets.train.source = "/data"',
    ):
        assert pod(same) == first
    for other in (
        CONFIG.replace("64", "65"),
        '  "threads" = 2\n' + CONFIG,
        "allow_unauthenticated = true" + CONFIG,
    ):
        assert pod(other) != first


def test_the_endpoint_is_for_s3_alone_and_a_mesh_is_told_of_tls():
    objects = objects_of("everything")
    names = {variable["name"] for variable in server_of(objects)["env"]}
    assert "AWS_ENDPOINT_URL_S3" in names and "AWS_ENDPOINT_URL" not in names
    assert pod_of(objects)["spec"]["priorityClassName"] == "system-cluster-critical"
    ports = [each["Service"]["spec"]["ports"][0]["name"] for each in (objects, objects_of("token"))]
    assert ports == ["tls-grpc", "grpc"]


def test_the_sidecars_cache_and_spill_files_fit_their_volume():
    objects = objects_of("sidecar")
    flags, (cache, _) = flags_of(server_of(objects)["args"]), pod_of(objects)["spec"]["volumes"]
    used = parse_size(flags["--cache-size"]) + parse_size(flags["--spill-size"])
    assert used < parse_size(cache["emptyDir"]["sizeLimit"])


def test_prefixes_and_config_reach_the_server_as_written():
    prefix, config = 's3://b/a: "b" #c, {{ d }}', '  # indented\r\nx = "{{ y }}: \\u00e9"\n\n'
    objects = render({**VALUES["token"], "allow": [prefix], "config": config})
    assert flags_of(server_of(objects)["args"])["--allow"] == prefix
    assert objects["ConfigMap"]["data"] == {"batchwire.toml": config}


@pytest.mark.parametrize(
    ("values", "hint"),
    [
        ({"image": {"repository": ""}}, "Set image.repository"),
        ({"allow": []}, "nothing to serve"),
        ({"auth": {}}, "Set auth.tokenSecret"),
        ({"auth": {"tokenSecret": "tokens", "tokenKey": ""}}, "auth.tokenKey"),
        ({"tls": {"clientCASecret": "authority"}}, "needs tls.secret"),
        ({"direct": {"enabled": True}, "tls": {"secret": "tls"}}, "cannot go with tls.secret"),
        ({"cache": {"size": "1Ti", "volumeSize": "1000Gi"}}, "cache.volumeSize must be more"),
        ({"cache": {"size": "lots"}}, "size"),
        ({"config": {"threads": 2}}, "config"),
        ({"config": "[datasets.a"}, "not valid TOML"),
        ({"config": CONFIG.replace('["train"]', '["trian"]')}, "no such dataset"),
        ({"config": CONFIG.replace("file =", "fiel =")}, "needs a file"),
        ({"config": CONFIG, "auth": {"allowUnauthenticated": True}}, "Set auth.tokenSecret"),
        ({"autoscaling": {"enabled": True, "minReplicas": 9}}, "minReplicas"),
        ({"replicaCount": 3}, "replicaCount"),
    ],
)
def test_values_that_cannot_work_are_refused_before_anything_is_installed(values, hint):
    result = helm("template", values={**VALUES["token"], **values})
    assert result.returncode != 0
    assert hint in result.stderr


def test_compose_publishes_its_listeners_on_loopback_only():
    service = yaml.safe_load(COMPOSE.read_text())["services"]["batchwire"]
    flags = flags_of(service["command"])
    assert all(published.startswith("127.0.0.1:") for published in service["ports"])
    listeners = {f"0.0.0.0:{port_of(published)}" for published in service["ports"]}
    assert listeners == {flags["--listen"], flags["--metrics-listen"]}
    assert flags["--health-listen"] == "127.0.0.1:7421"  # where the image's health check looks
    assert {volume["target"] for volume in service["volumes"]} == {flags["--allow"], flags["--cache-dir"]}
