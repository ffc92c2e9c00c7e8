"""Looking at data: `Dataset.head`, `Batch.to_pandas`, and a batch in a notebook."""

import base64
import datetime
import io
import json
import sys
from html.parser import HTMLParser

import numpy as np
import PIL.Image
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from batchwire import Dataset, Loader, Mix, NotFound, ops
from tests.support.tables import write

MARKUP = '</td><script>alert("&amp;")</script><img src=x onerror=alert(1)> $x$'
RED, BLUE = (255, 0, 0), (0, 0, 255)


@pytest.fixture
def rows(tmp_path):
    for shard in range(2):
        ids = np.arange(3) + 3 * shard
        write(tmp_path / f"part-{shard}.parquet", {"id": ids, "text": [f"row {n}" for n in ids]})
    return tmp_path


def first_batch(data, server, batch_size=100, **options):
    with Loader(data, batch_size, server=server, **options) as loader:
        return next(iter(loader))


def tensor_column(rows):
    return pa.FixedShapeTensorArray.from_numpy_ndarray(np.array(rows, order="C"))


def flag():
    """Red on the left, and blue on the right."""
    pixels = np.zeros((20, 40, 3), np.uint8)
    pixels[:, :20], pixels[:, 20:] = RED, BLUE
    return pixels


def encoded(pixels, format):
    PIL.Image.fromarray(pixels).save(file := io.BytesIO(), format)
    return file.getvalue()


