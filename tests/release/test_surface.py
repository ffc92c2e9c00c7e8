"""Whatever the latest release says that it offers, the working tree offers too."""

import json
import re

import grpc
import pytest
from google.protobuf.descriptor_pool import DescriptorPool
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase
from prometheus_client.parser import text_string_to_metric_families

from tests.release import actions
from tests.release.releases import latest_release
from tests.release.surface import python_api
from tests.support.operating import next_address, scrape

pytestmark = [pytest.mark.slow, latest_release]

CHANGED_DEFAULTS = {"header_bytes", "pad", "orient", "value"}
"""The arguments whose new defaults CHANGELOG.md gives."""


def test_names_and_signatures(release):
    theirs, ours = release.call(python_api), python_api()
    assert "batchwire.Loader.state_dict" in theirs
    assert not theirs.keys() - ours.keys()
    for path, parameters in theirs.items():
        now = {name: (position, default) for name, position, default in ours[path]}
        for name, position, default in parameters:
            assert name in now, f"{path} has lost {name}"
            new_position, new_default = now.pop(name)
            assert position in (None, new_position), f"{name} has moved in {path}"
            same = default in (None, new_default) or name in CHANGED_DEFAULTS
            assert same, f"{name} has another default in {path}"
        assert all(default for _, default in now.values()), f"{path} has a new required argument"


def test_commands_and_flags(release, ours):
    def flags(version, *command):
        result = version.command(*command, "--help")
        assert result.returncode == 0, result.stderr
        return set(re.findall(r"(?<![\w-])--?[a-z][a-z-]*", result.stdout))

    commands = re.findall(r"^    (\w+)  ", release.command("--help").stdout, re.MULTILINE)
    assert "serve" in commands
    assert not flags(release) - flags(ours)
    for command in commands:
        assert not flags(release, command) - flags(ours, command), command


@pytest.mark.parametrize("table", ["", "[datasets.a]", "[maps.a]", "[tokens.a]"])
def test_config_keys(release, ours, tmp_path, table):
    def keys(version):
        """The complaint about a key that is like no other lists them all."""
        complaint = version.command("serve", "--config", tmp_path / "server.toml").stderr
        return set(re.findall(r"\w+", complaint.partition("The choices are:")[2]))

    (tmp_path / "server.toml").write_text(f"{table}\nzzzzzz = 1\n")
    theirs = keys(release)
    assert theirs
    assert not theirs - keys(ours)


def test_metrics(release, ours, root):
    def series(version):
        with version.serve("--allow", root, "--metrics-listen", "127.0.0.1:0") as server:
            version.call(actions.read, root, "npy", server.address)
            families = list(text_string_to_metric_families(scrape(next_address(server, "metrics"))))
        return {
            (family.type, sample.name, *((k, v) for k, v in sorted(sample.labels.items()) if k != "version"))
            for family in families
            for sample in family.samples
        }

    theirs = series(release)
    assert ("counter", "batchwire_rows_total") in theirs
    assert not theirs - series(ours)


def test_rpcs(release, its_server, our_server):
    def methods(address):
        with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
            database = ProtoReflectionDescriptorDatabase(channel)
            pool = DescriptorPool(database)
            return {
                (
                    m.full_name,
                    m.input_type.full_name,
                    m.output_type.full_name,
                    m.client_streaming,
                    m.server_streaming,
                )
                for service in database.get_services()
                for m in pool.FindServiceByName(service).methods
            }

    theirs = methods(its_server)
    assert any(name.endswith(".Read") for name, *_ in theirs)
    assert not theirs - methods(our_server)


def key_paths(value, prefix=""):
    if isinstance(value, list):
        return {path for item in value for path in key_paths(item, prefix)}
    if isinstance(value, dict):
        return {prefix}.union(*(key_paths(item, f"{prefix}.{key}") for key, item in value.items()))
    return {prefix}


def test_the_keys_of_stats(release, root, its_server, our_server):
    theirs, ours = release.call(actions.stats, root, its_server), actions.stats(root, our_server)
    assert not key_paths(theirs) - key_paths(ours)
    for key in "transport", "rows", "steps", "fillers", "bad_rows":
        assert ours[key] == theirs[key]


def test_the_keys_of_reports(release, ours, root):
    inspect = ["inspect", root / "damaged", "--op", 'Image("data", size=8)', "--verify", "--json"]
    for words in inspect, ["bench", root / "npy", "--seconds", "0.2", "--json"]:
        theirs, mine = release.command(*words), ours.command(*words)
        assert mine.returncode == theirs.returncode
        assert not key_paths(json.loads(theirs.stdout)) - key_paths(json.loads(mine.stdout))
