"""What makes an embedded server a finisher: its datasets' rows come from another server, the *upstream*.

`batchwire._shared.finishing` says why. It reaches that server as a loader does, with the same failover. It
sets no timeout of its own, but passes on every sign of life and every problem, so that the loader's applies.
"""

import contextlib
import functools
import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Literal

import numpy as np

from batchwire import DataError, Dataset, Server
from batchwire._shared.columns import Rows
from batchwire._shared.columns.chunks import ColumnGroups
from batchwire._shared.data.dataset import datasets_of
from batchwire._shared.data_messages import data_from_message
from batchwire._shared.errors import InvalidRequest
from batchwire._shared.finishing import FinishOnTrainer, datasets_in
from batchwire._shared.wire import columns_of, describe_columns
from batchwire._transport.calls import OpenCall
from batchwire._transport.feed import Feed
from batchwire._transport.replicas import Replicas
from batchwire.v1 import batchwire_pb2 as pb
from batchwire_server.base.layout import Layout
from batchwire_server.base.progress import Progress
from batchwire_server.base.rows import BadRows, Destinations, RowContext
from batchwire_server.base.source import Source
from batchwire_server.engine.datasets.catalog import Grant
from batchwire_server.engine.datasets.identity import columns_hash
from batchwire_server.engine.datasets.open_dataset import OpenDataset, first_rows_of
from batchwire_server.engine.datasets.snapshot import common_columns
from batchwire_server.ops import FileScope, Pipeline, require_one_rate
from batchwire_server.ops.history import History
from batchwire_server.python.registry import CodeRegistry
from batchwire_server.storage import Access, Storage

NO_COLUMNS = ColumnGroups(())


class Upstream:
    """Stands in for the engine's `SnapshotCache`. A finisher serves one loader, and so has one snapshot."""

    def __init__(self, code: CodeRegistry, server: Server, rank: int) -> None:
        self.server, self.rank, self.code = server, rank, code
        self._snapshot: UpstreamSnapshot | None = None

    def open(
        self,
        data: pb.Data,
        grant: Grant,
        progress: Progress,
        digest: str | None = None,
        file_keys: bytes = b"",
    ) -> "UpstreamSnapshot":
        snapshot = self._snapshot
        if not (snapshot and digest == snapshot.digest):
            snapshot = UpstreamSnapshot(self, data, (digest or "").rpartition(".")[0], file_keys, progress)
        if digest not in (None, snapshot.digest):
            raise DataError("Map's function gives other columns than it did when the dataset was opened.")
        self._snapshot = snapshot
        return snapshot


class UpstreamSnapshot:
    """The upstream's snapshot, with the ops that are left of each dataset."""

    def __init__(
        self, upstream: Upstream, data: pb.Data, digest: str, file_keys: bytes, progress: Progress
    ) -> None:
        self._server, self._code = upstream.server, upstream.code
        self._data, self._rest = _cut(data, upstream.code)
        self._replicas = Replicas(self._server, rank=upstream.rank, job=self._data.SerializeToString())
        self._plan = plan = self._ask(pb.OpenRequest(digest=digest, file_keys=file_keys), progress)
        self.datasets: dict[int, OpenDataset] = {}
        """By their place in the mix. Those with no rows are missing, and an iterable is until its first
        step."""
        self.groups = NO_COLUMNS
        start = pb.Start(order_version=plan.order_version, batch_size=1, world_size=1)
        with contextlib.ExitStack() as stack:
            feed = functools.cache(lambda: stack.enter_context(contextlib.closing(self.feed(start, 1))))
            sources = {
                n: _FirstRows(feed, n, own.plan) for n, own in enumerate(plan.unfinished) if own.plan.rows
            }
            self.bind(plan, sources, progress)
        self.digest = f"{plan.digest}.{columns_hash(self.groups.columns)}"

    def answer(self, request: pb.OpenRequest, progress: Progress) -> pb.Plan:
        request.digest, request.file_keys = self._plan.digest, self._plan.file_keys
        asks_more = any(map(request.HasField, ("shuffle", "locate", "span")))
        return self.finished(self._ask(request, progress) if asks_more else self._plan)

    def finished(self, plan: pb.Plan) -> pb.Plan:
        """One of the upstream's plans, with the columns that the rest of the ops make."""
        ours = pb.Plan()
        ours.CopyFrom(plan)
        ours.digest = self.digest
        del ours.unfinished[:]
        return describe_columns(ours, self.groups.columns)

    def bind(self, plan: pb.Plan, sources: Mapping[int, Source], progress: Progress) -> None:
        """Bind the rest of these datasets' ops, given sources of their first rows."""
        bind_map, datasets = functools.partial(self._code.bind_map, progress=progress), {}
        for number, source in sources.items():
            done = plan.unfinished[number]
            on_error: Literal["fill", "raise"] = "fill" if done.plan.fill_on_error else "raise"
            spec = replace(
                self._rest[number], on_error=on_error, max_bad=done.max_bad, accept=list(done.accept)
            )
            history, sample = History.from_json(json.loads(done.history)), first_rows_of(source, progress)
            pipeline = Pipeline(
                spec.ops,
                source.columns,
                sample,
                bind_map,
                accept=spec.accept,
                first_place=done.ops,
                history=history,
                scope=FileScope(Storage(), Access()),
                same_on_all_ranks=plan.kind != pb.PLAN_KIND_ITERABLE,
            )
            datasets[number] = OpenDataset(spec, source, pipeline)
            if datasets[number].fill:
                datasets[number].filler(progress)  # now, while its rows can be asked for
        require_one_rate(dataset.pipeline for dataset in datasets.values())
        if datasets:
            self.groups, self.datasets = (
                ColumnGroups(common_columns(datasets, self._data.mix.names)),
                datasets,
            )

    def feed(self, start: pb.Start, prefetch: int) -> Feed[np.ndarray]:
        """A running Read of the upstream, which gives each chunk's body."""
        theirs = pb.Start()
        theirs.CopyFrom(start)
        theirs.data.CopyFrom(self._data)
        theirs.digest, theirs.file_keys = self._plan.digest, self._plan.file_keys
        feed = Feed[np.ndarray](
            self._replicas,
            theirs,
            lambda chunk, body, copy: body.copy() if copy else body,
            replace(self._server, timeout_s=math.inf),
            prefetch=prefetch,
            resumable=self._plan.kind != pb.PLAN_KIND_ITERABLE,
        )
        feed.start()
        return feed

    def _ask(self, request: pb.OpenRequest, progress: Progress) -> pb.Plan:
        request.data.CopyFrom(self._data)
        with contextlib.closing(OpenCall(self._replicas, math.inf, request)) as call, _as_our_errors():
            call.start()
            return call.result(functools.partial(relay, progress))


