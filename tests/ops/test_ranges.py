"""Values that a type cannot hold, and pixels that Normalize would take to run from 0 to 1."""

import math

import ml_dtypes
import numpy as np
import pyarrow as pa
import pytest

from batchwire import DataError, Dataset, Loader, ops
from tests.ops.data import encode, npz, parquet, photo, run, same
from tests.support.recordio import pack, write_records

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
PIXELS = np.stack([photo(4, 5, seed) for seed in range(3)])
FLOATS = ["float16", "float32", "bfloat16", "float8_e5m2", "float8_e4m3fn", "float4_e2m1fn", "complex64"]


def filled(server, path, *listed):
    data = Dataset(path, ops=listed, on_error="fill", max_bad=1)
    with Loader(data, 1000, server=server) as loader:
        (batch,) = loader
    return batch


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("stored", ["float64", "float32", "int64", "uint8"])
def test_cast_refuses_just_the_values_that_overflow(server, tmp_path, stored, dtype):
    rng, limits = np.random.default_rng(0), ml_dtypes.finfo(np.dtype(dtype))
    most = float(limits.max)
    top = float((np.finfo if stored.startswith("f") else np.iinfo)(stored).max)
    wanted = [
        1,
        most,
        most * (1 + float(limits.eps) / 8),
        most * 1.5,
        *2 ** rng.uniform(-5, 140, 60),
        top / 2,
    ]
    # Between the largest value and the next power of two, it depends on the rounding.
    x = np.array([n for n in wanted[:4] + [n for n in wanted[4:] if not most < n < 1.5 * most] if n < top])
    x = (x if stored == "uint8" else np.append(x, -x)).astype(stored)
    batch = filled(server, npz(tmp_path, x=x), ops.Cast("x", dtype))
    assert batch.valid.tolist() == [abs(n) < 1.4 * most for n in x.tolist()]
    assert batch["x"][batch.valid].tobytes() == x[batch.valid].astype(dtype).tobytes()


@pytest.mark.parametrize(
    ("dtype", "kept"),
    [
        ("float16", [1, 1, 1]),
        ("bfloat16", [1, 1, 1]),
        ("float8_e4m3fn", [1, 0, 1]),
        ("float4_e2m1fn", [1, 0, 0]),
    ],
)
def test_infinity_and_nan_pass_where_the_type_has_them(server, tmp_path, dtype, kept):
    path = npz(tmp_path, x=[1, -math.inf, math.nan])
    assert filled(server, path, ops.Cast("x", dtype)).valid.tolist() == kept


@pytest.mark.parametrize(
    ("values", "listed"),
    [
        ([[1, math.inf], [2, None, 70000]], [ops.Cast("x", "float16")]),
        (pa.array([[1, None], [2, 70000]], pa.list_(pa.int32(), 2)), [ops.Cast("x", "float16")]),
        ([None, 70000], [ops.Nullable("x"), ops.Cast("x", "float16")]),
        (["-Infinity", "70000"], [ops.Cast("x", "float16")]),
        (["inf", "1e999"], [ops.Cast("x", "float64")]),
        ([1.0, 1e30], [ops.Cast("x", "bfloat16"), ops.Cast("x", "float16")]),
        (np.array([math.inf, 1e300j]), [ops.Cast("x", "complex64")]),
        (np.float32([math.inf, 1e38]), [ops.Normalize("x", 0, 0.01)]),
        (np.array([0, 2**62]), [ops.Normalize("x", 0, 1e-30)]),
    ],
    ids=range(9),
)
def test_an_overflow_is_a_bad_row_until_accepted(server, tmp_path, values, listed):
    path = (npz if isinstance(values, np.ndarray) else parquet)(tmp_path, x=values)
    with pytest.raises(DataError, match=r"row 1 .*'x'.*cannot hold.*accept=\[\"overflow\"\]"):
        run(server, path, *listed)
    assert np.isinf(run(server, path, *listed, accept="overflow")["x"][1]).any()


@pytest.mark.parametrize(
    "op",
    [
        ops.FillNull("x", 1e300),
        ops.FillNull("lists", 1e300),
        ops.FillNull("lists", [None, 1e300]),
        ops.Pad("lists", value=-1e300),
        ops.Normalize("x", 1e300, 2),
        ops.Normalize("x", 2, 1e-300),
    ],
)
def test_an_argument_that_would_overflow_is_refused(server, tmp_path, op):
    lists = pa.array([[1], []], pa.list_(pa.float32()))
    path = parquet(tmp_path, x=pa.array([1, None], pa.float32()), lists=lists)
    with pytest.raises(DataError, match="float32 cannot hold"):
        run(server, path, op)
    same(run(server, path, ops.FillNull("x", -math.inf))["x"], np.float32([1, -math.inf]))


