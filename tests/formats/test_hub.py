"""`subset` and `split_name` give the rows that Hugging Face's `datasets` gives from the same files."""

import io
import json
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from batchwire import DataError, Dataset, Denied, Loader, NotFound
from tests.cli.commands import json_of
from tests.support.folders import fill, numbers_in
from tests.support.opening import manifest_of
from tests.support.reading import read_table

TWO_CONFIGS = """configs:
- {config_name: full, data_files: [{split: train, path: [b/*, a/**]}, {split: no, path: ./c/x.parquet}]}
- {config_name: small, data_dir: c}"""


def repository(folder, names, card=""):
    fill(folder, names)
    if card:
        (folder / "README.md").write_text(f"---\nlicense: mit\n{card}\n---\n# Title\n")
    return folder


@pytest.fixture
def load(tmp_path):
    import datasets

    return lambda folder, subset=None: datasets.load_dataset(
        str(folder), subset, cache_dir=tmp_path / "cache"
    )


def numbered(rows):
    """Each picture as the number that `fill` gave it, whichever library has read it."""
    found = []
    for row in rows:
        picture = Image.open(io.BytesIO(row["data"])) if "data" in row else row.get("image")
        others = {k: v for k, v in row.items() if k not in ("data", "path", "image", "file_name")}
        found.append(others | ({"picture": picture.getpixel((0, 0))} if picture else {}))
    return found


LAYOUTS = {
    "sharded": "data/train-00000-of-00002.parquet data/train-00001-of-00002.parquet train.parquet "
    "data/odd_one-00000-of-00001-0123.parquet",
    "files' names": "train_10.jsonl train_9.jsonl my-train.jsonl training.jsonl _a.train.jsonl dev.jsonl "
    "d/val1.jsonl contest.jsonl .test.jsonl __x/test.jsonl eval.jsonl",
    "folders' names": "train/b.csv:table train/a/c.csv:table en_train/a.csv:table train2/test.csv:table "
    "valid/a.csv:table _old/_x/train/_a.csv:table test.csv:table",
    "no names": "b.parquet a/10.parquet a/9.parquet a-b.parquet notes.txt config.json",
    "classes": "train/dog/10.png train/dog/9.png train/cat/_1.png test/dog/1.png test/ant/1.png",
    "no classes": "a/1.png b/c/1.png 2.png",
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_names_pick_what_they_do_in_datasets(server, tmp_path, bucket, load, layout):
    folder = repository(tmp_path / "d", LAYOUTS[layout])
    uri = bucket.put(folder)
    for name, split in load(folder).items():
        for source in folder, uri:
            assert numbered(read_table(Dataset(source, split_name=name), server=server)) == numbered(split)
        with Loader(Dataset(folder, split_name=name), server=server) as loader:
            assert loader.classes == (split.features["label"].names if "label" in split.features else None)


@pytest.mark.parametrize(
    ("names", "card", "subset"),
    [
        (
            "a/d/2.parquet a/10.parquet b/1.parquet b/d/1.parquet c/x.parquet",
            TWO_CONFIGS.replace("no,", "x,"),
            "full",
        ),
        ("a/1.parquet b/1.parquet c/x.parquet c/y.parquet", TWO_CONFIGS.replace("no,", "x,"), "small"),
        (
            "a.jsonl b.jsonl",
            "configs:\n- {config_name: a, data_files: a*}\n"
            "- {config_name: b, default: true, data_files: [b.jsonl, a.jsonl, b.jsonl]}",
            None,
        ),
        (
            ".d/a.jsonl d/.b.jsonl d/c.jsonl",
            "configs:\n- {config_name: a, data_files: [.d/*, d/.b*, gone/*]}",
            "a",
        ),
        (
            "p-00001-of-00009.parquet p-00002-of-00009.parquet",
            "configs:\n- {config_name: a, data_files: p-00001*}",
            "a",
        ),
        ("cat/1.png dog/1.png", "configs:\n- {config_name: a, data_files: '**', drop_labels: true}", "a"),
    ],
)
def test_a_card_picks_what_it_does_in_datasets(server, tmp_path, bucket, load, names, card, subset):
    folder = repository(tmp_path / "d", names, card)
    uri = bucket.put(folder)
    for name, split in load(folder, subset).items():
        for source in folder, uri:
            data = Dataset(source, subset=subset, split_name=name)
            assert numbered(read_table(data, server=server)) == numbered(split)


def test_a_saved_dataset_dict_and_json_arrays(server, tmp_path, load):
    import datasets

    splits = {
        name: datasets.Dataset.from_dict({"x": range(n, n + 24)}) for n, name in enumerate(["train", "b"])
    }
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "saved", num_shards={"train": 12, "b": 1})
    (tmp_path / "d").mkdir()
    for name, split in splits.items():
        assert read_table(Dataset(tmp_path / "saved", split_name=name), server=server) == split.to_list()
    (tmp_path / "d/train.json").write_text(json.dumps(splits["train"].to_list(), indent=1))
    assert (
        read_table(Dataset(tmp_path / "d", split_name="train"), server=server)
        == load(tmp_path / "d")["train"].to_list()
    )
    with pytest.raises(DataError, match='pass split_name="train"'):
        read_table(tmp_path / "saved", server=server)


