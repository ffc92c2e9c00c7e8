"""Which rows a dataset has: `filter`, and then `pack`. Each wraps a `Reader`, and knows no format.

Both must count their rows on opening, by the shards' statistics or else by `scans`. `filtering` keeps the
rows that its `conditions` hold for, and `packing` cuts tokens into rows of one length.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from batchwire import DataError, Dataset
from batchwire_server.formats import OpenContext, Reader


def select(
    open_reader: Callable[[OpenContext], Reader],
    context: OpenContext,
    dataset: Dataset,
    pairing: Sequence[str],
) -> tuple[Reader, Reader]:
    """A reader of the rows as stored, and one of those that the dataset selects.

    `pairing` names the columns of parallel arrays in the order of their shards. Scans are cached by the
    shards, which alone do not say whose they are.
    """
    if pack := dataset.pack:
        context = replace(context, columns=(pack.column,), ragged=frozenset())
    stored = reader = open_reader(context)
    # These are imported late because they load pyarrow's compute functions, which is slow.
    if pack:
        from batchwire_server.selection import packing

        packing.token_dtype(stored, pack)  # a mistake must not wait for the filter's scan
    if dataset.filter:
        from batchwire_server.selection.filtering import filtered

        names = tuple(dict.fromkeys(name for clause in dataset.filter for name, _, _ in clause))
        probe = open_reader(replace(context, columns=names, ragged=frozenset()))
        if not np.array_equal(probe.layout.section_rows, stored.layout.section_rows):
            raise DataError(
                f"In {stored.shards[0].entry.path!r} or its neighbours, the columns {names} "
                "of the filter differ in length from those selected. Filter on columns of equal length."
            )
        reader = filtered(stored, probe, dataset.filter, context, pairing)
    return stored, packing.packed(reader, pack, context) if pack else reader
