"""npy shards, parallel arrays and the numpy corpus, through a loader."""

import io

import numpy as np
import pytest

from batchwire import DataError, Dataset, Loader, NotFound, ops
from tests.support import corpus
from tests.support.reading import read_all

CHOSEN = {
    "keras_style.npz": ["x_train", "y_train"],
    "with_object_member.npz": ["x", "y"],
    "with_scalars.npz": ["x", "y"],
}


def check_corpus_entry(source, path, expected, **options):
    if "refuse" in expected or path.name in (*CHOSEN, "zero_d.npy"):
        with pytest.raises(DataError, match=path.name):
            read_all(source, **options)
        if path.name not in CHOSEN:
            return
    if "files" in expected:
        files = [f"{source}/{name}" for name in expected["files"]]
        data = Dataset(files, format="npy-files", columns=["data"], ops=[ops.Ragged("data")])
    else:
        data = Dataset(source, columns=CHOSEN.get(path.name), accept=["empty"] * (not expected["rows"]))
    columns = read_all(data, **options)
    if expected["rows"] == 0:
        assert columns == {}
    elif path.name == "v2_wide_header.npy":
        rows = [{name: values[row] for name, values in columns.items()} for row in range(expected["rows"])]
        assert corpus.digest(rows) == expected["columns"]["array"]["sha256"]
    else:
        names = CHOSEN.get(path.name) or expected["columns"]
        assert list(columns) == ["data" if name == "array" else name for name in names]
        for values, name in zip(columns.values(), names, strict=True):
            column = expected["columns"][name]
            assert corpus.digest(values) == column["sha256"]
            if column["dtype"][1] not in "US(" and "files" not in expected:
                assert values.dtype == np.dtype(column["dtype"]).newbyteorder("=")
                assert list(values.shape) == column["shape"]


@pytest.mark.parametrize(("where", "transport"), [("disk", "shared_memory"), ("s3", "grpc")])
@pytest.mark.parametrize(("path", "expected"), corpus.entries("numpy"))
def test_the_corpus_gives_its_values_or_its_refusal(either_server, request, where, path, expected):
    source = request.getfixturevalue("bucket").put(path) if where == "s3" else path
    for shuffle in False, True:
        check_corpus_entry(source, path, expected, shuffle=shuffle, server=either_server)


@pytest.mark.parametrize("width", [3, 10_000])
def test_one_batch_mixes_rows_from_disk_and_s3(tmp_path, bucket, either_server, width):
    array = np.arange(30 * width, dtype="f4").reshape(30, width)
    for number, part in enumerate(np.split(array, 3)):
        np.save(tmp_path / f"{number}.npy", part)
    source = [tmp_path / "0.npy", bucket.put(tmp_path / "1.npy"), tmp_path / "2.npy"]
    assert np.array_equal(read_all(source, 30, shuffle=True, server=either_server)["data"], array)


@pytest.mark.parametrize("width", [3, 10_000])
@pytest.mark.parametrize("order", "CF")
def test_shards_may_differ_in_byte_order_and_memory_order(tmp_path, server, width, order):
    array = np.arange(12 * width, dtype="i4").reshape(12, width)
    np.save(tmp_path / "0.npy", array[:5])
    np.save(tmp_path / "1.npy", np.array([]))  # a shard with no rows has no say in the schema
    np.save(tmp_path / "2.NPY.npy", array[5:].astype(">i4", order=order))
    (tmp_path / "2.NPY.npy").rename(tmp_path / "2.NPY")
    values = read_all(tmp_path, shuffle=True, server=server)["data"]
    assert values.dtype == np.dtype("i4") and np.array_equal(values, array)


def test_strings_are_widened_and_fields_go_by_name(tmp_path, server):
    np.save(tmp_path / "0.npy", np.array([("a", b"x", 1)], [("u", "U1"), ("s", "S1"), ("n", "i2")]))
    np.save(tmp_path / "1.npy", np.array([(2, b"y\0z", "bcé")], [("n", ">i2"), ("s", "S3"), ("u", ">U3")]))
    columns = read_all(tmp_path, server=server)
    assert {name: values.tolist() for name, values in columns.items()} == {
        "u": ["a", "bcé"],
        "s": [b"x", b"y\0z"],
        "n": [1, 2],
    }


