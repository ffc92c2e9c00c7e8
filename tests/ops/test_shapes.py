"""Ragged, Pad, Crop and Array."""

import io
import zipfile

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from batchwire import DataError, Dataset, LimitExceeded, Loader, ops
from tests.ops.data import corpus_entry, lists, npz, parquet, run, same, samples
from tests.support import corpus
from tests.support.recordio import pack, write_records

TOKENS = [[1, 2, 3], [], [4], [5, 6, 7, 8, 9], [1, 1], [2], [3, 3, 3]]


def padded(rows, length, value=0):
    return np.array([(row + [value] * length)[:length] for row in rows])


def test_ragged_labels_keep_their_lengths(either_server, tmp_path):
    labels = [1.0, [2.0, 3.0], [4.0], 5.0]
    path = write_records(tmp_path / "a.rec", [pack(label, 0, b"x") for label in labels])
    found = run(either_server, path, ops.Rename("label", "y"), ops.Ragged("y"), shuffle=True)["y"]
    assert lists(found) == [[1], [2, 3], [4], [5]]
    assert all(cell.dtype == np.float32 and cell.flags.writeable for cell in found)
    same(run(either_server, path, ops.Pad("label", 2))["label"], np.float32([[1, 0], [2, 3], [4, 0], [5, 0]]))


def test_ragged_makes_arrays_of_nested_lists(server, tmp_path):
    good, uneven = [[[1, 2], [3, 4]], None, [[5, 6, 7]], []], [[[1]], [[1], [2, 3]], [], []]
    path = parquet(tmp_path, good=good, uneven=uneven, words=[["a", "bc"], [], None, ["d"]])
    found = run(server, path, ops.Ragged("good"), ops.Ragged("words"), batch_size=3)
    assert lists(found["good"]) == good
    assert lists(found["words"]) == [["a", "bc"], [], None, ["d"]]
    with pytest.raises(DataError, match="unequal lengths"):
        run(server, path, ops.Ragged("uneven"))


def test_the_corpus_ragged_samples_are_exact(server):
    folder, expected = corpus_entry("numpy", "ragged/")
    files = [folder / name for name in expected["files"]]
    cells = run(server, files, ops.Ragged("data"), format="npy-files")["data"]
    assert corpus.digest(list(cells)) == expected["columns"]["array"]["sha256"]
    found = run(server, files, ops.Pad("data", 12), format="npy-files")
    cut = [row[:length] for row, length in zip(found["data"], found["data_length"], strict=True)]
    assert corpus.digest(cut) == expected["columns"]["array"]["sha256"]


def test_pad_cuts_or_pads_to_a_length(either_server, tmp_path):
    found = run(
        either_server,
        parquet(tmp_path, t=TOKENS),
        ops.Pad("t", 3, value=-1, overlong="truncate"),
        shuffle=True,
        batch_size=3,
    )
    same(found["t"], padded(TOKENS, 3, -1))
    same(found["t_length"], [min(len(row), 3) for row in TOKENS])


def test_pad_without_a_length_follows_each_batch(either_server, tmp_path):
    data = Dataset(parquet(tmp_path, t=TOKENS * 30), ops=[ops.Pad("t", value=-1), ops.Cast("t", "int16")])
    with Loader(data, 2, shuffle=True, server=either_server) as loader:
        for batch in loader:
            rows = [TOKENS[index % len(TOKENS)] for index in batch.index]
            same(batch["t"], padded(rows, max(map(len, rows)), -1).astype(np.int16))
            same(batch["t_length"], [len(row) for row in rows])


def test_pad_refuses_what_it_would_have_to_invent(server, tmp_path):
    path = parquet(tmp_path, row=[[1], None], item=[[1], [None]])
    for name in "row", "item":
        with pytest.raises(DataError, match=f"'{name}'.*FillNull"):
            run(server, path, ops.Pad(name, 2))
    wider = samples(tmp_path, [np.zeros((2, 3)), np.zeros((2, 4))])
    with pytest.raises(DataError, match=r"\(2, 4\)"):
        run(server, wider, ops.Pad("data"), format="npy-files")


def test_an_enormous_result_is_refused_on_opening(server, tmp_path):
    with pytest.raises(LimitExceeded, match="after Pad"):
        run(server, parquet(tmp_path, t=TOKENS), ops.Pad("t", 2**31 - 1))


