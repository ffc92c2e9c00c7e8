"""JSON arrays and plain text, and the folders in which the formats of text are detected."""

import gzip
import json

import pytest

from batchwire import DataError, Dataset, Error, Loader
from tests.support.folders import fill
from tests.support.opening import opened, rows_of
from tests.support.reading import read_table

ITEMS = [
    {"n": 1, "text": 'é ], {"a": "\\', "calls": [{"name": "f", "arguments": {"x": 1}}]},
    {"n": 2, "text": "a\nb", "calls": [{"name": "g", "arguments": {"x": 0.5, "y": [None]}}]},
]
LINES = "".join(f"{json.dumps(item)}\n" for item in ITEMS)


def saved(path, content):
    data = content if isinstance(content, bytes) else content.encode()
    path.write_bytes(gzip.compress(data, 1) if path.suffix == ".gz" else data)
    return path


@pytest.mark.parametrize(
    ("name", "content", "format"),
    [
        ("a.json", json.dumps(ITEMS, separators=(",", ":")), None),
        ("a.json", json.dumps(ITEMS, indent=2).replace("\n", "\r\n").encode("utf-8-sig"), None),
        ("a.json.gz", f"\n{json.dumps(ITEMS, ensure_ascii=False)}\n", None),
        ("a.json.gz", json.dumps(ITEMS), "json"),
        ("a.json", LINES, None),
        ("a.jsonl", LINES, "json"),
    ],
    ids=lambda value: ascii(value)[:12],
)
def test_items_equal_those_of_json_loads(server, tmp_path, name, content, format):
    saved(tmp_path / name, content)
    with Loader(Dataset(tmp_path, format=format), 2, server=server) as loader:
        (batch,) = loader
        assert repr({key: batch[key].tolist() for key in batch}) == repr(
            {key: [item[key] for item in ITEMS] for key in ITEMS[0]}
        )


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ('[{"a": 1}, {"a": 2}', "never closed"),
        ('[{"a": 1},', "never closed"),
        ("[", "never closed"),
        ('[{"a": 1}, {"a": "b', "Item 2 .* not JSON"),
        ('[{"a": 1} {"a": 2}]', "Item 1 .* not JSON"),
        ('[{"a": 1}, 5 {"a": 2}]', "not JSON"),
        ('[{"a": "b\nc"}]', "Item 1 .* not JSON"),
        ('[{"a": 1}, "b"]', "Item 2 .* not a JSON object"),
        ('[{"a": 1}]\n[{"a": 2}]', "one array"),
        ('[{"a": 1}}', "one array"),
        ('[{"a": 0.5}, {"a": 9007199254740993}]', "Item 2 .* among floats"),
        ('{"data": [{"a": 1}]}', "one object, not an array"),
        ('{\n "data": [{"a": 1}]\n}', "one JSON document"),
        ('[{"a": 1}]'.encode("utf-16"), "UTF-8"),
        ('[{"a": 1}]'.encode("utf-16-le"), "UTF-8"),
    ],
    ids=lambda value: ascii(value)[:24],
)
def test_what_is_not_one_array_of_objects_is_refused(server, tmp_path, content, words):
    with pytest.raises(DataError, match=words):
        read_table(Dataset(saved(tmp_path / "a.json", content), format="json"), server=server)


@pytest.mark.parametrize(
    "table",
    [
        {"version": 1, "data": ITEMS},
        {"a": {"0": 1, "1": 2}, "b": {"0": 3, "1": 4}},
        {"name": "x", "columns": ["a", "b"], "data": [[1, 2], [3, 4]]},
    ],
)
def test_a_table_in_one_object_is_one_row_only_on_request(tmp_path, table):
    for name in "a.json", "b.json":
        saved(tmp_path / name, json.dumps(table))
        with pytest.raises(DataError, match=r'one object.*format="jsonl"'):
            opened(tmp_path)
    assert opened(tmp_path, format="jsonl").reader.layout.rows == 2
    for name in "a.json", "b.json":
        saved(tmp_path / name, '{"id": 1, "box": [1, 2]}')
    assert opened(tmp_path).reader.layout.rows == 2


