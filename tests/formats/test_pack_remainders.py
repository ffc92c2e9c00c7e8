"""What becomes of the tokens that fill no row, of documents that fit none, and of the labels of padding."""

import numpy as np
import pyarrow as pa
import pytest

from batchwire import DataError, Dataset, Loader, Pack, StateMismatch
from tests.cli.commands import json_of, output_of
from tests.support import writers
from tests.support.internals import Rules
from tests.support.opening import columns_of, opened
from tests.support.proxy import Proxy
from tests.support.reading import read_all
from tests.support.tables import write


def windows(tokens, length, stride=None):
    return np.lib.stride_tricks.sliding_window_view(tokens, length)[:: stride or length]


def write_documents(folder, shard_tokens, **options):
    """The tokens count up through the shards, in documents of 10 or fewer."""
    edges = np.cumsum([0, *shard_tokens])
    for number, start in enumerate(edges[:-1]):
        stop = edges[number + 1]
        documents = [range(at, min(at + 10, stop)) for at in range(start, stop, 10)]
        write(folder / f"{number:04}.parquet", {"t": pa.array(documents, pa.list_(pa.int32()))}, **options)
    return np.arange(edges[-1])


def test_the_small_side_of_a_split_loses_less_than_a_row(server, tmp_path):
    write_documents(tmp_path, [500] * 20)
    documents = read_all(Dataset(tmp_path).split([0.9, 0.1])[1], server=server)["t"]
    rows = read_all(Dataset(tmp_path, pack=Pack("t", 64)).split([0.9, 0.1])[1], shuffle=True, server=server)
    assert len(rows["t"]) == 15
    np.testing.assert_array_equal(rows["t"], windows(np.concatenate(documents), 64))


def test_a_row_is_traced_through_many_tiny_and_empty_shards(server, tmp_path):
    sizes = np.random.default_rng(0).choice([0, 0, 1, 3, 12], 200)
    tokens = write_documents(tmp_path, sizes)
    data = Dataset(tmp_path, pack=Pack("t", 129, stride=128))
    np.testing.assert_array_equal(read_all(data, shuffle=True, server=server)["t"], windows(tokens, 129, 128))
    with Loader(data, server=server) as loader:
        traced = [
            sizes[: int(origin["shard"][-12:-8])].sum() + 10 * origin["row"] + place
            for origin in loader.locate(2)
            for place in range(origin["start"], origin["stop"])
        ]
    assert traced == list(range(256, 385))


def test_carrying_reads_small_shards_about_once(tmp_path, s3, bucket, serve):
    write_documents(tmp_path, [2003] * 48, compression="none", use_dictionary=False)
    with Proxy(s3.endpoint) as proxy:
        address, uri, read = serve(env={"AWS_ENDPOINT_URL": proxy.endpoint}).address, bucket.put(tmp_path), {}
        for remainder in "drop", "carry":
            data = Dataset(uri, pack=Pack("t", 500, remainder=remainder))
            with Loader(data, 8, shuffle=True, server=address) as loader:
                len(loader)
                proxy.reset()
                list(loader)
                read[remainder] = proxy.stats()["bytes"]
    assert read["carry"] <= 1.1 * read["drop"]


@pytest.mark.parametrize("remainder", [None, "pad"])
@pytest.mark.parametrize("stride", [None, 7, 11])
def test_megatrons_rows_cross_shards_and_keep_their_random_access(server, tmp_path, remainder, stride):
    tokens, edges = np.arange(40_003), [0, 15_001, 15_004, 15_004, 30_002, 40_003]
    for number, start in enumerate(edges[:-1]):
        writers.write_megatron(tmp_path / str(number), [tokens[start : edges[number + 1]]])
    data = Dataset(tmp_path, pack=Pack("tokens", 8, stride=stride, remainder=remainder))
    found, expected = read_all(data, 256, shuffle=True, server=server)["tokens"], windows(tokens, 8, stride)
    np.testing.assert_array_equal(found[: len(expected)], expected)
    rest = tokens[len(expected) * (stride or 8) :].tolist()
    assert found[len(expected) :].tolist() == ([rest + [0] * (8 - len(rest))] if remainder else [])
    assert opened(data).reader.layout.random_access


