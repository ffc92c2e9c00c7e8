"""The forms that boxes come in, and the boxes and masks of images that their EXIF turns."""

import numpy as np
import PIL.Image
import pyarrow as pa
import pytest

from batchwire import DataError, Dataset, NotFound, ops
from tests.ops.data import encode, exif, parquet, run, same
from tests.support.reading import read_all, read_table

HEIGHT, WIDTH = 80, 48
PATCH = [8, 56, 32, 72]
UPRIGHT = np.zeros((HEIGHT, WIDTH), np.uint8)
UPRIGHT[56:72, 8:32] = 255
PLAIN = encode(UPRIGHT, "PNG")
ON_ITS_SIDE = encode(np.rot90(UPRIGHT), "PNG", exif=exif(6))
UPSIDE_DOWN = encode(np.rot90(UPRIGHT, 2), "PNG", exif=exif(3))


def white_box(image):
    return PIL.Image.fromarray(image[..., 0]).getbbox()


def spelt(box, box_format, height=1, width=1):
    x1, y1, x2, y2 = np.divide(box, [width, height, width, height]).tolist()
    return {
        "xyxy": [x1, y1, x2, y2],
        "xywh": [x1, y1, x2 - x1, y2 - y1],
        "cxcywh": [(x1 + x2) / 2, (y1 + y2) / 2, x2 - x1, y2 - y1],
    }[box_format]


@pytest.mark.parametrize("normalized", [False, True])
@pytest.mark.parametrize("box_format", ["xyxy", "xywh", "cxcywh"])
def test_boxes_come_back_on_their_pixels_in_the_form_given(server, tmp_path, box_format, normalized):
    box = spelt(PATCH, box_format, *[HEIGHT, WIDTH] * normalized)
    path = parquet(tmp_path, x=[PLAIN] * 12, b=[[box]] * 12)
    form = {"boxes": "b", "box_format": box_format, "normalized": normalized, "interpolation": "nearest"}
    found = run(server, path, ops.Image("x", resize=96, size=(130, 70), crop="random", flip=True, **form))
    for image, boxes in zip(found["x"], found["b"], strict=True):
        expected = spelt(white_box(image), box_format, *[130, 70] * normalized)
        np.testing.assert_allclose(boxes, [expected], atol=1e-5)


def test_boxes_within_0_to_1_need_normalized(server, tmp_path):
    def moved(*rows, **options):
        path = parquet(tmp_path, x=[PLAIN] * len(rows), b=rows)
        return [boxes.tolist() for boxes in run(server, path, ops.Image("x", boxes="b", **options))["b"]]

    for box in [0.25, 0.5, 0.75, 1], [-0.001, 0, 1.001, 1]:
        with pytest.raises(DataError, match=r"row 2 .*normalized=True"):
            moved([], None, [box])
    assert moved([[0.25, 0.5, 0.75, 1]], normalized=False) == [[[0.25, 0.5, 0.75, 1]]]
    assert moved([], [[0, 0, 0, 0]], [[0, 0, 1, 1], PATCH]) == [[], [[0, 0, 0, 0]], [[0, 0, 1, 1], PATCH]]
    with pytest.raises(DataError, match="normalized=False"):
        moved([PATCH], normalized=True)
    with pytest.raises(DataError, match="box_format"):
        moved([spelt(PATCH, "xywh")])


@pytest.mark.parametrize("image", [ON_ITS_SIDE, UPSIDE_DOWN], ids=["on its side", "upside down"])
@pytest.mark.parametrize("name", ["b", "objects.b"])
def test_boxes_of_a_turned_image_need_orient(server, tmp_path, image, name):
    rows = [[PATCH], [], [PATCH]]
    path = parquet(tmp_path, x=[PLAIN, image, image], b=rows, objects=[{"b": row} for row in rows])
    with pytest.raises(DataError, match=r"row 2 .*orient=True.*orient=False"):
        run(server, path, ops.Image("x", boxes=name))
    found = run(server, path, ops.Image("x", boxes=name, orient=True))
    assert [list(white_box(image)) for image in found["x"]] == [PATCH] * 3
    assert (found["b"][2] if name == "b" else found["objects"][2]["b"])[0].tolist() == PATCH
    assert list(white_box(run(server, path, ops.Image("x", boxes=name, orient=False))["x"][2])) != PATCH


