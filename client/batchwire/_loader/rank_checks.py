"""Refuses to read where this process's rank is in doubt, so that rows would be repeated or lost."""

from batchwire._loader.options import Options
from batchwire._loader.sampler import replicas_of
from batchwire._shared.ranks import launched_tasks, sharded_by_accelerate

_SHARDED_TWICE = (
    "This loader gives each rank its own rows, and Accelerate is sharding them again, so most rows would "
    "never be trained on. Do not wrap it in a DataLoader: use batchwire.hf.prepare(accelerator, loader), or "
    "batchwire.hf.Trainer."
)
_READ_ALL = "If each should read every row, pass rank=0 and world_size=1."


def check_ranks(options: Options, ranks: tuple[int, int]) -> None:
    """Before an epoch's first step. `ranks` are the rank and the world size that it is about to read as."""
    world_size, sampler = ranks[1], options.batch_sampler
    if world_size > 1 and sharded_by_accelerate():
        raise RuntimeError(_SHARDED_TWICE)
    if options.rank is not None or (replicas_of(sampler) or 1) > 1:
        return
    if world_size > 1 and sampler is not None:
        raise ValueError(
            f"This process is one of {world_size} ranks, and the batch_sampler has no num_replicas to show "
            "that it gives each its own rows. Build it on a DistributedSampler. Or, if it does share the "
            f"rows out, say so by passing rank and world_size to the loader. {_READ_ALL}"
        )
    if world_size == 1 and (tasks := launched_tasks()):
        raise ValueError(
            f"{tasks}, but this loader found only one rank, so each task would read every row. To share the "
            "rows, initialise torch.distributed or JAX before the first step, set $RANK and $WORLD_SIZE, or "
            f"pass rank and world_size. {_READ_ALL}"
        )


def check_ranks_unchanged(ranks: tuple[int, int], now: tuple[int, int] | None) -> None:
    """A job whose process group has ended may go on reading its own share."""
    if now and now != ranks and now[1] > 1:
        raise RuntimeError(
            f"This loader reads as rank {ranks[0]} of {ranks[1]}, which it found at its first step, but this "
            f"process is now rank {now[0]} of {now[1]}, so ranks would get the same rows. Take batches only "
            "once the ranks have joined, and use loader.take or loader.schema to look at the data before "
            "that. Or pass rank and world_size."
        )