def test_flat_arrays_lose_no_more_than_a_hundredth_unless_told_how(server, tmp_path):
    arrays = np.arange(1, 3061, dtype="u2").reshape(3, 1020)
    for number, array in enumerate(arrays):
        np.save(tmp_path / f"{number}.npy", array)

    def rows(length, **options):
        return read_all(Dataset(tmp_path, pack=Pack("data", length, **options)), server=server)

    with pytest.raises(DataError, match=r'60 of 3,060.*remainder="drop".*"pad".*"carry"'):
        rows(100)
    assert rows(101)["data"].tolist() == arrays[:, :1010].reshape(-1, 101).tolist()
    assert rows(100, remainder="drop")["data"].tolist() == arrays[:, :1000].reshape(-1, 100).tolist()
    padded, found = (
        np.pad(arrays, [(0, 0), (0, 80)]).reshape(-1, 100),
        rows(100, remainder="pad", segments="s"),
    )
    assert found["data"].tolist() == padded.tolist() and found["s"].tolist() == (padded > 0).tolist()
    found = rows(100, remainder="carry", positions="p")
    assert found["data"].ravel().tolist() == list(range(1, 3001))
    assert found["p"][10].tolist() == [*range(20), *range(80)]


def test_the_first_rules_drop_each_shards_remainder(tmp_path):
    tokens = write_documents(tmp_path, [33, 33, 30])
    np.save(tmp_path / "flat.npy", tokens[:10])
    old = columns_of(opened(tmp_path / "*.parquet", pack=Pack("t", 8), _rules=Rules.V1).reader)["t"]
    assert old[:, 0].tolist() == [0, 8, 16, 24, 33, 41, 49, 57, 66, 74, 82]
    assert opened(tmp_path / "flat.npy", pack=Pack("data", 4), _rules=Rules.V1).reader.layout.rows == 2


def test_a_state_fits_another_remainder_only_if_the_rows_are_the_same(server, tmp_path):
    write_documents(tmp_path, [0, 30, 31])

    def resume(length, saved, loaded):
        first, second = (
            Loader(Dataset(tmp_path, pack=Pack("t", length, **own)), server=server) for own in (saved, loaded)
        )
        with first, second:
            len(first)
            second.load_state_dict(first.state_dict())
            len(second)

    resume(6, {"remainder": "drop"}, {})
    resume(10, {"split": False}, {"split": False, "overlong": "drop"})
    with pytest.raises(StateMismatch, match="pack"):
        resume(7, {"remainder": "drop"}, {})
    with pytest.raises(StateMismatch, match="pack"):
        resume(6, {}, {"remainder": "pad"})
    with pytest.raises(StateMismatch, match="pack"):
        resume(9, {"split": False, "overlong": "truncate"}, {"split": False, "overlong": "drop"})


def test_inspect_counts_the_documents_that_are_left_out(tmp_path):
    path = write(tmp_path / "a.parquet", {"t": [[1] * size for size in (2, 5, 4, 9, 0)]})
    words = "inspect", path, "--pack", 'Pack("t", 4, split=False, overlong="drop")'
    report = json_of(*words)
    assert (report["rows"], report["overlong_documents"], report["warnings"]) == (2, 2, [])
    assert "2 documents" in output_of(*words)


@pytest.mark.parametrize(("stored", "served"), [("u1", "i2"), ("u2", "i4"), ("u8", "i8"), ("i1", "i1")])
def test_labels_are_padded_with_what_losses_ignore(server, tmp_path, stored, served):
    documents = pa.array([[1, 2], [127]], pa.list_(pa.from_numpy_dtype(stored)))
    path = write(tmp_path / "a.parquet", {"ids": documents, "labels": documents})
    for options, ids, labels in [
        ({"split": False}, [1, 2, 127, 0, 0], [1, 2, 127, -100, -100]),
        ({"remainder": "pad", "pad": {"ids": 9}}, [1, 2, 127, 9, 9], [1, 2, 127, -100, -100]),
        ({"separator": {"ids": 7, "labels": -100}}, [1, 2, 7, 127, 7], [1, 2, -100, 127, -100]),
        ({"separator": 7}, [1, 2, 7, 127, 7], [1, 2, 7, 127, 7]),
        ({"split": False, "pad": 9}, [1, 2, 127, 9, 9], [1, 2, 127, -100, -100]),
        ({"split": False, "pad": {"labels": 0}}, [1, 2, 127, 0, 0], [1, 2, 127, 0, 0]),
    ]:
        found = read_all(Dataset(path, pack=Pack(["ids", "labels"], 5, **options)), server=server)
        assert (found["ids"].tolist(), found["labels"].tolist()) == ([ids], [labels])
        assert (found["ids"].dtype, found["labels"].dtype) == (stored, served if -100 in labels else stored)


def test_flat_labels_are_widened_unless_one_is_too_large(server, tmp_path):
    data = Dataset({"labels": tmp_path / "a.npy"}, pack=Pack("labels", 2, remainder="pad"))
    np.save(tmp_path / "a.npy", np.full(2001, 65_535, "u2"))
    assert read_all(data, 256, server=server)["labels"].ravel().tolist() == [65_535] * 2001 + [-100]
    np.save(tmp_path / "a.npy", np.full(3, 2**63, "u8"))
    with pytest.raises(DataError, match="too large for int64"):
        read_all(data, server=server)
