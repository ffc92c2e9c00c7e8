"""A server is not held to the soft limit on open files that it inherits."""

import contextlib
import resource
import subprocess
import sys

import numpy as np
import pytest

from batchwire import Loader, Server

pytestmark = pytest.mark.skipif(
    0 <= resource.getrlimit(resource.RLIMIT_NOFILE)[1] < 4096, reason="the hard limit is too low"
)

TRAINER = """
import os, resource, select
from batchwire import Dataset, Loader

class Limits:
    def __len__(self):
        return 1

    def __getitem__(self, number):
        select.select([], [os.pipe()[1]], [], 0)
        return {"server": resource.prlimit(os.getppid(), resource.RLIMIT_NOFILE)[0]}

with Loader(Dataset.from_indexable(Limits(), workers=1), 1) as loader:
    print(next(iter(loader))["server"][0], resource.getrlimit(resource.RLIMIT_NOFILE)[0])
"""


@pytest.mark.parametrize(("ranks", "soft"), [(16, 64), pytest.param(128, 1024, marks=pytest.mark.slow)])
def test_local_ranks_read_past_the_soft_limit(serve, tmp_path, ranks, soft):
    np.save(tmp_path / "a.npy", np.arange(ranks * 100))
    server = Server(serve(prefix=["prlimit", f"--nofile={soft}:4096"]).address, timeout_s=20)
    with contextlib.ExitStack() as stack:
        loaders = [
            stack.enter_context(Loader(tmp_path / "a.npy", 2, rank=rank, world_size=ranks, server=server))
            for rank in range(ranks)
        ]
        rows = [row for step in zip(*loaders, strict=True) for batch in step for row in batch["data"]]
        assert sorted(rows) == list(range(ranks * 100))
        assert {(loader.stats()["transport"], loader.stats()["reconnects"]) for loader in loaders} == {
            ("shared_memory", 0)
        }


def test_an_embedded_server_raises_its_limit_and_not_the_trainers():
    command = ["prlimit", "--nofile=256:4096", sys.executable, "-c", TRAINER]
    assert subprocess.check_output(command, text=True, timeout=60).split() == ["4096", "256"]
