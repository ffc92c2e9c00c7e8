import dataclasses

import ml_dtypes
import numpy as np
import pytest

from batchwire import ops

EVERY_OP = [
    ops.Hash(["x", "y"], 10),
    ops.Jagged("x"),
    ops.Lookup("x", ["a", "b"], default=-1),
    ops.Image("x", size=8, resize=10, crop="center", flip=True, antialias=False, mode="L", layout="CHW"),
    ops.Audio("x", rate=8000, mono=False, seconds=2, crop="random", into="y"),
    ops.Video("x", frames=4, fps=2, start=1, size=8, crop="center", layout="TCHW"),
    ops.Array("x"),
    ops.Crop("x", [2, 3], start=np.array([0, 1]), axes=[0, -1]),
    ops.Pad("x", np.int64(4), value=np.float32(0.5)),
    ops.Ragged("x"),
    ops.Read("x", root="d", into="y"),
    ops.Nullable("x"),
    ops.Reinterpret("x", ml_dtypes.bfloat16),
    ops.FillNull("x", [1, 2]),
    ops.Cast("x", np.float16),
    ops.Normalize("x", np.array([1, 2, 3]), 2),
    ops.Rename("x", "y"),
    ops.Stack(["x", "y"], "z"),
    ops.Map("name"),
    ops.Chat("x", '{"model": {}}', template="{{ messages }}", max_length=4),
    ops.Tokenize("x", '{"model": {}}', max_length=4),
]


@pytest.mark.parametrize("op", EVERY_OP, ids=lambda op: type(op).__name__)
def test_an_op_is_rebuilt_from_its_fields(op):
    rebuilt = getattr(ops, type(op).__name__)(**dataclasses.asdict(op))
    assert rebuilt == op
    assert hash(rebuilt) == hash(op)


def test_every_op_is_exported():
    assert {type(op).__name__ for op in EVERY_OP} == set(ops.__all__) - {"Op"}


def test_a_dtype_has_one_name_however_it_is_given():
    assert {ops.Cast("x", given).dtype for given in ("f4", "float32", np.float32, np.dtype("<f4"))} == {
        "float32"
    }
    assert ops.Cast("x", ml_dtypes.bfloat16) == ops.Cast("x", "bfloat16")


@pytest.mark.slow
def test_torch_dtypes_are_accepted():
    torch = pytest.importorskip("torch")
    given = torch.bfloat16, torch.long, torch.bool, torch.half
    assert [ops.Cast("x", dtype).dtype for dtype in given] == ["bfloat16", "int64", "bool", "float16"]


@pytest.mark.parametrize(
    ("error", "make"),
    [
        (TypeError, lambda: ops.Image(3)),
        (TypeError, lambda: ops.Image("x", 224)),
        (TypeError, lambda: ops.Image("x", size=2.5)),
        (TypeError, lambda: ops.Image("x", flip="yes")),
        (ValueError, lambda: ops.Image("x", size=0)),
        (ValueError, lambda: ops.Image("x", size=(1, 2, 3))),
        (ValueError, lambda: ops.Image("x", crop="center")),
        (ValueError, lambda: ops.Image("x", size=8, crop="middle")),
        (ValueError, lambda: ops.Image("x", size=8, resize=10)),
        (ValueError, lambda: ops.Image("x", mode="CMYK")),
        (ValueError, lambda: ops.Image("x", layout="NCHW")),
        (ValueError, lambda: ops.Crop([], 2)),
        (ValueError, lambda: ops.Crop("x", ())),
        (ValueError, lambda: ops.Crop("x", (2, 2), start=(0,))),
        (ValueError, lambda: ops.Crop("x", (2, 2), axes=(1, 1))),
        (ValueError, lambda: ops.Crop("x", 2, start=-1)),
        (ValueError, lambda: ops.Crop("x", 2, out_of_bounds="wrap")),
        (ValueError, lambda: ops.Pad("x", 0)),
        (TypeError, lambda: ops.Pad("x", value=[0])),
        (ValueError, lambda: ops.FillNull("x", None)),
        (TypeError, lambda: ops.FillNull("x", object())),
        (ValueError, lambda: ops.Cast("x", "float33")),
        (ValueError, lambda: ops.Cast("x", object)),
        (TypeError, lambda: ops.Cast("x", None)),
        (ValueError, lambda: ops.Normalize("x", 0, [1, 0])),
        (ValueError, lambda: ops.Normalize("x", [1, 2], [1, 2, 3])),
        (ValueError, lambda: ops.Normalize("x", float("nan"), 1)),
        (TypeError, lambda: ops.Normalize("x", "a", 1)),
        (ValueError, lambda: ops.Rename("x", "")),
        (ValueError, lambda: ops.Stack(["x", "x"], "y")),
    ],
)
def test_bad_arguments_fail_at_once(error, make):
    with pytest.raises(error):
        make()
