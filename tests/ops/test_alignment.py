"""Columns that different ops would crop or flip apart are refused."""

import numpy as np
import pytest

from batchwire import DataError, Dataset, Loader, Mix
from batchwire.ops import Crop, Image, Map, Rename, Stack
from tests.ops.data import encode, parquet, photo, run
from tests.support.operating import batchwire

RANDOM = {"size": 8, "crop": "random"}
REFUSAL = r'masks=.*one Crop.*accept=\["independent_crops"\]'
UNCHANGED = Map(lambda row, rng: row, workers=1)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    image, array = encode(photo(12, 12)[..., 0], "PNG"), np.eye(12).tolist()
    columns = {"x": [image], "y": [image], "a": [array], "b": [array], "boxes": [[[2, 2, 5, 5]]]}
    return parquet(tmp_path_factory.mktemp("alignment"), **columns)


@pytest.mark.parametrize(
    "listed",
    [
        [Image("x", **RANDOM), Image("y", **RANDOM)],
        [Image("x", flip=True), Image("y", size=8)],
        [Image("x", size=8), Image("y", size=8, crop="random_resized")],
        [Crop("a", (4, 4)), Crop("b", (4, 4))],
        [Image("x", **RANDOM), Crop("a", (8, 8))],
        [Image("x"), Image("y"), Crop("x", (4, 4)), Crop("y", (4, 4))],
        [Image("x", flip=True), Crop(["x", "a"], (4, 4))],
        [Crop(["a", "b"], (8, 8)), Crop("a", (4, 4))],
        [Image("x", boxes="boxes"), Crop("x", (4, 4))],
        [Image("x", into="view", **RANDOM), Image("y", **RANDOM)],
        [Crop("a", 4), Rename("a", "c"), Rename("b", "a"), Crop("a", 4)],
        [Crop("a", 4), UNCHANGED, Image("x", flip=True)],
    ],
    ids=range(12),
)
def test_columns_that_are_cut_apart_are_refused_until_accepted(server, path, listed):
    with pytest.raises(DataError, match=REFUSAL), Loader(Dataset(path, ops=listed), server=server) as loader:
        len(loader)
    assert run(server, path, *listed, accept="independent_crops")


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    "listed",
    [
        [Image("x", size=8, crop="center"), Image("y", size=8)],
        [Image("x"), Image("y"), Crop(["x", "y"], (4, 4))],
        [Image("x", masks="y", flip=True), Crop(["y", "x"], (4, 4))],
        [Image("x", **RANDOM), Crop("a", 4, start=0)],
        [Crop("a", 8), Rename("a", "c"), Crop("c", 4)],
        [Image("x", into="u", **RANDOM), Rename("x", "z"), Image("z", **RANDOM), Crop("u", (4, 4))],
        [Image("x", into="u", masks="y", **RANDOM), Image("x", into="v", **RANDOM)],
        [Image("x", into="u", **RANDOM), Image("x", **RANDOM), Stack(["u", "x"], "s"), Crop("s", 4, axes=1)],
        [Image("x", into="u", **RANDOM), UNCHANGED, Crop("u", (4, 4)), Image("x", **RANDOM)],
    ],
    ids=range(9),
)
def test_views_of_one_column_and_shared_cuts_are_fine(server, path, listed):
    assert run(server, path, *listed)


def test_a_named_dataset_is_checked_with_its_callers_ops(serve, tmp_path):
    path = parquet(tmp_path, a=[[1, 2, 3]], b=[[1, 2, 3]])
    table = f'source = "{path}"\nops = [{{op = "Crop", columns = "a", shape = 2}}]\n'
    config = tmp_path / "server.toml"
    config.write_text(f'[datasets.strict]\n{table}[datasets.loose]\n{table}accept = ["independent_crops"]\n')
    address = serve("--config", config).address
    with pytest.raises(DataError, match=REFUSAL):
        run(address, "strict", Crop("b", 2))
    assert run(address, "strict", Crop("a", 1))
    assert run(address, "loose", UNCHANGED, Crop("b", 2))


def test_a_mix_and_inspect_take_accept(server, tmp_path):
    np.savez(path := tmp_path / "a.npz", a=np.eye(4), b=np.eye(4))
    data = Dataset(path, ops=[Crop("a", 2), Crop("b", 2)], accept="independent_crops")
    with Loader(Mix([(data, 1), (data, 1)]), 8, server=server) as loader:
        assert [batch["a"].shape for batch in loader] == [(8, 2)]
    command = "inspect", path, "--verify", "--op", 'Crop("a", 2)', "--op", 'Crop("b", 2)'
    assert "independent_crops" in batchwire(*command).stdout
    assert batchwire(*command, "--accept", "independent_crops").returncode == 0
