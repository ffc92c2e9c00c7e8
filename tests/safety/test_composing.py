"""Which wrappers go around each kind of dataset."""

import numpy as np
import pytest

from batchwire import Dataset, Mix, Pack, ops
from tests.support.opening import source_of
from tests.support.tables import write
from tests.support.tools import needs_kernel

pytestmark = needs_kernel


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("composing")
    np.save(root / "small.npy", np.zeros((64, 8), np.uint8))
    np.save(root / "swapped.npy", np.zeros((64, 8), ">i2"))
    np.save(root / "large.npy", np.zeros((64, 512, 512), np.uint8))
    np.save(root / "tokens.npy", np.zeros(4096, np.uint16))
    write(root / "table.parquet", {"n": np.arange(64)})
    return root


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (lambda: Dataset("small.npy"), "Mapped(ArrayReader)"),
        (lambda: Dataset("small.npy").select(slice(32)), "SubsetSource(Mapped(ArrayReader))"),
        (lambda: Dataset("small.npy").select(slice(2)), "Cached(SubsetReader(ArrayReader))"),
        (lambda: Dataset("swapped.npy"), "Cached(ArrayReader)"),
        (lambda: Dataset("large.npy"), "ArrayReader"),  # which outgrows the budget
        (lambda: Dataset("large.npy", ops=[ops.Crop("data", (8, 8))]), "Cropped(ArrayReader)"),
        (lambda: Dataset("tokens.npy", pack=Pack("data", 16)), "Mapped(CutArrays(ArrayReader))"),
        (lambda: Dataset("table.parquet", filter=[("n", "<", 9)]), "Cached(SubsetReader(ParquetReader))"),
        (lambda: Mix([("small.npy", 1), ("small.npy", 2)]), "Mapped(Concat)"),
        (lambda: Mix([("table.parquet", 1), ("table.parquet", 2)]), "Cached(Concat)"),
    ],
)
def test_local_data(root, monkeypatch, data, expected):
    monkeypatch.chdir(root)
    assert repr(source_of(data(), memory_bytes=8 << 20)) == expected


def test_remote_rows_of_any_size_go_through_the_cache(root, bucket):
    assert repr(source_of(bucket.put(root / "large.npy"))) == "Cached(ArrayReader)"
