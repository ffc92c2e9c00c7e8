"""Notices ranks of one job that read different snapshots, as when they open a growing folder in turn."""

import contextlib
import logging
import threading
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass

from batchwire.v1 import batchwire_pb2 as pb
from batchwire_server.engine.datasets.catalog import Grant
from batchwire_server.engine.datasets.snapshot import Snapshot

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class _Rank:
    number: int
    snapshot: Snapshot
    warn: Callable[[str], None]

    @property
    def definition(self) -> str:
        """It covers the fingerprint too."""
        return self.snapshot.identity.definition

    def __str__(self) -> str:
        return f"rank {self.number} has {self.snapshot.rows:,} rows in {self.snapshot.shards:,} shards"


class LiveRanks:
    """The engine has one, which each stream's own thread calls. It only warns, and makes nobody wait."""

    def __init__(self) -> None:
        self._jobs: dict[Hashable, set[_Rank]] = {}
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def reading(
        self, start: pb.Start, grant: Grant, snapshot: Snapshot, warn: Callable[[str], None]
    ) -> Iterator[None]:
        """Streams are taken for one job's if they agree in grant, dataset, seed and world size."""
        job = grant.names, start.data.SerializeToString(deterministic=True), start.seed, start.world_size
        ours = _Rank(start.rank, snapshot, warn)
        with self._lock:
            ranks = self._jobs.setdefault(job, set())
            differing = [r for r in ranks if r.number != ours.number and r.definition != ours.definition]
            ranks.add(ours)
        try:
            if differing:
                log.warning("%s", message := _disagreement(ours, differing[0]))
                warn(message)
            for theirs in differing:
                theirs.warn(_disagreement(theirs, ours))
            yield
        finally:
            with self._lock:
                ranks.remove(ours)
                if not ranks:
                    del self._jobs[job]


def _disagreement(one: _Rank, other: _Rank) -> str:
    if one.snapshot.fingerprint["data"] == other.snapshot.fingerprint["data"]:
        return (
            f"Ranks disagree on the dataset's definition: the server's config changed between the openings "
            f"of rank {one.number} and rank {other.number}. If both belong to one job, it is training on two "
            "versions of the data at once. Restart it."
        )
    return (
        f"Ranks disagree on the dataset's files: {one}, but {other}, so the files changed between their "
        "openings. If both belong to one job, rows will be lost and repeated, and ranks may make different "
        "numbers of steps and hang. Restart it on a manifest from `batchwire index`, which fixes the files."
    )
