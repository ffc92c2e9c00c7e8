"""What a loader has delivered, and which stage is holding the trainer up."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from batchwire._shared.wire import Seconds

STAGES = ("storage", "decode", "ops", "network")
NOTICEABLE_WAIT = 0.05
NEGLIGIBLE_WORK = 0.1

ADVICE = {
    "trainer": "Batches are ready before they are wanted. Nothing to change.",
    "storage": "Reading is the limit. Raise --memory so that the data stays cached, give S3 data a "
    "--cache-dir on a local disk, or select fewer columns. The embedded server takes these as "
    "$BATCHWIRE_MEMORY and $BATCHWIRE_CACHE_DIR.",
    "decode": "Decoding and gathering are the limit. Give the server more cores, add replicas, select "
    "fewer columns, or raise --memory ($BATCHWIRE_MEMORY, if embedded) so that blocks stay cached. Give a "
    "Python source more workers.",
    "ops": "The ops are the limit. Give the server more cores or add replicas; store images nearer to the "
    "size used; replace Map with built-in ops.",
    "network": "Sending is the limit. Run the server beside the trainer, where it uses shared memory, or "
    "send fewer bytes: keep images as uint8 and normalise them on the GPU. If the link is fast, the server "
    "is crowded with other loaders: add replicas.",
}


def slowest_stage(stage_s: Mapping[str, float], *, wait_s: float, elapsed_s: float, transport: str) -> str:
    if wait_s < NOTICEABLE_WAIT * elapsed_s:
        return "trainer"
    # Prefetched batches that fit the sockets' buffers cost the server no time to send, however slow the link.
    if transport == "grpc" and sum(stage_s.values()) < NEGLIGIBLE_WORK * wait_s:
        return "network"
    return max(STAGES, key=stage_s.__getitem__)


@dataclass
class Stats:
    """The figures behind `Loader.stats`. The trainer's thread keeps them."""

    transport: str = "grpc"
    rows: int = 0
    steps: int = 0
    bytes: int = 0
    fillers: int = 0
    bad_rows: int = 0
    reconnects: int = 0
    wait_s: float = 0.0
    stage_s: Seconds = field(default_factory=Seconds)
    first_wait_s: float = 0.0
    first_at: float = 0.0
    last_at: float = 0.0

    def report(self, live_stage_s: Mapping[str, float], live_reconnects: int) -> dict[str, Any]:
        stage_s = {stage: self.stage_s.get(stage, 0.0) + live_stage_s.get(stage, 0.0) for stage in STAGES}
        # The wait for the first batch is start-up, and says nothing of the pace.
        wait_s, elapsed_s = self.wait_s - self.first_wait_s, self.last_at - self.first_at
        slowest = "trainer"
        if self.steps:
            slowest = slowest_stage(stage_s, wait_s=wait_s, elapsed_s=elapsed_s, transport=self.transport)
        return {
            "transport": self.transport,
            "rows": self.rows,
            "steps": self.steps,
            "bytes": self.bytes,
            "fillers": self.fillers,
            "bad_rows": self.bad_rows,
            "reconnects": self.reconnects + live_reconnects,
            "wait_s": self.wait_s,
            "stage_s": stage_s,
            "slowest_stage": slowest,
            "advice": ADVICE[slowest],
        }

    def count_step(self, rows: int, fillers: int, nbytes: int) -> None:
        self.last_at = time.perf_counter()
        if not self.steps:
            self.first_at, self.first_wait_s = self.last_at, self.wait_s
        self.steps += 1
        self.rows += rows
        self.fillers += fillers
        self.bytes += nbytes
