"""Warns when ranks that should share one epoch disagree about it, whichever servers they read from.

At its first step a loader leaves a note in torch.distributed's store, under a key for its dataset as
written. No rank waits for another: whichever comes later does the comparing.

A rank may have several loaders on one dataset, and may be ahead of the others. So its nth note is compared
only with ranks that have left n notes too, and any one of theirs may match. To keep to a few requests
on any number of ranks, it looks at just two: the first to leave an nth note, and the first to differ from it.
"""

from __future__ import annotations

import json
import os
import threading
import warnings
from concurrent.futures import Future, wait
from dataclasses import asdict, dataclass
from types import ModuleType
from typing import Any

from batchwire._loader.options import Options
from batchwire._loader.saving.state import StateBasis
from batchwire._shared.position import short_hash

PATIENCE_S = 0.5
"""How long a first step lets the store take. A slower store's warning comes later, from another thread."""


@dataclass(frozen=True)
class Note:
    """What ranks must agree on. Each field is worded to follow "with" in the warning."""

    files: str
    seed: str
    batch_size: str


def compare_with_peers(
    distributed: ModuleType, options: Options, basis: StateBasis, description: bytes
) -> None:
    """The dataset's `description` is the same on every rank whatever files they find."""
    try:
        store, rank = distributed.distributed_c10d._get_default_store(), distributed.get_rank()
    except Exception:  # torch offers no public way to its store, and no job should fail for want of a check
        return
    restart = os.environ.get("TORCHELASTIC_RESTART_COUNT")  # torchrun's store outlives its workers
    key = "batchwire/" + short_hash([description.hex(), basis.shuffle, basis.batch_sampler, restart])
    joined = f" and batches_per_step={options.batches_per_step}" if options.batches_per_step > 1 else ""
    note = Note(
        files=f"{basis.rows:,} rows (fingerprint {basis.fingerprint['data']}{basis.given})",
        seed=f"seed={options.seed}",
        batch_size=f"batch_size={options.batch_size or 1}{joined}",
    )
    found: Future[str | None] = Future()

    def ask() -> None:
        try:
            found.set_result(_exchange(store, key, rank, note))
        except Exception:  # a store that has gone, or that lacks a method
            found.set_result(None)

    threading.Thread(target=ask, name="batchwire-peers", daemon=True).start()
    if wait([found], PATIENCE_S).done:
        _warn(found)
    else:
        found.add_done_callback(_warn)


def _exchange(store: Any, key: str, rank: int, note: Note) -> str | None:
    """Leaves the note, and gives the warning if there is one. It never asks for a key that may be absent."""
    digest, signed = short_hash(asdict(note)), json.dumps([rank, asdict(note)])
    store.set(f"{key}/rank/{rank}/{digest}", "1")
    number = store.add(f"{key}/rank/{rank}", 1)

    def disagreement(entry: bytes) -> str | None:
        other, theirs = json.loads(entry)
        if Note(**theirs) == note or store.check([f"{key}/rank/{other}/{digest}"]):
            return None
        return _describe(rank, note, other, Note(**theirs))

    first, odd = f"{key}/first/{number}", f"{key}/odd/{number}"
    if warning := disagreement(store.compare_set(first, "", signed)):
        store.compare_set(odd, "", signed)
        return warning
    return disagreement(store.get(odd)) if store.check([odd]) else None


def _describe(rank: int, mine: Note, other: int, theirs: Note) -> str:
    pairs = zip(asdict(mine).values(), asdict(theirs).values(), strict=True)
    here, there = zip(*(pair for pair in pairs if pair[0] != pair[1]), strict=True)
    advice = "Give every rank the same seed and batch size."
    if mine.files != theirs.files:
        advice = (
            "Every rank must see the same files or rows. If a folder is still growing, read it through a "
            "manifest from `batchwire index`."
        )
    return (
        f"Ranks disagree: rank {rank} reads this dataset with {', '.join(here)}, and rank {other} with "
        f"{', '.join(there)}. Rows may be repeated or lost, and ranks may make different numbers of steps. "
        f"{advice} A loader that is not shared among the ranks should have rank=0 and world_size=1."
    )


def _warn(found: Future[str | None]) -> None:
    if warning := found.result():
        warnings.warn(warning, stacklevel=7)
