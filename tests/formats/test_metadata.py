"""A folder of files is joined to its metadata. `test_hub.py` compares the join with that of `datasets`."""

import json
import os

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from batchwire import DataError, Dataset, Loader, StateMismatch
from tests.support.folders import fill, numbers_in
from tests.support.internals import REFUSALS, Rules
from tests.support.opening import manifest_of
from tests.support.reading import read_all, read_table
from tests.support.writers import write_jsonl


def described(folder, names, **columns):
    pq.write_table(pa.table({"file_name": names, **columns}), folder / "metadata.parquet", row_group_size=2)
    return folder


def test_its_columns_are_filtered_and_split_by(server, tmp_path):
    names = [f"{n % 2}/{n}.png" for n in range(24)]
    fill(tmp_path, " ".join(names))
    rows = [{"file_name": f"{n}.png", "n": n, "about": {"who": n // 4}, "path": "theirs"} for n in range(24)]
    for half in range(2):
        write_jsonl(tmp_path / f"{half}/metadata.jsonl", rows[half::2])
    assert numbers_in(Dataset(tmp_path, filter=[("about.who", "==", 1)], columns=["data"]), server) == [
        4,
        6,
        5,
        7,
    ]
    sides = [read_table(side, server=server) for side in Dataset(tmp_path).split([1, 1], by="about.who")]
    assert sorted(row["n"] for side in sides for row in side) == list(range(24))
    assert all(sides) and not set.intersection(*({row["about"]["who"] for row in side} for side in sides))
    assert set(read_all(Dataset(tmp_path, columns=["path"]), server=server)["path"]) == {"theirs"}


@pytest.mark.parametrize(
    ("names", "refusal", "words", "read"),
    [
        (["b.png"], "skipped_files", "a.png' has no row", [1]),
        (["b.png", "c.png", "a.png"], "missing_shards", "1 of the 3 rows, first that of row 1", [1, 0]),
        (["b.png", "a.png", None, ""], "missing_shards", "2 of the 4", [1, 0]),
        (["b.png", "a.png", "../_c.png", "/_c.png"], "missing_shards", "inside it", [1, 0]),
        ([1, 0], "skipped_files", "no column `file_name` of text", [0, 1]),
    ],
)
def test_a_file_or_a_row_with_no_partner_is_refused(server, tmp_path, bucket, names, refusal, words, read):
    folder = described(fill(tmp_path, "d/a.png d/b.png _c.png") / "d", names)
    for source in folder, bucket.put(folder):
        with pytest.raises(DataError, match=f"{words}.*{refusal}"):
            numbers_in(source, server)
        assert numbers_in(Dataset(source, accept=[refusal]), server) == read


def test_folders_that_are_not_all_joined_alike_are_refused(server, tmp_path):
    fill(tmp_path, "a/1.png b/1.png")
    described(tmp_path / "a", ["1.png"])
    with pytest.raises(DataError, match=r"b/1\.png' is not"):
        numbers_in([tmp_path / "a", tmp_path / "b"], server)
    write_jsonl(tmp_path / "a/metadata.jsonl", [{"file_name": "1.png"}])
    with pytest.raises(DataError, match="several metadata files"):
        numbers_in(tmp_path / "a", server)


def test_any_kind_of_file_is_joined_and_a_glob_is_not(server, tmp_path):
    described(fill(tmp_path, "a.wav b.wav m.wav README.md"), ["b.wav", "a.wav"], mask_file_name=["m.wav"] * 2)
    rows = read_table(Dataset(tmp_path, format="files"), server=server)
    assert [(row["path"], row["data"]) for row in rows] == [(f"{tmp_path}/{n}.wav", b"unread") for n in "ba"]
    assert list(read_all(Dataset(tmp_path / "*.wav", format="files"), server=server)) == ["data", "path"]


def test_states_and_manifests_notice_a_change_to_the_metadata(server, tmp_path):
    folder = described(fill(tmp_path / "d", "a.png b.png"), ["b.png", "a.png", "b.png"], y=[1, 2, 3])
    (manifest := tmp_path / "manifest.json").write_bytes(manifest_of(folder))
    for path in folder.iterdir():
        os.chmod(path, 0o600)
    assert read_table(manifest, server=server) == read_table(folder, server=server)
    with Loader(folder, server=server) as loader:
        state = loader.state_dict()
    described(folder, ["b.png", "a.png", "b.png"], y=[1, 3, 2])
    with pytest.raises(DataError, match=r"metadata\.parquet' has changed"):
        read_table(manifest, server=server)
    with Loader(folder, server=server) as loader, pytest.raises(StateMismatch):
        loader.load_state_dict(state)
        next(iter(loader))


@pytest.mark.slow
def test_a_job_finds_its_rows_again_after_a_file_is_added(serve, tmp_path):
    names = [f"{n}.png" for n in range(9)]
    described(fill(tmp_path, " ".join(names)), names[::-1], y=range(9))
    first = serve()
    with Loader(tmp_path, 1, prefetch=1, server=first.address) as loader:
        batches = iter(loader)
        rows = [next(batches)["y"][0]]
        fill(tmp_path, "new.png")
        first.kill()
        serve("--listen", first.address)
        assert rows + [batch["y"][0] for batch in batches] == list(range(9))


def test_the_first_rules_join_nothing(server, tmp_path):
    (fill(tmp_path, "a/1.png b/1.png") / "metadata.jsonl").write_text(json.dumps({"file_name": "b/1.png"}))
    rows = read_all(Dataset(tmp_path, accept=REFUSALS, _rules=Rules.V1), server=server)
    assert list(rows) == ["data", "path", "label"] and rows["label"].tolist() == [0, 1]
