"""The numbering of classes, from folders and from Hugging Face's ClassLabel columns."""

import json
import os
import random
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from batchwire import DataError, Dataset, Denied, Loader, Mix, Shuffle, StateMismatch, ops
from tests.support.internals import Rules
from tests.support.opening import manifest_of, opened, signed
from tests.support.reading import read_table, warnings_of

PETS = ["cat", "dog", "fox"]


def fill(root, names):
    """Each file holds its own top folder's name. A name that ends with a slash is an empty folder."""
    for name in names.split():
        (root / name if name.endswith("/") else (root / name).parent).mkdir(parents=True, exist_ok=True)
        if not name.endswith("/"):
            (root / name).write_text(name.partition("/")[0])
    return root


def numbering(data, server):
    """The loader's classes, once each row's label is seen to name its folder."""
    with Loader(data, 5, server=server) as loader:
        for batch in loader:
            assert [loader.classes[n].encode() for n in batch["label"]] == batch["data"].tolist()
        return loader.classes


def classes_of(data, server):
    with Loader(data, server=server) as loader:
        return loader.classes


@pytest.mark.parametrize("dog", ["dog/", "dog/notes.txt", "dog/.hidden", "dog/young/"])
def test_a_folder_with_no_rows_keeps_its_number(server, tmp_path, dog):
    root = fill(tmp_path / "d", f"Zebra/a.jpg cat/a.jpg {dog} fox/a.jpg .ipynb_checkpoints/ __MACOSX/ a.md")
    (tmp_path / "m.json").write_bytes(manifest_of(root))
    for source in root, tmp_path / "m.json", f"{root}/*/*.jpg", f"{root}/f*", [f"{root}/f*", f"{root}/c*"]:
        assert numbering(source, server) == ["Zebra", *PETS]
    for source in root, tmp_path / "m.json":
        assert numbering(Dataset(source, _rules=Rules.V1), server) == ["Zebra", "cat", "fox"]


@pytest.mark.parametrize("key", ["dog/", "dog_$folder$", "dog/notes.txt"])
def test_so_does_one_that_s3_shows(server, tmp_path, bucket, s3, key):
    uri = bucket.put(fill(tmp_path / "d", "cat/a.jpg fox/a.jpg"))
    s3.client.put_object(Bucket=s3.BUCKET, Key=f"{uri.split('/', 3)[3]}/{key}", Body=b"")
    assert numbering(uri, server) == numbering(f"{uri}/f*/*.jpg", server) == PETS


def test_classes_fix_the_numbers_that_filters_see(server, tmp_path):
    root = fill(tmp_path, "cat/a.jpg cat/b.jpg dog/a.jpg unused/")
    for classes in None, ["dog", "bee", "cat"], ["cat", "dog"], ["dog", "cat"]:
        names = classes or ["cat", "dog", "unused"]
        assert numbering(Dataset(root, classes=classes), server) == names
        rows = read_table(Dataset(root, classes=classes, filter=[("label", "==", 0)]), server=server)
        assert [row["data"].decode() for row in rows] == [n for n in ["cat", "cat", "dog"] if n == names[0]]
    assert numbering(Dataset([root / "dog", root / "cat"], classes=PETS), server) == PETS
    with pytest.raises(DataError, match=r"folder 'dog', which `classes` does not name"):
        numbering(Dataset(root, classes=["cat"]), server)


def test_folders_that_disagree_are_refused_in_a_list_and_in_a_mix(server, tmp_path):
    a, b = fill(tmp_path / "a", "cat/a.jpg dog/a.jpg"), fill(tmp_path / "b", "dog/a.jpg fox/a.jpg")
    c = fill(tmp_path / "c", "cat/ dog/ fox/a.jpg")

    def ways(*roots, **options):
        return Dataset(list(roots), **options), Mix([(Dataset(root, **options), 1) for root in roots])

    for data in ways(a, b):
        with pytest.raises(DataError, match=r"differently: 0 is 'cat'.*'dog'.*classes="):
            numbering(data, server)
    for data in *ways(a, b, classes=PETS), *ways(a, c), Dataset([a, b], _rules=Rules.V1):
        assert numbering(data, server) == PETS
    for data in *ways(a, b, columns=["data"]), ways(a, b, _rules=Rules.V1)[1]:
        assert classes_of(data, server) is None


