"""How many ranks share this host, and so divide the memory of embedded servers. In doubt, it guesses more."""

import os
import re

from batchwire._shared.ranks import count_in, framework_ranks

_LAUNCHERS = (  # the variables that give each one's tasks on this host, and in the whole job
    ("LOCAL_WORLD_SIZE", ""),  # torchrun
    ("LOCAL_SIZE", ""),  # DeepSpeed
    ("HOROVOD_LOCAL_SIZE", "HOROVOD_SIZE"),
    ("OMPI_COMM_WORLD_LOCAL_SIZE", "OMPI_COMM_WORLD_SIZE"),
    ("MV2_COMM_WORLD_LOCAL_SIZE", "MV2_COMM_WORLD_SIZE"),
    ("MPI_LOCALNRANKS", "PMI_SIZE"),  # MPICH and Intel MPI
    ("PMI_LOCAL_SIZE", "PMI_SIZE"),  # Cray
)
_SLURM_LISTS = "SLURM_STEP_TASKS_PER_NODE", "SLURM_TASKS_PER_NODE", "SLURM_NTASKS_PER_NODE"
_MOST_ACCELERATORS = 16


def ranks_on_host(world_size: int = 1) -> int:
    """`world_size` is the one that a loader uses, which may have been passed by hand."""
    joined = framework_ranks()
    world_size = max(world_size, joined[1] if joined else 1, count_in("WORLD_SIZE"))
    launched = [(count_in(here), count_in(total)) for here, total in _LAUNCHERS] + [_slurm_tasks()]
    # A task may start several ranks of its own, as when SLURM runs one mp.spawn on each node.
    told = [here * max(1, world_size // total if total else 1) for here, total in launched if here]
    if told:
        return max(count_in("LOCAL_WORLD_SIZE") or max(told), *(here for here, _ in launched))
    # Lightning's own launcher and mp.spawn give only the world size, and all of that may be here.
    world_size = max(world_size, *(total for _, total in launched))
    plausible = max(_MOST_ACCELERATORS, (os.cpu_count() or 1) // 2)
    return max(min(world_size, plausible), count_in("LOCAL_RANK") + 1)


def _slurm_tasks() -> tuple[int, int]:
    """The most on any node, and the total. "4(x2),3" means two nodes of 4 tasks and one of 3."""
    listed = next(filter(None, map(os.environ.get, _SLURM_LISTS)), "")
    most = max(map(int, re.findall(r"(?:^|,)\s*(\d+)", listed)), default=0)
    return most, count_in("SLURM_STEP_NUM_TASKS") or count_in("SLURM_NTASKS")