def test_large_fields_are_selected_in_the_order_asked(tmp_path, server):
    array = np.zeros(9, [("label", ">i8"), ("skipped", "u1", 5), ("image", "u2", (200, 100))])
    array["label"], array["image"] = range(9), np.random.default_rng(0).integers(0, 999, (9, 200, 100))
    np.save(tmp_path / "a.npy", array)
    columns = read_all(Dataset(tmp_path, columns=["image", "label"]), shuffle=True, server=server)
    assert list(columns) == ["image", "label"]
    assert all(np.array_equal(values, array[name]) for name, values in columns.items())


def npy(*arrays):
    buffer = io.BytesIO()
    for array in arrays:
        np.save(buffer, array)
    return buffer.getvalue()


GOOD = np.zeros((4, 3), "f4")
BAD = {
    "truncated": npy(GOOD)[:-1],
    "truncated inside its header": npy(GOOD)[:40],
    "only 0 bytes": b"",
    "trailing data": npy(GOOD, GOOD),
    "not in npy format": b"PAR1 and so on and so on",
    "pickled": npy(np.array([{}, []], object)),
    "0-d": npy(np.float32(1)),
    r"'data' as float64\[3\], but .*good.npy": npy(GOOD.astype("f8")),
    r"'data' as float32\[4\], but .*good.npy.*npy-files": npy(np.zeros((4, 4), "f4")),
    "has column 'data', but": npy(np.zeros(4, [("a", "f4")])),
}


@pytest.mark.parametrize("words", BAD)
def test_a_bad_shard_fails_on_opening_and_the_server_carries_on(tmp_path, server, words):
    np.save(tmp_path / "good.npy", GOOD)
    (tmp_path / "wrong.npy").write_bytes(BAD[words])
    with pytest.raises(DataError, match=words) as caught, Loader(tmp_path, server=server) as loader:
        len(loader)
    assert "wrong.npy" in str(caught.value)
    assert len(read_all(tmp_path / "good.npy", server=server)["data"]) == 4


def test_an_unknown_column_is_named_with_those_that_exist(tmp_path, server):
    np.save(tmp_path / "a.npy", np.zeros(3, [("label", "i4")]))
    with pytest.raises(NotFound, match=r"'lable'.*a\.npy.*'label'"):
        read_all(Dataset(tmp_path, columns=["lable"]), server=server)


@pytest.mark.parametrize("width", [2, 10_000])
@pytest.mark.parametrize("spelling", ["glob", "folder", "list", "s3"])
def test_parallel_arrays_pair_up(tmp_path, request, server, width, spelling):
    x, y = np.arange(12 * width, dtype="f4").reshape(12, width), np.arange(12).astype(">i2")
    for name, array in ("x", x), ("y", y):
        (tmp_path / name).mkdir()
        for number, part in zip([1, 2, 10], np.split(array, [3, 8]), strict=True):
            np.save(tmp_path / name / f"{'part' if spelling == 'folder' else name}_{number}.npy", part)
    source = {n: tmp_path / n if spelling == "folder" else tmp_path / n / f"{n}_*.npy" for n in "xy"}
    if spelling == "list":
        source = {n: [tmp_path / n / f"{n}_{number}.npy" for number in (1, 2, 10)] for n in "xy"}
    if spelling == "s3":
        source["y"] = request.getfixturevalue("bucket").put(tmp_path / "y") + "/y_*.npy"
    columns = read_all(source, shuffle=True, server=server)
    assert np.array_equal(columns["x"], x) and np.array_equal(columns["y"], y)
    assert list(read_all(Dataset(source, columns=["y"]), server=server)) == ["y"]


@pytest.mark.parametrize(
    ("rows", "words"),
    [
        ({"x_1": 3, "x_2": 3, "y_1": 3, "y_3": 3}, r"x_2\.npy.*unpaired"),
        ({"x_1": 3, "y_01": 3}, "unpaired"),
        ({"x_1": 3, "x_2": 4, "y_1": 4, "y_2": 3}, r"x_1\.npy.* has 3.*y_1\.npy.* has 4"),
    ],
)
def test_parallel_arrays_that_do_not_line_up_are_refused(tmp_path, server, rows, words):
    for name, count in rows.items():
        np.save(tmp_path / name, np.zeros(count))
    with pytest.raises(DataError, match=words):
        read_all({"x": tmp_path / "x_*.npy", "y": tmp_path / "y_*.npy"}, server=server)