def test_crop_takes_one_region_of_all_its_columns(either_server, tmp_path):
    mask = np.arange(200 * 6 * 5).reshape(200, 6, 5)
    image = np.stack([mask, -mask], axis=-1)
    found = run(either_server, npz(tmp_path, image=image, mask=mask), ops.Crop(["image", "mask"], (4, 3)))
    tops, lefts = np.divmod(found["mask"][:, 0, 0] - mask[:, 0, 0], 5)
    assert set(zip(tops, lefts, strict=True)) == {(top, left) for top in range(3) for left in range(3)}
    for row, (top, left) in enumerate(zip(tops, lefts, strict=True)):
        same(found["image"][row], image[row, top : top + 4, left : left + 3])
        same(found["mask"][row], mask[row, top : top + 4, left : left + 3])


def test_negative_axes_count_from_each_columns_end(server, tmp_path):
    x = np.arange(3 * 2 * 6 * 7).reshape(3, 2, 6, 7)
    crop = ops.Crop(["x", "y"], (2, 4), axes=(-2, -1), start="center")
    found = run(server, npz(tmp_path, x=x, y=x[:, 0]), crop)
    same(found["x"], x[..., 2:4, 1:5])
    same(found["y"], x[:, 0, 2:4, 1:5])


def test_a_crop_is_the_same_whether_or_not_it_is_read_alone(server, tmp_path):
    """Rows this large are read by region when Crop comes first, and whole when they are ragged."""
    x = np.random.default_rng(0).integers(0, 255, (6, 300, 400), np.uint8)
    np.save(tmp_path / "x.npy", x)
    crop = ops.Crop("data", (20, 30))
    whole = run(server, samples(tmp_path, x), crop, format="npy-files")["data"]
    same(run(server, tmp_path / "x.npy", crop)["data"], whole)


@settings(max_examples=25)
@given(
    size=st.tuples(st.integers(1, 5), st.integers(1, 5)),
    shape=st.tuples(st.integers(1, 7), st.integers(1, 7)),
    start=st.tuples(st.integers(-8, 8), st.integers(-8, 8)),
    policy=st.sampled_from(["pad", "trim"]),
    as_files=st.booleans(),
)
def test_a_crop_out_of_bounds_pads_or_trims(server, tmp_path, size, shape, start, policy, as_files):
    x = np.arange(1, 1 + 2 * size[0] * size[1]).reshape(2, *size)
    source, format = (samples(tmp_path, x), "npy-files") if as_files else (npz(tmp_path, data=x), None)
    found = run(server, source, ops.Crop("data", shape, start=start, out_of_bounds=policy), format=format)
    (top, left), (height, width) = start, shape
    for row, cell in zip(x, found["data"], strict=True):
        if policy == "pad":
            same(cell, np.pad(row, 20)[20 + top :, 20 + left :][:height, :width])
        else:
            same(cell, row[max(top, 0) : max(top + height, 0), max(left, 0) : max(left + width, 0)])


def test_crop_makes_rows_of_any_length_dense(server, tmp_path):
    path = parquet(tmp_path, t=[[1, 2, 3, 4, 5], [6], [7, 8, 9]])
    found = run(server, path, ops.Crop("t", 3, start="center", out_of_bounds="pad"))["t"]
    same(found, [[2, 3, 4], [0, 6, 0], [7, 8, 9]])
    assert lists(run(server, path, ops.Crop("t", 5, out_of_bounds="trim"))["t"]) == [
        [1, 2, 3, 4, 5],
        [6],
        [7, 8, 9],
    ]
    with pytest.raises(DataError, match=r"(?s)(?=.*[Rr]ow 1 )(?=.*too small)"):
        run(server, path, ops.Crop("t", 3))


def test_crop_leaves_other_axes_to_a_later_pad(server, tmp_path):
    arrays = [np.arange(n * m).reshape(n, m) for n, m in [(1, 3), (2, 4)]]
    chain = ops.Crop("data", 2, axes=1, start=1), ops.Pad("data", 2)
    found = run(server, samples(tmp_path, arrays), *chain, format="npy-files")["data"]
    same(found, [[[1, 2], [0, 0]], [[1, 2], [5, 6]]])


