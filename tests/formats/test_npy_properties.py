"""Any dtype, shape and order comes back as numpy wrote it, however it is read."""

import io

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from batchwire import DataError
from tests.support.internals import BadRows, counters, load_npy, stored_array
from tests.support.opening import columns_of, opened, parts_of

SCALARS = st.one_of(
    arrays.scalar_dtypes(),
    arrays.byte_string_dtypes(max_len=4),
    arrays.unicode_string_dtypes(max_len=4),
    st.sampled_from(["V3", ">M8", ">m8[3h]"]).map(np.dtype),
)


def records(children):
    field = st.tuples(children, arrays.array_shapes(min_dims=0, max_dims=2, max_side=2))
    fields = st.dictionaries(st.text("ab'\"\\é标 \n", min_size=1, max_size=3), field, min_size=1, max_size=3)
    return st.builds(
        lambda f, align: np.dtype([(n, *v) for n, v in f.items()], align=align), fields, st.booleans()
    )


DTYPES = st.recursive(SCALARS, records, max_leaves=4)
SHAPES = arrays.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=3)


def fill(array, rng):
    if array.dtype.names:
        for name in array.dtype.names:
            fill(array[name], rng)
    elif array.dtype.kind == "U":
        array[...] = rng.choice(["", "a", "é标", "x\0yz"], array.shape)
    else:
        raw = rng.integers(0, 2 if array.dtype.kind == "b" else 256, array.nbytes, np.uint8)
        array[...] = raw.view(array.dtype).reshape(array.shape)
    return array


def leaves(array):
    """Each plain part's type, shape and bytes, in native order. NaNs and all must match."""
    if array.dtype.names:
        return {name: leaves(array[name]) for name in array.dtype.names}
    array = array.copy()
    swapped = array if array.dtype.isnative else array.byteswap()
    return array.dtype.newbyteorder("="), array.shape, swapped.tobytes()


def joined(parts):
    """Like np.concatenate, but keeping the first part's dtype, bit for bit."""
    if parts[0].dtype.names:
        return {name: joined([part[name] for part in parts]) for name in parts[0].dtype.names}
    dtype, shape, _ = leaves(parts[0])
    return dtype, (sum(map(len, parts)), *shape[1:]), b"".join(leaves(part)[2] for part in parts)


@pytest.mark.filterwarnings("ignore:Stored array in format")
@settings(max_examples=200)
@given(
    dtype=DTYPES,
    shape=SHAPES,
    shards=st.lists(
        st.tuples(st.integers(0, 5), st.sampled_from("CCF"), st.booleans()), min_size=1, max_size=3
    ),
    kind=st.sampled_from(["npy", "npy", "savez", "savez_compressed", "parallel", "npy-files"]),
    part_bytes=st.sampled_from([1, 100, 1 << 20]),
)
def test_arrays_round_trip(tmp_path_factory, dtype, shape, shards, kind, part_bytes):
    folder, rng, written = tmp_path_factory.mktemp("arrays"), np.random.default_rng(0), []
    for number, (rows, order, swap) in enumerate(shards):
        stored = dtype.newbyteorder() if swap else dtype
        array = fill(np.zeros(shape if kind == "npy-files" else (rows, *shape), stored, order), rng)
        if kind.startswith("savez"):
            getattr(np, kind)(folder / f"{number}.npz", data=array)
        else:
            np.save(folder / f"{number}.npy", array)
            assert leaves(load_npy((folder / f"{number}.npy").read_bytes())) == leaves(array)
        written.append(array[None] if kind == "npy-files" else array)
    options = {"format": kind, "columns": ["data"]} if kind == "npy-files" else {}
    reader = opened({"data": folder} if kind == "parallel" else folder, **options).reader
    expected = joined(written) if kind == "npy" and dtype.names else {"data": joined(written)}

    assert reader.layout.rows == sum(map(len, written))
    assert [column.name for column in reader.columns] == list(expected)
    ways = [parts_of(reader, part_bytes)]
    if reader.layout.random_access:
        rows = rng.permutation(reader.layout.rows)
        out = {c.name: np.ones((len(rows), *c.shape), c.dtype) for c in reader.columns}
        taken = reader.take(rows, out)
        assert all(taken[name] is out[name] for name in out)
        ways.append([{name: values[rows.argsort()] for name, values in taken.items()}])
    for parts in filter(None, ways):
        assert {name: joined([part[name] for part in parts]) for name in expected} == expected
        for column in reader.columns:
            values = parts[0][column.name]
            assert values.dtype == column.dtype and values.dtype.isnative and values.flags.c_contiguous


