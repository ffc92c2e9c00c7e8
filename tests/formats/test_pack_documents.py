"""Packing several columns, marking documents' boundaries, and keeping documents whole."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from batchwire import DataError, Dataset, Loader, Pack, Raw, ops
from tests.support import writers
from tests.support.internals import fitting
from tests.support.opening import opened, rows_of
from tests.support.reading import read_all, read_table, warnings_of

SHARDS = st.lists(st.lists(st.integers(0, 9), max_size=12), min_size=1, max_size=4)
MARKS = {"positions": "pos", "segments": "seg"}


def documents_of(lengths, first=0):
    """Every token is different, and none is under 100."""
    return [
        list(range(100 + 20 * (first + n), 100 + 20 * (first + n) + size)) for n, size in enumerate(lengths)
    ]


def write(folder, shards, format):
    """Returns each shard's documents. Where the format has columns, `labels` are the tokens' negatives."""
    found = [documents_of(lengths, 20 * number) for number, lengths in enumerate(shards)]
    for number, documents in enumerate(found):
        rows = [{"tokens": each, "labels": [-token for token in each]} for each in documents]
        if format == "megatron":
            writers.write_megatron(folder / str(number), documents)
        else:
            schema = pa.schema(dict.fromkeys(["tokens", "labels"], pa.list_(pa.int32())))
            pq.write_table(pa.Table.from_pylist(rows, schema), folder / f"{number}.parquet", row_group_size=3)
    return found


def marks_of(owners):
    """From each token's document, or None for padding."""
    positions, segments = [], []
    for place, owner in enumerate(owners):
        begins = not place or owner != owners[place - 1]
        positions.append(0 if begins or owner is None else positions[-1] + 1)
        segments.append(0 if owner is None else (segments[-1] if place else 0) + begins)
    return {"pos": positions, "seg": segments}


def traced(reader, row, stored):
    origins = reader.origins(row)
    return [
        token
        for o in origins
        for token in stored[int(o.shard.rpartition("/")[2][0])][o.row][slice(*o.tokens)]
    ]


@settings(max_examples=120)
@given(
    SHARDS,
    st.integers(1, 7),
    st.integers(1, 9),
    st.booleans(),
    st.booleans(),
    st.sampled_from(["parquet", "megatron"]),
    st.sampled_from([None, "pad", "drop"]),
)
def test_columns_are_cut_alike_and_marked_at_the_real_boundaries(
    tmp_path_factory, shards, length, stride, separated, marked, format, remainder
):
    stored = write(folder := tmp_path_factory.mktemp("cut"), shards, format)
    columns = ["tokens", "labels"][: 1 + (format == "parquet")]
    separator = {name: 1 if name == "tokens" else -1 for name in columns} if separated else None
    expected = []
    for documents in stored if remainder == "drop" else [[each for own in stored for each in own]]:
        tokens = [
            (token, owner) for owner, each in enumerate(documents) for token in [*each, *[1] * separated]
        ]
        starts = list(range(0, len(tokens) - length + 1, stride))
        if remainder == "pad" and len(tokens) > (starts[-1] + max(length, stride) if starts else 0):
            starts.append(len(starts) * stride)
        for start in starts:
            padded = [*tokens[start:], *[(0, None)] * length][:length]
            values, owners = map(list, zip(*padded, strict=True))
            row = {"tokens": values, "labels": [-value or -100 for value in values]}
            expected.append({name: row[name] for name in columns} | (marks_of(owners) if marked else {}))
    pack = Pack(
        columns, length, stride=stride, separator=separator, remainder=remainder, **(MARKS if marked else {})
    )
    reader = opened(folder, pack=pack, accept=["empty"]).reader
    assert rows_of(reader, 30) == expected
    for number, row in enumerate(expected):
        assert traced(reader, number, stored) == [token for token in row["tokens"] if token > 1]
        if not reader.layout.sequential:  # so that a block may start anywhere
            section = int(reader.layout.section_of(np.array(number)))
            start = number - int(reader.layout.section_starts[section])
            assert next(reader.read(section, start, start + 1, 99))["tokens"].tolist() == [row["tokens"]]


