"""A finisher's producer: it passes the loader's spans on, and runs the rest of the ops on what comes back."""

import contextlib

import numpy as np

from batchwire._shared.columns import Column
from batchwire._shared.columns.chunks import ColumnGroups
from batchwire._shared.wire import columns_of
from batchwire.v1 import batchwire_pb2 as pb
from batchwire_server.base.rows import RowContext, groups
from batchwire_server.engine.sources.in_memory import InMemory
from batchwire_server.engine.streaming.chunk_build import RowTask
from batchwire_server.engine.streaming.stream import Cost, Stream
from batchwire_server.engine.upstream import NO_COLUMNS, UpstreamSnapshot, receive


def finish(stream: Stream, start: pb.Start, snapshot: UpstreamSnapshot) -> None:
    """Runs on the stream's own thread, until the stream ends."""
    first = stream.next_span()
    open_spans, told_wait_s, stage_s = 1, 0.0, dict[str, float]()
    with contextlib.closing(snapshot.feed(start, max(stream.most_credits, 1))) as feed:
        feed.submit(first)
        while True:
            while stream.queued_span() is not None or not open_spans:
                feed.submit(stream.next_span())
                open_spans += 1
            stream.wait_for_credit(0)
            told_wait_s += (wait_s := stream.client_wait_s - told_wait_s)
            given, body = receive(feed, stream.progress, wait_s)
            open_spans -= given.last
            stream.count_seconds(
                **{stage: max(s - stage_s.get(stage, 0), 0) for stage, s in given.stage_s.items()}
            )
            stage_s = dict(given.stage_s) or stage_s
            chunk = pb.Chunk(upstream_transport=feed.transport, upstream_reconnects=feed.failures)
            chunk.MergeFrom(given)
            for name in "shares", "keys", "plan", "segment":
                chunk.ClearField(name)
            if given.batch_rows:
                _submit(stream, start, snapshot, chunk, given, body)
            else:
                stream.submit_empty(chunk)


def _submit(
    stream: Stream,
    start: pb.Start,
    snapshot: UpstreamSnapshot,
    chunk: pb.Chunk,
    given: pb.Chunk,
    body: np.ndarray,
) -> None:
    _, index, source = NO_COLUMNS.read(given, body)
    keys, numbers = np.ndarray(len(index), np.uint64, body, given.keys.offset), index.copy()

    def locate(place: int) -> str:
        dataset = "the dataset" if source is None else f"dataset {source[place]} of the mix"
        return f"row {numbers[place]} of {dataset}" if numbers[place] >= 0 else f"a filler of {dataset}"

    def rows_of(columns: tuple[Column, ...], share: pb.Share | None) -> InMemory:
        rows, places, _ = ColumnGroups(columns).read(share.rows, body) if share else ({}, index[:0], None)
        return InMemory(columns, rows, places, locate)

    if given.HasField("plan"):  # an iterable, whose first rows are those of its first step
        if not snapshot.datasets:
            body = body.copy()
            first = rows_of(columns_of(given.plan.unfinished[0].plan), next(iter(given.shares), None))
            snapshot.bind(given.plan, {0: first}, stream.progress)
        chunk.plan.CopyFrom(snapshot.finished(given.plan))
    sources = np.zeros(len(index), np.int32) if source is None else source
    received: dict[int, InMemory] = {}
    for share in given.shares:
        rows = rows_of(snapshot.datasets[share.source].source.columns, share)
        received |= dict.fromkeys(np.unique(sources[rows.numbers]).tolist(), rows)
    tasks = []
    for number, own in groups(sources):
        dataset, places = snapshot.datasets[number], slice(0, len(index)) if isinstance(own, slice) else own
        dataset = dataset.over(received.get(number) or rows_of(dataset.source.columns, None))
        context = RowContext(keys[places], stream.progress, given.epoch, start.rank, start.world_size)
        tasks.append(RowTask(dataset, np.arange(len(index))[places], context, places))
    stream.submit(chunk, snapshot.groups, tasks, index, source, Cost())
