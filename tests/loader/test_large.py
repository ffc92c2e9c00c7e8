"""Data that is larger than a window gets order 5, in which a run's first windows are small."""

import hashlib
import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from batchwire import Dataset, Loader
from tests.support.reading import row_numbers

GOLDEN = Path(__file__).parents[1] / "golden/orders-v5.json"
GROUP, GROUPS = 64, 150


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Rows of 64 KiB, 600 MiB in all, of which only the numbers are read."""
    path = tmp_path_factory.mktemp("large") / "a.parquet"
    blank = pa.array([bytes(1 << 16)] * GROUP)
    groups = [pa.table({"id": np.arange(GROUP) + n * GROUP, "blank": blank}) for n in range(GROUPS)]
    pq.write_table(pa.concat_tables(groups), path, row_group_size=GROUP, use_dictionary=False)
    return Dataset(path, columns=["id"])


def test_only_a_runs_first_rows_come_from_few_row_groups(server, data):
    with Loader(data, 480, shuffle=True, server=server) as loader:
        epochs = [[batch["id"] for batch in loader] for _ in range(2)]
    first, later = ([len(set(ids // GROUP)) for ids in epoch] for epoch in epochs)
    assert 8 <= first[0] < 16
    assert min(first[-1], *later) > 64
    for epoch in epochs:
        assert sorted(np.concatenate(epoch)) == list(range(GROUP * GROUPS))


@pytest.mark.parametrize("before, steps, after", [(1, 3, 2), (2, 7, 3), (3, 20, 1)])
def test_other_ranks_resume_inside_the_small_windows(server, data, before, steps, after):
    seen, state = [], None
    for size, count in [(before, steps), (after, None)]:
        for rank in range(size):
            with Loader(data, 100, shuffle=True, rank=rank, world_size=size, server=server) as loader:
                if state:
                    loader.load_state_dict(state)
                for step, batch in enumerate(loader, 1):
                    seen += batch["id"].tolist()
                    if step == count:
                        break
                saved = loader.state_dict()
        state = saved
    assert sorted(seen) == list(range(GROUP * GROUPS))


def orders(server, data):
    found = {}
    for size in (1, 3):
        with Loader(data, 8, shuffle=True, seed=3, rank=size - 1, world_size=size, server=server) as loader:
            steps = row_numbers(loader.repeat(2))
            digest = hashlib.sha256(json.dumps(steps).encode()).hexdigest()[:16]
            found[f"{size} ranks"] = [loader.state_dict()["order_version"], steps[0], digest]
    return found


def test_order_version_5_holds(server, data):
    assert orders(server, data) == json.loads(GOLDEN.read_text())
