import datetime as dt
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from batchwire import TLS, Dataset, Denied, Error, Loader, Server, ops
from tests.support.certificates import CertificateAuthority
from tests.support.operating import batchwire, numbers, statuses
from tests.support.reading import read_all
from tests.support.s3 import CREDENTIALS

FORGED = 'x"}\nFORGED line'


def test_every_line_is_json_and_holds_no_secret(serve, tmp_path_factory, tmp_path):
    authority = CertificateAuthority(tmp_path_factory.mktemp("secrets") / "ca")
    cert, key = authority.issue("server")
    (token := authority.folder / "token").write_text("right-token")
    flags = "--tls-cert", cert, "--tls-key", key, "--token-file", token
    server = serve(*flags, "--log-format", "json", "--log-level", "debug")
    for source, given in (FORGED, "right-token"), (tmp_path, "wrong-token"):
        with pytest.raises(Denied):
            read_all(source, server=Server(server.address, token=given, tls=TLS(ca=authority.path)))
    statuses(server.address, "train")  # a failed handshake, which gRPC's C core would log in its own way
    assert server.terminate() == 0
    entries = [json.loads(line) for line in server.log().splitlines()]
    assert [entry["message"].split()[0] for entry in entries] == ["Starting", "A", "A", "Shutting"]
    for entry in entries:
        assert (list(entry), entry["level"]) == (["time", "level", "logger", "message"], "info")
        assert dt.datetime.fromisoformat(entry["time"]).tzinfo == dt.UTC
    assert not any(text in server.log() for text in ("-token", key.read_text().splitlines()[1]))


def test_a_failure_to_start_is_json_too(tmp_path):
    flags = "--listen", "127.0.0.1:0", "--token-file", tmp_path / "absent", "--log-format", "json"
    result = batchwire("serve", *flags)
    entry = json.loads(result.stderr)
    assert (result.returncode, entry["level"]) == (1, "error")
    assert entry["message"].startswith("Token file")


@pytest.mark.slow
def test_likely_mistakes_are_warned_of(serve, tmp_path):
    log = serve(f"train={tmp_path}/absent", "--memory", "1000T").log()
    assert all(words in log for words in ("does not exist", "may be killed"))


@pytest.mark.slow
def test_neither_a_caller_nor_a_file_name_can_forge_a_line_of_text(serve, tmp_path):
    server = serve()
    pq.write_table(pa.table({"image": [b"no image"]}), path := tmp_path / f"{FORGED}.parquet")
    for data in FORGED, Dataset(path, ops=[ops.Image("image", size=8)], on_error="fill"):
        with pytest.raises(Error):
            read_all(data, server=server.address)
    assert "Denied" in server.log() and "A filler stands in" in server.log()
    assert "\nFORGED" not in server.log()


@pytest.mark.slow
def test_s3_credentials_reach_no_log_and_no_error(serve, s3, bucket, tmp_path):
    uri, said = bucket.put(numbers(tmp_path / "a.npy")), ""
    right = serve("--log-level", "debug")
    assert len(read_all(uri, server=right.address)["data"]) == 100
    wrong = serve("--log-level", "debug", env={"AWS_SECRET_ACCESS_KEY": "wrong-secret"})
    if s3.is_minio:  # moto checks no signature
        with pytest.raises(Denied) as caught, Loader(uri, server=wrong.address) as loader:
            len(loader)
        said = str(caught.value)
    secrets = CREDENTIALS["AWS_SECRET_ACCESS_KEY"], "wrong-secret", "Credential=", "Signature="
    assert not any(secret in said + right.log() + wrong.log() for secret in secrets)
