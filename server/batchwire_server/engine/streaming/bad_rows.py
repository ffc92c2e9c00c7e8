"""How a chunk tells its reader of its bad rows. `batchwire._shared.bad_rows` is the other side."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import xxhash

from batchwire._shared.bad_rows import LEAST_BAD_ROWS
from batchwire.v1 import batchwire_pb2 as pb
from batchwire_server.base.rows import kind_of
from batchwire_server.engine.datasets.open_dataset import Fault

MOST_CAUSES = 8
"""Of one dataset, that a chunk spells out. A cause may be a whole traceback."""


class BadRow(NamedTuple):
    place: int
    """In the chunk."""
    row: int
    fault: Fault
    max_bad: float


def describe_bad_rows(chunk: pb.Chunk, bad: Sequence[BadRow], source: np.ndarray | None) -> None:
    """`source` has each place's dataset, in a mix."""
    ends = np.cumsum(chunk.batch_rows)
    groups: dict[tuple[int, int, int], list[BadRow]] = {}
    for each in sorted(bad):
        batch = int(ends.searchsorted(each.place, "right"))
        kind = xxhash.xxh3_64_intdigest(kind_of(each.fault.cause).encode(errors="replace"))
        groups.setdefault((batch, 0 if source is None else int(source[each.place]), kind), []).append(each)
    spelt, causes = set[tuple[int, int]](), Counter[int]()
    for (batch, number, kind), rows in groups.items():
        group = chunk.bad.add(batch=batch, source=number, max_bad=rows[0].max_bad, count=len(rows), kind=kind)
        group.rows.extend(sorted({each.row for each in rows})[:LEAST_BAD_ROWS])
        if (number, kind) not in spelt and causes[number] < MOST_CAUSES:
            group.where, group.cause = map(_encodable, rows[0].fault)
            spelt.add((number, kind))
            causes[number] += 1
    chunk.bad_rows += len(bad)


def _encodable(text: str) -> str:
    """A file's name need not be UTF-8."""
    return text.encode(errors="backslashreplace").decode()
