"""Several Image ops on one column share a decode, and none of them may show it."""

import pytest

from batchwire import DataError, Dataset, Loader, ops
from tests.ops.data import encode, exif, parquet, photo, run, same

CROP = {"crop": "random_resized", "flip": True}
VIEWS = [
    {"size": 24, "scale": (0.05, 0.2), **CROP},
    {"size": 70, "crop": "center", "layout": "CHW"},
    {"size": 20, "mode": "L", **CROP},
    {"size": (12, 40), "antialias": False, **CROP},
    {"size": 16, "orient": False, **CROP},
    {"size": 45, "crop": "random"},
    {"size": 16, "crop": "random", "resize": 20},
]


def files():
    images = [photo(50 + 9 * seed, 140 - 7 * seed, seed) for seed in range(9)]
    return [
        *(encode(image, subsampling=seed % 3) for seed, image in enumerate(images)),
        encode(images[0], exif=exif(6)),
        encode(images[1], progressive=True),
        encode(images[2], "PNG"),
    ]


def test_each_view_is_what_its_op_makes_of_a_copy_of_the_column(server, tmp_path):
    path = parquet(tmp_path, **{f"x{n}": files() for n in range(len(VIEWS))})

    def epochs(columns):
        listed = [ops.Image(columns[n], into=f"v{n}", **view) for n, view in enumerate(VIEWS[:-1])]
        listed.insert(2, ops.Cast("v0", "float32"))
        listed += [
            ops.Image(columns[-1], **VIEWS[-1]),
            ops.Rename(columns[-1], "v6"),
        ]  # whose pixels are kept
        with Loader(Dataset(path, ops=listed, accept=["independent_crops"]), 5, server=server) as loader:
            return [*loader, *loader]

    shared, apart = epochs(["x0"] * len(VIEWS)), epochs([f"x{n}" for n in range(len(VIEWS))])
    for found, expected in zip(shared, apart, strict=True):
        for n in range(len(VIEWS)):
            same(found[f"v{n}"], expected[f"v{n}"])


def test_a_view_reads_the_column_that_has_the_name_at_its_turn(server, tmp_path):
    first, second = photo(8, 8), photo(8, 8, 1)
    path = parquet(tmp_path, x=[encode(first, "PNG")], y=[encode(second, "PNG")])
    swap = ops.Rename("x", "z"), ops.Rename("y", "x")
    found = run(server, path, ops.Image("x", size=8, into="a"), *swap, ops.Image("x", size=8, into="b"))
    same(found["a"], [first])
    same(found["b"], [second])


def test_a_row_that_is_bad_in_any_view_is_bad(server, tmp_path):
    good, small = encode(photo(64, 64)), encode(photo(20, 20))
    path = parquet(tmp_path, x=[good, small, good[:-200], good, None, small, good])
    views = [ops.Image("x", size=size, crop="random", into=f"v{size}") for size in (8, 32, 16)]
    with Loader(Dataset(path, ops=views, on_error="fill", max_bad=1), 7, server=server) as loader:
        (batch,) = loader
    assert batch.index.tolist() == [0, -1, -1, 3, -1, -1, 6]
    sound = run(server, parquet(tmp_path, x=[good] * 7), *views)
    for view in views:
        same(batch[view.into][batch.valid], sound[view.into][batch.valid])
    with pytest.raises(DataError, match=r"(?s)(?=.*[Rr]ow 1 )(?=.*too small for a crop of \(32, 32\))"):
        run(server, parquet(tmp_path, x=[good, small]), *views)
