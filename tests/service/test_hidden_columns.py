"""A caller's filter or pack sees stored rows, so it may not read what the operator's ops hide."""

import os

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from batchwire import Dataset, Denied, Pack
from tests.support.reading import read_all
from tests.support.servers import ServerProcess

CODE = """
def drop(row, rng):
    return {name: value for name, value in row.items() if name not in ("salary", "tokens")}

def round_off(row, rng):
    return {**row, "salary": row["salary"] // 1000 * 1000}
"""
OPS = {
    "dropped": '{op = "Map", f = "drop"}',
    "rounded": '{op = "Map", f = "round_off"}',
    "disguised": '{op = "Map", f = "drop"}, {op = "Rename", old = "id", new = "salary"}',
    "cropped": '{op = "Crop", columns = ["tokens"], shape = [2]}',
    "renamed": '{op = "Rename", old = "salary", new = "pay"}',
    "cast": '{op = "Cast", column = "salary", dtype = "float64"}',
    "stacked": '{op = "Stack", columns = ["id", "salary"], into = "both"}',
}
SALARIES = 50_007 + 100 * np.arange(20)
HIGH = [("salary", ">", 51_000)]


@pytest.fixture(scope="module")
def operator(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hidden")
    tokens = pa.FixedSizeListArray.from_arrays(np.arange(80), 4)
    pq.write_table(
        pa.table({"id": np.arange(20), "salary": SALARIES, "tokens": tokens}), folder / "t.parquet"
    )
    (folder / "privacy.py").write_text(CODE)
    maps = (f'[maps.{name}]\nfunction = "privacy:{name}"\nworkers = 1\n' for name in ("drop", "round_off"))
    datasets = (f'[datasets.{name}]\nsource = "t.parquet"\nops = [{ops}]\n' for name, ops in OPS.items())
    (folder / "config.toml").write_text("".join([*maps, *datasets]))
    path = os.pathsep.join([str(folder), os.environ.get("PYTHONPATH", "")])
    with ServerProcess("--config", folder / "config.toml", env={"PYTHONPATH": path}) as server:
        yield server.address


@pytest.mark.parametrize("name", ["dropped", "rounded", "disguised"])
def test_a_filter_cannot_read_a_hidden_column(operator, name):
    for filter in HIGH, [[("id", "<", 0)], HIGH]:
        with pytest.raises(Denied, match="column 'salary'"):
            read_all(Dataset(name, filter=filter), server=operator)


@pytest.mark.parametrize("name", ["dropped", "cropped"])
def test_a_pack_cannot_read_a_hidden_column(operator, name):
    with pytest.raises(Denied, match="column 'tokens'"):
        read_all(Dataset(name, pack=Pack("tokens", 2)), server=operator)


def test_a_filter_reads_whatever_the_batches_show(operator):
    for name in "dropped", "rounded", "cropped":
        assert read_all(Dataset(name, filter=[("id", "<", 3)]), server=operator)["id"].tolist() == [0, 1, 2]
    high = SALARIES[SALARIES > 51_000].tolist()
    assert read_all(Dataset("renamed", filter=HIGH), server=operator)["pay"].tolist() == high
    assert read_all(Dataset("cast", filter=HIGH), server=operator)["salary"].tolist() == high
    assert read_all(Dataset("stacked", filter=HIGH), server=operator)["both"][:, 1].tolist() == high