def test_a_state_resumes_only_under_its_own_numbering(server, tmp_path):
    root = fill(tmp_path, "cat/a.jpg fox/a.jpg")
    plain = opened(root, _rules=Rules.V1).fingerprint
    with Loader(root, 1, server=server) as loader:
        state = loader.state_dict()

    def resume(**options):
        with Loader(Dataset(root, **options), 1, server=server) as loader:
            loader.load_state_dict(state)
            return len(list(loader))

    fill(root, "yak/")
    assert resume() == 2 and opened(root).fingerprint == plain
    fill(root, "dog/")
    assert resume(classes=["cat", "fox", "dog"]) == 2
    for options in {}, {"classes": ["fox", "cat"]}:
        with pytest.raises(StateMismatch):
            resume(**options)


def test_a_running_job_keeps_its_numbers_on_a_new_server_though_a_class_is_added(serve, tmp_path):
    root = fill(tmp_path / "d", " ".join(f"{name}/{n}.jpg" for name in ("cat", "fox") for n in range(9)))
    os.utime(fill(root, "dog/") / "dog", (2e9, 2e9))
    first = serve()
    with Loader(root, 2, server=first.address) as loader:
        assert loader.classes == PETS
        fill(root, "bee/a.jpg")
        for path in root / "bee/a.jpg", root / "bee":
            os.utime(path, (3e9, 3e9))
        first.kill()
        serve("--listen", first.address)
        assert [n for batch in loader for n in batch["label"]] == [0] * 9 + [2] * 9


@pytest.mark.parametrize(
    ("names", "words", "cures"),
    [
        ("train/ant/a.jpg train/bee/a.jpg meta/", "same `label`", [{"classes": ["train"]}]),
        ("audio/a.mp3 meta/esc50.csv", "esc50.csv.*ops.Read", [{"classes": ["audio"]}]),
        ("clips/a.mp3 validated.tsv", "validated.tsv.*ops.Read", [{"classes": ["clips"]}]),
        ("images/a.jpg notes/instances.json", "instances.json.*ops.Read", [{"classes": ["images"]}]),
        ("images/a.jpg labels/a.txt", "labels/a.txt.*ops.Read", [{"classes": ["images"]}]),
        ("cat/a.jpg cat/b.jpg dog/a.jpg a.png", "no class folder", [{"accept": "stray_shards"}]),
        ("images/a.jpg metadata.csv", "metadata.csv", [{"accept": "skipped_files"}]),
        ("cat/a.jpg dog/a.heic", "a.heic", [{"accept": "skipped_files"}]),
    ],
)
def test_a_folder_whose_meaning_is_unclear_is_refused(server, tmp_path, names, words, cures):
    with pytest.raises(DataError, match=words):
        classes_of(fill(tmp_path, names), server)
    for cure in cures + [{"columns": ["data"]}] * ("skipped_files" not in str(cures)):
        assert not warnings_of(Dataset(tmp_path, **cure), server=server)


@pytest.mark.parametrize(
    "names",
    ["cat/a.jpg dog/ fox/a.jpg a.csv", "cat/a.mp3 dog/a.csv fox/a.mp3", "cat/a.jpg cat/a.csv dog/ fox/"],
)
def test_class_folders_may_have_a_stray_table(server, tmp_path, names):
    assert numbering(Dataset(fill(tmp_path, names)), server) == PETS


def label(names):
    return {"names": names, "_type": "ClassLabel"}


def write(path, columns, features):
    table = pa.table(columns, metadata={"huggingface": json.dumps({"info": {"features": features}})})
    path.parent.mkdir(exist_ok=True)
    if path.suffix == ".parquet":
        pq.write_table(table, path, row_group_size=4)
    else:
        with pa.ipc.new_stream(path, table.schema) as writer:
            writer.write_table(table, 4)
    return path


def pets(path, names, each=4):
    numbers = [number for number in range(len(names)) for _ in range(each)]
    columns = {"data": [names[number].encode() for number in numbers], "label": numbers}
    return write(path, columns, {"data": {"dtype": "binary", "_type": "Value"}, "label": label(names)})


@pytest.fixture(params=["parquet", "arrow"])
def clashing(request, tmp_path):
    return [
        pets(tmp_path / "d" / f"{name}.{request.param}", n) for name, n in [("a", PETS[:2]), ("b", PETS[1:])]
    ]


