"""Finds out whether a dataset is sorted by class, from a sample of its label-like columns.

It looks at all the stored columns, whichever are asked for, since the order must not depend on those. Order 4
rests on its answer, so this is as fixed as that order is.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pyarrow as pa
from pyarrow import types as t

from batchwire import DataError, LimitExceeded, NotFound
from batchwire._shared.columns import Column, Kind, Rows
from batchwire._shared.columns.arrow_types import is_text
from batchwire_server.base.limits import KIB, MIB
from batchwire_server.base.progress import Progress
from batchwire_server.engine.datasets.open_dataset import OpenFiles
from batchwire_server.formats import Reader
from batchwire_server.formats.capabilities import HasPages
from batchwire_server.order import SortedRuns
from batchwire_server.order.v1.grain import LARGE_ROW_BYTES, run_rows

PLACES = 8
"""How many stretches of rows are sampled, evenly spread."""
STRETCH_ROWS = 32
"""The rows taken from each, where rows can be read alone."""
MOST_COLUMNS, LABEL_BYTES = 8, 64 * KIB
"""Of a row group's columns, only the few smallest are read, if they are stored in so little."""
LEAST_RUN_BYTES = 2 * MIB
"""With smaller classes than this, a window holds hundreds of them, and a block is no larger than one."""


def sorted_runs(files: OpenFiles, progress: Progress) -> SortedRuns | None:
    """None if the dataset is not sorted, or its rows are shuffled one by one anyway."""
    layout, selection = files.reader.layout, files.selection
    singly = not (layout.sequential or layout.remote) and layout.row_bytes >= LARGE_ROW_BYTES
    if singly or selection.packed:
        return None
    context = replace(
        selection.context, columns=None, ragged=None, comparing=True, progress=progress.unmeasured()
    )
    with suppress(DataError, LimitExceeded, NotFound):  # in a column that may never be read
        every = files.inventory.open(context)
        places = (2 * np.arange(PLACES) + 1) * every.layout.rows // (2 * PLACES)
        names, page_rows = [column.name for column in every.columns if _may_be_label(column)], 0
        if isinstance(every, HasPages):
            section = int(every.layout.section_of(places[0]))
            sizes, page_rows = every.stored_bytes(section), every.page_rows(section)
            names = sorted((name for name in names if sizes[name] <= LABEL_BYTES), key=sizes.__getitem__)
        if not names or not (isinstance(every, HasPages) or every.layout.random_access):
            return None
        labels = files.inventory.open(replace(context, columns=tuple(names[:MOST_COLUMNS])))
        stretches = context.storage.parallel_map(
            lambda row: _stretch(labels, row), places.tolist(), context.progress, remote=layout.remote
        )
        share = layout.rows / every.layout.rows
        found = [rows * share for column in labels.columns if (rows := _run_rows(stretches, column.name))]
        if shortest := min((rows for rows in found if rows * layout.row_bytes >= LEAST_RUN_BYTES), default=0):
            return SortedRuns(max(1, round(shortest)), page_rows and max(1, round(page_rows * share)))
    return None


def _may_be_label(column: Column) -> bool:
    if column.kind is Kind.ARROW:
        kind = column.arrow_type
        return t.is_integer(kind) or t.is_boolean(kind) or t.is_dictionary(kind) or is_text(kind)
    return column.kind is Kind.DENSE and not column.shape and column.dtype.kind in "biufUS"


def _stretch(reader: Reader, row: int) -> tuple[int, list[Rows]]:
    """How far apart the rows of a sample lie, and the sample. It spans about two blocks, from `row` on."""
    layout = reader.layout
    if layout.random_access:
        apart = max(1, 2 * run_rows(layout, coarse=True) // STRETCH_ROWS)
        return apart, [reader.take(np.arange(row, min(row + apart * STRETCH_ROWS, layout.rows), apart), {})]
    first = int(layout.section_of(np.array(row)))
    sections = first + np.flatnonzero(layout.section_rows[first:])[:2]
    parts = (reader.read(section, 0, int(layout.section_rows[section]), MIB) for section in sections.tolist())
    return 1, [part for own in parts for part in own]


def _run_rows(stretches: Sequence[tuple[int, list[Rows]]], name: str) -> float:
    """The mean length of a run of equal values. 0 unless they change far less often than in a shuffle."""
    pieces = [list(_comparable(parts, name)) for _, parts in stretches]
    joined = pa.concat_arrays([piece for own in pieces for piece in own])
    codes = joined.dictionary_encode(null_encoding="encode").indices.to_numpy()
    edges = np.cumsum([sum(map(len, own)) for own in pieces])[:-1]
    changes = sum(np.count_nonzero(np.diff(own)) for own in np.split(codes, edges))
    by_chance = len(codes) - int(np.square(np.bincount(codes)).sum()) / len(codes)
    # A stretch of whole sections misses the change at its end, which tells if a class is about one section.
    unseen = len(stretches) if len(stretches) <= changes < 2 * len(stretches) else 0
    runs = max(changes + unseen, 1)
    return stretches[0][0] * len(codes) / runs if 4 * (changes + 1) < by_chance else 0.0


def _comparable(parts: Sequence[Rows], name: str) -> Iterator[pa.Array]:
    for values in (part[name] for part in parts):
        array = pa.array(values) if isinstance(values, np.ndarray) else values
        yield array.dictionary_decode() if t.is_dictionary(array.type) else array
