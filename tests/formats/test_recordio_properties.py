"""Arbitrary and damaged RecordIO files. These run the reader in this process, to try many more of them."""

import dataclasses
import itertools
import json
from contextlib import nullcontext, suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from batchwire import DataError
from tests.support.internals import FORMATS, Access, OpenContext, Progress, Storage, framing, reading
from tests.support.recordio import MAGIC, pack, write_records

REQUEST = OpenContext(Storage(), Access(), Progress(), ragged=None)

payloads = st.lists(st.sampled_from([MAGIC, b"x", b"four", bytes(40), b"y" * 5000]), max_size=4).map(b"".join)
floats = st.sampled_from([0.0, 1.0, -2.5, np.frombuffer(MAGIC, "<f4").item()])
labels = floats | st.lists(floats, min_size=1, max_size=3)
rows = st.lists(st.tuples(labels, st.sampled_from([1, 2**64 - 1, 0xCED7230A]), payloads), max_size=30)
edits = st.lists(
    st.tuples(
        st.floats(0, 1),
        st.sampled_from([0, 1, 4, 10**6]),
        st.sampled_from([b"", MAGIC, b"\0", b"\xff" * 4, b"\0\0\0\x20", b"\0\0\0\x60", b"\n", b"\t", b"4"]),
    ),
    max_size=3,
)


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    folder = tmp_path_factory.mktemp("records")
    return (folder / f"{number}.rec" for number in itertools.count())


def describe(path, format):
    (entry,) = REQUEST.storage.find(str(path), REQUEST.access, REQUEST.progress)
    shard = FORMATS[format].describe(entry, REQUEST)
    return dataclasses.replace(shard, header=json.loads(json.dumps(shard.header)))


def open_reader(path, format, accept=("partial_index",)):
    context = dataclasses.replace(REQUEST, accept=frozenset(accept))
    return FORMATS[format].open([describe(path, format)], context)


def as_tuples(columns):
    columns["data"].validate(full=True)
    values = (
        [label.tolist() for label in columns["label"]],
        columns["id"].tolist(),
        columns["data"].to_pylist(),
    )
    return list(zip(*values, strict=True))


def edit(path, changes):
    content = path.read_bytes()
    for place, removed, added in changes:
        at = int(place * len(content))
        content = content[:at] + added + content[at + removed :]
    path.write_bytes(content)


@settings(max_examples=150)
@given(rows, st.booleans(), st.booleans(), st.randoms())
def test_any_listed_records_come_back_in_runs_and_singly(paths, rows, index, heads_first, random):
    path = write_records(next(paths), [pack(*row) for row in rows], range(1, len(rows) + 1), index)
    if index and random.random() < 0.5:
        kept = random.sample(range(len(rows)), random.randint(0, len(rows)))
        lines = path.with_suffix(".idx").read_text().splitlines()
        path.with_suffix(".idx").write_text("\n".join(lines[number] for number in kept))
        with pytest.raises(DataError, match="partial_index") if len(kept) < len(rows) else nullcontext():
            open_reader(path, "recordio", accept=())
        rows = [rows[number] for number in sorted(kept)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reading, "_LARGE_BYTES", 1 if heads_first else 1 << 30)
        patch.setattr(framing, "_HOP_BYTES", 64)
        patch.setattr(framing, "_SCAN_BYTES", 100)
        reader = open_reader(path, "recordio")
        assert reader.layout.rows == len(rows)
        start = random.randint(0, len(rows))
        parts = reader.read(0, start, len(rows), random.choice([1, 200, 10**6]))
        assert [row for part in parts for row in as_tuples(part)] == rows[start:]
        picked = random.choices(range(len(rows)), k=random.randint(0, 4)) if rows else []
        assert as_tuples(reader.take(np.array(picked, np.int64), {})) == [rows[number] for number in picked]


@given(st.lists(payloads, min_size=1, max_size=20), st.lists(payloads, max_size=20), edits)
def test_a_stale_or_damaged_index_gives_only_records_that_the_file_holds(paths, old, new, changes):
    path = write_records(next(paths), old)
    write_records(path, records := old[: len(old) // 2] + new, index=False)
    edit(path.with_suffix(".idx"), changes)
    with suppress(DataError):
        reader, left = open_reader(path, "recordio-raw"), iter(records)
        for part in reader.read(0, 0, reader.layout.rows, 1):
            assert all(record in left for record in part["data"].to_pylist())


@settings(max_examples=200)
@given(rows, st.booleans(), edits, st.sampled_from(["recordio", "insightface", "recordio-raw"]))
def test_a_damaged_file_gives_rows_or_a_data_error(paths, rows, index, changes, format):
    path = write_records(next(paths), [pack(*row) for row in rows], index=index)
    edit(path, changes)
    with suppress(DataError):
        reader = open_reader(path, format)
        for part in reader.read(0, 0, reader.layout.rows, 1000):
            part["data"].validate(full=True)
            assert len({len(column) for column in part.values()}) == 1


@pytest.mark.parametrize("value", [None, -1, 7.5, 2**70, "eJwDAAAAAAE=", "é", {}, [[]]])
@pytest.mark.parametrize("key", ["format", "rows", "offsets", "labels", "record_bytes", "reach"])
def test_a_damaged_description_is_a_data_error(paths, key, value):
    shard = describe(write_records(next(paths), [pack(0, 0, b"x")] * 3), "recordio")
    with pytest.raises(DataError, match="manifest"):
        FORMATS["recordio"].open([dataclasses.replace(shard, header=shard.header | {key: value})], REQUEST)


def test_the_digest_tells_apart_two_indexes_of_equal_length(paths):
    path = write_records(next(paths), [pack(0, 0, bytes(5000))] * 3)
    lines, digests = path.with_suffix(".idx").read_text().splitlines(), []
    for kept in (0, 1), (0, 2), (2, 0):
        path.with_suffix(".idx").write_text("\n".join(lines[number] for number in kept))
        digests.append(describe(path, "recordio").content_hash)
    assert digests[0] != digests[1] == digests[2]


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_the_largest_offset_overflows_nothing(paths):
    path = write_records(next(paths), [b"x"])
    path.with_suffix(".idx").write_text(f"0\t{2**63 - 4}\n" * 2000)
    with pytest.raises(DataError, match="past the end"):
        describe(path, "recordio-raw")
