"""The contact sheet of `batchwire inspect --preview`."""

import io

import numpy as np
import pytest
from PIL import Image

from tests.cli.commands import json_of, messages, output_of, png
from tests.ops.data import encode
from tests.support.internals import ACROSS, CAPTION, CELL, GAP
from tests.support.recordio import pack, write_records
from tests.support.tables import write

COLOURS = [(6 * number, 250 - 6 * number, 40) for number in range(40)]


def cells(path, count):
    with Image.open(path) as image:
        sheet = np.asarray(image)
    for place in range(count):
        top, left = GAP + place // ACROSS * (CELL + CAPTION + GAP), GAP + place % ACROSS * (CELL + GAP)
        yield sheet[top : top + CELL, left : left + CELL]


def colours(path, count):
    """Of each cell, which must be all one colour."""
    found = [np.unique(cell[::8, ::8].reshape(-1, 3), axis=0).tolist() for cell in cells(path, count)]
    return [tuple(colour) for (colour,) in found]


def test_the_sheet_shows_a_spread_of_images_after_their_ops(tmp_path):
    def framed(colour):
        image = Image.new("RGB", (36, 12), "white")
        image.paste(colour, (12, 0, 24, 12))
        image.save(file := io.BytesIO(), "PNG")
        return file.getvalue()

    path = write_records(tmp_path / "a.rec", [pack(0, 0, framed(colour)) for colour in COLOURS])
    op, sheet = 'Image("data", size=12, crop="center", layout="CHW")', tmp_path / "sheet.png"
    report = json_of("inspect", path, "--op", op, "--preview", sheet)
    assert report["preview"] == {"path": str(sheet), "column": "data", "images": 32}
    assert colours(sheet, 32) == [COLOURS[place * 40 // 32] for place in range(32)]


@pytest.mark.parametrize(
    ("box", "named"),
    [
        ([[8, 8, 16, 16]], 'boxes="box"'),
        ({"at": [[0.5] * 4]}, 'boxes="box.at", box_format="xywh", normalized=True'),
    ],
)
def test_masks_are_tinted_and_boxes_outlined(tmp_path, box, named):
    mask = np.zeros((16, 16), np.uint8)
    mask[:8, :4], mask[:8, 4:8] = 1, 2
    columns = {"x": [encode(np.zeros((16, 16, 3), np.uint8), "PNG")], "mask": [encode(mask, "PNG")]}
    path = write(tmp_path / "a.parquet", {**columns, "box": [box]})
    op = f'Image("x", into="view", masks=["mask"], {named})'
    assert "column 'view'" in output_of("inspect", path, "--op", op, "--preview", tmp_path / "sheet.png")
    [cell] = cells(tmp_path / "sheet.png", 1)
    one, two, background, inside, edge = (
        tuple(cell[y, x]) for y, x in [(9, 9), (9, 60), (9, 99), (99, 99), (80, 99)]
    )
    assert len({one, two, background}) == 3
    assert (background, inside, edge) == ((0, 0, 0), (0, 0, 0), (0, 255, 0))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["encoded", "arrays"])
def test_images_are_found_without_an_op(tmp_path, kind):
    if kind == "encoded":
        path = write(tmp_path / "a.parquet", {"note": [b"text"] * 3, "x": list(map(png, COLOURS[:3]))})
    else:
        pixels = np.array(COLOURS[:3], np.uint8)[:, None, None] * np.ones((5, 5, 1), np.uint8)
        np.savez(path := tmp_path / "a.npz", matrix=np.ones((3, 4, 4)), x=pixels)
    assert "Drew 3 images of column 'x'" in output_of("inspect", path, "--preview", tmp_path / "sheet.png")
    assert colours(tmp_path / "sheet.png", 3) == COLOURS[:3]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "name", "message"),
    [((3,), "a.png", "nothing to preview"), ((3, 4, 4), "no/a.png", "Cannot write")],
)
def test_a_sheet_that_cannot_be_made_is_a_problem(tmp_path, shape, name, message):
    np.save(tmp_path / "a.npy", np.ones(shape))
    report = json_of("inspect", tmp_path / "a.npy", "--preview", tmp_path / name, code=1)
    assert [message in found for found in messages(report)] == [True]
    assert (report["rows"], report["preview"], (tmp_path / name).exists()) == (3, None, False)
