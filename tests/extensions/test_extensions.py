"""Each seam takes an extension in one file. tests/loader/test_promises.py checks the promises on them too."""

import itertools
import os
from pathlib import Path

import numpy as np
import pytest

from batchwire import DataError, Dataset, Denied, Error, Loader, Mix, StateMismatch
from tests.extensions import EXTENDED, serving_with
from tests.support.numbered import checked, flat, global_batches, numbered, ranks
from tests.support.operating import next_address, samples, scrape
from tests.support.reading import read_all
from tests.support.servers import ServerProcess

HERE = Path(__file__).parent
PATH = os.pathsep.join([str(HERE.parents[1]), os.environ.get("PYTHONPATH", "")])
LINES = [f"line {number} {'x' * (number % 7)}".encode() for number in range(90)]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("extensions")
    (root / "text/deep").mkdir(parents=True)
    (root / "text/0.lines").write_bytes(b"\n".join(LINES[:50]) + b"\n")
    (root / "text/deep/1.lines").write_bytes(b"\n".join(LINES[50:]))
    numbered(root / "backwards", [13, 11])
    return root


@pytest.fixture(scope="module")
def extended(root):
    allowed = "--allow", root, "--allow", "box://text", "--allow", "box://changing"
    with ServerProcess(*allowed, command=EXTENDED, env={"PYTHONPATH": PATH, "BOX_ROOT": str(root)}) as server:
        yield server.address


@pytest.fixture(scope="module")
def backwards(root):
    command = serving_with("tests.extensions.backwards")
    with ServerProcess("--allow", root, command=command, env={"PYTHONPATH": PATH}) as server:
        yield server.address


def test_a_new_format_is_detected_filtered_and_read_from_any_store(root, extended):
    for source in root / "text", "box://text", "box://text/**/*.lines":
        assert read_all(source, server=extended)["line"].tolist() == LINES
    chosen = Dataset(root / "text", filter=[("line", "in", LINES[::9])])
    assert read_all(chosen, server=extended)["line"].tolist() == LINES[::9]


def test_a_new_store_gets_globs_grants_and_pinned_versions(root, extended):
    assert read_all("box://text/*.lines", server=extended)["line"].tolist() == LINES[:50]
    with pytest.raises(Denied):
        read_all("box://backwards", server=extended)
    numbered(root / "changing", [8])
    with Loader("box://changing", 4, server=extended) as loader:
        assert len(loader) == 2
        np.save(root / "changing/0.npy", np.zeros((8, 2), np.int64))
        with pytest.raises(DataError, match="has changed"):
            list(loader)


def test_a_new_wrapper_sees_every_row(root, tmp_path):
    env = {"PYTHONPATH": PATH, "ROW_LOG": str(log := tmp_path / "rows")}
    with (
        ServerProcess("--allow", root, command=serving_with("tests.extensions.logged"), env=env) as server,
        Loader(root / "backwards", 24, server=server.address) as loader,
    ):
        assert loader.take([5, 3, 20]).index.tolist() == [5, 3, 20]
    assert log.read_text().split() == ["5", "3", "20"]


def test_a_state_carries_its_order_to_any_world_size(root, backwards):
    with Loader(root / "backwards", 6, server=backwards) as loader:
        assert flat(checked(itertools.islice(loader, 1))) == list(range(23, 17, -1))
        state = loader.state_dict()
    assert state["order_version"] == 99
    with ranks(root / "backwards", 2, 3, server=backwards) as loaders:
        for loader in loaders:
            loader.load_state_dict(state)
        assert flat(global_batches([checked(loader) for loader in loaders])) == list(range(17, -1, -1))
    with Loader(root / "backwards", 6) as unextended, pytest.raises(StateMismatch, match="order_version 99"):
        unextended.load_state_dict(state)
        next(iter(unextended))


def test_a_state_of_version_1_keeps_its_order_beside_another(root, backwards):
    with Loader(root / "backwards", 6) as unextended:
        next(iter(unextended))
        state = unextended.state_dict()
    with Loader(Mix([(root / "backwards", 1)]), 6, server=backwards) as mix:
        assert mix.state_dict()["order_version"] == 1
    with Loader(root / "backwards", 6, server=backwards) as loader:
        loader.load_state_dict(state)
        assert flat(checked(loader)) == list(range(6, 24))


def test_a_bug_that_raises_value_error_is_logged_and_not_blamed_on_the_caller(root, tmp_path):
    bug = "from tests.extensions.lines import LinesReader\nLinesReader.take = lambda *_: int('a bug')\n"
    (tmp_path / "buggy.py").write_text(bug)
    env = {"PYTHONPATH": os.pathsep.join([PATH, str(tmp_path)])}
    arguments = "--allow", root, "--metrics-listen", "127.0.0.1:0"
    with ServerProcess(*arguments, command=serving_with("buggy"), env=env) as server:
        metrics = next_address(server, "metrics")
        with pytest.raises(Error, match="failed unexpectedly") as caught:
            read_all(root / "text", server=server.address)
        assert not isinstance(caught.value, ValueError)
        with pytest.raises(ValueError, match="line") as caught:
            read_all(Dataset(root / "text", filter=[("line", "<", 1.5)]), server=server.address)
        assert type(caught.value) is ValueError
        assert server.log().count("A call failed unexpectedly") == 1
        assert "buggy.py" in server.log()
        failures = {
            name: count for name, count in samples(scrape(metrics)).items() if "reason=" in name and count
        }
        assert sorted(name.split('"')[1] for name in failures) == ["internal", "invalid"]


def test_the_manual_shows_the_format_and_links_to_the_other_toys():
    page = (HERE.parents[1] / "docs/extending.md").read_text()
    assert (HERE / "lines.py").read_text() in page
    for name in "logged", "box", "backwards":
        assert f"(../tests/extensions/{name}.py)" in page
