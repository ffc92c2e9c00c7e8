"""Builds and reads the messages of calls: failures, requests, spans and a plan's columns."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NoReturn

import numpy as np
import pyarrow as pa

from batchwire._shared.columns import Column, Kind, dtype_from_text, dtype_to_text
from batchwire._shared.data.dataset import (
    Dataset,
    Mix,
    datasets_of,
    rules_of,
    source_names,
    weights_of,
)
from batchwire._shared.data.shares import weight_units
from batchwire._shared.errors import (
    DataError,
    Denied,
    Error,
    LimitExceeded,
    NotFound,
    RanksDisagree,
    ServerFull,
    Unavailable,
)
from batchwire._shared.position import PlanGrain, Position, Remix, SourcePosition, short_hash
from batchwire._shared.spec import ReadSpec
from batchwire._shared.version import require_protocol
from batchwire.v1 import batchwire_pb2 as pb

SERVICE = "batchwire.v1.LoaderService"

FAILURES: dict[pb.FailureKind, type[Exception]] = {
    pb.FAILURE_KIND_NOT_FOUND: NotFound,
    pb.FAILURE_KIND_DATA: DataError,
    pb.FAILURE_KIND_DENIED: Denied,
    pb.FAILURE_KIND_FULL: ServerFull,  # before its base class
    pb.FAILURE_KIND_LIMIT: LimitExceeded,
    pb.FAILURE_KIND_UNAVAILABLE: Unavailable,
    pb.FAILURE_KIND_RANKS: RanksDisagree,
    pb.FAILURE_KIND_INVALID: ValueError,
}


def raise_failure(failure: pb.Failure) -> NoReturn:
    """A server of another protocol may have misread the request, so its own complaint means nothing."""
    require_protocol("server", failure.protocol, failure.release)
    raise FAILURES.get(failure.kind, Error)(failure.message)


def open_request(spec: ReadSpec, data: pb.Data) -> pb.OpenRequest:
    given = spec.shuffle
    shuffle = pb.Shuffle(block_rows=given.block_rows, window_rows=given.window_rows) if given else None
    if given and spec.saved_grain:
        shuffle = pb.Shuffle(**vars(PlanGrain(*spec.saved_grain)))
    return pb.OpenRequest(data=data, shuffle=shuffle)


def epoch_size(plan: pb.Plan) -> int:
    """What a position counts up to: the rows, or under a `Batching` the batches."""
    return plan.batches if plan.HasField("batches") else plan.rows


def ends_unevenly(spec: ReadSpec, left: int, world_size: int) -> bool:
    """Whether only the server can tell how so many batches make their last steps."""
    return bool(spec.batching and left % world_size and not spec.drop_last)


def start_message(
    spec: ReadSpec, data: pb.Data, digest: str, order_version: int, *, ranks: tuple[int, int]
) -> pb.Start:
    return pb.Start(
        data=data,
        digest=digest,
        order_version=order_version,
        seed=spec.seed,
        rank=ranks[0],
        world_size=ranks[1],
        batch_size=spec.batch_size or 1,
        batches_per_step=spec.batches_per_step,
        last_step=pb.LAST_STEP_DROP if spec.drop_last else pb.LAST_STEP_PAD if spec.pad_last else None,
        rules=spec.rules,
    )


def grain_of(plan: pb.Plan) -> PlanGrain | None:
    shuffle = plan.shuffle
    return (
        PlanGrain(shuffle.block_rows, shuffle.window_rows, shuffle.coarse)
        if plan.HasField("shuffle")
        else None
    )


def first_remix(data: Dataset | Mix, plan: pb.Plan) -> Remix | None:
    """For a named mix: its sources as they stand when a run begins."""
    if not (isinstance(data, Mix) and plan.sources):
        return None
    sources = zip(
        source_names(data), weight_units(weights_of(data)), plan.sources, datasets_of(data), strict=True
    )
    return Remix(
        tuple(
            SourcePosition(
                name,
                _with_given(own.fingerprint, dataset),
                own.batches or own.rows,
                units,
                0,
                own.grain.block_rows,
                own.grain.window_rows,
                rules=int(rules_of(dataset)),
                contents=own.contents,
            )
            for name, units, own, dataset in sources
        )
    )


def _with_given(fingerprint: str, dataset: Dataset) -> str:
    given = getattr(dataset.source, "fingerprint", None)
    return short_hash([fingerprint, given]) if given else fingerprint


def walk_span(position: Position) -> pb.Span:
    """Asks for the rest of the epoch, from a position whose lanes are fixed."""
    assert position.lanes
    shuffle = vars(position.grain) if position.grain else None
    walk = pb.Walk(
        position=position.consumed,
        lanes=position.lanes.count,
        lane_rows=position.lanes.rows,
        shuffle=shuffle,
        first_draw=position.first_draw,
    )
    if remix := position.remix:
        walk.remix.epoch, walk.remix.position = remix.epoch, remix.consumed
        for source in remix.sources:
            walk.remix.sources.add(
                rows=source.rows,
                grain={"block_rows": source.block_rows, "window_rows": source.window_rows},
                kept_lanes=source.kept_lanes,
                kept_grain={"block_rows": source.kept_block_rows, "window_rows": source.kept_window_rows},
            )
    return pb.Span(epoch=position.epoch, step=position.step, walk=walk)


_JAGGED = {b"batchwire.jagged": b"true"}  # a field's metadata in a plan's Arrow schema


def describe_columns(plan: pb.Plan, columns: Sequence[Column]) -> pb.Plan:
    for c in columns:
        dtype = dtype_to_text(c.dtype) if c.kind is not Kind.ARROW else ""
        plan.columns.add(
            name=c.name,
            kind=c.kind,
            dtype=dtype,
            shape=c.shape,
            has_nulls=c.has_nulls,
            masked=c.masked,
            role=c.role,
            lengths=c.lengths,
            pads_left=c.pads_left,
            pad_token=c.pad_token,
            padding=None if c.padding is None else np.array(c.padding, c.dtype).tobytes(),
        )
    typed = [
        pa.field(column.name, column.arrow_type, metadata=_JAGGED if column.jagged else None)
        for column in columns
        if column.arrow_type is not None
    ]
    plan.arrow_schema = pa.schema(typed).serialize().to_pybytes()
    return plan


def columns_of(plan: pb.Plan) -> tuple[Column, ...]:
    schema = pa.ipc.read_schema(pa.py_buffer(plan.arrow_schema))
    types = {field.name: field.type for field in schema}
    jagged = {field.name for field in schema if field.metadata == _JAGGED}
    return tuple(
        Column(
            c.name,
            Kind(c.kind),
            dtype_from_text(c.dtype) if c.dtype else Column.dtype,
            tuple(c.shape),
            types.get(c.name),
            has_nulls=c.has_nulls,
            masked=c.masked,
            jagged=c.name in jagged,
            padding=np.frombuffer(c.padding, dtype_from_text(c.dtype))[0] if c.padding else None,
            role=c.role,
            lengths=c.lengths,
            pads_left=c.pads_left,
            pad_token=c.pad_token if c.HasField("pad_token") else None,
        )
        for c in plan.columns
    )
