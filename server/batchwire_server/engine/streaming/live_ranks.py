"""Refuses a rank that brings other files than its job is reading, as when ranks open a growing folder in
turn.

Ranks that share a process group also compare for themselves. This serves those that do not.
"""

import contextlib
import threading
from collections.abc import Hashable, Iterator
from dataclasses import dataclass

from batchwire._shared.errors import RanksDisagree
from batchwire.v1 import batchwire_pb2 as pb
from batchwire_server.engine.datasets.catalog import Grant
from batchwire_server.engine.datasets.snapshot import Snapshot


@dataclass(frozen=True, eq=False)
class _Rank:
    number: int
    snapshot: Snapshot

    def __str__(self) -> str:
        return f"rank {self.number} has {self.snapshot.rows:,} rows in {self.snapshot.shards:,} shards"


class LiveRanks:
    """The engine has one, which each stream's own thread calls. It makes nobody wait."""

    def __init__(self) -> None:
        self._jobs: dict[Hashable, set[_Rank]] = {}
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def reading(self, start: pb.Start, grant: Grant, snapshot: Snapshot) -> Iterator[None]:
        """Streams are taken for one job's if they agree in job id, grant, dataset, seed and world size."""
        if not start.job:
            yield
            return
        data = start.data.SerializeToString(deterministic=True)
        job, ours = (start.job, grant.names, data, start.seed, start.world_size), _Rank(start.rank, snapshot)
        with self._lock:
            ranks = self._jobs.setdefault(job, set())
            definitions = {rank: rank.snapshot.identity.definition for rank in ranks}
            # A rank of our own number shows that the ranks which read as it does are another job's.
            harmless = {definitions[rank] for rank in ranks if rank.number == ours.number}
            for rank, definition in definitions.items():
                if definition != snapshot.identity.definition and definition not in harmless:
                    raise RanksDisagree(_disagreement(ours, rank))
            ranks.add(ours)
        try:
            yield
        finally:
            with self._lock:
                ranks.remove(ours)
                if not ranks:
                    del self._jobs[job]


def _disagreement(one: _Rank, other: _Rank) -> str:
    two_jobs = "If they are two jobs, give each its own seed."
    if all(
        one.snapshot.fingerprint[part] == other.snapshot.fingerprint[part] for part in ("data", "contents")
    ):
        return (
            f"Ranks disagree on the dataset's definition: the server's config changed between the openings "
            f"of rank {one.number} and rank {other.number}. Start the job again. {two_jobs}"
        )
    return (
        f"Ranks disagree on the dataset's files: {one}, but {other}, so rows would be lost and repeated. "
        f"Start the job again on a manifest from `batchwire index`, which fixes the files. {two_jobs}"
    )
