"""Masks and boxes follow their image; `scale`, `ratio`, `interpolation` and `into`."""

import warnings

import numpy as np
import PIL.Image
import pytest

from batchwire import DataError, Dataset, Loader, ops
from tests.ops.data import encode, npz, parquet, photo, run, same

SIZES = [(40, 56), (57, 31), (24, 24), (90, 45)] * 4
GEOMETRIES = [
    {},
    {"resize": 33},
    {"size": (20, 35)},
    {"size": 20, "crop": "center"},
    {"size": (48, 30), "crop": "center"},
    {"size": 20, "crop": "random"},
    {"size": (20, 28), "crop": "random", "resize": 29},
    {"size": 32, "crop": "random_resized"},
    {"size": (16, 64), "crop": "random_resized", "resize": 50, "scale": (0.3, 0.6), "ratio": (0.4, 3)},
]


def png(pixels, **options):
    return encode(pixels, "PNG", **options)


def palette(ids):
    image = PIL.Image.fromarray(ids)
    image.putpalette(np.random.default_rng(0).integers(0, 256, 768).tolist())
    return image


def coordinates(height, width):
    """Each pixel holds its own row and column, from 1."""
    rows, columns = np.indices((height, width), np.uint8) + 1
    return np.dstack([rows, columns, rows])


@pytest.fixture(scope="module")
def labelled(tmp_path_factory):
    images, rng = [coordinates(*size) for size in SIZES], np.random.default_rng(0)
    corners = [np.sort([rng.choice(side + 1, 2, replace=False) for side in size[::-1]]).T for size in SIZES]
    columns = {
        "x": list(map(png, images)),
        "rows": [png(palette(image[..., 0])) for image in images],
        "columns": [png(image[..., 1].astype(np.uint16) * 300) for image in images],
        "array": [image[..., 1].tolist() for image in images],
        "boxes": [[box.ravel().tolist(), [0, 0, 999, 999]] for box in corners],
    }
    return parquet(tmp_path_factory.mktemp("labelled"), **columns), corners


