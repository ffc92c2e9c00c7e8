"""A server with no tokens serves only its own user, never serves its own secrets, and leaves none lying
about."""

import copy
import multiprocessing
import os
import pickle
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from batchwire import Dataset, Denied, Loader, Raw, Server
from tests.support.certificates import CertificateAuthority
from tests.support.numbered import checked, flat, numbered
from tests.support.reading import read_all

STRANGER = """
import json, os, sys
import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc
from pyarrow import flight
from batchwire import Denied, Loader, Server

address, path, uid = sys.argv[1:]

def loader(**options):
    with Loader(path, 5, server=Server(address, timeout_s=20, **options)) as loader:
        return sum(batch.num_rows for batch in loader)

def by_flight():
    with flight.connect(f"grpc://{address}") as client:
        return client.do_get(flight.Ticket(json.dumps({"source": path}))).read_all().num_rows

def health():
    with grpc.insecure_channel(address, [("grpc.use_local_subchannel_pool", 1)]) as channel:
        return health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), timeout=20).status

def outcome(call):
    try:
        return call()
    except (Denied, flight.FlightUnauthenticatedError):
        return "denied"

calls = [loader, lambda: loader(shared_memory=False), by_flight, health][: 2 if "unix" in address else 4]
assert "denied" not in map(outcome, calls)  # which also imports all that the other user may not be able to
os.setuid(int(uid))
print(*map(outcome, calls))
"""

as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can run a client as another user")


def as_another_user(address, path):
    command = [sys.executable, "-c", STRANGER, address, path, "12345"]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()


@as_root
@pytest.mark.parametrize("listen", ["127.0.0.1:0", "localhost:0", "unix"])
@pytest.mark.parametrize("allowed", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_another_local_user_is_denied_unless_that_is_allowed(serve, tmp_path, listen, allowed):
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        address = f"unix:{folder}/socket" if listen == "unix" else listen
        server = serve(*["--allow-unauthenticated"] * allowed, listen=address)
        found = as_another_user(server.address, numbered(tmp_path / "data", [10]))
    read, serving = "10" if allowed else "denied", "1"
    assert found == ([read] * 2 if listen == "unix" else [read] * 3 + [serving])


def test_the_servers_own_files_are_served_by_no_route(serve, tmp_path):
    authority = CertificateAuthority(tmp_path / "tls")
    cert, key = authority.issue("server")
    secrets = {name: tmp_path / name for name in ("token", "team", "config.toml", "credentials")}
    secrets["token"].write_text("first-secret")
    secrets["team"].write_text("second-secret")
    secrets["credentials"].write_text("[default]\n")
    secrets["config.toml"].write_text(
        '[tokens.team]\nfile = "team"\ndatasets = ["all"]\n[datasets.all]\nsource = "."\nformat = "files"'
    )
    (tmp_path / "public").write_text("public")
    os.link(secrets["team"], tmp_path / "hard"), os.symlink(secrets["token"], tmp_path / "soft")
    flags = (
        "--config",
        secrets["config.toml"],
        "--token-file",
        secrets["token"],
        "--tls-cert",
        cert,
        "--tls-key",
        key,
    )
    process = serve(*flags, env={"AWS_SHARED_CREDENTIALS_FILE": str(secrets["credentials"])})
    server = Server(process.address, token="first-secret", tls=authority.path)
    for path in *secrets.values(), key, tmp_path / "hard", tmp_path / "soft":
        for format in "files", Raw("uint8"):
            with pytest.raises(Denied, match="never serves"):
                len(Loader(Dataset(path, format=format), server=server))
    for source in "all", Dataset(f"{tmp_path}/**", format="files"):
        served = b"".join(read_all(source, server=server)["data"])
        assert b"public" in served
        assert not any(
            word in served for word in (b"secret", b"[default]", b"[tokens", Path(key).read_bytes())
        )


def test_the_cache_is_private_and_is_not_served(serve, bucket, tmp_path):
    server = serve("--cache-dir", cache := tmp_path / "cache").address
    assert len(read_all(bucket.put(numbered(tmp_path / "data", [10])), server=server)["data"]) == 10
    ranges = list(cache.rglob("*.range"))
    modes = {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in (cache, *cache.rglob("*"))}
    assert ranges and modes == {(True, 0o700), (False, 0o600)}
    with pytest.raises(Denied, match="never serves"):
        len(Loader(Dataset(ranges[0], format="files"), server=server))


def rows_of(loader):
    return flat(checked(loader))


def test_a_pickle_holds_no_token_but_copies_and_children_have_it(serve, tmp_path, monkeypatch):
    (token := tmp_path / "token").write_text("the-secret")
    address, rows = serve("--token-file", token).address, list(range(10))
    loader = Loader(numbered(tmp_path / "data", [10]), 5, server=Server(address, token="the-secret"))
    pickled = pickle.dumps(loader)
    assert b"the-secret" not in pickled
    with pytest.raises(Denied):
        len(pickle.loads(pickled))
    assert rows_of(copy.copy(loader)) == rows_of(copy.deepcopy(loader)) == rows
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.apply(len, [loader]) == 2
    monkeypatch.setenv("BATCHWIRE_TOKEN", "the-secret")
    monkeypatch.setenv("BATCHWIRE_SERVER", "127.0.0.1:1")
    with pytest.raises(Denied):
        len(pickle.loads(pickled))
    monkeypatch.setenv("BATCHWIRE_SERVER", address)
    assert rows_of(pickle.loads(pickled)) == rows
