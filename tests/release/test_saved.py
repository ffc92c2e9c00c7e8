"""Whatever a release saved, the working tree loads, and goes on as the release would have."""

import json
import operator
import pickle

import pytest

import batchwire
from batchwire import Dataset, Pack, StateMismatch
from tests.release import actions
from tests.release.programs import CHANGED, PYTHON, SERVED, STREAMS
from tests.support.certificates import CertificateAuthority
from tests.support.proxy import Proxy

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]


@pytest.mark.parametrize("name", [name for name in (*SERVED, "indexable") if name not in STREAMS])
def test_a_state(release, root, its_server, our_server, released, name):
    if name in PYTHON:
        its_server = our_server = None
    steps, batches = released(name)
    middle, end = json.loads(json.dumps(release.call(actions.states, root, name, its_server)))
    assert actions.read(root, name, our_server, state=middle)[1] == batches[steps + actions.STEPS_TAKEN :]
    assert actions.read(root, name, our_server, state=end)[1] == batches[2 * steps :]


@pytest.mark.parametrize("name", ["windows", "pad_last", "filter", "mix of three"])
def test_a_state_on_another_world_size(release, root, its_server, our_server, name):
    state, _ = release.call(actions.states, root, name, its_server)
    options = {"state": state, "rank": 3, "world_size": 5, "batch_size": 3}
    expected = release.call(actions.read, root, name, its_server, **options)
    assert actions.read(root, name, our_server, **options) == expected


@pytest.mark.parametrize(
    ("saved", "loaded"), [("npy", "npz"), ("parquet", "filter"), ("mix", "mix of three")]
)
def test_a_state_of_other_data_is_still_refused(release, root, its_server, our_server, saved, loaded):
    state, _ = release.call(actions.states, root, saved, its_server)
    with pytest.raises(StateMismatch):
        actions.read(root, loaded, our_server, state=state)


def test_a_state_saved_on_s3_resumes_on_disk(release, root, its_server, our_server, bucket):
    state = release.call(actions.state_of_source, bucket.put(root / "table"), its_server)
    expected = release.call(actions.read_source, root / "table", its_server, state)
    assert actions.read_source(root / "table", our_server, state) == expected


@pytest.mark.parametrize("folder", ["npy", "npz", "table", "hive", "photos", "faces", "s3"])
def test_a_manifest(release, root, its_server, our_server, bucket, folder):
    source = bucket.put(root / "table") if folder == "s3" else root / folder
    manifest = root / f"{folder}.json"
    indexed = release.command("index", source, "-o", manifest)
    assert indexed.returncode == 0, indexed.stderr
    expected = release.call(actions.read_source, manifest, its_server)
    assert actions.read_source(manifest, our_server) == expected
    state = release.call(actions.state_of_source, manifest, its_server)
    assert actions.read_source(manifest, our_server, state) == expected[1:]
    if folder == "table":
        packed = Dataset(
            manifest, filter=[("lang", "==", "en")], pack=Pack("tokens", 5, separator=0, remainder="drop")
        )
        found = actions.read_source(packed, our_server, seed=7)
        assert found == release.call(actions.read, root, "packed parquet", its_server, batch_size=8)[1]


def test_the_disk_cache(release, ours, root, s3, bucket, tmp_path):
    uris = [bucket.put(root / folder) for folder in ("npy", "large", "npz", "table", "photos")]
    fetched, batches = [], []
    with Proxy(s3.endpoint) as proxy:
        for version in release, ours:
            proxy.reset()
            flags = "--allow", bucket.uri, "--cache-dir", tmp_path
            with version.serve(*flags, env={"AWS_ENDPOINT_URL": proxy.endpoint}) as server:
                batches.append([version.call(actions.read_source, uri, server.address) for uri in uris])
            fetched.append(proxy.stats()["bytes"])
    assert batches[0] == batches[1]
    assert fetched[0] > 2_000_000
    assert fetched[1] <= 10 * 8192  # the fingerprint's sample of ten shards


def test_pickled_loaders_outlive_an_upgrade_of_their_server(release, ours, root, tmp_path):
    authority = CertificateAuthority(tmp_path / "tls")
    cert, key = authority.issue("both")
    credentials = {"ca": authority.path, "cert": cert, "key": key}
    flags = ["--config", root / "server.toml", "--token-file", root / "token"]
    flags += ["--tls-cert", cert, "--tls-key", key, "--tls-client-ca", authority.path]
    names = ["npy", "filter", "packed parquet", "imagenet", "lanes", "pad_last", "mix of three", "sampler"]
    names += ["parallel arrays", "arrow", "single rows", "named and narrowed", "registered indexable"]
    with release.serve(*flags) as old:
        saved = {
            name: release.call(actions.pickled_loaders, root, name, old.address, credentials)
            for name in names
        }
    with ours.serve(*flags, listen=old.address):
        for name, moments in saved.items():
            for moment, (pickled, expected) in moments.items():
                assert expected
                assert actions.go_on(pickled) == expected, (name, moment)
                assert actions.go_on(pickle.dumps(pickle.loads(pickled))) == expected, (name, moment, "again")


@pytest.mark.parametrize("name", PYTHON)
def test_a_pickled_loader_with_python_in_it(release, root, name):
    for pickled, expected in release.call(actions.pickled_loaders, root, name, None).values():
        assert expected
        assert actions.go_on(pickled) == expected


def test_a_pickled_loader_with_a_collate_fn(release, root):
    pickled, expected = release.call(actions.pickled_tuple_loader, root, None)
    assert actions.go_on(pickled) == expected


@pytest.mark.parametrize("name", SERVED)
def test_pickled_batches_and_arguments(release, root, its_server, our_server, released, name):
    pickled, expected = release.call(actions.pickled_batches, root, name, its_server)
    assert actions.unpickled_batches(pickled) == expected

    if not any(word in name for word in CHANGED):
        pickled = release.call(actions.pickled_arguments, root, name)
        assert actions.read_pickled_arguments(pickled, our_server) == released(name)[1]


def test_pickled_classes_and_functions(release):
    for name, pickled in release.call(actions.pickled_names).items():
        assert pickle.loads(pickled) is operator.attrgetter(name)(batchwire)
