"""`filter` keeps the rows that pyarrow's would, in every format, and reads no more than it must."""

import datetime as dt
import math
import random
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from batchwire import DataError, Dataset, Loader, NotFound, Shuffle, ops
from tests.support.proxy import Proxy
from tests.support.reading import read_all
from tests.support.recordio import pack, write_records
from tests.support.tables import read_table, write

pytestmark = pytest.mark.filterwarnings("ignore:The shuffle is weak")

DAYS = [dt.date(1969, 12, 31), dt.date(1970, 1, 1), dt.date(2024, 2, 29)]
MOMENTS = [dt.datetime(1960, 1, 1), dt.datetime(2024, 1, 1), dt.datetime(2024, 1, 1, 0, 0, 0, 1000)]
DOMAINS = {
    "int8": (pa.int8(), [-128, -1, 0, 5, 127]),
    "uint16": (pa.uint16(), [0, 1, 2**15, 2**16 - 1]),
    "uint32": (pa.uint32(), [0, 1, 2**31, 2**32 - 1]),
    "int64": (pa.int64(), [-(2**63), 0, 2**53, 2**53 + 1]),
    "double": (pa.float64(), [-math.inf, -1.5, 0.0, 2.25, math.inf, math.nan]),
    "float": (pa.float32(), [-1.5, 0.5, math.nan]),
    "bool": (pa.bool_(), [False, True]),
    "text": (pa.string(), ["", "a", "z", "é", "x" * 5000, "x" * 20, "x" * 20 + "é"]),
    "category": (pa.dictionary(pa.int8(), pa.string()), ["en", "fr", "zh"]),
    "bytes": (pa.binary(), [b"", b"\0", b"\x7f", b"\x80", b"\xff" * 30]),
    "day": (pa.date32(), DAYS),
    "moment": (pa.timestamp("ms"), MOMENTS),
    "zoned": (pa.timestamp("ns", "UTC"), [moment.replace(tzinfo=dt.UTC) for moment in MOMENTS]),
    "clock": (pa.time64("us"), [dt.time(0), dt.time(12, 30), dt.time(23, 59, 59, 999_999)]),
    "span": (pa.duration("us"), [dt.timedelta(-1), dt.timedelta(0), dt.timedelta(seconds=1.5)]),
    "price": (pa.decimal128(6, 2), [Decimal("-10.00"), Decimal("0.00"), Decimal("1.10")]),
    "key": (pa.int32(), [1, 2, 10]),
}


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """Tiny row groups with runs of equal values, so that statistics settle some of them either way."""
    folder, rng, tables = tmp_path_factory.mktemp("mixed"), random.Random(0), []
    for number, key in enumerate([1, 2, 10, None]):
        columns = {"id": range(number * 30, number * 30 + 30)}
        for name, (kind, domain) in DOMAINS.items():
            runs = [
                value for _ in range(30) for value in [rng.choice([None, *domain])] * rng.choice([1, 1, 4])
            ]
            columns[name] = pa.array([key] * 30 if name == "key" else runs[:30], kind)
        tables.append(pa.table(columns))
        path = folder / f"key={key or '__HIVE_DEFAULT_PARTITION__'}" / "part.parquet"
        write(path, tables[-1].drop_columns("key"), row_group_size=3, write_statistics=number != 1)
    return folder, pa.concat_tables(tables)


@st.composite
def conditions(draw):
    name = draw(st.sampled_from(list(DOMAINS)))
    op = draw(st.sampled_from(["==", "!=", "<", "<=", ">", ">=", "in", "not in"]))
    value = st.sampled_from(DOMAINS[name][1])
    if "in" in op:
        return name, op, draw(st.lists(value, min_size=1, max_size=3)) + draw(st.sampled_from([[], [None]]))
    return name, op, draw(value.filter(lambda each: each == each))


def ids(source, filter, server, **options):
    table = read_table(
        Dataset(source, filter=filter, columns=["id"], accept=["empty"]), 50, server=server, **options
    )
    return table["id"].to_pylist() if table else []


@settings(max_examples=50)
@given(filter=st.lists(st.lists(conditions(), min_size=1, max_size=2), min_size=1, max_size=2))
def test_a_filter_keeps_what_pyarrow_keeps(filter, mixed, shared_server):
    folder, table = mixed
    expected = table.filter(pq.filters_to_expression(filter))["id"].to_pylist()
    assert ids(folder, filter, shared_server.address) == expected


