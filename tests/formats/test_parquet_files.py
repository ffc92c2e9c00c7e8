"""Partitioned folders, odd and damaged files, manifests, and row groups too large for memory."""

import dataclasses
import random

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from batchwire import DataError, Dataset, Error, LimitExceeded, Loader, Shuffle
from tests.support.internals import (
    FORMATS,
    WHOLE,
    Access,
    Inventory,
    OpenContext,
    Progress,
    Storage,
    manifest,
)
from tests.support.opening import manifest_of
from tests.support.proxy import Proxy
from tests.support.reading import read_all
from tests.support.tables import read_table, write


def partitioned(root, *folders):
    return [write(root / folder / "part.parquet", {"id": [number]}) for number, folder in enumerate(folders)]


@pytest.mark.parametrize(
    ("texts", "kind", "expected"),
    [
        (["10", "-2", "0"], pa.int32(), [10, -2, 0]),
        (["1", "3000000000"], pa.int64(), [1, 3_000_000_000]),
        (["1", "__HIVE_DEFAULT_PARTITION__"], pa.int32(), [1, None]),
        (["7", "007"], pa.string(), ["7", "007"]),
        (["1", "+1", "-0", "1_0", "٣"], pa.string(), ["1", "+1", "-0", "1_0", "٣"]),
        (["1", str(2**63)], pa.string(), ["1", str(2**63)]),
        (
            ["a%2Fb%20c", "%C3%A9", "a+b", "x=y", "", "5%"],
            pa.string(),
            ["a/b c", "é", "a+b", "x=y", "", "5%"],
        ),
    ],
)
def test_a_partition_is_an_integer_only_where_every_value_is_a_plain_one(
    texts, kind, expected, tmp_path, server
):
    partitioned(tmp_path, *(f"k={text}" for text in texts))
    found = read_table(tmp_path, server=server).sort_by("id")["k"]
    assert (found.type, found.to_pylist()) == (kind, expected)


def test_folders_globs_and_lists_give_the_same_keys_and_none_from_above(tmp_path, server, bucket):
    root = tmp_path / "run=3" / "data"
    files = partitioned(root, "split=a/day=1", "split=a/day=2", "split=b/day=1")
    mixed = [*files[:2], bucket.put(files[2], "split=b/day=1/part.parquet")]
    for source in root, f"{root}/*/*/*.parquet", files, [root / "split=a", root / "split=b"], mixed:
        found = read_table(source, server=server).to_pydict()
        assert found == {"id": [0, 1, 2], "split": ["a", "a", "b"], "day": [1, 2, 1]}


def test_a_key_above_the_source_is_a_column_only_when_asked_for(tmp_path, server):
    partitioned(tmp_path, "split=a/day=1")
    source = tmp_path / "split=a"
    assert read_table(source, server=server).to_pydict() == {"id": [0], "day": [1]}
    assert read_table(Dataset(source, columns=["split"]), server=server).to_pydict() == {"split": ["a"]}


def test_a_list_of_files_has_the_keys_that_they_all_share_and_so_has_its_manifest(tmp_path, server):
    files = partitioned(tmp_path / "run=3" / "data", "year=2024/day=1", "year=2024/day=2")
    (tmp_path / "m.json").write_bytes(manifest_of(files))
    for source in files, tmp_path / "m.json":
        found = read_table(source, server=server).to_pydict()
        assert found == {"id": [0, 1], "year": [2024, 2024], "day": [1, 2]}
    assert read_table(files[0], server=server).equals(pq.ParquetFile(files[0]).read())


def test_a_folder_that_a_path_leaves_again_gives_no_key(tmp_path, server):
    partitioned(tmp_path, "k=1", "k=2", "loose")
    sources = [f"{tmp_path}/k=1/../loose", tmp_path / "k=2"]
    assert read_table(sources, server=server).to_pydict() == {"id": [2, 1]}


def test_a_key_that_the_file_stores_too_has_the_files_values(tmp_path, server):
    write(tmp_path / "k=1/a.parquet", {"k": [1.5]})
    assert read_table(tmp_path, server=server).to_pydict() == {"k": [1.5]}


def test_a_shard_outside_the_partitions_is_refused(tmp_path, server):
    partitioned(tmp_path, "k=1", "loose")
    with pytest.raises(DataError, match=r"loose/part\.parquet' has no column 'k'"):
        read_table(tmp_path, server=server)


def test_empty_files_and_row_groups_are_passed_over(tmp_path, server):
    table = pa.table({"x": [1, 2, 3]})
    write(tmp_path / "0.parquet", table[:0])
    with pq.ParquetWriter(tmp_path / "1.parquet", table.schema) as writer:
        for piece in table[:0], table[:2], table[:0], table[2:]:
            writer.write_table(piece)
    pq.ParquetWriter(tmp_path / "2.parquet", table.schema).close()
    assert read_all(tmp_path, 2, shuffle=True, server=server)["x"].tolist() == [1, 2, 3]


