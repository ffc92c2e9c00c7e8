"""Each deployment's own arguments and files start a server that serves, and that keeps others out.

A temporary folder stands in for the container's root, and loopback for its addresses.
"""

import datetime
import json
import os
import re
import subprocess
import urllib.request

import pyarrow.parquet as pq
import pytest
import tokenizers
import yaml
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from batchwire import TLS, Denied, Error, Loader, Server
from tests.deploy.manifests import (
    COMPOSE,
    CONFIG,
    ROOT,
    TOKENIZE,
    VALUES,
    by_kind,
    check_hook,
    objects_of,
    pod_of,
    render,
    server_of,
)
from tests.support.numbered import checked, flat, numbered
from tests.support.operating import batchwire
from tests.support.s3 import CREDENTIALS
from tests.support.servers import BATCHWIRE, ServerProcess, eventually, free_port

pytestmark = pytest.mark.slow

ROWS = 100
TOKENS = {"token": "the-token-for-everything", "vision": "the-token-of-the-vision-team"}


class Container:
    def __init__(self, root):
        self.root, self._ports, self._process = root, {}, None
        self.data = numbered(root / "data", [ROWS])

    def address(self, port):
        return f"localhost:{self._ports[str(port)]}"

    def write(self, path, text):
        file = self.root / path.lstrip("/")
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(self._moved(text))
        return file

    def start(self, arguments, env=None):
        assert arguments[0] == "serve"
        self._process = ServerProcess(*map(self._moved, arguments[1:]), listen=None, env=env)
        health = subprocess.run([BATCHWIRE, "health", self.address(7421)], capture_output=True, text=True)
        assert health.returncode == 0, health.stderr
        if "7422" in self._ports:
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            with direct.open(f"http://{self.address(7422)}/metrics") as answer:
                assert b"batchwire_" in answer.read()

    def start_pod(self, objects, secrets):
        self.start(*self._mounted(objects, secrets))

    def run_pod(self, objects, secrets):
        """For one that ends by itself."""
        return self.run(*self._mounted(objects, secrets))

    def run(self, arguments, env):
        return batchwire(*map(self._moved, arguments), env=os.environ | env)

    def _mounted(self, objects, secrets):
        """Mounts and variables are made from the pod's spec, so a wrong name or path fails here too."""
        server, env = server_of(objects), {}
        volumes = {volume["name"]: volume for volume in pod_of(objects)["spec"]["volumes"]}
        for mount in server["volumeMounts"]:
            volume, files = volumes[mount["name"]], {}
            if "configMap" in volume:
                assert volume["configMap"]["name"] == objects["ConfigMap"]["metadata"]["name"]
                files = objects["ConfigMap"]["data"]
            elif "secret" in volume:
                files = secrets[volume["secret"]["secretName"]]
                if items := volume["secret"].get("items"):
                    files = {item["path"]: files[item["key"]] for item in items}
            for name, text in files.items():
                self.write(f"{mount['mountPath']}/{name}", text)
        for source in server.get("envFrom", []):
            env |= secrets[source["secretRef"]["name"]]
        return server["args"], env | {each["name"]: each["value"] for each in server.get("env", [])}

    def rows(self, source=None, **options):
        server = Server(self.address(7420), **{"timeout_s": 30, **options})
        with Loader(source or self.data, 16, shuffle=True, server=server) as loader:
            return sorted(flat(checked(loader)))

    def log(self):
        return self._process.log()

    def stop(self):
        if self._process:
            with self._process as process:
                assert process.terminate() == 0

    def _moved(self, text):
        text = re.sub(r'(^|[="])(?=/(data|etc|run|var)\b)', lambda found: f"{found[1]}{self.root}", text)
        return re.sub(
            r"(?:0\.0\.0\.0|127\.0\.0\.1):(\d+)",
            lambda found: f"127.0.0.1:{self._ports.setdefault(found[1], free_port())}",
            text,
        )


@pytest.fixture
def container(tmp_path):
    container = Container(tmp_path)
    yield container
    container.stop()


