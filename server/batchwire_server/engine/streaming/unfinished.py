"""How rows that a finisher will go on with lie in a body. See `batchwire._shared.children.finishing`.

The body starts as one with no columns. After that come every row's key, then each *share* of rows as a task
made it, and then JSON that says where they all are. The chunk's `arrow` extent is that JSON's. A row that is
in no share is bad.
"""

import functools
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from batchwire._shared.columns import Column, Rows
from batchwire._shared.columns.chunks import ColumnGroups
from batchwire._shared.wire import columns_of, describe_columns
from batchwire.v1 import batchwire_pb2 as pb
from batchwire_server.engine.datasets.open_dataset import OpenDataset
from batchwire_server.engine.streaming.body import Body, Places
from batchwire_server.ops.finish_on_trainer import UnfinishedStage
from batchwire_server.ops.history import History


def is_unfinished(dataset: OpenDataset) -> bool:
    return isinstance(dataset.pipeline.last, UnfinishedStage)


class UnfinishedWriter:
    """Collects one chunk's rows from the threads that make them. Its `ChunkBuild` owns it."""

    def __init__(self, rows: int) -> None:
        self._keys = np.zeros(rows, np.uint64)
        self._datasets: dict[OpenDataset, list[tuple[np.ndarray, Rows]]] = {}

    def expect(self, dataset: OpenDataset, places: Places, keys: np.ndarray) -> None:
        self._keys[places] = keys
        self._datasets.setdefault(dataset, [])

    def add(self, dataset: OpenDataset, places: Places, rows: Rows) -> None:
        self._datasets[dataset].append((np.arange(len(self._keys))[places], rows))

    def write(self, body: Body, chunk: pb.Chunk) -> None:
        datasets = [_write_dataset(body, dataset, shares) for dataset, shares in self._datasets.items()]
        contents = json.dumps({"keys": body.append(self._keys), "datasets": datasets}).encode()
        chunk.arrow.offset, chunk.arrow.bytes = body.append(contents)
        chunk.body_bytes = chunk.arrow.offset + chunk.arrow.bytes
        self._datasets = {}


def _write_dataset(body: Body, dataset: OpenDataset, shares: Sequence[tuple[np.ndarray, Rows]]) -> Any:
    stage = dataset.pipeline.last
    assert isinstance(stage, UnfinishedStage)
    groups, written = ColumnGroups(stage.inputs), []
    for places, rows in shares:  # each is described as a chunk, whose row numbers are its places
        share = pb.Chunk(batch_rows=[len(places)])
        for column in groups.dense:
            values = groups.checked(column, rows[column.name], len(places))
            share.tensors.add(offset=body.append(values)[0], shape=values.shape[1:])
        if groups.others:
            share.arrow.offset, share.arrow.bytes = body.append_arrow(groups.arrow(rows, len(places)))
        share.index.offset, share.index.bytes = body.append(places)
        written.append(body.append(share.SerializeToString()))
    padded = [column for column in stage.inputs if column.padding is not None]
    return {
        "number": stage.dataset,
        "place": stage.place,
        "history": stage.history,
        "rows": dataset.source.layout.rows,
        "options": {name: getattr(dataset.spec, name) for name in ("on_error", "max_bad", "accept")},
        "columns": body.append(describe_columns(pb.Plan(), stage.inputs).SerializeToString()),
        "paddings": [
            (column.name, np.array(column.padding, column.dtype).tobytes().hex(), column.pads_left)
            for column in padded
        ],
        "shares": written,
    }


@dataclass(frozen=True)
class UnfinishedRows:
    """What a chunk holds of one dataset."""

    number: int
    """The dataset's place in its mix."""
    first_place: int
    """That of the first op that is left, in the whole list."""
    history: History
    dataset_rows: int
    options: dict[str, Any]
    """Those of the dataset's arguments that the ops which are left need, as the server resolved them."""
    columns: tuple[Column, ...]
    shares: list[tuple[np.ndarray, Rows]]
    """Places in the chunk, and the rows there, which may be views of the body."""


def read_unfinished(chunk: pb.Chunk, body: np.ndarray) -> tuple[np.ndarray, list[UnfinishedRows]]:
    """Each row's key, and the rows."""

    def part(offset: int, nbytes: int) -> bytes:
        return body[offset : offset + nbytes].tobytes()

    contents, found = json.loads(part(chunk.arrow.offset, chunk.arrow.bytes)), []
    for entry in contents["datasets"]:
        groups = _groups(part(*entry["columns"]), tuple(map(tuple, entry["paddings"])))
        read = (groups.read(pb.Chunk.FromString(part(*extent)), body) for extent in entry["shares"])
        shares = [(places, rows) for rows, places, _ in read]
        history = History.from_json(entry["history"])
        about = entry["number"], entry["place"], history, entry["rows"], entry["options"]
        found.append(UnfinishedRows(*about, tuple(groups.columns), shares))
    return np.frombuffer(part(*contents["keys"]), np.uint64), found


@functools.lru_cache(1024)
def _groups(plan: bytes, paddings: tuple[tuple[str, str, bool], ...]) -> ColumnGroups:
    columns = {column.name: column for column in columns_of(pb.Plan.FromString(plan))}
    for name, text, left in paddings:
        padding = np.frombuffer(bytes.fromhex(text), columns[name].dtype)[0]
        columns[name] = replace(columns[name], padding=padding, pads_left=left)
    return ColumnGroups(tuple(columns.values()))