def test_a_footer_longer_than_one_read_is_read_whole(tmp_path, server):
    path = write(tmp_path / "a.parquet", pa.table({"x": [1]}, metadata={"notes": "n" * 200_000}))
    assert read_all(path, server=server)["x"].tolist() == [1]


DAMAGE = {
    "truncated": lambda data: data[:-20],
    "only magic": lambda data: b"PAR1",
    "text": lambda data: b"id,label\n1,2\n",
    "encrypted": lambda data: data[:-4] + b"PARE",
    "long footer": lambda data: data[:-8] + b"\xff\xff\xff\x7fPAR1",
    "garbled footer": lambda data: data[:-400] + bytes(392) + data[-8:],
    "middle missing": lambda data: data[:100] + data[5000:],
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_file_is_refused_on_opening(damage, tmp_path, server):
    path = write(tmp_path / "a.parquet", {"x": np.random.default_rng(0).random(1000)})
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(DataError, match=r"a\.parquet"):
        len(Loader(path, server=server))


def test_a_summary_file_is_not_taken_for_data(tmp_path, server):
    metadata = pq.read_metadata(write(tmp_path / "a.parquet", {"x": [1]}))
    metadata.set_file_path("a.parquet")
    metadata.write_metadata_file(tmp_path / "summary.parquet")
    with pytest.raises(DataError, match="summarises other files"):
        read_all(tmp_path / "summary.parquet", server=server)


def patch(path, old, new):
    data = path.read_bytes()
    assert old in data
    path.write_bytes(data.replace(old, new, 1))


def test_a_flipped_bit_fails_its_page_checksum_and_the_column_is_named(tmp_path, server):
    columns = {"good": np.arange(100), "bad": np.arange(100) + 0x1122334400}
    path = write(tmp_path / "a.parquet", columns, compression="none", write_page_checksum=True)
    patch(path, b"\x07\x44\x33\x22\x11", b"\x07\x45\x33\x22\x11")
    with pytest.raises(DataError, match=r"'bad' of .*a\.parquet.*checksum"):
        read_all(path, server=server)
    assert read_all(Dataset(path, columns=["good"]), server=server)["good"].tolist() == list(range(100))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (b"\x19\x26\x00\x06\x00", b"\x19\x16\x86\x00\x00"),
        (b"\x15\x04\x25\x02\x18\x01x", b"\x15\x02\x25\x02\x18\x01x"),
    ],
    ids=["a short histogram", "a schema at odds with its chunks"],
)
def test_a_footer_on_which_pyarrows_accessors_abort_leaves_the_server_running(old, new, tmp_path, server):
    patch(write(tmp_path / "bad.parquet", {"x": [1, 2, 3]}, store_schema=False), old, new)
    with pytest.raises(DataError, match=r"bad\.parquet"):
        read_all(tmp_path / "bad.parquet", server=server)
    assert read_all(write(tmp_path / "good.parquet", {"x": [1]}), server=server)["x"].tolist() == [1]


def test_a_string_that_is_not_utf8_is_refused(tmp_path, server):
    path = write(tmp_path / "a.parquet", {"s": ["a", "middle", "z"]}, compression="none")
    patch(path, b"middle", b"mid\xffle")
    with pytest.raises(DataError, match=r"'s' of .*a\.parquet.*UTF8"):
        read_all(path, server=server)


def test_random_damage_gives_only_our_own_errors(tmp_path, server):
    rows = range(50)
    columns = {"n": rows, "s": [str(n % 7) for n in rows], "l": [[{"a": n / 2}] * (n % 3) for n in rows]}
    sound = write(tmp_path / "a.parquet", columns, row_group_size=25, store_schema=False).read_bytes()
    rng, refused = random.Random(0), 0
    for trial in range(60):
        data = bytearray(sound)
        for _ in range(rng.choice([1, 3])):
            data[rng.randrange(len(data))] = rng.randrange(256)
        (path := tmp_path / f"{trial}.parquet").write_bytes(data)
        try:
            with Loader(
                Dataset(path, filter=[("n", ">", 3)] if trial % 2 else None), 50, server=server
            ) as loader:
                list(loader)
        except Error as error:
            assert path.name in str(error)
            refused += 1
    assert refused > 10


def described(path):
    request = OpenContext(Storage(), Access(), Progress())
    [entry] = request.storage.find(str(path), request.access, request.progress)
    return FORMATS["parquet"].describe(entry, request)


