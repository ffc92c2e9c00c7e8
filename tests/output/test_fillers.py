"""The warning about a filler that levels the ranks gives advice that works in every output."""

import re
import warnings

import numpy as np
import pytest

from batchwire import Loader, Mix, as_tuple
from tests.support.numbered import numbered


@pytest.mark.parametrize("mix", [False, True])
@pytest.mark.parametrize("collate_fn", [None, as_tuple])
@pytest.mark.parametrize("output", ["numpy", "arrow", pytest.param("torch", marks=pytest.mark.slow)])
def test_following_the_advice_finds_the_filler(server, tmp_path, output, collate_fn, mix):
    if output == "torch":
        pytest.importorskip("torch")
    data = Mix([(numbered(tmp_path, [5]), 1)]) if mix else numbered(tmp_path, [5])

    def read(**options):
        options |= {"output": output, "collate_fn": collate_fn, "rank": 1, "world_size": 2, "server": server}
        with (
            Loader(data, 2, **options) as loader,
            warnings.catch_warnings(record=True, action="always") as seen,
        ):
            return list(loader), [str(each.message) for each in seen if each.category is UserWarning]

    batches, [advice] = read()
    assert [len(batch.columns if hasattr(batch, "columns") else batch) for batch in batches] == [1, 1]
    if "meta_columns=True" in advice:
        batches, [again] = read(meta_columns=True)
        assert "meta_columns" not in again
    [expression] = re.findall(r"loss by (batch[^\s,;]+)", advice)
    marks = [np.asarray(eval(expression, {"batch": batch})).tolist() for batch in batches]
    assert marks == [[True, True], [False]]

    assert "drop_last=True" in advice
    batches, warned = read(drop_last=True)
    assert (len(batches), warned) == (1, [])
