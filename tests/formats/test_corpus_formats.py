"""The corpus's tokens, tars, Arrow, JSON Lines, TFRecords, folders and tables, against their own readers."""

import hashlib
import json
import warnings

import numpy as np
import pyarrow as pa
import pytest

from batchwire import DataError, Dataset, Loader, Raw, ops
from tests.support import corpus

KINDS = ("tokens", "webdataset", "arrow", "jsonl", "tfrecord", "folders", "tables")
REFUSED = {
    "hf_dict": "several splits",
    "metadata_jsonl": "several splits",
    "choices_val.bin": "multiple-choice",
    "repeated_key.tar": "'a.txt' twice",
    "version1.feather": "version 1",
}


def plain(value):
    """As the corpus spells values."""
    if isinstance(value, bytes):
        return hashlib.sha256(value).hexdigest()
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return list(map(plain, value)) if isinstance(value, list) else value


def read(data, server, *, shuffle):
    """Every column in the dataset's order, and the warnings."""
    loader = Loader(data, 3, shuffle=shuffle, server=server)
    with warnings.catch_warnings(record=True, action="always") as caught, loader:
        batches = list(loader)
    said = [str(warning.message) for warning in caught if warning.category is UserWarning]
    if not batches:
        return {}, said
    index = np.concatenate([batch.index for batch in batches])
    assert sorted(index) == list(range(len(index)))
    table = pa.Table.from_batches(batch.to_arrow() for batch in batches).take(index.argsort())
    found = table.to_pydict()
    for name in (field.name for field in table.schema if field.type == pa.json_()):
        found[name] = [text and json.loads(text) for text in found[name]]
    return plain(found), said


def expected_columns(kind, name, entry):
    columns = dict(entry.get("without_dot_files", entry)["columns"])
    if name == "not_adjacent.tar":  # the webdataset library gives each half of a sample as a row
        columns = {"__key__": columns["__key__"][:3], "cls": columns["cls"][:3], "txt": columns["txt"][3:]}
    if name == "links.tar":  # and drops the two links to the first image
        columns["jpg"] = columns["jpg"][:1] * 3
    if kind == "tfrecord":
        scalars = [name for name, cells in columns.items() if all(cell and len(cell) == 1 for cell in cells)]
        columns |= {name: [cell[0] for cell in columns[name]] for name in scalars}
        columns |= entry.get("feature_lists", {})
    return columns


def check_folder(found, root, entry):
    """Every image is a row, and labels are torchvision's."""
    names = [path.partition(f"{root.name}/")[2] for path in found["path"]]
    assert found["data"] == [plain((root / name).read_bytes()) for name in names]
    if "classes" in entry:
        assert sorted(names) == sorted(entry["hugging_face"]["columns"]["path"])
        assert found["label"] == [entry["classes"].index(name.partition("/")[0]) for name in names]
    elif "text" in entry.get("columns", ()):  # the rows are those of its metadata
        assert names == entry["columns"]["path"]
        assert all(
            found[name] == entry["columns"][name] for name in entry["columns"].keys() - {"path", "image"}
        )
    else:
        assert "label" not in found
        assert sorted(names) == sorted(str(path.relative_to(root)) for path in root.rglob("*g"))


@pytest.fixture(scope="module")
def uploaded(s3):
    bucket = s3.prefix("corpus-formats")
    for kind in KINDS if corpus.ROOT.exists() else ():
        bucket.put(corpus.ROOT / kind)
    return bucket.uri


@pytest.mark.parametrize(("path", "entry"), [each for kind in KINDS for each in corpus.entries(kind)])
def test_each_gives_its_values_or_a_clear_refusal(server, uploaded, path, entry):
    name = path.relative_to(corpus.ROOT)
    kind = name.parts[0]
    if entry.get("kind") == "tokenizer":
        pytest.skip("it is no dataset")
    format = Raw(entry["dtype"]) if entry.get("kind") == "raw" else None
    format = "webdataset" if path.name == "img2dataset" else format
    for source, shuffle in (path, False), (f"{uploaded}/{name}", True):
        unlisted = path.name == "metadata_csv"  # one of its images has no row in the metadata
        accept = ["skipped_files"] * unlisted + ["empty"] * (entry.get("rows") in (0, []))
        data = Dataset(source, format=format, accept=accept)
        if path.name in REFUSED:
            assert "refuse" in entry or "may_refuse" in entry or REFUSED[path.name] == "several splits"
            with pytest.raises(DataError, match=REFUSED[path.name]):
                read(data, server, shuffle=shuffle)
            continue
        found, said = read(data, server, shuffle=shuffle)
        assert not said
        if kind == "folders":
            check_folder(found, path, entry)
        elif kind == "tables":
            order = np.argsort(found["id"])
            assert {key: [cells[row] for row in order] for key, cells in found.items()} == entry["columns"]
            assert list(found) == list(entry["columns"])
        elif entry["rows"] is not None:
            assert found == expected_columns(kind, path.name, entry)


@pytest.mark.parametrize(("path", "entry"), corpus.entries("tables"))
def test_a_table_has_its_own_types(server, path, entry):
    if path.name not in REFUSED:
        with Loader(path, 10, output="arrow", server=server) as loader:
            assert {field.name: str(field.type) for field in next(iter(loader)).schema} == entry["types"]


@pytest.mark.parametrize(
    ("path", "entry"), [e for e in corpus.entries("webdataset") if "img2" in str(e.id) or not e.id]
)
def test_a_parquet_file_beside_tars_needs_a_format(server, path, entry):
    with pytest.raises(DataError, match='pass format="webdataset"'):
        read(path, server, shuffle=False)
    found, said = read(Dataset(path, accept=["skipped_files"]), server, shuffle=False)
    assert found["key"] == entry["sidecar"]["key"] and not said


@pytest.mark.parametrize(
    ("path", "entry"), [e for e in corpus.entries("webdataset") if "mixed" in str(e.id) or not e.id]
)
def test_one_image_column_may_be_spread_over_extensions(server, path, entry):
    data = Dataset(path, columns=["jpg;png;jpeg", "cls"], ops=[ops.Image("jpg", size=8)])
    with Loader(data, 5, server=server) as loader:
        assert next(iter(loader))["jpg"].shape == (5, 8, 8, 3)
    found, _ = read(Dataset(path, columns=["jpg;png;jpeg"]), server, shuffle=False)
    cells = zip(*(entry["columns"][name] for name in ("jpg", "png", "jpeg")), strict=True)
    assert found == {"jpg": [next(filter(None, choices)) for choices in cells]}