def test_shards_that_disagree_need_classes(server, clashing, tmp_path):
    folder = clashing[0].parent
    assert numbering(clashing[1], server) == PETS[1:]
    earlier = json.loads(manifest_of(folder, classes=PETS))
    (tmp_path / "new.json").write_bytes(signed(earlier))
    for shard in earlier["groups"][0]["shards"]:
        del shard["header"]["classes"]
    (tmp_path / "earlier.json").write_bytes(signed(earlier))
    for source in folder, tmp_path / "new.json", tmp_path / "earlier.json":
        with pytest.raises(DataError, match=r"'label' differently.*classes="):
            numbering(source, server)
        assert numbering(Dataset(source, classes=PETS[::-1]), server) == PETS[::-1]
    with pytest.raises(DataError, match="classes="):
        numbering(Mix([(Dataset(path), 1) for path in clashing]), server)
    with pytest.raises(DataError, match="the class 'fox', which `classes` does not name"):
        numbering(Dataset(folder, classes=PETS[:2]), server)
    assert len(read_table(Dataset(folder, columns=["data"]), server=server)) == 16
    stored = read_table(Dataset(folder, _rules=Rules.V1), server=server)
    assert [row["label"] for row in stored] == ([0] * 4 + [1] * 4) * 2


def test_filters_splits_and_weights_see_the_new_numbers_whatever_is_cached(serve, clashing, tmp_path):
    address, folder = serve("--cache-dir", tmp_path / "cache").address, clashing[0].parent
    manifest = tmp_path / "m.json"
    manifest.write_bytes(manifest_of(folder, classes=PETS, filter=[("label", "==", 0)]))
    for classes in PETS, PETS[::-1], ["dog", "cat", "fox"]:
        for source in folder, manifest:
            parts = [Dataset(source, classes=classes, filter=[("label", "==", n)]) for n in range(3)]
            for name, part in zip(classes, parts, strict=True):
                found = [row["data"] for row in read_table(part, server=address)]
                assert found == [name.encode()] * (8 if name == "dog" else 4)
            assert numbering(Mix([(part, 1) for part in parts]), address) == classes
    data = Dataset(folder, classes=PETS)
    with Loader(data, 60, shuffle=Shuffle(weights="label"), server=address) as loader:
        assert {name for batch in loader for name in batch["data"]} == {b"dog", b"fox"}
    for seed in range(4):
        side = data.split([0.5, 0.5], by="label", seed=seed)[0]
        rows = read_table(Dataset(**vars(side) | {"accept": "empty"}), server=address)
        assert sum(row["data"] == b"dog" for row in rows) in (0, 8)


@pytest.mark.parametrize("suffix", ["parquet", "arrow"])
def test_labels_in_lists_and_structs_are_renumbered_by_name(server, tmp_path, suffix):
    rng, classes = random.Random(0), [*"abcdef"]

    def spelt(value, names):
        if isinstance(value, dict):
            return {key: item if key == "area" else spelt(item, names) for key, item in value.items()}
        if isinstance(value, list):
            return [spelt(item, names) for item in value]
        return names[value] if value is not None and value >= 0 else value

    def some(make):
        return rng.choice([None, [make() for _ in range(rng.randrange(4))], [make()]])

    def one():
        return rng.choice([None, -1, 0, 1, 2, 3])

    expected = []
    for shard in range(3):
        names = rng.sample(classes, 4)
        columns = {
            "label": pa.array([one() for _ in range(30)], pa.int8()),
            "tags": pa.array(
                [some(lambda: some(one)) for _ in range(30)], pa.large_list(pa.list_(pa.int32()))
            ),
            "pair": pa.array([[rng.randrange(4), -100] for _ in range(30)], pa.list_(pa.int64(), 2)),
            "objects": [some(lambda: {"kind": one(), "area": 1}) for _ in range(30)],
            "columnar": [rng.choice([None, {"kind": some(one), "area": [2]}]) for _ in range(30)],
        }
        fields = {"kind": label(names), "area": {"dtype": "int64", "_type": "Value"}}
        features = {
            "label": label(names),
            "tags": {"feature": [label(names)], "_type": "LargeList"},
            "pair": {"feature": label(names), "length": 2, "_type": "List"},
            "objects": [fields],
            "columnar": {"feature": fields, "_type": "Sequence"},
            "dropped": label(["gone"]),
        }
        write(tmp_path / f"{shard}.{suffix}", columns, features)
        expected += spelt(pa.table(columns).to_pylist(), names)
    with Loader(Dataset(tmp_path, classes=classes), 7, output="arrow", server=server) as loader:
        assert spelt([row for batch in loader for row in batch.to_pylist()], classes) == expected