@pytest.mark.parametrize("where", ["disk", "s3"])
@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
@pytest.mark.parametrize("order", "CF")
def test_an_array_larger_than_a_slab_streams_in_small_parts(
    tmp_path, request, monkeypatch, where, save, order
):
    monkeypatch.setattr(stored_array, "_SLAB_BYTES", 30_000)
    monkeypatch.setattr(stored_array, "_FETCH_BYTES", 50_000)
    monkeypatch.setattr(stored_array, "_RANGES", 16)
    array = np.random.default_rng(0).random((701, 5, 7)).astype(">f8", order=order)
    with open(path := tmp_path / "shard", "wb") as file:
        save(file, array)
    reader = opened(request.getfixturevalue("bucket").put(path) if where == "s3" else path).reader
    parts = [next(iter(part.values())) for part in parts_of(reader, 14_000)]
    assert (
        reader.layout.sequential
        == (order == "F" or save is np.savez_compressed)
        != reader.layout.random_access
    )
    assert max(part.nbytes for part in parts) == 14_000
    assert np.array_equal(np.concatenate(parts), array)


def test_a_bad_checksum_is_not_hidden_by_taking_single_rows(tmp_path):
    buffer = io.BytesIO()
    np.savez(buffer, x=np.full(100, 7, np.uint8))
    (tmp_path / "a.npz").write_bytes(buffer.getvalue().replace(b"\7" * 100, b"\7" * 99 + b"\6"))
    reader = opened(tmp_path / "a.npz").reader
    with pytest.raises(DataError, match="CRC"):
        columns_of(reader)
    with pytest.raises(DataError, match="CRC"):
        reader.take(np.array([99]), {})


def test_the_layout_does_not_depend_on_the_columns_chosen(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.zeros((4, 5), "f4").T, y=np.zeros(5, "u1"), other=np.zeros(9))
    for columns in ["x"], ["y"], ["y", "x"]:
        layout = opened(tmp_path, columns=columns).reader.layout
        assert (layout.rows, layout.row_bytes, layout.sequential) == (5, 17, True)


@pytest.fixture(scope="module")
def volumes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("volumes")
    array = np.arange(4 * 12 * 40 * 600, dtype="i4").reshape(4, 12, 40, 600)
    for kind in "npy", "swapped", "npz", "npy-files", "field":
        (folder / kind).mkdir()
    for number, half in enumerate([array[:1], array[1:]]):
        np.save(folder / f"npy/{number}.npy", half)
        np.save(folder / f"swapped/{number}.npy", half.astype(">i4"))
        np.savez(folder / f"npz/{number}.npz", data=half)
    for number, sample in enumerate(array):
        np.save(folder / f"npy-files/{number}.npy", sample)
    records = np.zeros(4, [("label", "u1"), ("data", "i4", array.shape[1:])])
    records["data"] = array
    np.save(folder / "field/0.npy", records)
    return folder, array


@settings(max_examples=60)
@given(
    kind=st.sampled_from(["npy", "swapped", "npz", "npy-files", "field"]),
    shape=st.tuples(st.integers(1, 12), st.integers(1, 40), st.sampled_from([1, 7, 599, 600])),
)
def test_a_region_equals_numpys_slice_and_saves_what_it_says(volumes, kind, shape):
    folder, array = volumes
    reader = opened(folder / kind, format="npy-files" if kind == "npy-files" else None).reader
    if (take := reader.region("data", shape)) is None:
        assert shape[0] > 6
        return
    rows = np.array([3, 0, 1, 3])
    starts = np.random.default_rng(shape).integers(0, np.subtract(array.shape[1:], shape) + 1, (4, 3))
    before = counters.totals()["local_bytes"]
    regions = take(rows, starts)
    read = counters.totals()["local_bytes"] - before
    assert regions.dtype == array.dtype
    for row, start, region in zip(rows, starts, regions, strict=True):
        assert np.array_equal(region, array[row][tuple(map(slice, start, start + shape))])
    assert read <= array.nbytes * 0.51


def test_a_region_of_a_sample_with_another_shape_but_the_same_size_is_refused(tmp_path):
    np.save(tmp_path / "0.npy", np.zeros((200, 300)))
    np.save(tmp_path / "1.npy", np.zeros((300, 200)))
    reader = opened(tmp_path, format="npy-files").reader
    with pytest.raises(BadRows) as caught:
        reader.region("data", (5, 5))(np.array([0, 1]), np.zeros((2, 2), np.int64))
    assert list(caught.value.causes) == [1]