def test_crop_refuses_a_region_that_cannot_be(server, tmp_path):
    path = npz(tmp_path, a=np.zeros((2, 4)), b=np.zeros((2, 5)))
    with pytest.raises(DataError, match="too small"):
        run(server, path, ops.Crop("a", 3, start=2))
    with pytest.raises(DataError, match="no one region"):
        run(server, path, ops.Crop(["a", "b"], 3))


def test_ops_see_a_permuted_tensor_in_its_logical_order(server, tmp_path):
    physical = np.arange(48, dtype=np.int16).reshape(2, 2, 3, 4)
    items = pa.array(physical.ravel(), mask=physical.ravel() == 5)
    kind = pa.fixed_shape_tensor(pa.int16(), (2, 3, 4), permutation=[2, 0, 1])
    column = pa.ExtensionArray.from_storage(kind, pa.FixedSizeListArray.from_arrays(items, 24))
    same(run(server, parquet(tmp_path, x=column), ops.FillNull("x", 5))["x"], physical.transpose(0, 3, 1, 2))


def saved(array, save=np.save):
    file = io.BytesIO()
    save(file, array)
    return file.getvalue()


def test_array_reads_npy_and_npz_cells(either_server, tmp_path):
    x = np.arange(24, dtype=np.float32).reshape(4, 2, 3)
    cells = [
        saved(x[0]),
        saved(x[1], np.savez_compressed),
        saved(np.asfortranarray(x[2]), np.savez),
        saved(x[3].astype(">f4")),
    ]
    same(run(either_server, parquet(tmp_path, x=cells), ops.Array("x"), shuffle=True)["x"], x)


def test_array_cells_may_vary_only_where_an_op_allows(server, tmp_path):
    path = parquet(tmp_path, x=[None, saved(np.arange(2)), saved(np.arange(3))])
    assert lists(run(server, path, ops.Array("x"), ops.Ragged("x"))["x"]) == [None, [0, 1], [0, 1, 2]]
    with pytest.raises(DataError, match="is null"):
        run(server, path, ops.Array("x"))
    path = parquet(tmp_path, x=[saved(np.arange(2)), saved(np.arange(3))])
    same(run(server, path, ops.Array("x"), ops.Pad("x", 3))["x"], [[0, 1, 0], [0, 1, 2]])
    with pytest.raises(DataError, match="Ragged, Pad or Crop"):
        run(server, path, ops.Array("x"))


@pytest.mark.parametrize(
    "cell",
    [
        saved(np.array([{}, {}], object)),
        saved(np.array([{}, {}], object), np.savez),
        saved(np.arange(2))[:-1],
        saved(np.arange(2), np.savez_compressed)[:-9],
        saved(np.arange(2), np.savez).replace(np.arange(2).tobytes(), bytes(16)),
        saved(np.arange(2.0)),
        b"",
        b"\x89PNG",
    ],
    ids=["pickle", "zipped pickle", "cut", "cut zip", "bad crc", "other dtype", "empty", "other file"],
)
def test_a_bad_array_cell_is_named(server, tmp_path, cell):
    with pytest.raises(DataError, match=r"(?s)(?=.*[Rr]ow 1 )(?=.*column 'x')"):
        run(server, parquet(tmp_path, x=[saved(np.arange(2)), cell]), ops.Array("x"))


def test_a_cell_that_would_inflate_past_the_limit_is_refused(server, tmp_path):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("arr.npy", saved(np.arange(2)))
        archive.filelist[0].file_size = 2**31 - 1
    with pytest.raises(LimitExceeded, match="decompressed cell"):
        run(server, parquet(tmp_path, x=[file.getvalue()]), ops.Array("x"))


def test_petastorm_cells_are_exact(server):
    folder, expected = corpus_entry("parquet", "petastorm-0.7.6/")
    decoded = expected["decoded"]
    chain = [(ops.Image if name == "image_png" else ops.Array)(name) for name in decoded]
    files = [folder / name for name in expected["files"]]
    found = run(server, files, *chain, ops.Ragged("string_array_nullable"), columns=list(decoded))
    for name, column in decoded.items():
        assert corpus.digest(list(found[name])) == column["sha256"], name
    assert found["matrix"].shape == (100, 32, 16, 3)