@pytest.mark.parametrize("key", ["rows", "schema", "nulls"])
def test_a_manifest_that_is_wrong_about_a_shard_gives_no_wrong_rows(key, tmp_path, server):
    shard = described(write(tmp_path / "a.parquet", {"x": [1, None, 3]}))
    other = described(write(tmp_path / "b.parquet", {"x": [1.5, 2.5]}))
    for name, header in {"right": shard.header, "wrong": shard.header | {key: other.header[key]}}.items():
        snapshot = Inventory(FORMATS["parquet"], {WHOLE: [dataclasses.replace(shard, header=header)]})
        (tmp_path / f"{name}.json").write_bytes(manifest.write(snapshot))
    assert read_table(tmp_path / "right.json", server=server)["x"].to_pylist() == [1, None, 3]
    with pytest.raises(DataError, match=r"a\.parquet"):
        read_table(tmp_path / "wrong.json", server=server)


def test_s3_is_asked_only_for_the_chosen_columns_in_one_request_a_row_group(tmp_path, s3, bucket, serve):
    columns = dict(zip("abcdefgh", np.random.default_rng(0).random((8, 40_000)), strict=True))
    path = write(tmp_path / "a.parquet", columns, row_group_size=10_000, use_dictionary=False)
    uri = bucket.put(path)
    with Proxy(s3.endpoint) as proxy:
        address = serve(env={"AWS_ENDPOINT_URL": proxy.endpoint}).address
        found = read_all(Dataset(uri, columns=["c", "b"]), 10_000, server=address)
        assert proxy.stats()["ranges"] <= 4 + 2 + 2  # the magic and the footer; the fingerprint's sample
        assert proxy.stats()["bytes"] < path.stat().st_size / 3
    np.testing.assert_array_equal(found["b"], columns["b"])


@pytest.mark.parametrize("place", ["disk", pytest.param("s3", marks=pytest.mark.slow)])
def test_a_row_group_larger_than_memory_is_still_shuffled_and_exact(place, tmp_path, bucket, serve):
    rows = 400_000
    noise = np.random.default_rng(0).random(rows * 8)
    table = pa.table(
        {
            "id": np.arange(rows),
            "noise": pa.FixedSizeListArray.from_arrays(noise, 8),
            "text": pa.array(noise[:rows]).cast(pa.string()),
        }
    )
    path = write(tmp_path / "a.parquet", table)
    source, address = path if place == "disk" else bucket.put(path), serve("--memory", "16M").address
    with Loader(source, 20_000, shuffle=True, server=address) as loader:
        batches = list(loader)
    assert batches[0].index.min() < rows * 0.01 and batches[0].index.max() > rows * 0.99
    order = np.concatenate([batch.index for batch in batches])
    assert np.array_equal(np.sort(order), np.arange(rows))
    assert pa.Table.from_batches([batch.to_arrow() for batch in batches]).equals(table.take(order))


@pytest.mark.slow
def test_a_row_that_its_footer_shows_to_be_too_large_is_refused_undecoded(tmp_path, serve):
    cell = pa.ListArray.from_arrays([0, 140_000_000], np.zeros(140_000_000, np.int64))
    path, process = write(tmp_path / "a.parquet", {"x": cell}), serve("--memory", "64M")
    with pytest.raises(LimitExceeded, match=r"row group 0 of .*a\.parquet"):
        read_all(path, 1, server=process.address)
    assert peak_bytes(process.pid) < 512 << 20


def peak_bytes(pid):
    with open(f"/proc/{pid}/status") as status:
        return next(int(line.split()[1]) * 1024 for line in status if line.startswith("VmHWM"))


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_a_small_row_group_that_decodes_to_over_2_gib_of_strings_is_shuffled_in_bounded_memory(
    tmp_path, serve
):
    rows, words = 46_000, pa.array(["", *(letter * 100_000 for letter in "abcde")])
    numbers = np.arange(rows)
    choices = np.where(numbers < rows // 2, 0, 1 + numbers % 5)  # nothing at the start warns of the rest
    text = pa.DictionaryArray.from_arrays(choices, words)
    path = write(tmp_path / "a.parquet", {"id": numbers, "text": text}, store_schema=False)
    assert path.stat().st_size < 2**20
    process, total, seen = serve("--memory", "256M"), 0, []
    with Loader(
        path, 200, shuffle=Shuffle(window_rows=rows), output="arrow", server=process.address
    ) as loader:
        for batch in loader:
            seen.append(batch["id"].to_numpy().copy())
            assert batch["text"].equals(words.take(choices[seen[-1]]))
            total += pc.sum(pc.binary_length(batch["text"])).as_py()
    assert total > 2**31 and np.ptp(seen[0]) > rows * 0.9
    assert np.array_equal(np.sort(np.concatenate(seen)), numbers)
    assert peak_bytes(process.pid) < total / 2