class Page(HTMLParser):
    """What a browser would make of a batch."""

    def __init__(self, batch):
        super().__init__()
        self.tags, self.rows, self.pictures, self.summary = set(), [], [], ""
        self.html = batch._repr_html_()
        self.html.encode()  # a notebook sends it as UTF-8
        self.feed(self.html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        if tag == "tr":
            self.rows.append([])
        elif tag in ("td", "th"):
            self.rows[-1].append("")
        elif tag == "img":
            png = base64.b64decode(dict(attributes)["src"].removeprefix("data:image/png;base64,"))
            self.pictures.append(np.asarray(PIL.Image.open(io.BytesIO(png), formats=["PNG"])))

    def handle_data(self, data):
        if self.rows:
            self.rows[-1][-1] += data
        else:
            self.summary += data


@pytest.mark.parametrize("n", [0, 1, 5, 1000])
def test_head_gives_the_first_rows_on_any_rank(rows, server, monkeypatch, n):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert Dataset(rows).head(n, server=server) == pq.read_table(rows)[:n]


def test_head_comes_after_the_filter_and_the_ops(rows, server):
    data = Dataset(rows, columns=["id"], filter=[("id", ">", 1)], ops=[ops.Cast("id", "float32")])
    assert data.head(3, server=server) == pa.table({"id": np.array([2, 3, 4], np.float32)})
    none = Dataset(rows, filter=[("id", ">", 9)], accept=["empty"]).head(server=server)
    assert (none.num_rows, none.column_names) == (0, ["id", "text"])


def test_head_reads_an_iterable_on_the_embedded_server():
    stream = Dataset.from_iterable([{"x": number} for number in range(3)])
    assert stream.head().to_pydict() == {"x": [0, 1, 2]}


def test_head_refuses_bad_arguments_and_a_dataset_has_no_len(rows, server):
    for n, error in (-1, ValueError), (2.5, TypeError):
        with pytest.raises(error, match="n must"):
            Dataset(rows).head(n, server=server)
    with pytest.raises(NotFound):
        Dataset(rows / "absent").head(server=server)
    with pytest.raises(TypeError):
        len(Dataset(rows))


def test_looking_moves_no_loader(rows, server):
    data = Dataset(rows)
    with Loader(data, 2, shuffle=True, server=server) as loader:
        steps = iter(loader)
        seen, state = next(steps)["id"].tolist(), loader.state_dict()
        data.head(server=server), loader.take([5, 0]).to_pandas(), Page(loader.take([1]))
        assert loader.state_dict() == state
        assert sorted(seen + [n for batch in steps for n in batch["id"]]) == list(range(6))


def test_a_frame_keeps_every_value(tmp_path, server):
    noon = datetime.datetime(2020, 1, 1, 12, tzinfo=datetime.UTC)
    tensors = np.arange(18, dtype=np.float32).reshape(3, 2, 3)
    columns = {
        "big": [2**62 + 1, None, 3],
        "flag": [True, None, False],
        "text": ["a", "b", "c"],
        "time": pa.array([noon] * 3, pa.timestamp("us", "Asia/Tokyo")),
        "tensor": tensor_column(tensors),
        "ids": [[2**62 + 1, None], None, [1]],
        "jagged": [[1, 2], [], [3]],
        "object": pa.array(['{"a": 1}', "[]", '"s"'], pa.json_()),
    }
    data = Dataset(write(tmp_path / "a.parquet", columns), ops=[ops.Jagged("jagged")])
    with Loader(data, server=server) as loader:
        frame = loader.take([2, 0, 1, 0]).to_pandas()
    assert (list(frame), list(frame.index)) == (list(columns), [2, 0, 1, 0])
    assert frame["big"].dropna().tolist() == [3, 2**62 + 1, 2**62 + 1]
    assert frame["flag"].isna().tolist() == [False, False, True, False]
    assert frame["text"].tolist() == ["c", "a", "b", "a"]
    assert (frame["time"][1], str(frame["time"].dt.tz)) == (noon, "Asia/Tokyo")
    assert np.array_equal(np.stack(frame["tensor"].tolist()), tensors[[2, 0, 1, 0]])
    assert [None if ids is None else list(ids) for ids in frame["ids"][:3]] == [[1], [2**62 + 1, None], None]
    assert [list(items) for items in frame["jagged"]] == [[3], [1, 2], [], [1, 2]]
    assert frame["object"].tolist() == ["s", {"a": 1}, [], {"a": 1}]


def test_fillers_sources_and_single_rows_are_shown_as_such(rows, server):
    padded = first_batch(rows, server, 8, pad_last=True)
    assert padded.to_pandas()["_valid"].tolist() == [True] * 6 + [False] * 2
    assert [row[0] for row in Page(padded).rows[1:]] == [*"012345", "filler", "filler"]
    single = first_batch(rows, server, None)
    assert single.to_pandas().to_dict("records") == [{"id": 0, "text": "row 0"}]
    assert Page(single).rows[1:] == [["0", "0", "row 0"]]
    mixed = first_batch(Mix([(rows, 1), (rows, 1)]), server, 4)
    names = [f"{row} of source {source}" for row, source in zip(mixed.index, mixed.source, strict=True)]
    assert [row[0] for row in Page(mixed).rows[1:]] == names


def test_text_from_the_data_stays_text(tmp_path, server):
    columns = {
        MARKUP: [MARKUP],
        "nested": [{MARKUP: [MARKUP]}],
        "bytes": [b"<svg onload=alert(1)>"],
        "unprintable": pa.array([json.dumps("\ud800\0\u202e")], pa.json_()),
        "broken": pa.array(["<b>"], pa.json_()),
    }
    page = Page(first_batch(write(tmp_path / "a.parquet", columns), server))
    assert page.tags == {"p", "table", "thead", "tbody", "tr", "th", "td", "br", "small"}
    titles, (_, text, nested, data, unprintable, broken) = page.rows
    assert titles[1].startswith(MARKUP) and MARKUP in titles[2]
    assert (text, nested, data) == (MARKUP, repr({MARKUP: [MARKUP]}), "b'<svg onload=alert(1)>'")
    assert unprintable == r"\ud800\x00\u202e" and "not JSON" in broken


SHAPES = {
    "HWC": flag(),
    "CHW, normalised": (flag().transpose(2, 0, 1) / np.float32(255) - 0.5) * 4,
    "THWC": np.stack([flag() * 0, flag(), flag() * 0]),
    "CTHW": np.stack([flag() * 0, flag()]).transpose(3, 0, 1, 2),
}


def test_arrays_and_files_are_drawn(tmp_path, server):
    columns = {name: tensor_column([pixels]) for name, pixels in SHAPES.items()}
    columns |= {format: [encoded(flag(), format)] for format in ("PNG", "JPEG")}
    columns |= {"hub": [{"bytes": encoded(flag(), "PNG"), "path": "a.png"}], "decoded": columns["PNG"]}
    data = Dataset(write(tmp_path / "a.parquet", columns), ops=[ops.Image("decoded")])
    pictures = Page(first_batch(data, server)).pictures
    assert len(pictures) == len(columns)
    for picture in pictures:
        assert picture.shape == (48, 96, 3)
        assert np.allclose(picture[24, [5, 90]], [RED, BLUE], atol=8)


def test_what_is_no_picture_is_described(tmp_path, server, monkeypatch):
    png = encoded(flag(), "PNG")
    columns = {
        "cut": [png[:50]],
        "features": tensor_column(np.ones((1, 16, 16), np.float32)),
        "whole": [png],
        "mask": tensor_column([np.eye(16, dtype=np.uint8)]),
    }
    batch = first_batch(write(tmp_path / "a.parquet", columns), server)
    page = Page(batch)
    assert page.rows[1][1] == "50 bytes" and page.rows[1][2].startswith("float32[16, 16]: 1.0, 1.0")
    assert [picture.max() for picture in page.pictures] == [255, 255]
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "PIL", None)
        assert batch._repr_html_().count("<img") == 1  # the array


def test_the_html_is_bounded_whatever_the_batch_holds(tmp_path, server):
    noise = np.random.default_rng(0).integers(0, 256, (10, 100, 100, 4), np.uint8)
    columns = {f"view {n}": tensor_column(noise) for n in range(4)}
    columns |= {"lists": [[["'" * 300] * 20] * 20] * 10, "tokens": [list(range(10_000))] * 10}
    columns |= {'"' * 300 + str(n): ['"' * 5000] * 10 for n in range(40)}
    page = Page(first_batch(write(tmp_path / "a.parquet", columns), server))
    assert len(page.html.encode()) < 2_000_000 and len(page.pictures) == 24
    assert "the first 8 of 10 rows, the first 30 of 46 columns" in page.summary
