"""Files from other people's writers give their expected values."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from batchwire import DataError, Loader, Server
from tests.support.corpus import digest, entries
from tests.support.tables import read_table, values


def check(source, expected, **options):
    options["batch_size"] = max(2, expected["rows"] // 3)
    if "may_refuse" in expected:
        with pytest.raises(DataError, match="INT96"):
            read_table(source, **options)
        return
    if not expected["rows"]:
        with pytest.raises(DataError, match="has no rows"):
            read_table(source, **options)
        return
    table = read_table(source, **options)
    assert table.column_names == list(expected["columns"])
    for name, column in expected["columns"].items():
        found = table[name]
        if isinstance(found.type, pa.FixedShapeTensorType):
            column = expected["decoded"][name]
            found = np.array(values(found)).reshape(-1, *found.type.shape)
        elif not pa.types.is_nested(found.type) and "dictionary" not in column["dtype"]:
            assert str(found.type) == column["dtype"], name
        if isinstance(found, np.ndarray) or not is_plain_number(found):
            assert digest(found if isinstance(found, np.ndarray) else values(found)) == column["sha256"], name
        else:
            assert digest(found.to_numpy()) == column["sha256"], name


def is_plain_number(column):
    return pa.types.is_integer(column.type) and not column.null_count


def listed(root, expected):
    return [f"{root}/{name}" for name in expected["files"]] if "files" in expected else str(root)


@pytest.mark.parametrize(("path", "expected"), entries("parquet"))
def test_a_corpus_file_reads_exactly_from_disk(path, expected, server):
    check(listed(path, expected), expected, server=server)


@pytest.mark.slow
@pytest.mark.parametrize(("path", "expected"), entries("parquet"))
def test_a_corpus_file_reads_exactly_wherever_it_lies_and_however_it_travels(path, expected, server, bucket):
    """With the test above, any two of the place, the shuffle and the transport meet in every way."""
    remote = bucket.put(path)
    for root, shuffle, shared_memory in (path, True, False), (remote, False, False), (remote, True, True):
        where = Server(server.address, shared_memory=shared_memory)
        check(listed(root, expected), expected, server=where, shuffle=shuffle)


def plain(cell):
    """A cell of numpy output, as the corpus spells it."""
    if isinstance(cell, np.ndarray) and cell.dtype == object:
        return plain(cell.tolist())
    if isinstance(cell, list | tuple):
        return [plain(item) for item in cell]
    return {name: plain(item) for name, item in cell.items()} if isinstance(cell, dict) else cell


@pytest.mark.parametrize(("path", "expected"), entries("parquet"))
def test_a_corpus_file_gives_the_same_values_as_numpy_and_as_arrow(path, expected, server):
    if "may_refuse" in expected or not 0 < expected["rows"] < 100_000:
        pytest.skip("it has no rows to compare, or too many")
    source = listed(path, expected)
    with Loader(source, expected["rows"], server=server) as loader:
        [batch] = loader
    with Loader(source, expected["rows"], server=server, output="arrow") as loader:
        [record_batch] = loader
    for name, column in expected["columns"].items():
        kind = record_batch[name].type
        assert digest(values(record_batch[name])) == digest(values(batch.to_arrow()[name]))
        if column["nulls"] and (pa.types.is_integer(kind) or pa.types.is_boolean(kind)):
            with pytest.raises(DataError, match="FillNull"):
                batch[name]
        elif column["nulls"] and pa.types.is_floating(kind):
            np.testing.assert_array_equal(batch[name], pq.read_table(path)[name].to_numpy())
        else:
            wanted = expected["decoded"][name] if isinstance(kind, pa.FixedShapeTensorType) else column
            assert digest(plain(batch[name])) == wanted["sha256"], name


@pytest.mark.parametrize(
    ("path", "expected"), [e for e in entries("parquet") if "files" in (e.values[1] or {})]
)
def test_a_partitioned_folder_has_its_keys_and_skips_its_marker_files(path, expected, server):
    whole = read_table(path, 50, server=server).sort_by("id")
    assert whole.equals(read_table(listed(path, expected), 50, server=server).sort_by("id"))
