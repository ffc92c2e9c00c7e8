"""Detects this process's rank and its job's size. A framework is asked only if it is already imported."""

import os
import re
import sys
from types import ModuleType

from batchwire._shared.user_code import worker_info

_TASK_COUNTS = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")
_LAUNCH_VARIABLES = (
    *("TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT", "MASTER_ADDR", "MASTER_PORT"),
    *("SLURM_JOB_ID", "SLURM_STEP_ID", "PMIX_NAMESPACE", "JAX_COORDINATOR_ADDRESS"),
)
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
_inherited_group: object = None
_SHARDING_WRAPPERS = ("IterableDatasetShard", "DataLoaderDispatcher")  # Accelerate's

NOT_A_DATASET = (
    "A Loader gives whole batches, and has no rows to index. It takes the place of a DataLoader, so iterate "
    "it directly: `for batch in loader`. With Hugging Face, use batchwire.hf.Trainer or batchwire.hf.prepare."
)


def joined_torch() -> ModuleType | None:
    """`torch.distributed`, if its ranks have joined."""
    distributed = sys.modules.get("torch.distributed")
    return (
        distributed if distributed and distributed.is_available() and distributed.is_initialized() else None
    )


def owns_group() -> bool:
    """False if a fork gave this process its process group: the sockets are then the parent's."""
    return _inherited_group is None or _inherited_group is not _group()


def _group() -> object:
    if distributed := joined_torch():
        return distributed.group.WORLD
    return getattr(getattr(sys.modules.get("jax._src.distributed"), "global_state", None), "client", None)


def _note_fork() -> None:
    global _inherited_group
    _inherited_group = _group()


os.register_at_fork(after_in_child=_note_fork)


def framework_ranks() -> tuple[int, int] | None:
    """This process's rank and the world size, if torch or JAX has joined the ranks."""
    if distributed := joined_torch():
        return distributed.get_rank(), distributed.get_world_size()
    jax = sys.modules.get("jax")
    if jax and getattr(jax.distributed, "is_initialized", bool)():
        return jax.process_index(), jax.process_count()
    return None


def detect_ranks() -> tuple[int, int] | None:
    """The rank and the world size, or None while a launcher has said only how many ranks there will be.

    Lightning starts its further ranks so: with $WORLD_SIZE, and no $RANK. They join in `fit`.
    """
    if found := framework_ranks():
        return found
    rank, world_size = _variable("RANK"), _variable("WORLD_SIZE")
    if rank in ("", "0") and world_size in ("", "1"):
        return 0, 1
    if not rank and count_in("WORLD_SIZE") > 1:
        return None
    if not (rank.isdecimal() and int(rank) < count_in("WORLD_SIZE")):
        raise unknown_rank()
    return int(rank), int(world_size)


def unknown_rank() -> ValueError:
    return ValueError(
        f"$RANK is {_variable('RANK')!r} and $WORLD_SIZE is {_variable('WORLD_SIZE')!r}, so the loader "
        "cannot tell which rows are this process's. Set both, with the rank below the world size; or read "
        "only once torch.distributed is initialised; or pass rank and world_size to the loader."
    )


def launched_tasks() -> str | None:
    """The variable, if any, by which SLURM or MPI says that this process is one of several tasks."""
    names = list(_TASK_COUNTS)
    # An sbatch script's own shell is task 0 of the whole allocation, though nothing runs beside it.
    batch_shell = (
        _variable("SLURM_JOB_ID") and not _variable("SLURM_STEP_ID") and not count_in("SLURM_PROCID")
    )
    if _variable("SLURM_PROCID") and not batch_shell and not _variable("SLURM_STEP_NUM_TASKS"):
        names.append("SLURM_NTASKS")
    return next((f"${name} is {count_in(name)}" for name in names if count_in(name) > 1), None)


def ranks_on_host(world_size: int = 1) -> int:
    """How many ranks share this host, and so its embedded servers' memory. In doubt, it guesses more.

    `world_size` is the one that a loader uses, which may have been passed by hand.
    """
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


def launch_id() -> list[str]:
    """What a launcher gives all the ranks of one job alike, and no other job's."""
    return list(map(_variable, _LAUNCH_VARIABLES))


def refuse_dataloader_worker() -> None:
    """Raises in a DataLoader's worker. Batchwire's own workers also have a `get_worker_info`, and pass."""
    data = sys.modules.get("torch.utils.data")
    if data and (info := data.get_worker_info()) and (info.num_workers > 1 or worker_info() is None):
        raise RuntimeError(
            f"This loader is being iterated in a DataLoader's worker (one of {info.num_workers}). Each "
            "worker has its own copy, which would repeat every row, and the same order in every epoch. The "
            "loader reads in parallel by itself: iterate it directly, or set num_workers=0."
        )


def sharded_by_accelerate() -> bool:
    """Whether the caller is being iterated by a wrapper that keeps only some of its batches for each rank."""
    frame = sys._getframe() if "accelerate.data_loader" in sys.modules else None
    while frame:
        in_accelerate = frame.f_globals.get("__name__") == "accelerate.data_loader"
        if in_accelerate and frame.f_code.co_qualname.startswith(_SHARDING_WRAPPERS):
            return True
        frame = frame.f_back
    return False


def _variable(name: str) -> str:
    return os.environ.get(name, "").strip()


def count_in(name: str) -> int:
    """0 unless this environment variable holds a number."""
    return int(text) if (text := _variable(name)).isdecimal() else 0