@pytest.mark.parametrize("geometry", GEOMETRIES, ids=str)
def test_masks_and_boxes_agree_with_the_image(server, labelled, geometry):
    path, corners = labelled
    labels = {"masks": ["rows", "columns", "array"], "boxes": "boxes", "flip": True, **geometry}
    found = run(server, path, ops.Image("x", interpolation="nearest", **labels))
    blended = run(server, path, ops.Image("x", **labels))
    alone = run(server, path, ops.Image("x", flip=True, **geometry), columns=["x"])
    assert {int(np.sign(np.diff(x[len(x) // 2, :, 1].astype(int))[8:-8].sum())) for x in found["x"]} >= {
        -1,
        1,
    }
    for row, ((x1, y1), (x2, y2)) in enumerate(corners):
        image, boxes = found["x"][row], found["boxes"][row]
        same(found["rows"][row], image[..., 0])
        same(found["columns"][row], image[..., 1].astype(np.uint16) * 300)
        same(found["array"][row], image[..., 1].astype(np.int64))
        same(blended["rows"][row], found["rows"][row])
        same(blended["x"][row], alone["x"][row])
        assert np.abs(blended["x"][row].astype(int) - image).max() <= 2

        assert (boxes.dtype, boxes.shape) == (np.float32, (2, 4))
        assert (boxes >= 0).all() and (boxes <= np.tile(image.shape[1::-1], 2)).all()
        slack = 2.5 if "resize" in geometry else 0.51  # a pixel that is picked twice may be off by more
        for axis, (start, stop), (low, high) in (0, (y1, y2), boxes[0, 1::2]), (1, (x1, x2), boxes[0, ::2]):
            line = image[..., axis].max(axis=1 - axis)
            inside = np.flatnonzero((start < line) & (line <= stop))
            if len(inside):
                assert (low, high) == pytest.approx((inside[0], inside[-1] + 1), abs=slack)
            else:
                assert high - low <= 2 * slack


@pytest.mark.parametrize(("interpolation", "tolerance"), [("nearest", 0), ("bilinear", 1), ("bicubic", 0)])
@pytest.mark.parametrize("mode", ["RGB", "stored"])
def test_each_interpolation_agrees_with_pillow(server, tmp_path, interpolation, tolerance, mode):
    images = [photo(height, width) for height, width in [(97, 120), (11, 14), (15, 70), (30, 45), (60, 90)]]
    op = ops.Image("x", size=(30, 45), interpolation=interpolation, mode=mode)
    for found, image in zip(
        run(server, parquet(tmp_path, x=list(map(png, images))), op)["x"], images, strict=True
    ):
        expected = PIL.Image.fromarray(image).resize((45, 30), PIL.Image.Resampling[interpolation.upper()])
        assert np.abs(found.astype(int) - expected).max() <= tolerance


def test_scale_and_ratio_bound_the_crop(server, tmp_path):
    path = parquet(tmp_path, x=[png(coordinates(200, 200))] * 100)

    def crops(**options):
        op = ops.Image("x", size=200, crop="random_resized", interpolation="nearest", **options)
        found = run(server, path, op, batch_size=100)["x"].astype(int)
        return (found[:, -1, -1, :2] - found[:, 0, 0, :2] + 1).T

    heights, widths = crops(scale=(0.1, 0.2), ratio=(0.5, 4))
    areas, logs = heights * widths / 200**2, np.log2(widths / heights)
    assert (areas.min(), areas.max()) == pytest.approx((0.1, 0.2), abs=0.01)
    assert (logs.min(), logs.mean(), logs.max()) == pytest.approx((-1, 0.5, 2), abs=0.25)
    assert {*zip(*crops(scale=(1, 1), ratio=(2, 2)), strict=True)} == {(100, 200)}  # none fits: the middle


def test_into_gives_several_views_and_keeps_the_bytes(server, tmp_path):
    files = [png(photo(40, 40, seed)) for seed in range(6)]
    path, crop = parquet(tmp_path, x=files), {"size": 16, "crop": "random", "resize": 30}
    data = Dataset(path, ops=[ops.Image("x", into="a", **crop), ops.Image("x", into="b", **crop)])
    with warnings.catch_warnings(action="error"), Loader(data, 6, server=server) as loader:
        [first], [second] = loader, loader
    assert list(first) == ["x", "a", "b"] and list(first["x"]) == list(second["x"]) == files
    same(first["a"], run(server, path, ops.Image("x", **crop))["x"])
    assert not np.array_equal(first["a"], first["b"])


def test_arrays_and_low_depths_keep_their_ids(server, tmp_path):
    ids, image = np.arange(12, dtype=np.uint8).reshape(3, 4) % 3, png(photo(3, 4))
    masks = [png(palette(ids), bits=2), png(np.dstack([ids] * 3)), encode(palette(ids), "TIFF"), png(ids > 0)]
    path = parquet(tmp_path, x=[image] * 4, m=masks, b=[None, [], [[0, 0, 1, 1]], []])
    found = run(server, path, ops.Image("x", size=(3, 4), masks="m", boxes="b", normalized=False))
    same(found["m"], [ids, ids, ids, np.minimum(ids, 1)])
    assert [boxes.shape for boxes in found["b"]] == [(0, 4), (0, 4), (1, 4), (0, 4)]
    path = npz(tmp_path, x=np.frombuffer(image, np.uint8)[None], m=ids[None].astype("i2"), b=[[0, 0, 2, 3]])
    found = run(server, path, ops.Image("x", size=(6, 8), masks="m", boxes="b"))
    same(found["m"][0], ids.repeat(2, 0).repeat(2, 1).astype("i2"))
    same(found["b"][0], np.float32([[0, 0, 4, 6]]))


@pytest.mark.parametrize(
    ("mask", "box", "message"),
    [
        (png(np.zeros((4, 3), np.uint8)), [0, 0, 1, 1], r"'m'.*\(4, 3\), but its image has \(3, 4\)"),
        (png(photo(3, 4)), [0, 0, 1, 1], "'m'.*3 channels"),
        (png(np.full((3, 4), 300, np.uint16)), [0, 0, 1, 1], "'m'.*uint16"),
        (None, [0, 0, 1, 1], "'m' has no mask"),
        (png(np.zeros((3, 4), np.uint8)), [3, 0, 1, 1], "'b'.*ends before it starts"),
        (png(np.zeros((3, 4), np.uint8)), [0, 0, 1], "'b'.*four numbers"),
    ],
    ids=range(6),
)
def test_labels_that_do_not_fit_make_bad_rows(server, tmp_path, mask, box, message):
    path = parquet(
        tmp_path, x=[png(photo(3, 4))] * 2, m=[png(np.ones((3, 4), np.uint8)), mask], b=[[], [box]]
    )
    with pytest.raises(DataError, match=f"row 1.*{message}"):
        run(server, path, ops.Image("x", size=4, masks=["m"], boxes="b"))


def test_labels_cannot_be_moved_twice(server, labelled):
    with pytest.raises(DataError, match="an earlier Image"):
        run(server, labelled[0], *(ops.Image("x", into=name, boxes="boxes") for name in "ab"))


@pytest.mark.parametrize(
    "options",
    [
        {"scale": (0.5, 1)},
        {"size": 8, "crop": "random_resized", "scale": (1, 0.5)},
        {"size": 8, "crop": "random_resized", "ratio": (0, 1)},
        {"size": 8, "crop": "random_resized", "ratio": 1},
        {"interpolation": "lanczos"},
        {"masks": ["x"]},
        {"masks": ["m"], "boxes": "m"},
    ],
)
def test_bad_arguments_raise_where_they_are_written(options):
    with pytest.raises(ValueError, match=list(options)[-1]):
        ops.Image("x", **options)