@settings(max_examples=120)
@given(
    SHARDS,
    st.integers(1, 12),
    st.booleans(),
    st.sampled_from(["parquet", "megatron"]),
    st.sampled_from([1, 2, 128]),
    st.sampled_from(["truncate", "drop"]),
)
def test_every_document_comes_once_and_whole(
    tmp_path_factory, monkeypatch, shards, length, separated, format, run_rows, overlong
):
    monkeypatch.setattr(fitting, "RUN_ROWS", run_rows)
    stored = write(folder := tmp_path_factory.mktemp("whole"), shards, format)
    pack = Pack(
        "tokens", length, split=False, separator=1 if separated else None, pad=2, overlong=overlong, **MARKS
    )
    reader, found = opened(folder, pack=pack, accept=["empty"]).reader, []
    for number, row in enumerate(rows_of(reader, 30)):
        owners = [segment or None for segment in row["seg"]]
        assert {"pos": row["pos"], "seg": row["seg"]} == marks_of(owners) and owners[0] == 1
        assert all(
            (token == 2) == (owner is None) for token, owner in zip(row["tokens"], owners, strict=True)
        )
        found += [
            np.array(row["tokens"])[np.equal(row["seg"], n)].tolist() for n in set(filter(None, owners))
        ]
        assert traced(reader, number, stored) == [token for token in row["tokens"] if token > 2]
    whole = [[*each, *[1] * separated] for own in stored for each in own if each]
    assert sorted(found) == sorted(d[:length] for d in whole if len(d) <= length or overlong == "truncate")


def test_whole_documents_fill_their_rows(server, tmp_path):
    lengths = 1 + np.random.default_rng(0).lognormal(np.log(600) - 0.5, 1, 3000).astype(int)
    tokens = pa.ListArray.from_arrays(np.append(0, lengths.cumsum()), np.ones(lengths.sum(), np.uint8))
    pq.write_table(pa.table({"t": tokens}), path := tmp_path / "a.parquet", row_group_size=1000)
    rows = read_all(Dataset(path, pack=Pack("t", 4096, split=False, overlong="truncate")), 64, server=server)[
        "t"
    ]
    assert rows.sum() == np.minimum(lengths, 4096).sum() and rows.mean() >= 0.98
    with pytest.raises(DataError, match=rf'row {(lengths > 4096).argmax()} of .*overlong="truncate"'):
        len(Loader(Dataset(path, pack=Pack("t", 4096, split=False)), server=server))


@pytest.mark.parametrize("stride", [None, 1, 3, 9])
@pytest.mark.parametrize("where", ["disk", "s3"])
def test_any_array_is_cut_along_its_first_axis(server, tmp_path, bucket, stride, where):
    series = [np.arange(rows * 2, dtype="f4").reshape(rows, 2) + rows for rows in (30, 3, 4, 17)]
    for number, array in enumerate(series):
        array.tofile(tmp_path / f"{number}.f32")
    source = tmp_path if where == "disk" else bucket.put(tmp_path)
    data = Dataset(source, format=Raw("f4", shape=[2]), pack=Pack("data", 4, stride=stride, remainder="drop"))
    expected = [
        array[at : at + 4].tolist() for array in series for at in range(0, len(array) - 3, stride or 4)
    ]
    assert read_all(data, shuffle=True, server=server)["data"].tolist() == expected


def test_samples_and_records_are_documents_too(server, tmp_path):
    documents = documents_of([3, 1, 4, 2])
    (tmp_path / "samples").mkdir()
    for number, each in enumerate(documents):
        np.save(tmp_path / "samples" / f"{number}.npy", each)
    writers.write_tfrecord(tmp_path / "a.tfrecord", [{"data": each} for each in documents])
    writers.write_jsonl(tmp_path / "a.jsonl.gz", [{"data": each} for each in documents])
    expected = np.concatenate(documents).reshape(2, 5).tolist()
    for name, format in ("samples", "npy-files"), ("a.tfrecord", None), ("a.jsonl.gz", None):
        data = Dataset(tmp_path / name, format=format, pack=Pack("data", 5))
        assert [row["data"] for row in read_table(data, server=server)] == expected


def test_mistakes_name_their_place_and_cure(server, tmp_path):
    table = pa.table({"a": [[1], [2, 3]], "b": [[1], [2]], "n": [0, 1], "text": ["x", "y"]})
    pq.write_table(table, path := tmp_path / "a.parquet")
    with pytest.raises(DataError, match=r"row 1 of .*'a' has 2 tokens and 'b' has 1"):
        len(Loader(Dataset(path, pack=Pack(["a", "b"], 2)), server=server))
    with pytest.raises(ValueError, match="batchwire tokenize"):
        len(Loader(Dataset(path, pack=Pack("text", 2)), server=server))
    with pytest.raises(TypeError, match="packing comes first"):
        Dataset(path, ops=[ops.Map(len), Pack("a", 2)])
    with pytest.raises(ValueError, match="separator needs a token for 'b'"):
        Pack(["a", "b"], 2, separator={"a": 0})
    assert not warnings_of(Dataset(path, pack=Pack("a", 2)), server=server)
    with pytest.raises(ValueError, match="names 'n'"):
        len(Loader(Dataset(path, columns=["a", "n"], pack=Pack("a", 3)), server=server))