def test_the_way_that_a_refusal_names_works(server, tmp_path):
    folder = repository(tmp_path / "d", "a/1.parquet b/1.parquet c/x.parquet", TWO_CONFIGS)
    with pytest.raises(DataError, match='pass subset="full" and split_name="train"'):
        numbers_in(folder, server)
    with pytest.raises(DataError, match=r"'full', 'small'.*subset="):
        numbers_in(Dataset(folder, split_name="train"), server)
    with pytest.raises(DataError, match=r"'train', 'no'.*split_name="):
        numbers_in(Dataset(folder, subset="full"), server)
    assert numbers_in(Dataset(folder, subset="full", split_name="no"), server) == [2]
    assert numbers_in(Dataset(folder, subset="full", accept=["several_splits"]), server) == [1, 0, 2]
    assert numbers_in(Dataset(folder, subset="small"), server) == [2]


SIZED = "dataset_info: {splits: [{name: train, num_examples: 3}]}"


def test_a_split_may_be_called_as_its_folder_is(server, tmp_path):
    root = repository(tmp_path, "train/a.jsonl val/a.jsonl", "")
    assert numbers_in(Dataset(root, split_name="val"), server) == [1]


@pytest.mark.parametrize(
    ("names", "card", "source", "options", "error", "words"),
    [
        ("train.jsonl", "", "", {"split_name": "test"}, NotFound, "only 'train'"),
        ("train/a.jsonl val/a.jsonl dev/a.jsonl", "", "", {"split_name": "val"}, NotFound, "'validation'"),
        ("train.jsonl", "", "", {"subset": "en"}, NotFound, "only 'default'"),
        ("train.jsonl", "", "train.jsonl", {}, DataError, "Name the folder"),
        ("train.jsonl", "", "*", {}, NotFound, "Name the folder"),
        ("a.jsonl", "configs: [config_name: {", "", {}, DataError, "cannot be understood"),
        ("a.jsonl", "configs: [{config_name: a, data_files: ../*}]", "", {}, DataError, "outside"),
        (
            "a.jsonl",
            "configs: [{config_name: a, data_files: [a.jsonl, b.jsonl]}]",
            "",
            {},
            NotFound,
            "b.jsonl",
        ),
        ("a.jsonl b.jsonl", SIZED, "", {}, DataError, "has 3 rows.*missing_shards"),
        ("data/train-00000-of-00002.parquet", "", "", {}, DataError, "missing_shards"),
        ("train/a.jsonl train/b.zip", "", "", {}, DataError, "b.zip.*skipped_files"),
        ("Train/a.jsonl Test/a.jsonl", "", "", {}, DataError, "several_splits"),
    ],
)
def test_what_cannot_be_picked_rightly_is_refused(
    server, tmp_path, names, card, source, options, error, words
):
    data = Dataset(f"{repository(tmp_path, names, card)}/{source}", **options or {"split_name": "train"})
    with pytest.raises(error, match=words):
        numbers_in(data, server)


@pytest.mark.parametrize(
    ("settings", "text"),
    [
        ("sep: '|'", b"a,b|c\n1,2|3\n"),
        ('sep: "\\t", skiprows: 1', b"title\na\tb\n1\t2\n"),
        ("encoding: latin-1, quotechar: '\"'", b"a,b\ncaf\xe9,2\n"),
        ("features: [{name: a, dtype: string}, {name: b, dtype: float64}]", b"a,b\n1,2\n"),
    ],
)
def test_a_cards_csv_settings_are_honoured(server, tmp_path, load, settings, text):
    folder = repository(
        tmp_path / "d", "a.csv", f"configs: [{{config_name: a, data_files: a.csv, {settings}}}]"
    )
    (folder / "a.csv").write_bytes(text)
    (tmp_path / "manifest.json").write_bytes(manifest_of(folder, subset="a"))
    for data in Dataset(folder, subset="a"), tmp_path / "manifest.json":
        assert repr(read_table(data, server=server)) == repr(load(folder)["train"].to_list())


