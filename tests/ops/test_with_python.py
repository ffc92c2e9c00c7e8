"""Built-in ops before and after the user's own code."""

import numpy as np
import pytest

from batchwire import DataError, Dataset, ops
from tests.ops.data import encode, photo, same
from tests.support.reading import read_all


def test_ops_work_on_python_rows_and_around_a_map():
    pixels = [photo(9, 9, seed) for seed in range(5)]
    rows = [{"x": encode(image, "PNG"), "n": np.arange(1 + row)} for row, image in enumerate(pixels)]
    chain = [
        ops.Image("x", size=9),
        ops.Cast("n", "int16"),
        ops.Map(lambda row, rng: {"red": row["x"][:, :, 0], "twice": np.tile(row["n"], 2)}),
        ops.Pad("twice", 4, value=-1, overlong="truncate"),
        ops.Rename("red", "x"),
    ]
    found = read_all(Dataset.from_indexable(rows, workers=1, ops=chain), 2)
    same(found["x"], np.array(pixels)[..., 0])
    same(found["twice"], np.int16([[0, 0, -1, -1], [0, 1, 0, 1], [0, 1, 2, 0], [0, 1, 2, 3], [0, 1, 2, 3]]))


def test_map_refuses_rows_whose_width_depends_on_their_neighbours():
    chain = [ops.Pad("data"), ops.Map(lambda row, rng: {"mean": row["data"].mean()})]
    with pytest.raises(DataError, match=r"Map cannot take column 'data'.*Give Pad a length"):
        read_all(Dataset.from_indexable([[1], [2, 3]], workers=1, ops=chain))