def test_a_mask_lines_up_with_a_turned_image_or_its_row_is_bad(server, tmp_path):
    def check(images, masks, **options):
        found = run(server, parquet(tmp_path, x=images, m=masks), ops.Image("x", masks="m", **options))
        for image, mask in zip(found["x"], found["m"], strict=True):
            same(mask.astype(np.uint8), image[..., 0])

    check([ON_ITS_SIDE] * 3, [PLAIN, ON_ITS_SIDE, encode(np.rot90(UPRIGHT), "PNG")], flip=True)
    check([ON_ITS_SIDE] * 2, [UPRIGHT.tolist(), np.rot90(UPRIGHT).tolist()])
    check([UPSIDE_DOWN], [UPSIDE_DOWN])
    square = UPRIGHT[-WIDTH:]
    for upright, quarters, turn in (UPRIGHT, 2, 3), (square, 1, 6):  # Their shapes do not tell.
        stored = np.rot90(upright, quarters)
        image = encode(stored, "PNG", exif=exif(turn))
        with pytest.raises(DataError, match=r"'m'.*orient=True"):
            check([image], [encode(upright, "PNG")])
        check([image], [encode(upright, "PNG")], orient=True)
        check([image], [encode(stored, "PNG")], orient=False)


@pytest.mark.parametrize("names", ["xm", "mx"])
def test_an_image_is_not_turned_away_from_a_mask_that_has_its_own_op(server, tmp_path, names):
    def decoded(mask, **options):
        path = parquet(tmp_path, x=[PLAIN, UPSIDE_DOWN], m=[PLAIN, mask])
        return run(server, path, *(ops.Image(name, **options) for name in names))

    stored = encode(np.rot90(UPRIGHT, 2), "PNG")
    with pytest.raises(DataError, match=r"row 1 .*would not line up.*`masks`.*`orient`"):
        decoded(stored)
    for found in decoded(stored, orient=False), decoded(PLAIN, orient=True), decoded(UPSIDE_DOWN):
        same(found["x"][1], found["m"][1])
    same(decoded(encode(UPRIGHT, "JPEG"))["x"][1][..., 0], UPRIGHT)  # another photo is no mask


def fields(boxes):
    return {"bbox": boxes, "category": list(range(len(boxes)))}


def items(boxes):
    return [{"category": number, "bbox": box} for number, box in enumerate(boxes)]


HUB = pa.struct([("bbox", pa.list_(pa.list_(pa.float32(), 4))), ("category", pa.list_(pa.int64()))])
HALVING = {"size": (HEIGHT // 2, WIDTH // 2), "box_format": "xywh"}


@pytest.mark.parametrize(
    ("shape", "kind", "name"),
    [
        (fields, None, "objects.bbox"),
        (fields, HUB, "objects.bbox"),
        (items, None, "objects.bbox"),
        (lambda boxes: {"a.b": items(boxes), "note": "kept"}, None, "objects.a.b.bbox"),
        (lambda boxes: {"bbox": boxes[0] if boxes else None}, None, "objects.bbox"),
    ],
    ids=["fields", "fixed size", "items", "nested", "one box"],
)
def test_a_field_is_moved_in_place(server, tmp_path, shape, kind, name):
    rng = np.random.default_rng(0)
    rows = [None if row == 4 else rng.integers(2, 20, (row % 3, 4)) for row in range(1, 14)]
    stored = pa.array([None if row is None else shape(row.tolist()) for row in rows], kind)
    path = parquet(tmp_path, x=[PLAIN] * len(rows), objects=stored)
    data = Dataset(path, ops=[ops.Image("x", boxes=name, **HALVING)])
    found = [row["objects"] for row in read_table(data, 4, shuffle=True, server=server)]
    assert found == [None if row is None else shape((row / 2).tolist()) for row in rows]


def test_a_field_of_a_python_source_is_moved():
    rows = [{"x": PLAIN, "objects": fields([[2.0, 4.0, 6.0, 8.0]] * count)} for count in (1, 2)]
    data = Dataset.from_indexable(rows, workers=1, ops=[ops.Image("x", boxes="objects.bbox", **HALVING)])
    assert np.array(read_all(data)["objects"][1]["bbox"]).tolist() == [[1, 2, 3, 4]] * 2


def test_fields_that_are_not_boxes_are_refused(server, tmp_path):
    objects = [{"bbox": [PATCH], "label": "a"}, {"bbox": [PATCH, [1, 2, 3]], "label": "b"}]
    path = parquet(tmp_path, x=[PLAIN] * 2, objects=objects)
    for name, error, message in [
        ("objects.bbox", DataError, "row 1 .*four numbers"),
        ("objects.box", NotFound, "Did you mean 'bbox'"),
        ("objects.label", DataError, "must hold lists"),
        ("objects", DataError, 'boxes="objects.bbox"'),
    ]:
        with pytest.raises(error, match=message):
            run(server, path, ops.Image("x", boxes=name))
    first, second = ops.Image("x", into="a", boxes="objects.bbox"), ops.Image("x", boxes="o.bbox")
    with pytest.raises(DataError, match="an earlier Image"):
        run(server, path, first, ops.Rename("objects", "o"), second)