@pytest.mark.parametrize(
    ("name", "settings", "picked"),
    [
        ("a.csv:table", "sep: ';'", False),
        ("a.csv:table", "sep: '\\s+'", True),
        ("a.csv:table", "nrows: 1", True),
        ("a.csv:table", "<<: {quoting: 3}", True),
        ("a.jsonl", "field: data", True),
        ("a.jsonl", "features: [{name: x, dtype: string}]", True),
        ("a.parquet", "filters: [[x, '>', 1]]", True),
    ],
)
def test_other_settings_are_refused(server, tmp_path, name, settings, picked):
    folder = repository(tmp_path, name, f"configs: [{{config_name: a, {settings}}}]")
    subset, key = "a" if picked else None, re.search(r"\w+", settings)[0].replace("features", "'x'")
    with pytest.raises(DataError, match=f"{key}.*card_settings"):
        numbers_in(Dataset(folder, subset=subset), server)
    assert numbers_in(Dataset(folder, subset=subset, accept=["card_settings"]), server) == [0]


def test_classes_that_only_the_card_numbers_are_not_served_as_text(server, tmp_path):
    card = "dataset_info: {features: [{name: y, dtype: {class_label: {names: {'0': b, '1': a}}}}]}"
    pq.write_table(pa.table({"x": [1], "y": ["a"]}), repository(tmp_path, "a.parquet", card) / "a.parquet")
    with pytest.raises(DataError, match=r"ops\.Lookup"):
        numbers_in(Dataset(tmp_path, split_name="train"), server)
    assert numbers_in(Dataset(tmp_path, split_name="train", columns=["x"]), server) == [1]


@pytest.mark.slow
def test_the_config_file_and_the_commands_take_them(serve, tmp_path):
    folder = repository(tmp_path / "d", LAYOUTS["classes"])
    (tmp_path / "c.toml").write_text(
        '[datasets.all]\nsource = "d"\n[datasets.test]\nsource = "d"\nsplit_name = "test"\n'
    )
    server = serve("--config", tmp_path / "c.toml").address
    (tmp_path / "manifest.json").write_bytes(manifest_of(folder, split_name="test"))
    for data in "test", Dataset("all", split_name="test"), tmp_path / "manifest.json":
        assert numbered(read_table(data, server=server)) == [
            {"label": 0, "picture": 4},
            {"label": 2, "picture": 3},
        ]
    with pytest.raises(ValueError, match="set by the server"):
        read_table(Dataset("test", split_name="train"), server=server)
    with pytest.raises(Denied):
        read_table(Dataset("test", subset="other"), server=server)
    assert json_of("inspect", folder, "--subset", "default", "--split-name", "train")["rows"] == 3


@pytest.mark.parametrize("name", ["metadata.csv", "metadata.jsonl", "metadata.parquet"])
def test_metadata_is_joined_as_in_datasets(server, tmp_path, bucket, load, name):
    import pandas as pd

    folder = fill(tmp_path / "d", "train/a/1.png train/b/_2.png train/b/3+%23#.png test/1.png")
    rows = {"train": ["b/3 %23#.png", "./a/1.png", "b\\_2.png", "a/1.png"], "test": ["1.png"]}
    for split, names in rows.items():
        table = pd.DataFrame({"file_name": names, "label": range(5, 5 + len(names)), "text": "a, b"})
        if name.endswith("jsonl"):
            table.to_json(folder / split / name, orient="records", lines=True)
        else:
            getattr(table, f"to_{name.rpartition('.')[2]}")(folder / split / name, index=False)
    expected = numbered(load(folder)["train"])
    for root in folder, bucket.put(folder):
        for data in Dataset(root, split_name="train"), f"{root}/train", [f"{root}/train", f"{root}/train/"]:
            assert numbered(read_table(data, server=server)) == expected


@pytest.mark.parametrize(
    ("names", "kept"),
    [("a.wav b.wav c.mp4", "a.wav b.wav"), ("a.mp4 b.mp4 a.jpg", "a.mp4 b.mp4"), ("a.mp4 a.jpg", "a.jpg")],
)
def test_a_split_with_two_kinds_of_media_is_refused(server, tmp_path, names, kept):
    def read(**options):
        rows = read_table(Dataset(tmp_path, split_name="train", **options), server=server)
        return " ".join(row["path"].rpartition("/")[2] for row in rows)

    fill(tmp_path / "train", names)
    with pytest.raises(DataError, match=r"two kinds of data.*skipped_files"):
        read()
    assert read(accept=["skipped_files"]) == kept
    if "jpg" not in names:
        (tmp_path / "train/metadata.csv").write_text("\n".join(["file_name", *names.split()]))
        assert read() == names