@pytest.fixture(scope="module")
def identity():
    """A kubernetes.io/tls Secret for localhost. It signs itself, so it serves as client and authority too."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    name, day = x509.Name.from_rfc4514_string("CN=localhost"), datetime.timedelta(days=1)
    certificate = (
        x509.CertificateBuilder(
            name, name, key.public_key(), x509.random_serial_number(), now - day, now + day
        )
        .add_extension(x509.SubjectAlternativeName([x509.DNSName("localhost")]), critical=False)
        .add_extension(x509.BasicConstraints(ca=True, path_length=None), critical=True)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return {"tls.crt": certificate.public_bytes(pem).decode(), "tls.key": private.decode()}


def test_the_sidecar_serves_its_prefix_on_s3(container, bucket):
    bucket.put(container.data / "0.npy")
    objects = objects_of("sidecar")
    server = server_of(objects)
    server["args"] = [word.replace("s3://my-bucket/train", bucket.uri) for word in server["args"]]
    container.start_pod(objects, {"batchwire-s3": CREDENTIALS})
    assert container.rows(bucket.uri) == list(range(ROWS))
    assert any((container.root / "var/cache/batchwire").iterdir())


def test_the_chart_serves_those_with_its_token(container):
    container.start_pod(objects_of("token"), {"tokens": TOKENS})
    assert container.rows(token=TOKENS["token"]) == list(range(ROWS))
    with pytest.raises(Denied):
        container.rows()


def test_the_chart_offers_the_direct_transport(container):
    container.start_pod(objects_of("direct"), {"tokens": TOKENS})
    server = Server(container.address(7420), token=TOKENS["token"], shared_memory=False)
    with Loader(container.data, 16, server=server) as loader:
        assert flat(checked(loader)) == list(range(ROWS))
        assert loader.stats()["transport"] == "direct"


def test_the_chart_serves_those_with_a_certificate(container, identity):
    authority = {"ca.crt": identity["tls.crt"], "ca.key": identity["tls.key"]}
    container.start_pod(objects_of("certificates"), {"tls": identity, "authority": authority})
    assert not list(container.root.rglob("ca.key"))
    cert, key = (container.write(name, identity[name]) for name in ("tls.crt", "tls.key"))
    assert container.rows(tls=TLS(ca=cert, cert=cert, key=key)) == list(range(ROWS))
    with pytest.raises(Error):
        container.rows(tls=cert, timeout_s=1)


def test_the_chart_serves_anyone_when_asked_to(container):
    container.start_pod(objects_of("bare"), {})
    assert container.rows() == list(range(ROWS))


def test_the_chart_serves_the_datasets_and_grants_of_its_config(container, identity, s3):
    values = VALUES["everything"]
    objects = render({**values, "s3": {**values["s3"], "endpoint": s3.endpoint}})
    container.start_pod(objects, {"tokens": TOKENS, "tls": identity, "s3": CREDENTIALS})
    ca = container.write("ca.crt", identity["tls.crt"])
    assert container.rows("train", token=TOKENS["vision"], tls=ca) == list(range(ROWS))
    with pytest.raises(Denied):
        container.rows("train", token=TOKENS["token"], tls=ca)


def test_the_chart_takes_up_a_new_config_in_place(container):
    values = {**VALUES["token"], "config": CONFIG}
    container.start_pod(render(values), {"tokens": TOKENS})
    upgraded = render({**values, "config": CONFIG.replace("train", "renamed")})
    container.write("/etc/batchwire/config/batchwire.toml", upgraded["ConfigMap"]["data"]["batchwire.toml"])
    eventually(lambda: "Reloaded the config" in container.log())
    assert container.rows("renamed", token=TOKENS["vision"]) == list(range(ROWS))


@pytest.mark.parametrize(("pattern", "status"), [("*.npy", 0), ("*.npz", 1)])
def test_the_charts_check_fails_on_a_missing_source(container, pattern, status):
    hook = check_hook({**VALUES["token"], "config": CONFIG.replace("*.npy", pattern)})
    result = container.run_pod(hook, {"tokens": TOKENS})
    assert (result.returncode, "Dataset 'train'" in result.stdout + result.stderr) == (status, True)


def test_the_pods_of_the_tokenizing_job_do_each_shard_between_them(container):
    job = by_kind(TOKENIZE.read_text())
    server, spec = server_of(job), job["Job"]["spec"]
    assert spec["completionMode"] == "Indexed" and f"--world-size={spec['completions']}" in server["args"]
    words = [f"w{number}" for number in range(3)]
    model = tokenizers.models.WordLevel({word: number for number, word in enumerate(words)}, "w0")
    container.write("/data/tokenizer.json", tokenizers.Tokenizer(model).to_str())
    for word in words:
        container.write(f"/data/text/{word}.jsonl", json.dumps({"text": word}))
    for index in range(2):
        command = " ".join(server["args"]).replace("s3://my-bucket", "/data").replace("$(RANK)", str(index))
        result = container.run(command.replace("--world-size=8", "--world-size=2").split(), {})
        assert result.returncode == 0, result.stderr
    found = pq.read_table(container.root / "data/tokens")["input_ids"].to_pylist()
    assert sorted(found) == [[0], [1], [2]]


def test_compose_serves_its_folder_to_those_with_the_token(container):
    service = yaml.safe_load(COMPOSE.read_text())["services"]["batchwire"]
    container.write(f"/run/secrets/{service['secrets'][0]}", TOKENS["token"])
    container.start(service["command"])
    assert container.rows(token=TOKENS["token"]) == list(range(ROWS))
    with pytest.raises(Denied):
        container.rows()


def test_the_image_serves_its_folder_over_tls_to_those_with_the_token(container, identity):
    (command,) = re.findall(r"^CMD (.*)", (ROOT / "Dockerfile").read_text().replace("\\\n", ""), re.MULTILINE)
    container.write("/run/secrets/batchwire-token", TOKENS["token"])
    ca, _ = (
        container.write(f"/run/secrets/batchwire.{end}", identity[f"tls.{end}"]) for end in ("crt", "key")
    )
    container.start(json.loads(command))
    assert container.rows(token=TOKENS["token"], tls=ca) == list(range(ROWS))
    with pytest.raises(Denied):
        container.rows(tls=ca)
