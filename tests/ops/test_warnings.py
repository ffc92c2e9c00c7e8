"""Likely mistakes in filters and ops are warned of, and change no result."""

import json

import numpy as np
import pytest

from batchwire import Dataset, Loader, ops
from tests.ops.data import npz, parquet, run, same
from tests.support.operating import batchwire
from tests.support.recordio import pack, write_records

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

NAN = float("nan")
MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


def kept(server, folder, *filter):
    path = parquet(folder, c=[1.0, None, NAN, 4.0], n=range(4))
    with Loader(Dataset(path, columns=["n"], filter=list(filter)), 4, server=server) as loader:
        return [number for batch in loader for number in batch["n"].tolist()]


@pytest.mark.parametrize(
    ("op", "value", "rows", "advice"),
    [
        ("!=", None, [], r'\("c", "not in", \[None\]\)'),
        ("==", None, [], r'\("c", "in", \[None\]\)'),
        ("<", NAN, [], "holds for no row"),
        ("!=", NAN, [0, 2, 3], "drops no NaN"),
        (">", 9, [], "keeps none of the dataset's 4 rows"),
    ],
)
def test_a_filter_that_cannot_be_meant_warns(server, tmp_path, op, value, rows, advice):
    with pytest.warns(UserWarning, match=advice):
        assert kept(server, tmp_path, ("c", op, value)) == rows


def test_the_advised_filters_work_in_silence(server, tmp_path):
    assert kept(server, tmp_path, ("c", "not in", [None])) == [0, 2, 3]
    assert kept(server, tmp_path, ("c", "in", [None])) == [1]
    assert kept(server, tmp_path, ("c", "not in", [NAN])) == [0, 1, 3]
    assert kept(server, tmp_path, ("c", "in", [NAN])) == [2]


def labelled(folder, last):
    return write_records(folder / "a.rec", [pack(label, 0, b"x") for label in [*range(20), last]])


@pytest.mark.parametrize("before", [[], [ops.Ragged("label")], [ops.Cast("label", "float64")]])
def test_casting_a_rounded_label_warns_once(server, tmp_path, before):
    path, cast = labelled(tmp_path, 2**24 + 1), [ops.Rename("label", "y"), ops.Cast("y", "int64")]
    with pytest.warns(UserWarning, match="'y'.* lost their low bits") as warned:
        assert run(server, path, *before, *cast)["y"][-1] == 2**24
    assert len(warned) == 1


def test_exact_labels_and_other_floats_are_cast_in_silence(server, tmp_path):
    cast = ops.Cast("label", "int64")
    assert run(server, labelled(tmp_path, 2**24 - 1), cast)["label"][-1] == 2**24 - 1
    same(run(server, npz(tmp_path, label=np.float32([2**30])), cast)["label"], [2**30])


def test_torchvisions_constants_warn_only_on_uint8(server, tmp_path):
    pixels = np.full((2, 4, 4, 3), 100, np.uint8)
    with pytest.warns(UserWarning, match=r"mean=\[123.675, 116.28, 103.53\], std=\[58.395, 57.12, 57.375\]"):
        found = run(server, npz(tmp_path, x=pixels), ops.Normalize("x", MEAN, STD))["x"]
    np.testing.assert_allclose(found, (pixels - np.array(MEAN)) / STD, rtol=1e-5)
    run(server, npz(tmp_path, x=pixels / 255), ops.Normalize("x", MEAN, STD))
    for mean, std in (0, 255), (0, 1), (127.5, 127.5):
        run(server, npz(tmp_path, x=pixels), ops.Normalize("x", mean, std))


def test_inspect_warns_too(tmp_path):
    options = "--op", 'Cast("label", "int64")', "--filter", '[[("id", "==", 0)], [("id", "==", None)]]'
    done = batchwire("inspect", labelled(tmp_path, 2**25), *options, "--verify", "--json")
    first, second = json.loads(done.stdout)["warnings"]
    assert "holds for no row" in first and "low bits" in second
