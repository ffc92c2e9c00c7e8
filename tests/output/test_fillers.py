"""Where the ranks cannot stay level without a filler, every output marks it, unasked."""

import numpy as np
import pytest

from batchwire import Loader, as_tuple
from tests.support.numbered import numbered

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

OUTPUTS = ["numpy", "arrow", *(pytest.param(name, marks=pytest.mark.slow) for name in ("torch", "jax"))]


def marks(batches, collate_fn=None):
    return [np.asarray(batch[-1] if collate_fn else batch["_valid"]).tolist() for batch in batches]


@pytest.mark.parametrize("collate_fn", [None, as_tuple])
@pytest.mark.parametrize("output", OUTPUTS)
def test_every_batch_on_every_rank_has_the_mark(server, tmp_path, output, collate_fn):
    options = {"output": output, "collate_fn": collate_fn, "world_size": 2, "server": server}
    for rank in range(2):
        with Loader(numbered(tmp_path, [5]), 1, rank=rank, **options) as loader:
            assert loader.schema.names == ["data", "_valid"]
            assert marks(loader, collate_fn) == [[True], [True], [rank == 0]]


@pytest.mark.parametrize("options", [{"batch_size": 2}, {"batch_size": 1, "drop_last": True}])
def test_there_is_none_where_no_filler_is_needed(server, tmp_path, options):
    with Loader(
        numbered(tmp_path, [5]), rank=1, world_size=2, output="arrow", server=server, **options
    ) as loader:
        assert {tuple(batch.column_names) for batch in loader} == {("data",)}


def test_a_resume_that_leaves_too_few_rows_has_it(server, tmp_path):
    with Loader(data := numbered(tmp_path, [8]), 7, server=server) as loader:
        list(loader.steps(1))
        state = loader.state_dict()
    with Loader(data, 2, rank=1, world_size=2, output="arrow", server=server).start() as loader:
        loader.load_state_dict(state)
        assert marks(loader) == [[False]]
