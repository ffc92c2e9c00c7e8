"""Real gloo ranks that disagree get a warning, through torch.distributed's store, and never a wait."""

import json

import pytest

from tests.support.servers import ServerProcess
from tests.support.torchrun import torchrun

pytestmark = pytest.mark.slow

SCRIPT = """
import json, os, sys, threading, warnings
from pathlib import Path
from unittest import mock
import numpy as np
import torch.distributed as dist
from batchwire import Dataset, Loader

dist.init_process_group("gloo")
rank = dist.get_rank()
root, server = Path(sys.argv[1]), sys.argv[2 + rank]  # each rank has a server of its own
found = {}

def turn(case, who, batch_size=4, *, add=False, data=None, **options):
    '''Rank `who` reads an epoch, while the other waits. Each case has a dataset of its own.'''
    folder = root / case
    found.setdefault(case, [])
    if rank == who:
        folder.mkdir(exist_ok=True)
        if add or not any(folder.iterdir()):
            np.save(folder / f"{len(list(folder.iterdir()))}.npy", np.arange(16))
        with warnings.catch_warnings(record=True, action="always") as seen:
            with Loader(data or folder, batch_size, server=None if data else server, **options) as loader:
                assert len(list(loader.repeat(2))) == 2 * len(loader) > 0
        found[case] += [str(each.message) for each in seen if each.category is UserWarning]
    dist.barrier()

turn("agree", 0), turn("agree", 1)
turn("files", 0), turn("files", 1, add=True)
turn("seed", 1, seed=1), turn("seed", 0)
turn("batch", 0), turn("batch", 1, 8)
for who in 0, 1:
    turn("object", who, data=Dataset.from_indexable(range(16), workers=1, fingerprint=f"v{who}"))
turn("later", 0), turn("later", 1), turn("later", 0, 8), turn("later", 1, 2)

turn("alone", 0)
turn("ahead", 0), turn("ahead", 1), turn("ahead", 0, 8), turn("ahead", 1, 8)
turn("swapped", 0), turn("swapped", 0, 8), turn("swapped", 1, 8), turn("swapped", 1)
turn("validated", 0, 8), turn("validated", 1, shuffle=True), turn("validated", 0, shuffle=True)
for who in 0, 1:
    turn("unshared", who, seed=who, rank=0, world_size=1)

store = dist.distributed_c10d._get_default_store()
never = threading.Event()
stores = {
    "bare": object(),
    "gone": mock.Mock(**{"set.side_effect": dist.DistNetworkError("Broken pipe")}),
    "frozen": mock.Mock(**{"set.side_effect": lambda *_: never.wait()}),
}
for case, broken in stores.items():
    with mock.patch.object(dist.distributed_c10d, "_get_default_store", lambda: broken):
        turn(case, 0), turn(case, 1, seed=1)

keys = store.num_keys()
if not (child := os.fork()):
    with Loader(root / "agree", 4, seed=9, server=server) as loader:
        os._exit(len(list(loader)))
assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 2
found["keys left by a fork"] = store.num_keys() - keys

ranks = [None, None]
dist.all_gather_object(ranks, found)
if rank == 0:
    print(json.dumps(ranks))
dist.destroy_process_group()
"""


@pytest.fixture(scope="module")
def ranks(shared_server, tmp_path_factory):
    pytest.importorskip("torch")
    root = tmp_path_factory.mktemp("peers")
    (root / "ranks.py").write_text(SCRIPT)
    with ServerProcess("--allow", root) as other:
        return json.loads(torchrun(root / "ranks.py", root, shared_server.address, other.address))


@pytest.mark.parametrize(
    ("case", "later", "words"),
    [
        ("files", 1, ["with 32 rows", "rank 0 with 16 rows", "manifest"]),
        ("seed", 0, ["with seed=0, and rank 1 with seed=1."]),
        ("batch", 1, ["with batch_size=8, and rank 0 with batch_size=4."]),
        ("object", 1, ["fingerprint"]),
        ("later", 1, ["with batch_size=2, and rank 0 with batch_size=8."]),
    ],
)
def test_the_later_rank_is_told_once_what_differs(ranks, case, later, words):
    [warning] = ranks[later][case]
    assert all(each in warning for each in words), warning
    assert ranks[1 - later][case] == []


@pytest.mark.parametrize("case", ["agree", "alone", "ahead", "swapped", "validated", "unshared"])
def test_loaders_that_do_not_disagree_are_left_in_peace(ranks, case):
    assert [rank[case] for rank in ranks] == [[], []]


@pytest.mark.parametrize("case", ["bare", "gone", "frozen"])
def test_a_broken_store_does_not_stop_a_job(ranks, case):
    assert [rank[case] for rank in ranks] == [[], []]


def test_a_forked_child_leaves_its_parents_store_alone(ranks):
    assert [rank["keys left by a fork"] for rank in ranks] == [0, 0]
