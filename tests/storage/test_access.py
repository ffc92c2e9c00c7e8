"""A shared server reads what --allow names, and tells nothing of the rest."""

import numpy as np
import pytest

from batchwire import Denied, NotFound, Server
from tests.support.internals import Access, Progress, Storage
from tests.support.reading import read_all
from tests.support.recordio import pack, write_records
from tests.support.servers import ServerProcess


@pytest.fixture(scope="module")
def fenced(tmp_path_factory, s3):
    """A server that may read `data`, on disk and on S3. The folders beside it are not allowed."""
    root = tmp_path_factory.mktemp("access")
    for name in "data/good", "data/file", "data/folder", "data2", "private":
        (root / name).mkdir(parents=True)
        np.save(root / name / "1.npy", [1])
    prefix = s3.prefix(root.name)
    for name in "data", "data2", "private":
        prefix.put(root / name)
    write_records(root / "private/a.rec", [pack(0, 0, b"")])
    write_records(root / "data/records/a.rec", [pack(0, 0, b"")], index=False)
    links = {
        "alias": "data",
        "data/file/2.npy": "../../private/1.npy",
        "data/folder/out": "../../private",
        "data/nowhere": "../private/missing",
        "data/loop": "loop",
        "data/records/a.idx": "../../private/a.idx",
    }
    for link, target in links.items():
        (root / link).symlink_to(target)
    with ServerProcess("--allow", root / "alias", "--allow", f"{prefix.uri}/data") as process:
        yield {"disk": str(root), "s3": prefix.uri}, Server(process.address, timeout_s=30)


def read(fenced, source):
    roots, server = fenced
    return read_all(source.format(**roots), server=server)["data"].tolist()


@pytest.mark.parametrize(
    "source",
    [
        "{disk}/data/good",
        "{disk}/alias/good/*.npy",
        "{disk}/data/file/1.npy",
        "{disk}/private/../data/good",
        "{disk}/missing/../data/good",
        "file://{disk}/data/good",
        "{s3}/data/good",
        "{s3}/data/g*/*.npy",
    ],
)
def test_paths_under_a_prefix_are_read(fenced, source):
    assert read(fenced, source) == [1]


@pytest.mark.parametrize(
    "source",
    [
        "{disk}",
        "{disk}/private/1.npy",
        "{disk}/private/missing.npy",
        "{disk}/data2",
        "{disk}/data*",
        "{disk}/*/good/1.npy",
        "{disk}/data/../private/1.npy",
        "{disk}/data/file",
        "{disk}/data/file/2.npy",
        "{disk}/data/folder",
        "{disk}/data/folder/*/1.npy",
        "{disk}/data/folder/out/../data2",
        "{disk}/data/nowhere",
        "{disk}/data/loop/../folder/out/1.npy",
        "{disk}/data/records/a.rec",
        "file://{disk}/data/%2E%2E/private",
        "{s3}",
        "{s3}/data2",
        "{s3}/data*",
        "{s3}/private/missing.npy",
        "{s3}/data/../private/1.npy",
        "{s3}/data/./good/1.npy",
        "{s3}/data/..",
        "s3://data-other/1.npy",
    ],
)
def test_any_other_path_is_denied_whether_or_not_it_exists(fenced, source):
    with pytest.raises(Denied, match="--allow") as refusal:
        read(fenced, source)
    assert "private" in source or "private" not in str(refusal.value), "it must not say where a link leads"


@pytest.mark.parametrize("source", ["{disk}/data/missing", "{s3}/data/missing"])
def test_a_missing_path_under_a_prefix_is_not_found(fenced, source):
    with pytest.raises(NotFound):
        read(fenced, source)


@pytest.mark.parametrize("source", ["~", "~/1.npy", "1.npy", "./1.npy"])
def test_a_shared_server_has_no_home_or_working_folder(tmp_path, monkeypatch, source):
    np.save(tmp_path / "1.npy", [1])
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    with pytest.raises(Denied, match="absolute"):
        Storage().find(source, Access((str(tmp_path),)), Progress())


def test_no_prefix_allows_nothing_and_the_root_allows_every_path():
    assert not Access(()).allows("/data")
    assert Access(("/",)).allows("/data")
    assert not Access(("/",)).allows("s3://bucket/key")
    assert Access(("s3://bucket/",)).allows("s3://bucket")
    assert len({Access(("/data",)), Access(("/data",)), Access()}) == 2
