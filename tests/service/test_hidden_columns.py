"""A caller's filter or pack sees stored rows, so it may not read what the operator's ops hide."""

import os
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from batchwire import Context, DataError, Dataset, Denied, Loader, NotFound, Pack, Shuffle, ops
from tests.support.reading import read_all
from tests.support.servers import ServerProcess

CODE = """
def drop(row, rng):
    return {name: value for name, value in row.items() if name not in ("salary", "tokens")}

def round_off(row, rng):
    return {**row, "salary": row["salary"] // 1000 * 1000}

def redact(row, rng):
    return {**row, "salary": 0} if row.get("id", 0) % 2 else row

def late(row, rng):
    return {**row, "salary": 0} if row["id"] == 19 else row

def fail(row, rng):
    if row["id"] > 5:
        raise ValueError(row["salary"])
    return {"id": row["id"]}

class Rows:
    def __len__(self):
        return 20

    def __getitem__(self, n):
        return fail({"id": n, "salary": 50_007 + 100 * n}, None)

def rows():
    yield from map(Rows().__getitem__, range(20))
"""
OPS = {
    "dropped": '{op = "Map", f = "drop"}',
    "rounded": '{op = "Map", f = "round_off"}',
    "redacted": '{op = "Map", f = "redact"}',
    "late": '{op = "Map", f = "late"}',
    "failing": '{op = "Map", f = "fail"}',
    "disguised": '{op = "Map", f = "drop"}, {op = "Rename", old = "id", new = "salary"}',
    "cropped": '{op = "Crop", columns = ["tokens"], shape = [2]}',
    "flagged": '{op="Cast", column="salary", dtype="int8"}, {op="Cast", column="salary", dtype="bool"}',
    "cut": '{op="Cast", column="salary", dtype="int8"}, {op="Crop", columns=["tokens"], shape=[2]}',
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
    functions = "drop", "round_off", "redact", "late", "fail"
    maps = (f'[maps.{name}]\nfunction = "privacy:{name}"\nworkers = 1\n' for name in functions)
    datasets = (
        f'[datasets.{name}]\nsource = "t.parquet"\nops = [{text}]\n'
        + 'filterable = ["id"]\n' * ("Map" in text)
        for name, text in OPS.items()
    )
    for name in "open", "linked":
        (folder / "public" / name).mkdir(parents=True)
    shutil.copy(folder / "t.parquet", folder / "public/open")
    (folder / "public/linked/t.parquet").symlink_to(folder / "t.parquet")
    sources = {
        "open": 'source = "public/open"',
        "linked": 'source = "public/linked"',
        "indexable": 'indexable = "privacy:Rows"\nworkers = 1',
        "iterable": 'iterable = "privacy:rows"\nworkers = 1',
    }
    others = (f"[datasets.{name}]\n{source}\nops = [{OPS['failing']}]\n" for name, source in sources.items())
    (folder / "config.toml").write_text("".join([*maps, *datasets, *others]))
    path = os.pathsep.join([str(folder), os.environ.get("PYTHONPATH", "")])
    with ServerProcess(
        "--config", folder / "config.toml", "--allow", folder / "public", env={"PYTHONPATH": path}
    ) as server:
        yield server.address
        assert "50607" not in server.log()


@pytest.mark.parametrize("name", ["dropped", "rounded", "disguised", "late"])
def test_a_filter_split_or_weights_cannot_read_a_hidden_column(operator, name):
    for filter in HIGH, [[("id", "<", 0)], HIGH]:
        with pytest.raises(Denied, match="column 'salary'"):
            read_all(Dataset(name, filter=filter), server=operator)
    with pytest.raises(Denied, match=r"column 'salary'.*filterable"):
        read_all(Dataset(name).split([1, 1], by="salary")[0], server=operator)
    with pytest.raises(Denied, match="column 'salary'"):
        read_all(name, shuffle=Shuffle(weights="salary"), server=operator)


def test_a_context_cannot_show_a_map_another_rows_values(operator):
    with pytest.raises(Denied, match="Context would change"):
        read_all(Dataset("redacted", context=Context({"id": [1]})), server=operator)


def test_columns_narrow_what_a_map_makes_and_not_what_it_sees(operator):
    found = read_all(
        Dataset("redacted", columns=["salary"], ops=[ops.Cast("salary", "int32")]), server=operator
    )
    assert list(found) == ["salary"] and found["salary"].dtype == np.int32
    assert found["salary"].tolist() == np.where(np.arange(20) % 2, 0, SALARIES).tolist()
    with pytest.raises(NotFound, match="salary"):
        read_all(Dataset("dropped", columns=["salary"]), server=operator)


@pytest.mark.parametrize("on_error", ["raise", "fill"])
def test_an_error_of_the_operators_map_quotes_no_value(operator, on_error):
    data = Dataset("failing", on_error=on_error)
    with Loader(data, 20, server=operator) as loader, pytest.raises(DataError, match="own code") as caught:
        list(loader.repeat(4))
    assert not any(str(salary) in str(caught.value) for salary in SALARIES)


@pytest.mark.parametrize("name", ["linked", "indexable", "iterable", "flagged", "cut"])
def test_nor_does_any_other_error_that_comes_before_a_value_is_hidden(operator, name):
    with pytest.raises(DataError, match="own code") as caught, Loader(name, 20, server=operator) as loader:
        list(loader)
    assert not any(str(salary) in str(caught.value) for salary in SALARIES)


def test_a_caller_who_may_read_the_files_is_given_the_cause(operator):
    with pytest.raises(DataError, match="50607"):
        read_all("open", server=operator)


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