BIG = 2**53
EXACT = [
    ([1, 2, 3], "int8", ">", 1.5, [1, 2]),
    ([1, 2, 3], "int8", "<=", 2.5, [0, 1]),
    ([1, 2, 3], "int8", "==", 2.5, []),
    ([1, 2, 3], "int8", "==", 2.0, [1]),
    ([1, 2, None], "int8", "!=", 2.5, [0, 1]),
    ([1, 2, 3], "int8", "in", [2.5, 3, 257], [2]),
    ([1, 127, None], "int8", "<", 1000, [0, 1]),
    ([1, 127, None], "int8", ">=", 1000, []),
    ([1, 127, None], "int8", "<=", math.inf, [0, 1]),
    ([1, 127, None], "int8", "==", None, [2]),
    ([1, 127, None], "int8", "!=", None, [0, 1]),
    ([1, 127, None], "int8", "==", math.nan, []),
    (["a", None], "string", "==", None, [1]),
    ([1.0, math.nan, None], "float32", "==", None, [2]),
    ([1.0, math.nan, None], "float32", "!=", None, [0, 1]),
    ([1.0, math.nan, None], "float64", "==", math.nan, [1]),
    ([1.0, math.nan, None], "float64", "!=", math.nan, [0]),
    ([1, 127, None], "int8", "not in", [], [0, 1, 2]),
    ([0, 255], "uint8", ">", -1, [0, 1]),
    ([1, 2**63, 2**64 - 1], "uint64", ">", 2**63, [2]),
    ([1, 2**63, 2**64 - 1], "uint64", "<", 2, [0]),
    ([BIG, BIG + 1], "int64", "==", float(BIG), [0]),
    ([float(BIG), BIG + 2.0], "float64", "==", BIG + 1, []),
    ([float(BIG), BIG + 2.0], "float64", "<", BIG + 1, [0]),
    ([0.1, 0.5], "float32", "in", [0.1, 0.5], [1]),
    ([0.5, 1.5], "float16", ">", 1, [1]),
    ([0.0, -0.0, 1.0], "float64", "in", [0], [0, 1]),
    ([1.0, math.nan], "float64", "!=", 1.0, [1]),
    ([1.0, math.nan], "float64", "<", 2.0, [0]),
    ([Decimal("1.10"), Decimal("1.11")], pa.decimal128(3, 2), "==", 1.1, [0]),
    ([Decimal("1.10"), Decimal("1.11")], pa.decimal128(3, 2), ">", Decimal("1.105"), [1]),
    ([Decimal("1.10"), Decimal("1.11")], pa.decimal128(3, 2), "<", 100, [0, 1]),
    ([0, 1], pa.timestamp("ms"), ">=", dt.datetime(1970, 1, 1, 0, 0, 0, 1), [1]),
    ([0, 1], pa.timestamp("ns"), "<", dt.datetime(9999, 1, 1), [0, 1]),
    ([0, 1], pa.timestamp("ns"), "==", dt.date(1970, 1, 1), [0]),
    ([0, 1], pa.date32(), ">", dt.datetime(1970, 1, 1, 12), [1]),
    ([None, None], pa.null(), "in", [1, None], [0, 1]),
]


@pytest.mark.parametrize(("cells", "kind", "op", "value", "expected"), EXACT, ids=str)
def test_a_value_is_never_rounded_to_the_columns_type(cells, kind, op, value, expected, tmp_path, server):
    table = pa.table({"id": range(len(cells)), "x": pa.array(cells, kind)})
    for name, options in {
        "scan": {"write_statistics": False},
        "all": {},
        "each": {"row_group_size": 1},
    }.items():
        assert (
            ids(write(tmp_path / f"{name}.parquet", table, **options), [("x", op, value)], server) == expected
        )


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("int8", "1"),
        ("int8", True),
        ("bool", 1),
        ("text", 1),
        ("key", "1"),
        ("day", "yesterday"),
        ("moment", 0),
        ("moment", dt.datetime(2024, 1, 1, tzinfo=dt.UTC)),
        ("zoned", dt.datetime(2024, 1, 1)),
    ],
    ids=str,
)
def test_a_value_of_another_kind_is_refused(name, value, mixed, server):
    with pytest.raises(ValueError) as error:
        ids(mixed[0], [(name, "==", value)], server)
    assert repr(name) in str(error.value) and repr(value)[:20] in str(error.value)


