"""Pad's overlong rows, masks, axes and labels, against numpy's `pad`."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from batchwire import DataError, Dataset, Loader, Mix, Pack, ops
from tests.support.reading import read_all
from tests.support.tables import write

ROWS = [[1, 2, 3], [], [4, 5, 6, 7, 8], [9]]


def test_a_row_that_is_too_long_is_bad_unless_it_may_be_cut(server, tmp_path):
    path = write(tmp_path / "a.parquet", {"t": ROWS})
    with pytest.raises(DataError, match=r'row 2 of .*has 5 items.*overlong="truncate"'):
        read_all(Dataset(path, ops=[ops.Pad("t", 4, multiple=8)]), server=server)
    with Loader(Dataset(path, ops=[ops.Pad("t", 4)], on_error="fill"), 4, server=server) as loader:
        assert next(iter(loader)).valid.tolist() == [True, True, False, True]
    found = read_all(Dataset(path, ops=[ops.Pad("t", 4, overlong="truncate")]), server=server)
    assert found["t"][2].tolist() == [4, 5, 6, 7] and found["t_length"].tolist() == [3, 0, 4, 1]


def test_a_crop_pads_labels_as_pad_does(server, tmp_path):
    def cropped(source, **options):
        crop = ops.Crop(["ids", "labels"], 2, start=0, out_of_bounds="pad", **options)
        found = read_all(Dataset(source, ops=[crop]), server=server)
        return found["ids"].tolist(), found["labels"].tolist(), found["labels"].dtype

    cells = pa.array([[7], [1, 2, 3]], pa.list_(pa.uint8()))
    path = write(tmp_path / "a.parquet", {"ids": cells, "labels": cells})
    assert cropped(path) == ([[7, 0], [1, 2]], [[7, -100], [1, 2]], "i2")
    assert cropped(path, value=9) == ([[7, 9], [1, 2]], [[7, -100], [1, 2]], "i2")
    assert cropped(path, value={"labels": 9}) == ([[7, 0], [1, 2]], [[7, 9], [1, 2]], "u1")
    for width, labels in (1, [200, -100]), (1 << 16, [200, 200]):
        np.savez(
            tmp_path / f"{width}.npz", **dict.fromkeys(["ids", "labels"], np.full((1, width), 200, "u1"))
        )
        assert cropped(tmp_path / f"{width}.npz")[1:] == ([labels], "i2")


@pytest.mark.parametrize(
    ("columns", "value", "padding"),
    [
        (["ids", "labels"], 9, [9, -100]),
        (["ids", "labels"], {"ids": 9, "labels": 0}, [9, 0]),
        (["labels"], 9, [9]),
    ],
)
def test_a_value_pads_labels_only_if_it_is_for_them_alone(server, tmp_path, columns, value, padding):
    path = write(tmp_path / "a.parquet", {name: [[7]] for name in columns})
    for options in (
        {"ops": [ops.Pad(columns, 2, value=value)]},
        {"ops": [ops.Crop(columns, 2, start=0, out_of_bounds="pad", value=value)]},
        {"pack": Pack(columns, 2, split=False, pad=value)},
    ):
        found = read_all(Dataset(path, **options), server=server)
        assert [found[name][0, 1] for name in columns] == padding
    with pytest.raises(ValueError, match="value names 'label'"):
        ops.Pad(columns, value={"label": 0})


def test_a_column_that_is_to_be_named_labels_is_padded_as_labels(server, tmp_path):
    path = write(tmp_path / "a.parquet", {"t": pa.array([[7]], pa.list_(pa.uint16()))})
    renames = [ops.Rename("t", "u"), ops.Rename("u", "labels")]
    for data in (
        Dataset(path, ops=[ops.Pad("t", 3), *renames]),
        Dataset(path, pack=Pack("t", 3, split=False), ops=renames),
    ):
        assert read_all(data, server=server)["labels"].tolist() == [[7, -100, -100]]


@pytest.mark.parametrize("length", [None, 6])
def test_a_list_of_columns_shares_its_mask_and_labels_are_ignored(server, tmp_path, length):
    cells = pa.array(ROWS, pa.list_(pa.uint16()))
    path = write(tmp_path / "a.parquet", {"ids": cells, "labels": cells, "other": ROWS[::-1]})
    pad = ops.Pad(["ids", "labels"], length, mask="mask")
    found = read_all(Dataset(path, columns=["ids", "labels"], ops=[pad]), server=server)
    for name, dtype, value in ("ids", "u2", 0), ("labels", "i4", -100):
        assert found[name].dtype == dtype
        assert found[name].tolist() == [row + [value] * ((length or 5) - len(row)) for row in ROWS]
    assert found["mask"].tolist() == (found["ids"] > 0).tolist()
    found = read_all(Dataset(path, ops=[ops.Pad("labels", length, value=0)]), server=server)
    assert found["labels"].dtype == "u2" and not found["labels"][1].any()
    with pytest.raises(DataError, match="'other' differs in length"):
        read_all(Dataset(path, ops=[ops.Pad(["ids", "other"], length, mask="mask")]), server=server)
    for taken in "other", "ids", "ids_length":
        with pytest.raises(DataError, match="there is one already"):
            read_all(Dataset(path, ops=[ops.Pad("ids", length, mask=taken)]), server=server)


def test_a_label_that_int64_cannot_hold_is_bad(server, tmp_path):
    path = write(tmp_path / "a.parquet", {"labels": pa.array([[1], [2**63]], pa.list_(pa.uint64()))})
    with pytest.raises(DataError, match=r"row 1 of .*too large for int64"):
        read_all(Dataset(path, ops=[ops.Pad("labels")]), server=server)


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize(("axis", "length"), [(1, None), (-1, None), (2, 7)])
def test_any_axis_is_padded(server, tmp_path, axis, length, side):
    arrays, sources = [], []
    pad = ops.Pad("data", length, axis=axis, side=side, value=-1, mask="real")
    for size in 2, 5:
        shape = [3, 4, 2]
        shape[axis] = size
        arrays.append(np.arange(np.prod(shape)).reshape(shape))
        np.save(tmp_path / f"{size}.npy", arrays[-1])
        # The ops differ, so that each source pads its own rows, and the two are then joined.
        listed = [pad, *[ops.Cast("data", "i8")] * len(sources)]
        sources.append((Dataset(tmp_path / f"{size}.npy", format="npy-files", ops=listed), 1))
    with Loader(Mix(sources), 2, server=server) as loader:
        [batch] = loader
    for row, source in enumerate(batch.source):
        size, widths = arrays[source].shape[axis], [(0, 0)] * 3
        widths[axis] = (0, (length or 5) - size)[:: 1 if side == "right" else -1]
        assert batch["data"][row].tolist() == np.pad(arrays[source], widths, constant_values=-1).tolist()
        assert batch["real"][row].tolist() == np.pad([1] * size, widths[axis]).tolist()
        assert batch["data_length"][row] == size
    with pytest.raises(DataError, match="no axis 3"):
        read_all(Dataset(tmp_path, format="npy-files", ops=[ops.Pad("data", axis=3)]), server=server)


@pytest.mark.parametrize("side", ["left", "right"])
def test_steps_that_travel_together_are_each_padded_to_their_own_longest(server, tmp_path, side):
    rng = np.random.default_rng(0)
    cells = [
        None if n % 97 == 50 else rng.integers(1, 9, (rng.integers(12), 2)).tolist() for n in range(3000)
    ]
    pairs = pa.list_(pa.list_(pa.int16(), 2))
    flat = [None if cell is None else [item[0] for item in cell] for cell in cells]
    pq.write_table(pa.table({"x": pa.array(cells, pairs), "y": flat}), tmp_path / "a.parquet")
    pad = ops.Pad(["x", "y"], side=side, multiple=4, value=-1, mask="mask")
    with Loader(Dataset(tmp_path, ops=[pad], on_error="fill"), 3, shuffle=True, server=server) as loader:
        for batch in loader:
            rows = [cells[max(number, 0)] for number in batch.index]
            width = -(-max(map(len, rows)) // 4) * 4
            for name, fill, items in ("x", [-1, -1], rows), ("mask", 0, [[1] * len(row) for row in rows]):
                margins = [[fill] * (width - len(row)) for row in rows]
                padded = [
                    m + row if side == "left" else row + m for m, row in zip(margins, items, strict=True)
                ]
                assert batch[name].tolist() == padded
            np.testing.assert_array_equal(batch["y"], batch["x"][..., 0])
