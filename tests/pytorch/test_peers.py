"""Real gloo ranks that disagree get a ValueError, through torch.distributed's store, and never a wait."""

import json

import pytest

from tests.support.servers import ServerProcess
from tests.support.torchrun import torchrun

pytestmark = pytest.mark.slow

SCRIPT = """
import itertools, json, os, sys, threading
from pathlib import Path
from unittest import mock
import numpy as np
import torch.distributed as dist
from batchwire import Dataset, Loader, Shuffle

dist.init_process_group("gloo")
rank = dist.get_rank()
root, server = Path(sys.argv[1]), sys.argv[2 + rank]  # each rank has a server of its own
found = {}

def whole(loader):
    assert len(list(loader.repeat(loader.epoch + 2))) == 2 * len(loader) > 0

def turn(case, who, batch_size=2, *, add=False, data=None, folder="", read=whole, **options):
    '''Rank `who` reads, while the other waits. Each case is a job of its own.'''
    if case not in found:
        os.environ["TORCHELASTIC_RESTART_COUNT"], found[case] = case, []
    folder = root / case / folder
    if rank == who:
        folder.mkdir(parents=True, exist_ok=True)
        if add or not any(folder.iterdir()):
            np.save(folder / f"{len(list(folder.iterdir()))}.npy", np.arange(16) + len(folder.name))
        with Loader(data or folder, batch_size, server=None if data else server, **options) as loader:
            try:
                read(loader)
            except ValueError as error:
                found[case].append(str(error))
    dist.barrier()

def after(*moves):
    def read(loader):
        for move in moves:
            move(loader)
        assert list(loader) and list(loader)
    return read

def look(steps):
    return lambda loader: list(itertools.islice(loader, steps))

def pick(epoch):
    return lambda loader: loader.set_epoch(epoch)

def both(case, first, second, **options):
    turn(case, 0, read=first, shuffle=True, **options), turn(case, 1, read=second, shuffle=True, **options)

turn("files", 0), turn("files", 1, add=True)
turn("seed", 1, seed=1), turn("seed", 0, read=look(1))
turn("batch", 0), turn("batch", 1, 4)
turn("grain", 0, shuffle=True), turn("grain", 1, shuffle=Shuffle(block_rows=1, window_rows=8))
turn("lanes", 0), turn("lanes", 1, lanes=4)
for who in 0, 1:
    turn("object", who, data=Dataset.from_indexable(range(16), workers=1, fingerprint=f"v{who}"))
turn("later", 0), turn("later", 1), turn("later", 0, 4), turn("later", 1, 1)
turn("own files", 0, folder="a"), turn("own files", 1, folder="bb")
turn("own seeds", 0, folder="a"), turn("own seeds", 1, folder="b", seed=1)
both("epoch", after(), after(pick(1)))
both("later epoch", after(list), after(list, pick(7)))
both("epoch after a look", after(look(3), pick(0)), after(look(3), pick(1)))
both("epoch between counted loops", after(look(4), look(4)), after(look(4), pick(2), look(4)))
both("skip", after(), after(lambda loader: loader.skip(1)))
both("left first", after(look(2)), after())
both("left second", after(), after(look(2)))

turn("agree", 0), turn("agree", 1)
turn("copies", 0, folder="a"), turn("copies", 1, folder="b")
turn("alone", 0)
turn("ahead", 0), turn("ahead", 1), turn("ahead", 0, 4), turn("ahead", 1, 4)
turn("swapped", 0), turn("swapped", 0, 4), turn("swapped", 1, 4), turn("swapped", 1)
turn("validated", 0, 4), turn("validated", 1, shuffle=True), turn("validated", 0, shuffle=True)
for who in 0, 1:
    turn("unshared", who, seed=who, rank=0, world_size=1)
both("peek", after(look(1)), after())
both("peek and resume", after(look(1), pick(5)), after(pick(5)))
both("look and resume", after(look(3), pick(5)), after(pick(5)))
both("rollback", *[after(look(3), look(3), pick(0))] * 2)
both("looks and resume", after(look(3), look(3), pick(0)), after())
both("counted epochs", *[after(look(2), pick(1), look(2), pick(2), look(2), pick(3))] * 2)
turn("peek at another", 0, folder="bb", read=look(1))
for folder, who in ("a", 0), ("a", 1), ("bb", 0), ("bb", 1):
    turn("peek at another", who, folder=folder)
both("break", after(look(3), look(2)), after(look(3), look(2)))
turn("unshuffled look", 0, read=after(look(2))), turn("unshuffled look", 1)

store = dist.distributed_c10d._get_default_store()
never = threading.Event()
stores = {
    "bare": object(),
    "gone": mock.Mock(**{"compare_set.side_effect": dist.DistNetworkError("Broken pipe")}),
    "frozen": mock.Mock(**{"compare_set.side_effect": lambda *_: never.wait()}),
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
        ("batch", 1, ["with batch_size=4, and rank 0 with batch_size=2."]),
        ("grain", 1, ["block_rows=1, window_rows=8"]),
        ("lanes", 1, ["with lanes=4, and rank 0 with lanes=2."]),
        ("object", 1, ["fingerprint"]),
        ("later", 1, ["with batch_size=1, and rank 0 with batch_size=4."]),
        ("own files", 1, ["fingerprint", "the whole dataset"]),
        ("own seeds", 1, ["with seed=1, and rank 0 with seed=0."]),
        ("epoch", 1, ["with epoch 1, from step 0, and rank 0 with epoch 0"]),
        ("later epoch", 1, ["with epoch 7, from step 0, and rank 0 with epoch 1"]),
        ("epoch after a look", 1, ["with epoch 1, from step 0, and rank 0 with epoch 0"]),
        ("epoch between counted loops", 1, ["with epoch 3, from step 0, and rank 0 with epoch 1"]),
        ("skip", 1, ["from step 1"]),
        ("left first", 1, ["rank 0 left epoch 0 after 8 rows"]),
        ("left second", 1, ["rank 1 left epoch 0 after 8 rows"]),
    ],
)
def test_the_later_rank_is_told_what_differs(ranks, case, later, words):
    [error] = ranks[later][case]
    assert all(each in error for each in words), error
    assert ranks[1 - later][case] == []


@pytest.mark.parametrize(
    "case",
    [
        *("agree", "copies", "alone", "ahead", "swapped", "validated", "unshared"),
        *("peek", "peek and resume", "look and resume", "break", "unshuffled look"),
        *("rollback", "looks and resume", "counted epochs", "peek at another"),
    ],
)
def test_loaders_that_lose_no_row_are_left_in_peace(ranks, case):
    assert [rank[case] for rank in ranks] == [[], []]


@pytest.mark.parametrize("case", ["bare", "gone", "frozen"])
def test_a_broken_store_does_not_stop_a_job(ranks, case):
    assert [rank[case] for rank in ranks] == [[], []]


def test_a_forked_child_leaves_its_parents_store_alone(ranks):
    assert [rank["keys left by a fork"] for rank in ranks] == [0, 0]