@pytest.mark.parametrize("value", [None, math.nan])
def test_no_row_is_above_or_below_none_or_nan(mixed, server, value):
    with pytest.raises(ValueError, match=r'can hold for no row.*"=="'):
        ids(mixed[0], [("double", "<", value)], server)


@pytest.mark.parametrize(("operator", "expected"), [("==", range(90, 120)), ("!=", range(90))])
def test_pruning_agrees_on_a_null_partition(mixed, server, operator, expected):
    data = Dataset(mixed[0], filter=[("key", operator, None)], columns=["id"], prune=True)
    assert read_all(data, server=server)["id"].tolist() == list(expected)


def test_a_column_that_is_missing_or_has_many_values_a_row_is_refused(tmp_path, server):
    path = write(tmp_path / "a.parquet", {"id": [0], "tags": [[1]]})
    with pytest.raises(NotFound, match="'tag'"):
        ids(path, [("tag", "==", 1)], server)
    with pytest.raises(ValueError, match="'tags'"):
        ids(path, [("tags", "==", 1)], server)


def test_statistics_of_a_narrower_shard_are_read_in_the_unified_type(tmp_path, server):
    write(tmp_path / "a.parquet", {"id": [0], "t": pa.array([1], pa.timestamp("ms"))})
    write(tmp_path / "b.parquet", {"id": [1], "t": pa.array([1], pa.timestamp("us"))})
    assert ids(tmp_path, [("t", ">", dt.datetime(1970, 1, 1, 0, 0, 0, 500))], server) == [0]


def test_ranks_stay_level_and_rows_are_numbered_after_the_filter(tmp_path, either_server):
    numbers = np.arange(1000)
    write(
        tmp_path / "a.parquet",
        {"id": numbers, "odd": numbers % 7 == 1, "s": numbers.astype(str)},
        row_group_size=90,
    )
    data = Dataset(tmp_path, filter=[("odd", "==", True)], columns=["id", "s"])
    ranks = [
        list(Loader(data, 10, shuffle=True, rank=n, world_size=3, server=either_server)) for n in range(3)
    ]
    assert [len(batches) for batches in ranks] == [5, 5, 5]
    found = sorted(
        row for batches in ranks for b in batches for row in zip(b.index, b["id"], b["s"], strict=True)
    )
    assert found == [(index, number, str(number)) for index, number in enumerate(range(1, 1000, 7))]


