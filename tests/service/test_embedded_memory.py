"""Embedded servers divide a quarter of the machine among the host's ranks and their loaders."""

import os

import numpy as np
import pyarrow as pa
import pytest

from batchwire import LimitExceeded, Loader, Shuffle
from tests.support.internals import machine, ranks_on_host
from tests.support.tables import write

MIB = 1 << 20
ROWS = 1280  # of 64 KiB: a window of 80 MiB, which a budget of 160 holds and one of 80 does not


@pytest.fixture(autouse=True)
def no_launcher(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("SLURM_", "OMPI_", "PMI_", "LOCAL_", "BATCHWIRE_MEMORY")):
            monkeypatch.delenv(name)


@pytest.mark.parametrize(
    ("variables", "ranks"),
    [
        ("", 1),
        ("LOCAL_WORLD_SIZE=junk", 1),
        ("LOCAL_WORLD_SIZE=4 WORLD_SIZE=64", 4),
        ("WORLD_SIZE=8 LOCAL_RANK=1", 8),
        ("SLURM_TASKS_PER_NODE=4(x12),3 SLURM_NTASKS=51 WORLD_SIZE=51", 4),
        ("SLURM_STEP_TASKS_PER_NODE=2,3 SLURM_TASKS_PER_NODE=64(x2)", 3),
        ("SLURM_NTASKS_PER_NODE=1 SLURM_NTASKS=4 WORLD_SIZE=32", 8),
        ("SLURM_NTASKS_PER_NODE=1 SLURM_NTASKS=4 WORLD_SIZE=32 LOCAL_WORLD_SIZE=8", 8),
        ("OMPI_COMM_WORLD_LOCAL_SIZE=4 OMPI_COMM_WORLD_SIZE=16", 4),
        ("MPI_LOCALNRANKS=2 PMI_SIZE=16", 2),
        ("PMI_SIZE=6", 6),
        ("LOCAL_SIZE=8 WORLD_SIZE=64", 8),
        ("HOROVOD_LOCAL_SIZE=4", 4),
    ],
)
def test_each_launcher_is_understood(monkeypatch, variables, ranks):
    for pair in variables.split():
        monkeypatch.setenv(*pair.split("="))
    assert ranks_on_host() == ranks


@pytest.mark.slow
def test_a_running_server_follows_its_share(tmp_path, monkeypatch):
    """With spilling forbidden, whether a window can be served shows the budget."""
    monkeypatch.setenv("BATCHWIRE_SPILL_SIZE", "0")
    ranks = machine.memory_bytes() // 4 // (160 * MIB)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks))
    table = pa.table({"x": pa.array([bytes(1 << 16)] * ROWS, pa.binary(1 << 16))})
    path = write(tmp_path / "a.parquet", table, row_group_size=16, use_dictionary=False)
    np.save(tmp_path / "b.npy", np.arange(8))

    with Loader(path, 16, shuffle=Shuffle(window_rows=ROWS)) as loader:
        assert len(loader) == ROWS // 16
        with Loader(tmp_path / "b.npy", 8) as first, Loader(tmp_path / "b.npy", 8) as second:
            assert len(list(first)) == len(list(second)) == 1
            with pytest.raises(LimitExceeded, match="spill"):
                list(loader)
        assert len(list(loader)) == ROWS // 16

    with Loader(path, 16, shuffle=Shuffle(window_rows=ROWS)) as loader:
        assert len(loader) == ROWS // 16
        monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks * 4))
        with pytest.raises(LimitExceeded, match="spill"):
            list(loader)
