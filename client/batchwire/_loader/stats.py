"""What a loader has delivered, and how long the trainer has waited for it."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from batchwire._shared.stages import ADVICE, STAGES, Seconds, slowest_stage


@dataclass
class Stats:
    """The figures behind `Loader.stats`. The trainer's thread keeps them."""

    transport: str = "grpc"
    slow_path: str = ""
    """Which compiled code the server lacks, and the cure. Empty if it has it all."""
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
        install = f" The server is on a slow path: {self.slow_path}" if self.slow_path else ""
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
            "advice": ADVICE[slowest] + install,
        }

    def count_step(self, rows: int, fillers: int, nbytes: int) -> None:
        self.last_at = time.perf_counter()
        if not self.steps:
            self.first_at, self.first_wait_s = self.last_at, self.wait_s
        self.steps += 1
        self.rows += rows
        self.fillers += fillers
        self.bytes += nbytes