def test_stack_finds_a_type_that_holds_its_columns(server, tmp_path):
    days, instants = np.array(["2020", "9999"], "M8[D]"), np.array([0, 0], "M8[ns]")
    path = npz(tmp_path, a=np.uint8([255, 3]), b=[0.5, 1], days=days, instants=instants)
    found = run(server, path, ops.Cast("b", "float8_e4m3fn"), ops.Stack(["a", "b"], "x"))
    same(found["x"], np.float32([[255, 0.5], [3, 1]]))
    with pytest.raises(DataError, match=r"row 1 .*'days'.*cannot hold"):
        run(server, path, ops.Stack(["days", "instants"], "x"))


def labelled(folder, last):
    return write_records(folder / f"{last}.rec", [pack(label, 0, b"x") for label in [*range(20), last]])


@pytest.mark.parametrize("before", [[], [ops.Ragged("label")], [ops.Cast("label", "float64")]])
def test_a_label_that_float32_may_have_rounded_is_bad_until_accepted(server, tmp_path, before):
    cast = [*before, ops.Rename("label", "y"), ops.Cast("y", "int64")]
    with pytest.raises(DataError, match=r"row 20 .*'y'.*low bits.*rounded_labels"):
        run(server, labelled(tmp_path, 2**24 + 1), *cast)
    assert run(server, labelled(tmp_path, 2**24 + 1), *cast, accept="rounded_labels")["y"][-1] == 2**24
    assert run(server, labelled(tmp_path, 2**24 - 1), *cast)["y"][-1] == 2**24 - 1
    same(run(server, npz(tmp_path, label=np.float32([2**30])), cast[-2], cast[-1])["y"], [2**30])


@pytest.mark.parametrize("scale", [1 / 255, 1, -2])
@pytest.mark.parametrize("dtype", ["uint8", "int64", "float64"])
def test_normalize_scales_first(server, tmp_path, scale, dtype):
    found = run(server, npz(tmp_path, x=PIXELS.astype(dtype)), ops.Normalize("x", MEAN, STD, scale=scale))
    np.testing.assert_allclose(found["x"], (PIXELS * float(scale) - MEAN) / STD, rtol=1e-6, atol=1e-6)


def mapped(f):
    return ops.Map(lambda row, rng: {"x": f(row["x"])}, workers=1)


@pytest.mark.parametrize(
    "before",
    [
        [],
        [ops.Ragged("x")],
        [ops.Nullable("x")],
        [ops.Cast("x", "float32")],
        [ops.Cast("x", "int32"), ops.Rename("x", "y"), ops.Crop("y", 2), ops.Stack(["y"], "x")],
        [mapped(lambda x: x.astype("f4"))],
    ],
    ids=range(6),
)
def test_constants_for_0_to_1_need_a_scale_on_8_bit_values(server, tmp_path, before):
    data = Dataset(npz(tmp_path, x=PIXELS), ops=[*before, ops.Normalize("x", MEAN, STD)])
    with pytest.raises(DataError, match=r"scale=1/255.*scale=1 "), Loader(data, server=server) as loader:
        len(loader)


def test_decoded_images_need_a_scale_too(server, tmp_path):
    path = parquet(tmp_path, x=[encode(PIXELS[0, ..., 0].astype(np.uint16) * 257, "PNG")])
    for mean, std in (0.5, 0.5), (0.5, 1), (0, 0.25):
        with pytest.raises(DataError, match="scale=1/255"):
            run(server, path, ops.Image("x"), ops.Normalize("x", mean, std))
    with pytest.raises(DataError, match="scale=1/65535"):
        run(server, path, ops.Image("x", mode="stored"), ops.Normalize("x", 0.5, 0.5))


@pytest.mark.parametrize(
    ("stored", "before", "seen"),
    [
        (PIXELS / 255, [], PIXELS / 255),
        (PIXELS > 99, [], PIXELS > 99),
        (PIXELS, [ops.Normalize("x", 0, 255)], PIXELS / 255),
        (PIXELS, [ops.Cast("x", "bool")], PIXELS > 0),
        (PIXELS, [mapped(lambda x: x / 255)], PIXELS / 255),
    ],
    ids=range(5),
)
def test_values_that_are_scaled_already_need_no_scale(server, tmp_path, stored, before, seen):
    found = run(server, npz(tmp_path, x=stored), *before, ops.Normalize("x", MEAN, STD))
    np.testing.assert_allclose(found["x"], (seen - np.array(MEAN)) / STD, atol=1e-5)


def test_other_constants_need_no_scale(server, tmp_path):
    for mean, std in (0, 255), (0, 1), (1, 1), (127.5, 127.5):
        found = run(server, npz(tmp_path, x=PIXELS), ops.Normalize("x", mean, std))
        np.testing.assert_allclose(found["x"], (PIXELS - float(mean)) / std, atol=1e-6)


def test_channels_that_may_be_on_either_axis_are_refused(server, tmp_path):
    clips = npz(tmp_path, x=np.zeros((1, 3, 3, 4, 5)))
    with pytest.raises(DataError, match="Nest the lists"):
        run(server, clips, ops.Normalize("x", [1, 2, 3], 1))
    found = run(server, clips, ops.Normalize("x", [[[1]], [[2]], [[3]]], 1))
    assert found["x"][0, :, :, 0, 0].tolist() == [[-1, -2, -3]] * 3
