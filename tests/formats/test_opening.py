"""Which files make a dataset, and what identifies it."""

import os
import shutil
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from batchwire import DataError, Dataset, NotFound, Pack
from tests.support.internals import LRU, counters
from tests.support.opening import manifest_of, opened, problems_of
from tests.support.reading import read_all


def save(path, *values):
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "wb") as file:
        np.save(file, np.array(values, "<i4"))
    return path


def save_parquet(path, *values):
    pq.write_table(pa.table({"data": values}), path)
    return path


def values(source, server, **options):
    return read_all(Dataset(source, **options), server=server)["data"].tolist()


@pytest.mark.parametrize("where", ["disk", "s3"])
def test_a_folder_gives_its_shards_in_natural_order_and_skips_strays(tmp_path, request, server, where):
    for number, name in enumerate(["a é/2.npy", "a é/10.NPY", "b[1].npy"]):
        save(tmp_path / name, number)
    for name in (
        "README",
        "README.md",
        "property",
        "a é/2.idx",
        "stats.json",
        "LICENSE.x",
        "_SUCCESS",
        ".a.npy",
    ):
        (tmp_path / name).write_text("not a shard")
    (tmp_path / "empty").touch()
    (tmp_path / "snapshot").write_bytes(manifest_of(tmp_path))
    source = request.getfixturevalue("bucket").put(tmp_path) if where == "s3" else tmp_path
    assert values(source, server) == values(f"{source}/*", server) == [0, 1, 2]


def test_parts_with_no_extension_go_by_magic_and_a_damaged_one_is_an_error(tmp_path, server):
    save_parquet(tmp_path / "000000_0", 1)
    save_parquet(tmp_path / "000001_0", 2)
    (tmp_path / "README").write_text("text")
    assert values(tmp_path, server) == [1, 2]
    (tmp_path / "000002_0").write_bytes(bytes(100))
    with pytest.raises(DataError, match="000002_0"):
        values(tmp_path, server)


@pytest.mark.parametrize("ending", [".bak", "~", ".TMP", "._COPYING_"])
def test_a_backup_or_unfinished_copy_is_skipped_beside_shards_and_read_alone(tmp_path, server, ending):
    save_parquet(tmp_path / f"a.parquet{ending}", 1)
    assert values(tmp_path, server) == [1]
    save_parquet(tmp_path / "a.parquet", 2)
    assert values(tmp_path, server) == [2]


def test_two_formats_in_a_folder_are_an_error_until_one_is_chosen(tmp_path, server):
    save(tmp_path / "a.npy", 1)
    save_parquet(tmp_path / "b.parquet", 2)
    with pytest.raises(DataError, match=r"a\.npy.*b\.parquet.*format="):
        values(tmp_path, server)
    assert values(tmp_path, server, format="parquet") == [2]


def test_a_file_that_is_named_is_never_skipped(tmp_path, server):
    good, odd = save(tmp_path / "a.npy", 1), save(tmp_path / "b.txt", 2)
    assert values([good, odd, good], server) == [1, 2, 1]
    odd.write_text("text")
    for format in None, "npy":
        with pytest.raises(DataError, match=r"b\.txt"):
            values([good, odd], server, format=format)


def test_a_given_format_overrides_the_extension(tmp_path, server):
    save(tmp_path / "a.parquet", 1)
    assert values(tmp_path, server, format="npy") == [1]
    with pytest.raises(DataError, match=r"a\.parquet"):
        values(tmp_path, server)


@pytest.mark.parametrize("name", ["missing.npy", "*.npy", "."])
def test_a_source_with_no_shards_is_not_found(tmp_path, server, name):
    (tmp_path / "README.md").write_text("text")
    with pytest.raises(NotFound, match=tmp_path.name):
        values(tmp_path / name, server)


def test_problems_lists_every_bad_shard(tmp_path):
    for name in "0", "1", "2", "3", "4":
        save(tmp_path / f"{name}.npy", 1)
    assert problems_of(tmp_path) == []
    (tmp_path / "0.npy").write_bytes(b"")
    np.save(tmp_path / "2.npy", np.zeros(3))
    np.save(tmp_path / "4.npy", np.zeros((3, 2), "i4"))
    save_parquet(tmp_path / "5.parquet", 1)
    found = [str(problem) for problem in problems_of([tmp_path, tmp_path / "6.npy"])]
    assert len(found) == 5
    assert all(
        any(name in text for text in found) for name in ["0.npy", "2.npy", "4.npy", "5.parquet", "6.npy"]
    )


