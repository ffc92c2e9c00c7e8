"""Files whose bytes could be taken for other values, or that could be taken for damaged."""

import bz2
import gzip
import json
import pickle

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from batchwire import DataError, Dataset, Raw
from tests.support import writers
from tests.support.internals import Rules
from tests.support.opening import manifest_of, signed
from tests.support.reading import read_all, warnings_of

TOKENS = np.arange(1000, 1100, dtype="<u2")


def save_npy(path):
    with path.open("wb") as file:
        np.save(file, TOKENS)


@pytest.mark.parametrize(
    ("name", "write", "words"),
    [
        ("1.bin", save_npy, "an npy header"),
        ("1.bin", lambda path: writers.write_llmc(path, TOKENS), "an llm.c header"),
        ("1.bin", TOKENS.astype("<u4").tofile, r'Raw\("uint32"\)'),
        ("1.bin.gz", lambda path: path.write_bytes(gzip.compress(b"ab", 0) + b"\0"), "Unpack it"),
    ],
)
def test_raw_refuses_any_shard_that_is_not_bare_until_header_bytes_is_given(
    tmp_path, server, name, write, words
):
    TOKENS.tofile(tmp_path / "0.bin")
    write(tmp_path / name)
    paths = sorted(tmp_path.iterdir())
    manifest = json.loads(manifest_of(paths, format=Raw("u2", header_bytes=0)))
    (told := tmp_path / "told.json").write_bytes(signed(manifest))
    for shard in manifest["groups"][0]["shards"]:
        del shard["header"]["problem"]
    (earlier := tmp_path / "earlier.json").write_bytes(signed(manifest))
    for data in Dataset(paths, format=Raw("u2")), Dataset(earlier):
        with pytest.raises(DataError, match=rf"{name}.*{words}.*header_bytes"):
            read_all(data, server=server)
    expected = np.concatenate([np.fromfile(path, "<u2") for path in paths]).tolist()
    for data in (
        Dataset(paths, format=Raw("u2", header_bytes=0)),
        Dataset(earlier, format=Raw("u2", header_bytes=0)),
        Dataset(told),
        Dataset(paths, format=Raw("u2"), _rules=Rules.V1),
    ):
        assert read_all(data, 1000, server=server)["data"].tolist() == expected
        assert not warnings_of(data, server=server)


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_a_shape_that_ray_pickled_is_read_without_unpickling(tmp_path, server, protocol):
    shape = pickle.dumps((2, 300), protocol)
    metadata = {"ARROW:extension:name": "ray.data.arrow_tensor_v2", "ARROW:extension:metadata": shape}
    schema = pa.schema([pa.field("x", pa.large_list(pa.int64()), metadata=metadata)])
    values = np.arange(1200).reshape(2, 2, 300)
    pq.write_table(pa.table([values.reshape(2, -1).tolist()], schema), path := tmp_path / "a.parquet")
    assert read_all(path, server=server)["x"].tolist() == values.tolist()


@pytest.mark.parametrize(
    ("suffix", "pack"),
    [
        ("bz2", lambda data: bz2.compress(data, 1)),
        ("gz", lambda data: gzip.compress(data).ljust(10240, b"\0")),  # as bsdtar pads what it pipes
    ],
)
def test_every_dialect_of_a_codec_is_read(tmp_path, server, suffix, pack):
    (path := tmp_path / f"a.jsonl.{suffix}").write_bytes(pack(b'{"a": 1}\n{"a": 2}\n'))
    assert read_all(path, server=server)["a"].tolist() == [1, 2]
