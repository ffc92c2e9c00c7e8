"""What one stream has been doing: its row in `batchwire status`, and its part of the metrics."""

import math
import time
from collections import deque
from collections.abc import Mapping
from typing import NamedTuple

from batchwire._shared.stages import NOTICEABLE_WAIT, STAGES, slowest_stage
from batchwire.v1 import batchwire_pb2 as pb
from batchwire_server.base import counters
from batchwire_server.engine.datasets.catalog import Catalog, Grant
from batchwire_server.engine.datasets.revisions import datasets_asked, name_in
from batchwire_server.engine.streaming.stream import Stream
from batchwire_server.service.auth.callers import Caller
from batchwire_server.storage import without_secrets

PATHS, MIX = "(paths)", "(mix)"
"""What the metrics call data that has no name in the config. No dataset can be so named."""
RECENT_S, SAMPLE_S = 10.0, 1.0
STALLED_S = 1.0
"""A client reports a wait only once it is over. After this long with nothing to read, it is taken to wait."""
TITLE_CHARS, TITLE_DATASETS = 200, 4


def title_of(data: pb.Data) -> str:
    """A short name for the data, for logs and `batchwire status`. It is the caller's own text."""

    def title(dataset: pb.Dataset) -> str:
        paths = dataset.column_sources[0].sources if dataset.column_sources else dataset.sources
        more = len(paths) > 1 or len(dataset.column_sources) > 1
        return "".join(without_secrets(path)[:TITLE_CHARS] for path in paths[:1]) + " ..." * more

    titles = list(map(title, datasets_asked(data)[:TITLE_DATASETS]))
    if not data.HasField("mix"):
        return titles[0]
    return f"mix({', '.join(titles)}{', ...' * (len(data.mix.datasets) > TITLE_DATASETS)})"


def label_of(data: pb.Data, grant: Grant, catalog: Catalog) -> str:
    """The data's label in the metrics, which is never a caller's text."""
    if data.HasField("mix"):
        return MIX
    return name if (name := name_in(data.dataset)) in catalog.names(grant) else PATHS


class _Totals(NamedTuple):
    at: float
    rows: int
    wait_s: float
    stage_s: Mapping[str, float]


class Activity:
    """One stream's statistics. Its call tells it of each message, and only the event loop uses it."""

    def __init__(self, stream: Stream, start: pb.Start, caller: Caller, transport: str) -> None:
        self.caller, self._stream, self._start, self._transport = caller, stream, start, transport
        self.labels = label_of(start.data, caller.grant, stream.engine.catalog), caller.grant.name
        self._epoch = self._step = self._rows = self._open_spans = self._unread_chunks = 0
        self._wait_s, self._stage_s = 0.0, dict.fromkeys(STAGES, 0.0)
        self._finishing_s = 0.0
        self._starved_since = time.monotonic()
        self._samples = deque([self._totals()], maxlen=int(RECENT_S / SAMPLE_S) + 1)

    def heard(self, request: pb.ReadRequest) -> None:
        if not self._starved:
            self._starved_since = time.monotonic()
        if request.spans and not self._open_spans:
            span = request.spans[0]
            self._epoch, self._step = span.epoch, span.step
        self._open_spans += len(request.spans)
        self._unread_chunks = max(0, self._unread_chunks - request.credits)
        for wait_s in request.wait_s, request.finishing_wait_s:
            if 0 < wait_s < math.inf:
                self._wait_s += wait_s
                counters.add(("dataset_wait_seconds", *self.labels), wait_s)
        if 0 < request.finishing_wait_s < math.inf:
            self._finishing_s += request.finishing_wait_s

    def sending(self, chunk: pb.Chunk) -> None:
        self.sample()
        rows, steps = sum(chunk.batch_rows), len(chunk.positions)
        self._epoch, self._step = chunk.epoch, chunk.step + steps
        self._rows += rows
        self._open_spans -= chunk.last
        self._unread_chunks += 1
        counters.add(("dataset_rows", *self.labels), rows)
        counters.add(("dataset_bytes", *self.labels), chunk.body_bytes)
        for stage, seconds in chunk.stage_s.items():
            counters.add(("dataset_stage_seconds", *self.labels, stage), seconds - self._stage_s[stage])
            self._stage_s[stage] = seconds

    def sample(self) -> None:
        """To be called at each heartbeat too, so that the rates of an idle stream fall."""
        if time.monotonic() - self._samples[-1].at >= SAMPLE_S:
            self._samples.append(self._totals())

    def status(self) -> pb.StreamStatus:
        then, now = self._samples[0], self._totals()
        elapsed_s = max(now.at - then.at, 1e-3)
        wait_s = now.wait_s - then.wait_s
        stage_s = {stage: now.stage_s[stage] - then.stage_s[stage] for stage in STAGES}
        slowest = slowest_stage(stage_s, wait_s=wait_s, elapsed_s=elapsed_s, transport=self._transport)
        stalled_s = now.at - self._starved_since if self._starved else 0.0
        if stalled_s > max(STALLED_S, NOTICEABLE_WAIT * elapsed_s):
            wait_s += stalled_s
            slowest = self._stalled_stage()
        return pb.StreamStatus(
            dataset=title_of(self._start.data),
            grant=self.caller.grant.name,
            peer=self.caller.peer,
            rank=self._start.rank,
            world_size=self._start.world_size,
            epoch=self._epoch,
            step=self._step,
            transport=self._transport,
            rows_per_s=(now.rows - then.rows) / elapsed_s,
            wait_share=min(1.0, wait_s / elapsed_s),
            slowest_stage=slowest,
        )

    @property
    def _starved(self) -> bool:
        """Whether the client wants more, and has taken all that it was sent."""
        return self._open_spans > 0 and not self._unread_chunks

    def _stalled_stage(self) -> str:
        """Work is timed only once it is over, so this goes by what is under way."""
        if not self._stream.building:
            return "storage"
        return max(("ops", "decode", "storage"), key=self._stage_s.__getitem__)

    def _totals(self) -> _Totals:
        stage_s = {**self._stage_s, "ops": self._stage_s["ops"] + self._finishing_s}
        return _Totals(time.monotonic(), self._rows, self._wait_s, stage_s)
