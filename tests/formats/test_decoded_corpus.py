"""The corpus's images, tensor cells and raw bytes decode to their expected values, however they are read."""

import numpy as np
import pytest

from batchwire import Dataset, Server, ops
from tests.support.corpus import digest, entries
from tests.support.reading import read_all

pytestmark = pytest.mark.slow


def having(kind, key):
    return [case for case in entries(kind) if case.values[1] is None or key in case.values[1]]


@pytest.fixture
def every_way(server, bucket):
    """Reads from disk and from S3, shuffled and not, on both transports."""

    def read(path, files=None, **options):
        uri = bucket.put(path)
        if (index := path.with_suffix(".idx")).exists():
            bucket.put(index)
        for root in str(path), uri:
            data = Dataset([f"{root}/{name}" for name in files] if files else root, **options)
            for shuffle in False, True:
                for shared_memory in False, True:
                    where = Server(server.address, shared_memory=shared_memory)
                    yield read_all(data, 5, shuffle=shuffle, server=where)

    return read


@pytest.mark.parametrize(("path", "expected"), having("recordio", "decoded"))
def test_records_decode(every_way, path, expected):
    decoded = expected["decoded"]
    for found in every_way(path, columns=["data"], ops=[ops.Image("data", orient=False)]):  # as MXNet does
        images = list(found["data"])
        assert [list(image.shape) for image in images] == decoded["shapes"]
        np.testing.assert_allclose([image.mean(axis=(0, 1)) for image in images], decoded["rgb_mean"], atol=2)
        assert "sha256" not in decoded or digest(images) == decoded["sha256"]


@pytest.mark.parametrize(("path", "expected"), having("parquet", "decoded"))
def test_parquet_cells_decode(every_way, path, expected):
    decoded = expected["decoded"]
    encoded = [name for name in decoded if "tensor" not in expected["columns"][name]["dtype"]]
    chain = [(ops.Image if "image" in name else ops.Array)(name) for name in encoded]
    chain += [ops.Ragged(name) for name in encoded if name == "string_array_nullable"]
    for found in every_way(path, expected.get("files"), columns=list(decoded), ops=chain):
        assert {name: digest(list(found[name])) for name in decoded} == {
            name: column["sha256"] for name, column in decoded.items()
        }


@pytest.mark.parametrize(("path", "expected"), having("numpy", "as_bfloat16"))
def test_raw_bytes_are_read_as_bfloat16(every_way, path, expected):
    for found in every_way(path, ops=[ops.Reinterpret("data", "bfloat16")]):
        assert digest(found["data"].astype(np.float32)) == expected["as_bfloat16"]["array"]["sha256"]
