"""A StateMismatch says what differs, and an indexable's state knows its source."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from batchwire import Dataset, Loader, Mix, Pack, Raw, StateMismatch, ops
from tests.support.numbered import numbered
from tests.support.proxy import Proxy
from tests.support.states import as_version_1


def state_of(data, **options):
    with Loader(data, **options) as loader:
        return json.loads(json.dumps(loader.state_dict()))


def refusal(state, data, **options):
    """The message, or None if the state loads."""
    with Loader(data, **options) as loader:
        try:
            return loader.load_state_dict(state)
        except StateMismatch as error:
            return str(error)


CHANGES = {
    "added": (lambda d: np.save(d / "9.npy", np.ones((5, 2), np.int64)), "30 rows, not 35", "are 4 shards"),
    "removed": (lambda d: (d / "1.npy").unlink(), "30 rows, not 20", "are 2 shards"),
    "renamed or rewritten": (lambda d: (d / "1.npy").rename(d / "5.npy"), "30 rows, as now", "are 3 shards"),
}


@pytest.mark.parametrize("sampler", [None, [[0]]])
@pytest.mark.parametrize("guess", CHANGES)
def test_it_gives_the_rows_and_the_shards_and_what_they_suggest(server, tmp_path, guess, sampler):
    change, rows, shards = CHANGES[guess]
    state = state_of(numbered(tmp_path, [10] * 3), batch_sampler=sampler, server=server)
    change(tmp_path)
    message = refusal(state, tmp_path, batch_sampler=sampler, server=server)
    assert rows in message and shards in message and f"shards were {guess};" in message
    assert "there were 3" in message


def test_it_names_every_change_and_does_not_blame_the_files_for_a_filters_rows(server, tmp_path):
    np.save(tmp_path / "a.npy", np.arange(100))
    state = state_of(tmp_path, server=server)
    np.save(tmp_path / "b.npy", np.arange(100))
    message = refusal(state, Dataset(tmp_path, filter=[("data", "<", 5)]), seed=1, server=server)
    for part in "other data: 100 rows, not 10", "2 shards", "another filter", "seed=0, not 1":
        assert part in message
    assert "removed" not in message
    message = refusal(state, Dataset(tmp_path / "a.npy", pack=Pack("data", 10)), server=server)
    assert "another pack (100 rows, not 10)" in message and "other data" not in message
    assert "another number of datasets" in refusal(state, Mix([(tmp_path, 1)] * 2), server=server)


def source(name="x", dtype=np.int32, shape=2, rows=6, **options):
    return Dataset.from_indexable([{name: np.zeros(shape, dtype)}] * rows, workers=1, **options)


@pytest.fixture(scope="module")
def plain():
    return state_of(source())


@pytest.fixture(scope="module")
def named():
    return state_of(source(fingerprint="v1"))


@pytest.mark.parametrize("other", [{"name": "y"}, {"dtype": np.float32}, {"shape": 3}], ids=str)
def test_an_indexables_state_needs_the_same_columns(plain, other):
    assert "names, dtypes or shapes" in refusal(plain, source(**other))


def test_and_the_same_length_but_not_the_same_ops(plain):
    message = refusal(plain, source(rows=7))
    assert "6 rows, not 7" in message and "shard" not in message
    assert refusal(plain, source(ops=[ops.Cast("x", "float32")])) is None


def test_a_fingerprint_must_match_and_then_stands_for_the_columns(plain, named):
    assert "another fingerprint=" in refusal(named, source(fingerprint="v2"))
    assert "this dataset has none" in refusal(named, source())
    assert "this dataset has one" in refusal(plain, source(fingerprint="v1"))
    assert "6 rows, not 7" in refusal(named, source(fingerprint="v1", rows=7))
    assert refusal(named, source(fingerprint="v1", shape=3)) is None


def test_a_version_1_state_is_not_checked_for_what_it_lacks(plain):
    assert refusal(as_version_1(plain), source(name="y", fingerprint="v1")) is None


def test_fingerprints_keep_their_places_in_a_mix_and_the_state_stays_small():
    def mix(*fingerprints, **options):
        return Mix([(source(fingerprint=each, **options), 1) for each in fingerprints])

    long = "v" * 5000
    state = state_of(mix(long, None))
    assert len(json.dumps(state)) < 1000
    assert "another fingerprint=" in refusal(state, mix(None, long))
    assert "names, dtypes or shapes" in refusal(state, mix(long, None, shape=3))


def write_shards(folder, kind, values):
    """Three shards whose sizes and first 4 KiB do not depend on the values from the 1,000th on."""
    for number, part in enumerate(values):
        if kind == "npy":
            np.save(folder / f"{number}.npy", part)
        elif kind == "raw":
            part.tofile(folder / f"{number}.bin")
        else:
            options = {"compression": "none", "use_dictionary": False, "write_statistics": False}
            pq.write_table(pa.table({"data": part}), folder / f"{number}.parquet", **options)
    return Dataset(folder, format=Raw("int64") if kind == "raw" else None)


@pytest.mark.parametrize("kind", ["npy", "raw", "parquet"])
@pytest.mark.parametrize("changed", [slice(1000, None), slice(2500, 2501), slice(-1, None)], ids=str)
@pytest.mark.parametrize("named", [False, True])
def test_a_shard_rewritten_behind_the_same_size_and_header_is_refused(server, tmp_path, kind, changed, named):
    values = np.arange(15000).reshape(3, 5000)
    data = write_shards(tmp_path, kind, values)
    data = Mix({"a": (data, 1)}) if named else data
    state = state_of(data, server=server)
    write_shards(tmp_path, kind, values)
    assert refusal(state, data, server=server, remix=named) is None
    values[1, changed] += 1
    write_shards(tmp_path, kind, values)
    assert "other data" in refusal(state, data, server=server, remix=named)


def test_the_sample_of_many_shards_is_bounded(serve, s3, bucket, tmp_path):
    uri = bucket.put(numbered(tmp_path / "data", [1] * 400))
    with Proxy(s3.endpoint) as proxy:
        state = state_of(uri, server=serve(env={"AWS_ENDPOINT_URL": proxy.endpoint}).address)
        assert proxy.stats()["requests"] <= 400 + 128 + 5
    assert refusal(state, tmp_path / "data") is None


@pytest.mark.parametrize(("fingerprint", "error"), [(3, TypeError), (b"v1", TypeError), ("", ValueError)])
def test_a_fingerprint_is_a_string(fingerprint, error):
    with pytest.raises(error, match="fingerprint"):
        source(fingerprint=fingerprint)