@pytest.mark.parametrize("name", ["a.json", "a.json.gz", "a.txt", "a.txt.gz"])
def test_a_large_file_is_cut_between_rows(tmp_path, name):
    rows = [{"text": f'{n} \\"}},[' * (n % 50)} for n in range(20_000)] + [{"text": "x" * 3_000_000}]
    text = json.dumps(rows, indent=1) if "json" in name else "".join(f"{row['text']}\r\n" for row in rows)
    reader = opened(saved(tmp_path / name, text)).reader
    assert rows_of(reader) == rows
    assert len(reader.layout.section_rows) > 2 or name.endswith(".gz")


def test_lines_are_those_that_python_reads(server, tmp_path):
    path = saved(tmp_path / "a.txt", '\ufeffone\r\n\n "two", é\u2028\x0c\rthree\n\nlast')
    with path.open(encoding="utf-8-sig") as file:
        assert read_table(path, server=server) == [{"text": line.removesuffix("\n")} for line in file]
    for content, line in (b"a\nb\xe9\n", 2), ("a".encode("utf-16-le"), 1):
        with pytest.raises(DataError, match=f"Line {line} .* not UTF-8"):
            read_table(saved(path, content), server=server)


CONTENTS = {
    "csv": "x\n0\n",
    "other": "name,meaning\n" + "a,b\n" * 99,
    "array": '[{"x": 0}]',
    "lines": '{"x": 0}\n{"x": 0}\n',
    "config": json.dumps({"names": ["a"] * 99}, indent=1),
    "txt": "0\n",
    "long": "words\n" * 99,
}


def folder_of(folder, names):
    """As `fill` does, with the further kinds of `CONTENTS`."""
    for word in names.split():
        name, _, kind = word.partition(":")
        if content := CONTENTS.get(kind or name.removesuffix(".gz").rpartition(".")[2]):
            saved(folder / name, content)
        else:
            fill(folder, word)
    return folder


@pytest.mark.parametrize(
    ("names", "format", "shards"),
    [
        ("a.csv b.tsv.gz:csv README.txt:long dataset_info.json:config", "csv", "a.csv b.tsv.gz"),
        ("a.csv labels.csv:other names.json:config logo.png", "csv", "a.csv"),
        ("a.csv web_logs.csv", "csv", "a.csv web_logs.csv"),
        ("metadata.csv", "csv", "metadata.csv"),
        ("a.json:array labels.json:config metadata.csv:other", "json", "a.json"),
        ("a.json:lines labels.csv:other LICENSE.txt:long", "jsonl", "a.json"),
        ("annotations.json:lines notes.txt", "jsonl", "annotations.json"),
        ("a.txt b.txt.gz README.txt:long vocab.json:config", "text", "a.txt b.txt.gz"),
        ("a.parquet labels.csv:other notes.txt:long", "parquet", "a.parquet"),
        ("logo.png prompts.txt:long", "files", "logo.png"),
        ("a.jpg a.txt labels.csv:other", "files", "a.jpg"),
    ],
)
def test_text_is_data_only_where_there_is_no_other(tmp_path, names, format, shards):
    reader = opened(folder_of(tmp_path, names)).reader
    assert (reader.format, [shard.entry.name for shard in reader.shards]) == (format, shards.split())


@pytest.mark.parametrize(
    ("names", "words"),
    [
        ("README.txt LICENSE.txt", "no shards"),
        ("scan.dcm:long labels.csv", "no shards"),
        ("a.h5 b.csv:other", "HDF5"),
        ("a.csv:other b.json:array", "two kinds"),
        ("a.txt:long b.csv", 'two kinds.*format="csv"'),
        ("a.csv b.csv.xz:csv", "b.csv.xz"),
        ("train.csv test.csv", "several_splits"),
        ("a.csv b.csv:other", "has no column"),
    ],
)
def test_a_folder_of_text_with_two_meanings_is_refused(tmp_path, names, words):
    with pytest.raises(Error, match=words):
        opened(folder_of(tmp_path, names))


def test_a_glob_may_choose_any_text(server, tmp_path):
    folder_of(tmp_path, "a.md:csv b.md:csv")
    assert read_table(Dataset(tmp_path / "*.md", format="csv"), server=server) == [{"x": 0}] * 2
    assert len(read_table(Dataset(tmp_path / "*.md", format="text"), server=server)) == 4