def test_several_label_columns_open_and_classes_finds_its_own(server, tmp_path):
    features = {"coarse": label(["fox", "cat"]), "fine": label(PETS)}
    path = write(tmp_path / "a.parquet", {"coarse": [0, 1], "fine": [2, 0]}, features)
    assert classes_of(path, server) is None
    assert classes_of(Dataset(path, columns=["fine"]), server) == PETS
    data = Dataset(path, classes=["dog", "fox", "cat"])
    assert read_table(data, server=server) == [{"coarse": 0, "fine": 1}, {"coarse": 1, "fine": 2}]
    assert classes_of(data, server) == ["dog", "fox", "cat"]
    assert opened(path, classes=[*PETS]).fingerprint == opened(path).fingerprint != opened(data).fingerprint


def test_what_cannot_be_renumbered_is_refused(server, tmp_path):
    pq.write_table(pa.table({"data": [b"cat"], "label": [0]}), bare := tmp_path / "bare.parquet")
    for source, words in [
        (bare, "has neither"),
        ([pets(tmp_path / "a.parquet", PETS[1:]), bare], "does not name its classes"),
        (pets(tmp_path / "twice.parquet", ["dog", "dog"]), "one name"),
        (
            write(tmp_path / "over.parquet", {"label": [5]}, {"label": label(["dog"])}),
            "none of its 1 classes",
        ),
    ]:
        with pytest.raises(DataError, match=words):
            read_table(Dataset(source, classes=PETS), server=server)


def test_a_mix_compares_columns_under_their_last_names(server, tmp_path):
    other = write(tmp_path / "b.parquet", {"data": [b"fox"], "kind": [0]}, {"kind": label(["fox"])})

    def mix(*more, **options):
        renamed = Dataset(other, ops=[ops.Rename("kind", "label"), *more], **options)
        return Mix(
            [(Dataset(fill(tmp_path / "d", "cat/a.jpg dog/a.jpg"), columns=["label"]), 1), (renamed, 1)]
        )

    with pytest.raises(DataError, match="classes="):
        classes_of(mix(columns=["kind"]), server)
    assert classes_of(mix(columns=["kind"], classes=PETS), server) == PETS
    assert classes_of(mix(ops.Lookup("label", [7, 8, 0]), columns=["kind"]), server) == PETS[:2]


def without_label(row, rng):
    return {"data": row["data"]}


def test_a_named_dataset_shows_its_classes_unless_its_operator_hides_them(serve, tmp_path):
    pets(tmp_path / "a.parquet", PETS)
    tables = {
        "plain": "",
        "fixed": 'classes = ["fox", "dog", "cat"]',
        "cats": 'filter = [["label", "==", 0]]',
        "narrow": 'columns = ["data"]\nclasses = ["fox", "dog", "cat"]',
        "hashed": 'ops = [{op = "Hash", column = "label", buckets = 2}]',
        "mapped": 'ops = [{op = "Map", f = "hide"}]',
    }
    text = "".join(f'[datasets.{name}]\nsource = "a.parquet"\n{keys}\n' for name, keys in tables.items())
    (tmp_path / "c.toml").write_text(f'{text}[maps.hide]\nfunction = "{__name__}:without_label"\nworkers = 1')
    path = os.pathsep.join([os.getcwd(), os.environ.get("PYTHONPATH", "")])
    address = serve("--config", tmp_path / "c.toml", env={"PYTHONPATH": path}).address
    assert numbering("plain", address) == numbering("cats", address) == PETS
    assert (
        numbering("fixed", address) == numbering(Dataset("plain", classes=PETS[::-1]), address) == PETS[::-1]
    )
    assert [classes_of(name, address) for name in ("narrow", "hashed", "mapped")] == [None] * 3
    for name in "cats", "hashed", "mapped":
        with pytest.raises(Denied, match="Leave `classes` out"):
            classes_of(Dataset(name, classes=PETS[::-1]), address)


def test_inspect_lists_them(shared_server, tmp_path):
    root = fill(tmp_path, "cat/a.jpg dog/ fox/a.jpg")

    def inspect(*flags):
        command = [sys.executable, "-m", "batchwire_server.cli", "inspect", root, *flags]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    assert "Classes\n  0  cat\n  1  dog\n  2  fox\n" in inspect()
    flags = "--json", "--classes", "fox,cat", "--server", shared_server.address
    assert json.loads(inspect(*flags))["classes"] == ["fox", "cat"]