def test_problems_lists_every_unpaired_or_unequal_file(tmp_path):
    for name, rows in {"x1": 1, "y1": 1, "x2": 1, "y3": 1, "x4": 1, "y4": 2, "x5": 1, "y5": 1}.items():
        save(tmp_path / f"{name}.npy", *range(rows))
    (tmp_path / "y5.npy").write_bytes(b"")
    found = [str(problem) for problem in problems_of({"x": tmp_path / "x*", "y": tmp_path / "y*"})]
    assert len(found) == 4
    assert all(any(name in text for text in found) for name in ["x2.npy", "y3.npy", "y4.npy", "y5.npy"])


def test_opening_again_sees_new_files_but_rereads_no_header(tmp_path):
    memos = LRU(1 << 20)
    save(tmp_path / "0.npy", 1)
    assert opened(tmp_path, memos=memos).reader.layout.rows == 1
    added, before = save(tmp_path / "1.npy", 2, 3), counters.totals()["local_bytes"]
    assert opened(tmp_path, memos=memos).reader.layout.rows == 3
    assert counters.totals()["local_bytes"] - before == added.stat().st_size


def test_parsed_footers_do_not_crowd_out_the_headers_that_a_second_opening_needs(tmp_path):
    memos = LRU(1 << 20)
    for number in range(200):
        pq.write_table(pa.table({"x": [number]}), tmp_path / f"{number}.parquet")
    opened(tmp_path, memos=memos)
    before = counters.totals()["local_bytes"]
    assert opened(tmp_path, memos=memos).reader.layout.rows == 200
    assert counters.totals()["local_bytes"] == before


def test_the_fingerprint_follows_the_data_and_the_digest_its_versions(tmp_path, bucket):
    folder = save(tmp_path / "data/0.npy", 1, 2, 3, 4).parent
    save(folder / "sub/1.npy", 5, 6)
    (tmp_path / "manifest").write_bytes(manifest_of(folder))
    copy, original = shutil.copytree(folder, tmp_path / "copy"), opened(folder)
    alike = [opened(source) for source in (copy, tmp_path / "manifest", folder / "**/*.npy")]
    alike += [opened(folder, filter=[("data", ">", 2)]), opened(folder, pack=Pack("data", 2))]
    assert {(one.fingerprint, one.digest) for one in alike} == {(original.fingerprint, original.digest)}
    assert opened(bucket.put(folder)).fingerprint == original.fingerprint

    os.utime(copy / "0.npy", ns=(1, 1))
    assert opened(copy).fingerprint == original.fingerprint and opened(copy).digest != original.digest
    save(copy / "0.npy", 1, 2, 3, 9)
    (folder / "0.npy").rename(folder / "1.npy")
    assert len({original.fingerprint, opened(copy).fingerprint, opened(folder).fingerprint}) == 3


def test_fingerprints_never_change(tmp_path):
    """Saved states hold them. The files are spelled out, since numpy may change its padding."""
    text = b"{'descr': '|u1', 'fortran_order': False, 'shape': (2, 3000), }\n"
    for name in "x_1.npy", "x_2.npy", "y_1.npy", "y_2.npy":
        (tmp_path / name).write_bytes(
            b"\x93NUMPY\1\0" + bytes([len(text), 0]) + text + name[:3].encode() * 2000
        )
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive:
        archive.writestr(zipfile.ZipInfo("x.npy"), (tmp_path / "x_1.npy").read_bytes())
    x, y = tmp_path / "x_*.npy", tmp_path / "y_*.npy"
    assert opened(x).fingerprint == "c8de2722b0732f63"
    assert opened(x, format="npy-files").fingerprint == "4daa342dd4d09437"
    assert opened({"x": x, "y": y}).fingerprint == opened({"y": y, "x": x}).fingerprint == "45d0da498b758095"
    assert opened(tmp_path / "a.npz").fingerprint == "0b6fd581bbb67be9"
