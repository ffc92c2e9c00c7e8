"""A loader among torch's own processes: ranks, and a DataLoader's workers."""

import json

import pytest

from batchwire import Loader
from tests.support.torchrun import torchrun

pytestmark = pytest.mark.slow

RANKS = """
import json, os, sys
import torch.distributed as dist
from batchwire import Loader

path, server = sys.argv[1:]
loader = Loader(path, 4, shuffle=True, output="torch", server=server)  # before there is a process group
dist.init_process_group("gloo")
os.environ.update(RANK="0", WORLD_SIZE="1")  # the group outranks these
epochs = [[batch["data"].tolist() for batch in loader] for _ in range(2)]
next(iter(loader))
ranks = [None, None]
dist.all_gather_object(ranks, {"epochs": epochs, "steps": len(loader), "state": loader.state_dict()})
if dist.get_rank() == 0:
    print(json.dumps(ranks))
dist.destroy_process_group()
"""


def test_ranks_come_from_the_process_group(numbers, shared_server, tmp_path):
    (tmp_path / "ranks.py").write_text(RANKS)
    ranks = json.loads(torchrun(tmp_path / "ranks.py", numbers, shared_server.address))
    for epoch in range(2):
        assert [[len(batch) for batch in rank["epochs"][epoch]] for rank in ranks] == [[4, 4, 3]] * 2
        assert sorted(n for rank in ranks for batch in rank["epochs"][epoch] for n in batch) == list(
            range(22)
        )
    assert ranks[0]["epochs"][0] != ranks[0]["epochs"][1]
    assert [rank["steps"] for rank in ranks] == [3, 3]
    assert ranks[0]["state"] == ranks[1]["state"]


@pytest.fixture
def wrap(torch):
    def in_dataloader(loader, workers):
        class Batches(torch.utils.data.IterableDataset):
            def __iter__(self):
                return iter(loader)

        forked = {"multiprocessing_context": "fork", "timeout": 60} if workers else {}
        return torch.utils.data.DataLoader(Batches(), batch_size=None, num_workers=workers, **forked)

    return in_dataloader


@pytest.mark.parametrize("workers", [1, 2])
def test_a_dataloaders_workers_raise_rather_than_repeat_rows(numbers, server, wrap, workers):
    with Loader(numbers, 4, output="torch", server=server) as loader:
        batches = iter(wrap(loader, workers))
        for _ in range(workers):
            with pytest.raises(RuntimeError, match="repeat every row"):
                next(batches)
        batches._shutdown_workers()  # left to the cycle collector, torch waits 5 s for each


def test_a_dataloader_with_no_worker_gives_each_row_once(numbers, server, wrap):
    with Loader(numbers, 4, output="torch", server=server) as loader:
        assert [n for batch in wrap(loader, 0) for n in batch["data"].tolist()] == list(range(22))


def test_a_dataloader_that_forks_beside_a_running_loader_does_it_no_harm(numbers, either_server, torch):
    other = torch.utils.data.DataLoader(range(4), 4, num_workers=1, multiprocessing_context="fork")
    rows = []
    with Loader(numbers, 4, output="torch", server=either_server) as loader:
        for batch in loader:
            assert [rest.tolist() for rest in other] == [[0, 1, 2, 3]]
            rows += batch["data"].tolist()
    assert rows == list(range(22))


@pytest.mark.parametrize("batch_size", [1, None])
def test_a_dataloader_straight_around_a_loader_says_what_to_do(numbers, server, torch, batch_size):
    with Loader(numbers, 4, server=server) as loader, pytest.raises(TypeError, match="iterate it directly"):
        next(iter(torch.utils.data.DataLoader(loader, batch_size)))


CHECKPOINT = """
import itertools, json, sys
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from batchwire import Loader

path, server, folder = sys.argv[1:]
dist.init_process_group("gloo")
loader = Loader(path, 2, shuffle=True, server=server)
rows = [n for batch in itertools.islice(loader.repeat(), 8) for n in batch["data"].tolist()]
dcp.save({"loader": loader}, checkpoint_id=folder)
ranks = [None, None]
dist.all_gather_object(ranks, rows[-4:])
if dist.get_rank() == 0:
    print(json.dumps(ranks[0] + ranks[1]))
dist.destroy_process_group()
"""


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_distributed_checkpoint_of_two_ranks_resumes_on_one(numbers, shared_server, tmp_path):
    import torch.distributed.checkpoint as dcp

    (tmp_path / "save.py").write_text(CHECKPOINT)
    before = json.loads(torchrun(tmp_path / "save.py", numbers, shared_server.address, tmp_path / "saved"))
    with Loader(numbers, 3, shuffle=True, server=shared_server.address) as loader:
        dcp.load({"loader": loader}, checkpoint_id=tmp_path / "saved")
        assert loader.epoch == 1
        assert sorted(before + [n for batch in loader for n in batch["data"]]) == list(range(22))
