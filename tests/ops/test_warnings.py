"""Likely mistakes in filters are warned of, and change no result."""

import json

import pytest

from batchwire import Dataset, Loader
from tests.ops.data import parquet
from tests.support.operating import batchwire

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

NAN = float("nan")


def kept(server, folder, *filter):
    path = parquet(folder, c=[1.0, None, NAN, 4.0], n=range(4))
    with Loader(Dataset(path, columns=["n"], filter=list(filter)), 4, server=server) as loader:
        return [number for batch in loader for number in batch["n"].tolist()]


@pytest.mark.parametrize(
    ("op", "value", "rows", "advice"),
    [
        ("!=", None, [], r'\("c", "not in", \[None\]\)'),
        ("==", None, [], r'\("c", "in", \[None\]\)'),
        ("<", NAN, [], "holds for no row"),
        ("!=", NAN, [0, 2, 3], "drops no NaN"),
        (">", 9, [], "keeps none of the dataset's 4 rows"),
    ],
)
def test_a_filter_that_cannot_be_meant_warns(server, tmp_path, op, value, rows, advice):
    with pytest.warns(UserWarning, match=advice):
        assert kept(server, tmp_path, ("c", op, value)) == rows


def test_the_advised_filters_work_in_silence(server, tmp_path):
    assert kept(server, tmp_path, ("c", "not in", [None])) == [0, 2, 3]
    assert kept(server, tmp_path, ("c", "in", [None])) == [1]
    assert kept(server, tmp_path, ("c", "not in", [NAN])) == [0, 1, 3]
    assert kept(server, tmp_path, ("c", "in", [NAN])) == [2]


def test_inspect_warns_too(tmp_path):
    filter = '[[("id", "==", 0)], [("id", "==", None)]]'
    done = batchwire("inspect", parquet(tmp_path, id=[0, 1]), "--filter", filter, "--json")
    (warning,) = json.loads(done.stdout)["warnings"]
    assert "holds for no row" in warning
