"""The ways of reaching S3. Faults that any store may have are in test_faults.py."""

import datetime
import json
import os
import socket
import ssl
import threading
import uuid
import warnings
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from ipaddress import ip_address

import numpy as np
import pytest

from batchwire import Denied, Unavailable
from tests.support.internals import Access, File, Progress, Storage, retries
from tests.support.proxy import Proxy, ProxyProcess
from tests.support.reading import read_all
from tests.support.recordio import pack, write_records
from tests.support.s3 import CREDENTIALS

BODY = bytes(range(256)) * 4


@pytest.fixture
def proxy(s3, bucket, monkeypatch):
    """What this process, and any that it starts, reads S3 through."""
    with Proxy(s3.endpoint, stall_s=0.05) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        monkeypatch.setattr(retries, "FIRST_PAUSE_S", 0.0001)
        yield proxy


def read(storage, uri):
    file = storage.find(uri, Access(), Progress())[0].file
    return storage.read(file, 1, file.size - 2).tobytes()


def test_near_ranges_share_a_request_and_requests_share_a_connection(s3, bucket, monkeypatch):
    uri = bucket.write("a", BODY)
    with ProxyProcess(s3.endpoint) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        storage, out = Storage(), np.empty(20, np.uint8)
        file = storage.stat(uri, Access())
        proxy.reset()
        for _ in range(5):
            storage.read_ranges([file], np.array([[0, 90, 10, 0], [0, 0, 10, 10], [0, 500, 0, 0]]), out)
        assert proxy.stats() == {"connections": 1, "requests": 5, "ranges": 5, "bytes": 500}
    assert out.tobytes() == BODY[90:100] + BODY[:10]


def test_credentials_are_fetched_again_when_they_expire(tmp_path, bucket, proxy, monkeypatch):
    def issue(key, secret):
        soon = datetime.datetime.now(datetime.UTC) + datetime.timedelta(minutes=1)
        found = {"Version": 1, "AccessKeyId": key, "SecretAccessKey": secret, "Expiration": soon.isoformat()}
        (tmp_path / "issued").write_text(json.dumps(found))

    (tmp_path / "config").write_text(f"[default]\ncredential_process = cat {tmp_path / 'issued'}\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    issue(CREDENTIALS["AWS_ACCESS_KEY_ID"], CREDENTIALS["AWS_SECRET_ACCESS_KEY"])
    storage = Storage()
    file = storage.stat(bucket.write("a", BODY), Access())
    assert storage.read(file, 0, 9).tobytes() == BODY[:9]
    issue("rotated", "rotated-secret")
    proxy.access_keys.clear()
    with suppress(Denied):  # the test server does not know the new key
        storage.read(file, 0, 9)
    assert proxy.access_keys == {"rotated"}


def test_wrong_or_missing_credentials_are_denied_without_being_shown(s3, bucket, monkeypatch):
    uri = bucket.write("a", BODY)
    if s3.is_minio:  # moto takes any key
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "a-wrong-secret")
        with pytest.raises(Denied, match="credentials") as refusal:
            read(Storage(), uri)
        assert "a-wrong-secret" not in str(refusal.value)
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    with pytest.raises(Denied, match="BATCHWIRE_S3_ANONYMOUS"):
        read(Storage(), uri)


