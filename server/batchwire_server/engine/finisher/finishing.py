"""The ops that are left of a loader's datasets: bound once, and then run on each chunk."""

import functools
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from batchwire import Dataset
from batchwire._shared.columns.chunks import ColumnGroups
from batchwire._shared.wire import describe_columns
from batchwire.v1 import batchwire_pb2 as pb
from batchwire_server.base import machine
from batchwire_server.base.progress import Progress
from batchwire_server.base.rows import RowContext
from batchwire_server.base.source import RowSource
from batchwire_server.base.threads import FairPool
from batchwire_server.engine.datasets.open_dataset import OpenDataset, first_rows_of
from batchwire_server.engine.datasets.snapshot import common_columns
from batchwire_server.engine.engine import WAITING_THREADS
from batchwire_server.engine.finisher.received import ChunkRows, FirstRow, FirstRowsSource
from batchwire_server.engine.streaming.body import Body, SegmentLender
from batchwire_server.engine.streaming.chunk_build import ChunkBuild, RowTask
from batchwire_server.engine.streaming.stream import CHUNK_S
from batchwire_server.engine.streaming.unfinished import UnfinishedRows, read_unfinished
from batchwire_server.ops import Pipeline
from batchwire_server.python import CodeRegistry

_NO_COLUMNS = ColumnGroups(())


class Finishing:
    """A finisher has one. After `open`, each of its threads calls `finish`, at once."""

    def __init__(self, code: CodeRegistry, specs: Sequence[Dataset], names: Sequence[str]) -> None:
        self._code, self._specs, self._names = code, specs, names
        self._datasets: dict[int, OpenDataset] = {}
        self._groups = _NO_COLUMNS
        self._gathering_pool = FairPool(machine.cpus(), "gather")
        self._waiting_pool = FairPool(WAITING_THREADS, "wait")
        self._row_s = 0.0

    def open(
        self, numbers: Sequence[int], first_row: Callable[[int, int], FirstRow], progress: Progress
    ) -> pb.Plan:
        """Binds these datasets. The plan has just columns. Only this calls `first_row`."""
        sources = [FirstRowsSource(functools.partial(first_row, n)) for n in numbers]
        self._bind([(source.first, source) for source in sources], progress)
        return describe_columns(pb.Plan(), self._groups.columns)

    def finish(
        self, given: pb.Chunk, body: np.ndarray, context: RowContext, segments: SegmentLender
    ) -> pb.Chunk:
        """Writes the finished body in `segments`. `context` lacks only its keys."""
        _, index, source = _NO_COLUMNS.read(given, body)
        if not self._datasets:  # an iterable, whose first rows are those of its first step
            (first,) = read_unfinished(given, body.copy())[1]
            self._bind([(first, ChunkRows(first, index.copy(), mixed=False))], context.progress)
        keys, received = read_unfinished(given, body)
        tasks = []
        for rows in received:
            hold = ChunkRows(rows, index.copy(), mixed=source is not None)
            places = np.arange(len(index)) if source is None else np.flatnonzero(source == rows.number)
            own = replace(context, keys=keys[places])
            where = slice(0, len(index)) if len(places) == len(index) else places
            tasks.append(RowTask(self._datasets[rows.number].over(hold), hold, places, own, where))
        chunk = pb.Chunk(epoch=given.epoch, step=given.step, batch_rows=given.batch_rows, bad=given.bad)
        self._build(
            ChunkBuild(chunk, Body(self._groups, len(index), segments, working_bytes=0), index, source), tasks
        )
        if given.plan.kind == pb.PLAN_KIND_ITERABLE:
            chunk.plan.CopyFrom(given.plan)
            describe_columns(chunk.plan, self._groups.columns)
        return chunk

    def _build(self, build: ChunkBuild, tasks: Sequence[RowTask]) -> None:
        done, rows = threading.Event(), sum(build.chunk.batch_rows)
        build.start(
            tasks,
            done.set,
            ways=min(self._gathering_pool.threads, int(self._row_s * rows / CHUNK_S)),
            owner=self,
            gathering_pool=self._gathering_pool,
            waiting_pool=self._waiting_pool,
        )
        done.wait()
        if build.error:
            raise build.error
        self._row_s = sum(build.seconds.values()) / rows
        build.chunk.stage_s.update(build.seconds)

    def _bind(self, firsts: Sequence[tuple[UnfinishedRows, RowSource]], progress: Progress) -> None:
        bind_map, datasets = functools.partial(self._code.bind_map, progress=progress), {}
        for first, source in firsts:
            spec = replace(self._specs[first.number], **first.options)
            sample = first_rows_of(source, progress)
            pipeline = Pipeline(
                spec.ops,
                source.columns,
                sample,
                bind_map,
                accept=spec.accept,
                first_place=first.first_place,
                history=first.history,
            )
            datasets[first.number] = OpenDataset(spec, source, pipeline)
            if datasets[first.number].fill:
                datasets[first.number].filler(progress)  # now, while its rows can be asked for
        self._groups, self._datasets = ColumnGroups(common_columns(datasets, self._names)), datasets