class _FirstRows(Source):
    """A dataset's first rows, one at a time, for ops to learn their types from and for its filler."""

    def __init__(self, feed: Callable[[], Feed[np.ndarray]], number: int, plan: pb.Plan) -> None:
        self._feed, self._number, self.columns = feed, number, columns_of(plan)
        self.layout = Layout(np.array([plan.rows]), row_bytes=1)

    def take(self, rows: np.ndarray, out: Destinations, context: RowContext | None = None) -> Rows:
        assert context
        self._feed().submit(pb.Span(sample=pb.RowNumber(source=self._number, row=rows.item())))
        chunk, body = receive(self._feed(), context.progress)
        if not chunk.shares:
            raise BadRows({0: chunk.bad[0].cause})
        return ColumnGroups(self.columns).read(chunk.shares[0].rows, body.copy())[0]

    def locate(self, row: int) -> str:
        return f"row {row}"


def receive(
    feed: Feed[np.ndarray], progress: Progress, trainer_wait_s: float = 0.0
) -> tuple[pb.Chunk, np.ndarray]:
    with _as_our_errors():
        chunk, body, _ = feed.take(functools.partial(relay, progress), trainer_wait_s)
    return chunk, body


def relay(progress: Progress, theirs: pb.Progress) -> None:
    """Show the loader what a call to the upstream shows."""
    progress.task, progress.done, progress.total = theirs.task, theirs.done, theirs.total
    progress.problem, progress.ticks = theirs.problem, progress.ticks + theirs.ticks
    progress.check()


@contextlib.contextmanager
def _as_our_errors() -> Iterator[None]:
    """The client's side raises the server's `InvalidRequest` as a plain `ValueError`."""
    try:
        yield
    except ValueError as error:
        raise InvalidRequest(str(error)) if type(error) is ValueError else error from None


def _cut(data: pb.Data, code: CodeRegistry) -> tuple[pb.Data, Sequence[Dataset]]:
    """The data that the upstream can make, and for each of its datasets one with the ops that are left."""
    theirs, rest = pb.Data(), []
    theirs.CopyFrom(data)
    for dataset, spec in zip(datasets_in(theirs), datasets_of(data_from_message(data)), strict=True):
        ours = [
            op.name == "Chat" or (op.name == "Map" and bool(code.get(op.arguments["f"].text)))
            for op in dataset.ops
        ]
        first = [*ours, True].index(True)
        rest.append(Dataset("unfinished", ops=spec.ops[first:]))
        del dataset.ops[first:]
        dataset.ops.add(
            name=FinishOnTrainer.__name__, arguments={"mapped": pb.Value(boolean=bool(rest[-1].ops))}
        )
    return theirs, rest
