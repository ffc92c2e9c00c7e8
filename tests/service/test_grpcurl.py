import json
import subprocess

import pytest

from tests.support.numbered import numbered
from tests.support.operating import next_address
from tests.support.servers import ServerProcess
from tests.support.tools import tool

SERVICE = "batchwire.v1.LoaderService"
TOKEN = "-H", "authorization: Bearer secret"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    tool("grpcurl")
    root = tmp_path_factory.mktemp("grpcurl")
    (root / "token").write_text("secret")
    flags = "--token-file", root / "token", "--health-listen", "127.0.0.1:0"
    with ServerProcess(f"train={numbered(root / 'data', [60, 40], width=3)}", *flags) as server:
        yield server


def grpcurl(*words):
    result = subprocess.run(
        [tool("grpcurl"), "-plaintext", *words], capture_output=True, text=True, timeout=60
    )
    return result.stdout + result.stderr


def test_health_needs_no_token_on_either_port(server):
    for address in server.address, next_address(server, "health"):
        assert json.loads(grpcurl(address, "grpc.health.v1.Health/Check")) == {"status": "SERVING"}


def test_reflection_needs_no_token_and_describes_all_that_it_lists(server):
    assert {SERVICE, "grpc.health.v1.Health"} <= set(listed := grpcurl(server.address, "list").split())
    described = grpcurl(server.address, "describe")
    assert all(f"{service} is a service" in described for service in listed)
    assert all(f"rpc {method} (" in described for method in ("ListDatasets", "Open", "Read", "Attach"))


def test_datasets_are_listed_and_described_with_a_token(server):
    assert "Unauthenticated" in grpcurl(server.address, f"{SERVICE}/ListDatasets")
    assert json.loads(grpcurl(*TOKEN, server.address, f"{SERVICE}/ListDatasets")) == {"names": ["train"]}
    request = json.dumps({"data": {"dataset": {"sources": ["train"]}}})
    answers = grpcurl(*TOKEN, "-d", request, server.address, f"{SERVICE}/Open")
    plan = json.loads(answers[answers.rindex('{\n  "plan"') :])["plan"]
    assert (plan["rows"], plan["shards"]) == ("100", "2")
    assert [(column["name"], column["shape"]) for column in plan["columns"]] == [("data", ["3"])]