def test_a_public_object_is_read_with_no_credentials_and_no_right_to_list(tmp_path, s3, proxy, serve):
    name = f"public-{uuid.uuid4().hex}"
    s3.client.create_bucket(Bucket=name)
    rule = {
        "Effect": "Allow",
        "Principal": "*",
        "Action": "s3:GetObject",
        "Resource": f"arn:aws:s3:::{name}/*",
    }
    s3.client.put_bucket_policy(
        Bucket=name, Policy=json.dumps({"Version": "2012-10-17", "Statement": [rule]})
    )
    body = write_records(tmp_path / "a.rec", [pack(1, 2, b"three")]).read_bytes()
    s3.client.put_object(
        Bucket=name, Key="a.rec", Body=body, **({} if s3.is_minio else {"ACL": "public-read"})
    )
    env = {"BATCHWIRE_S3_ANONYMOUS": "1", "AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}
    address = serve("--allow", f"s3://{name}", env=env).address
    with warnings.catch_warnings(action="ignore"):  # S3 will not say that there is no .idx
        assert read_all(f"s3://{name}/a.rec", server=address)["data"].tolist() == [b"three"]
    assert proxy.access_keys == {""}


def test_a_configured_http_proxy_carries_every_request(s3, bucket, monkeypatch):
    uri = bucket.write("a", BODY)
    with Proxy(s3.endpoint) as proxy:
        for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
            monkeypatch.delenv(name)
        monkeypatch.setenv("http_proxy", proxy.endpoint)
        storage = Storage()
        assert [read(storage, uri) for _ in range(3)] == [BODY[1:-1]] * 3
        assert proxy.stats()["ranges"] == 3


class OtherRegion(BaseHTTPRequestHandler):
    """Serves BODY, but like S3 only to requests that are signed for the bucket's own region."""

    def do_GET(self):
        right = f"/{self.server.region}/s3/" in self.headers["Authorization"]
        self.server.seen.append((right, "User-Agent" in self.headers))
        wrong = (
            f"<Error><Code>AuthorizationHeaderMalformed</Code><Region>{self.server.region}</Region></Error>"
        )
        body = BODY if right else wrong.encode()
        self.send_response(200 if right else 400)
        self.send_header("Content-Length", len(body))
        self.send_header("ETag", '"tag"')
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@contextmanager
def other_region(monkeypatch, tls=None):
    with ThreadingHTTPServer(("127.0.0.1", 0), OtherRegion) as server:
        server.region, server.seen = "eu-west-1", []
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http{'s' * bool(tls)}://127.0.0.1:{server.server_port}")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server, File("s3://data/a", len(BODY), "tag")
        finally:
            server.shutdown()


def test_a_bucket_in_another_region_is_redirected_to_once(monkeypatch):
    with other_region(monkeypatch) as (server, file):
        storage = Storage()
        assert [storage.read(file, 0, file.size).tobytes() for _ in range(3)] == [BODY] * 3
        # Only boto3 names itself, and it is needed only to find the way.
        assert server.seen == [(False, True), (True, True), (True, False), (True, False)]
        server.region = "ap-south-1"
        assert storage.read(file, 0, file.size).tobytes() == BODY


def test_tls_trusts_the_configured_bundle_and_nothing_else(tmp_path, monkeypatch):
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    def certify(path):
        key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
        name, day = x509.Name.from_rfc4514_string(f"CN={path.name}"), datetime.timedelta(days=1)
        builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
        address = x509.SubjectAlternativeName([x509.IPAddress(ip_address("127.0.0.1"))])
        certificate = builder.add_extension(address, False).sign(key, hashes.SHA256())
        pem = serialization.Encoding.PEM
        secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
        path.write_bytes(certificate.public_bytes(pem) + secret)
        return path

    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certify(tmp_path / "trusted"))
    monkeypatch.setenv("AWS_CA_BUNDLE", str(tmp_path / "trusted"))
    monkeypatch.setattr(retries, "ATTEMPTS", 2)
    with other_region(monkeypatch, tls) as (server, file):
        storage = Storage()
        assert [storage.read(file, 0, file.size).tobytes() for _ in range(2)] == [BODY] * 2
        assert server.seen[-1] == (True, False)
        tls.load_cert_chain(certify(tmp_path / "stranger"))
        with pytest.raises(Unavailable, match="SSL"):
            storage.read(file, 0, file.size)


def test_a_dead_endpoint_is_unavailable(monkeypatch):
    monkeypatch.setattr(retries, "FIRST_PAUSE_S", 0.0001)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{address}")
        with pytest.raises(Unavailable, match=address):
            read(Storage(), "s3://data/a")