@pytest.mark.parametrize("form", ["npy", "npz", "compressed", "parallel", "wide rows"])
@pytest.mark.parametrize("share", [0.02, 0.6])
def test_numpy_shards_are_filtered(form, share, tmp_path, server):
    rng, width, rows = np.random.default_rng(0), *((5000, 150) if form == "wide rows" else (3, 2000))
    records = np.zeros(rows, [("x", "i8", (width,)), ("score", ">f4")])
    records["x"], records["score"] = rng.integers(0, 99, (rows, width)), rng.random(rows)
    for number, shard in enumerate(np.split(records, [rows // 3, rows // 3])):
        if form == "parallel":
            for name in "x", "score":
                np.save(tmp_path / f"{name}_{number}.npy", shard[name])
        elif form in ("npz", "compressed"):
            save = np.savez if form == "npz" else np.savez_compressed
            save(tmp_path / f"{number}.npz", x=shard["x"], score=shard["score"])
        else:
            np.save(tmp_path / f"{number}.npy", shard)
    source = {name: f"{tmp_path}/{name}_*.npy" for name in ("x", "score")} if form == "parallel" else tmp_path
    data = Dataset(source, columns=["x"], filter=[("score", "<", share)])
    for shuffle in False, True, Shuffle(block_rows=11, window_rows=50):
        found = read_all(data, 64, shuffle=shuffle, server=server)
        np.testing.assert_array_equal(found["x"], records["x"][records["score"] < share])


def test_numpy_strings_and_times_are_filtered(tmp_path, server):
    dtype = [("id", "i4"), ("word", "U3"), ("raw", "S3"), ("month", "M8[M]"), ("wait", "m8[15m]")]
    rows = [(0, "a\0b", b"a\0b", "2024-01", 1), (1, "a", b"a", "2024-02", 4), (2, "é", b"", "NaT", "NaT")]
    np.save(path := tmp_path / "a.npy", np.array(rows, dtype))
    assert ids(path, [("word", "in", ["a", "é"])], server) == [1, 2]
    assert ids(path, [("raw", "==", b"a")], server) == [1]
    assert ids(path, [("month", "<", dt.date(2024, 1, 2))], server) == [0]
    assert ids(path, [("wait", "==", dt.timedelta(hours=1))], server) == [1]


def test_sample_files_are_filtered_by_their_paths(tmp_path, server):
    for number in range(4):
        np.save(tmp_path / f"{number}.npy", np.full(2, number))
    paths = read_all(Dataset(tmp_path, format="npy-files"), server=server)["path"]
    data = Dataset(tmp_path, format="npy-files", filter=[("path", "not in", paths[1:3].tolist())])
    assert read_all(data, shuffle=True, server=server)["data"].tolist() == [[0, 0], [3, 3]]


def test_records_are_filtered_by_label_and_id(tmp_path, server):
    path = write_records(tmp_path / "a.rec", [pack(n % 3, n, bytes([n]) * n) for n in range(40)])
    data = Dataset(path, columns=["data"], filter=[("label", "==", 1), ("id", "<", 30)])
    found = read_all(data, shuffle=True, server=server)["data"]
    assert found.tolist() == [bytes([n]) * n for n in range(1, 30, 3)]


def test_an_error_names_the_row_of_the_shard(tmp_path, server):
    path = write(tmp_path / "a.parquet", {"id": range(6), "image": [b"junk"] * 6}, row_group_size=4)
    with pytest.raises(DataError, match=r"(?i)row 5 of .*a\.parquet"):
        read_all(Dataset(path, filter=[("id", "==", 5)], ops=[ops.Image("image", size=2)]), server=server)


def test_arrays_of_another_length_cannot_filter(tmp_path, server):
    np.savez(tmp_path / "a.npz", id=np.arange(4), y=np.arange(3))
    with pytest.raises(DataError, match=r"a\.npz"):
        ids(tmp_path, [("y", ">", 0)], server)


def test_a_cached_scan_is_never_used_for_other_data(tmp_path, server):
    a, b, keep = tmp_path / "a.npy", tmp_path / "b.npy", [("id", "<", 2)]
    np.save(a, np.array([0, 1, 5]))
    np.save(b, np.array([5, 1, 0]))
    assert ids({"id": a, "other": b}, keep, server) == [0, 1]
    assert ids({"other": a, "id": b}, keep, server) == [1, 0]
    for cells in [0, 5, 1], [5, 1, 0, 9]:
        assert ids(write(tmp_path / "c.parquet", {"id": cells}), keep, server) == [n for n in cells if n < 2]


def test_statistics_partitions_and_the_cache_spare_reads(tmp_path, s3, bucket, serve):
    rng = np.random.default_rng(0)
    for key in range(2):
        columns = {"id": np.arange(50_000), "noise": rng.random(50_000)}
        write(tmp_path / f"data/key={key}/a.parquet", columns, row_group_size=10_000)
    uri = bucket.put(tmp_path / "data")
    with Proxy(s3.endpoint) as proxy:
        address = serve(env={"AWS_ENDPOINT_URL": proxy.endpoint}).address

        def rows_and_reads(filter, columns=None):
            proxy.reset()
            with Loader(
                Dataset(uri, filter=filter, columns=columns, accept=["empty"]), 1, server=address
            ) as loader:
                return len(loader), proxy.stats()["ranges"]

        assert rows_and_reads(None)[0] == 100_000
        assert rows_and_reads([("key", "==", 1)]) == (50_000, 0)
        assert rows_and_reads([("id", ">=", 20_000)]) == (60_000, 0)
        assert rows_and_reads([("noise", ">", 1.0)]) == (0, 0)
        straddling = [("id", ">=", 25_000), ("key", "==", 0)]
        assert rows_and_reads(straddling) == (25_000, 1)
        assert rows_and_reads(straddling, columns=["noise"]) == (25_000, 0)

        proxy.reset()
        assert len(read_all(Dataset(uri, filter=[("id", "<", 10_000)]), 5000, server=address)["id"]) == 20_000
        stored = sum(path.stat().st_size for path in tmp_path.rglob("*.parquet"))
        assert proxy.stats()["bytes"] < stored / 4
