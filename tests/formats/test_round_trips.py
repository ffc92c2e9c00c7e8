"""Seeded data goes through each format's writer and comes back, and damage to it is never silent."""

import json
import os
import random
import tarfile

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from batchwire import DataError, Dataset, Error, Raw
from tests.support import writers
from tests.support.internals import arrow_messages
from tests.support.opening import manifest_of, opened, rows_of, signed

ROUNDS = int(os.environ.get("BATCHWIRE_FUZZ_ROUNDS", "60"))
TEXT = st.text(st.characters(codec="utf-8"), max_size=8)


def without_nulls(value):
    """A missing key and a null one are alike."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value


@pytest.fixture
def small_groups(monkeypatch):
    monkeypatch.setattr(arrow_messages, "GROUP_BYTES", 100)


@settings(max_examples=ROUNDS)
@given(st.data(), st.booleans(), st.sampled_from([None, "lz4", "zstd"]))
def test_arrow_batches_come_back(tmp_path_factory, small_groups, data, stream, compression):
    rows = data.draw(st.integers(0, 30))

    def cells(strategy):
        return data.draw(st.lists(strategy, min_size=rows, max_size=rows))

    table = pa.table(
        {
            "n": pa.array(cells(st.integers(0, 9)), pa.int16()),
            "maybe": pa.array(cells(st.none() | st.integers(0, 9)), pa.int64()),
            "word": pa.array(cells(st.none() | st.sampled_from("xyz")), pa.string()).dictionary_encode(),
            "lists": pa.array(
                cells(st.none() | st.lists(st.none() | TEXT, max_size=2)), pa.list_(pa.string())
            ),
            "pair": pa.array(cells(st.tuples(st.none() | st.just(1), st.just(2))), pa.list_(pa.int8(), 2)),
        }
    )
    path = tmp_path_factory.mktemp("arrow") / "a.arrow"
    writers.write_arrow(
        path, table, rows=data.draw(st.integers(1, 9)), stream=stream, compression=compression
    )
    columns = data.draw(st.lists(st.sampled_from(table.column_names), min_size=1, unique=True))
    assert rows_of(opened(path, columns=columns).reader, 50) == table.select(columns).to_pylist()


@settings(max_examples=ROUNDS)
@given(
    st.lists(
        st.fixed_dictionaries(
            {"cls": st.integers(-5, 5), "__key__": st.text("aé/ ", max_size=130)},
            optional={"txt": TEXT, "seg.png": st.binary(max_size=600), "pth": st.just(b"\x80\x04.")},
        ),
        max_size=6,
    ),
    st.sampled_from([tarfile.PAX_FORMAT, tarfile.GNU_FORMAT]),
    st.sampled_from(["tar", "tar.gz", "tgz"]),
)
def test_a_tars_samples_come_back(tmp_path_factory, samples, format, suffix):
    samples = [each | {"__key__": f"k{each['__key__']}{number}"} for number, each in enumerate(samples)]
    path = writers.write_tar(tmp_path_factory.mktemp("tar") / f"a.{suffix}", samples, format=format)
    assert without_nulls(rows_of(opened(path).reader, 1500)) == samples


@settings(max_examples=ROUNDS)
@given(
    st.lists(
        st.fixed_dictionaries(
            {"one": st.tuples(st.integers(-(2**63), 2**63 - 1)).map(list)},
            optional={
                "floats": st.lists(st.floats(width=32, allow_nan=False), max_size=3),
                "bytes": st.lists(st.binary(max_size=5), max_size=2),
            },
        ),
        max_size=6,
    ),
    st.sampled_from(["", ".gz"]),
)
def test_examples_come_back_as_scalars_only_where_every_record_has_one_value(
    tmp_path_factory, examples, suffix
):
    path = writers.write_tfrecord(tmp_path_factory.mktemp("tf") / f"a.tfrecord{suffix}", examples)
    scalars = {
        name for name in ("one", "floats", "bytes") if all(len(e.get(name, ())) == 1 for e in examples)
    }
    expected = [{name: cell[0] if name in scalars else cell for name, cell in e.items()} for e in examples]
    assert without_nulls(rows_of(opened(path).reader, 60)) == expected


@settings(max_examples=ROUNDS)
@given(
    st.lists(
        st.tuples(
            st.lists(st.lists(st.integers(0, 255), max_size=5), max_size=5),
            st.sampled_from(list(writers.MEGATRON_CODES)),
        ),
        min_size=1,
        max_size=3,
    )
)
def test_megatrons_documents_come_back_in_any_order(tmp_path_factory, shards):
    folder = tmp_path_factory.mktemp("megatron")
    for number, (documents, dtype) in enumerate(shards):
        writers.write_megatron(folder / str(number), documents, dtype)
    expected, reader = [each for documents, _ in shards for each in documents], opened(folder).reader
    assert [row["tokens"] for row in rows_of(reader, 8)] == expected
    if expected:
        assert reader.take(np.arange(len(expected))[::-1], {})["tokens"].to_pylist() == expected[::-1]


@pytest.mark.parametrize("dtype", ["u1", ">u2", "bfloat16", "c8", [("a", "u2"), ("b", "f4")]], ids=str)
@pytest.mark.parametrize(("shape", "header_bytes"), [((), 0), ((2, 3), 5)])
def test_raw_rows_are_numpys(tmp_path, dtype, shape, header_bytes):
    raw = Raw(dtype, shape=shape, header_bytes=header_bytes)
    array = np.arange(24).astype(raw.dtype).reshape(-1, *shape)
    (tmp_path / "any.name").write_bytes(b"h" * header_bytes + array.tobytes())
    found = opened(tmp_path, format=raw).reader.take(np.arange(len(array)), {})
    for name, values in found.items():
        expected = array if name == "data" else array[name]
        assert values.dtype == expected.dtype.newbyteorder("=") and (values == expected).all()


def samples(count=5):
    return [{"__key__": f"{n:03}", "cls": n, "txt": f"text {n}"} for n in range(count)]


def table():
    return pa.table(
        {
            "n": range(9),
            "t": [[str(n)] * n for n in range(9)],
            "d": pa.array(list("abcabcabc")).dictionary_encode(),
        }
    )


FILES = {
    "a.tar": lambda path: writers.write_tar(path, samples()),
    "a.tar.gz": lambda path: writers.write_tar(path, samples()),
    "a.tfrecord": lambda path: writers.write_tfrecord(path, [{"n": [n], "t": [b"x"] * n} for n in range(5)]),
    "a.tfrecord.gz": lambda path: writers.write_tfrecord(path, [{"n": [n]} for n in range(5)]),
    "a.jsonl": lambda path: writers.write_jsonl(path, [{"n": n, "t": [{"x": "y"}] * n} for n in range(5)]),
    "a.jsonl.gz": lambda path: writers.write_jsonl(path, samples()),
    "a.jsonl.zst": lambda path: writers.write_jsonl(path, samples()),
    "a.arrow": lambda path: writers.write_arrow(path, table(), rows=4),
    "a.arrows": lambda path: writers.write_arrow(path, table(), rows=4, stream=True, compression="lz4"),
    "a.idx": lambda path: writers.write_megatron(path, [[1, 2], [], [3]]),
    "a.bin": lambda path: writers.write_llmc(path, range(9)),
}
CHECKSUMMED = ("a.tar.gz", "a.tfrecord", "a.tfrecord.gz", "a.jsonl.gz")


def rows_or_none(source):
    try:
        return rows_of(opened(source).reader)
    except Error:
        return None


@pytest.mark.parametrize("name", FILES)
def test_a_cut_file_is_refused_unless_nothing_could_show_it(tmp_path, name):
    FILES[name](path := tmp_path / name)
    whole, expected = path.read_bytes(), rows_of(opened(path).reader)
    dice = random.Random(0)
    for size in {*range(512, len(whole), 512), *(dice.randrange(1, len(whole)) for _ in range(ROUNDS))}:
        path.write_bytes(whole[:size])
        found = rows_or_none(path)
        # Neither format marks its end, so a cut between two records leaves a sound file.
        assert found in (None, expected) or (
            name in ("a.tfrecord", "a.jsonl") and 0 < len(found) < len(expected)
        ), size


def test_a_damaged_name_deep_in_an_arrow_schema_is_an_error_of_ours(tmp_path):
    table, path = pa.table({"outer": [[{"inner": 1}]]}), tmp_path / "a.arrow"
    with pa.ipc.new_file(path, table.schema) as writer:
        writer.write_table(table)
    path.write_bytes(path.read_bytes().replace(b"inner", b"i\xffner"))
    with pytest.raises(DataError, match=r"a\.arrow.*utf-8"):
        opened(path)


@pytest.mark.parametrize("name", FILES)
def test_a_damaged_file_gives_an_error_of_ours_or_as_many_rows(tmp_path, name):
    FILES[name](path := tmp_path / name)
    whole, expected = path.read_bytes(), rows_of(opened(path).reader)
    dice = random.Random(0)
    for _ in range(ROUNDS):
        damaged = bytearray(whole)
        for _ in range(dice.choice([1, 1, 3])):
            at = dice.randrange(len(whole))
            damaged[at] = dice.choice([0, 255, 127, damaged[at] ^ 1, dice.randrange(256)])
        path.write_bytes(damaged)
        found = rows_or_none(path)
        if name in CHECKSUMMED:
            assert found in (None, expected)
        elif found is not None and not name.startswith("a.arrow"):  # whose footer and lengths have no check
            assert len(found) == len(expected)


@pytest.mark.parametrize("name", FILES)
def test_a_manifest_gives_the_same_rows_and_a_lying_one_an_error_of_ours(tmp_path, name):
    FILES[name](path := tmp_path / name)
    (written := tmp_path / "manifest.json").write_bytes(manifest_of(path))
    assert rows_of(opened(written).reader) == rows_of(opened(path).reader)
    assert opened(written).fingerprint == opened(path).fingerprint
    manifest = json.loads(written.read_bytes())
    for place, value in enumerate(manifest["values"]):
        for lie in None, -1, 3, 2**70, "x", [], [0], [[1]], {"a": 1}, [value, value]:
            values = [*manifest["values"][:place], lie, *manifest["values"][place + 1 :]]
            written.write_bytes(signed(manifest | {"values": values}))
            rows_or_none(written)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('{"a": 1}\n\n{"a": 2} {"a": 3}\n', "Line 3 .* is not JSON"),
        ('{"a": 1}\nnull\n', "Line 2 .* not a JSON object"),
        ('{\n "a": 1\n}\n', "one JSON document"),
        ('{"a": 9007199254740993}\n{"a": 0.5}\n', "Line 1 .* an integer lies among floats"),
        ('{"a": "\\udc00"}\n', "Line 1 .* surrogate"),
        ('{"a": ' + "[" * 100_000 + "]" * 100_000 + "}", "Line 1 .* is not JSON"),
        ('{"a": "é"}'.encode("latin-1"), "not UTF-8"),
        ('{"a": 1}'.encode("utf-16"), "UTF-8"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_json_that_no_column_could_hold_exactly_is_refused_with_its_line(tmp_path, text, words):
    (path := tmp_path / "a.jsonl").write_bytes(text if isinstance(text, bytes) else text.encode())
    with pytest.raises(DataError, match=words):
        rows_of(opened(path).reader)


def test_a_key_with_no_single_type_harms_only_its_own_column(tmp_path):
    (path := tmp_path / "a.jsonl").write_text('{"a": 1, "m": 1, "a": 2}\n  {"m": "x", "a": 1e400}\n')
    assert rows_of(opened(Dataset(path, columns=["a"])).reader) == [{"a": 2.0}, {"a": float("inf")}]
