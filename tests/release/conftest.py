"""A release beside the working tree, each with a server over the same files."""

import functools
from pathlib import Path

import pytest

import batchwire
from tests.release import actions
from tests.release.child import check_imports
from tests.release.files import write_files
from tests.release.programs import PYTHON
from tests.release.releases import RELEASES, Release, WorkingTree


@pytest.fixture(scope="session", params=RELEASES, ids=lambda commit: commit[:7])
def release(request, s3, tmp_path_factory):
    installed = Release(request.param, tmp_path_factory.mktemp("release"))
    yield installed
    installed.close()


@pytest.fixture(autouse=True)
def only_our_modules():
    """In a second checkout, a pickle that names a module since moved could find it in the first."""
    yield
    check_imports(Path(batchwire.__file__).parents[2])


@pytest.fixture(scope="session")
def ours():
    return WorkingTree()


@pytest.fixture(scope="session")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    write_files(folder)
    return folder


@pytest.fixture(scope="session")
def its_server(release, root):
    with release.serve("--config", root / "server.toml") as server:
        yield server.address


@pytest.fixture(scope="session")
def our_server(ours, root):
    with ours.serve("--config", root / "server.toml") as server:
        yield server.address


@pytest.fixture(scope="session")
def released(release, root, its_server):
    """`released(name)` is the length and the batches that a program has with the release alone."""
    return functools.cache(
        lambda name: release.call(actions.read, root, name, None if name in PYTHON else its_server)
    )
