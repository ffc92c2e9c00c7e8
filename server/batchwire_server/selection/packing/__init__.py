"""Rows of one length, made from a dataset's documents.

`documents` reads a dataset's rows as tokens. `cutting` lays them end to end and cuts rows wherever they fall,
at the places that `cuts` works out, and `fitting` keeps them whole. `reader` has what the two share.
"""

from batchwire import DataError, Pack
from batchwire._shared.data.rules import Rules
from batchwire_server.formats.capabilities import HasFlatForm
from batchwire_server.formats.reader import OpenContext, Reader
from batchwire_server.selection.packing.cutting import CutArrays, CutDocuments
from batchwire_server.selection.packing.documents import Documents
from batchwire_server.selection.packing.fitting import FittedDocuments
from batchwire_server.selection.packing.reader import PackedReader

_MOST_DROPPED = 0.01


def packed(inner: Reader, pack: Pack, context: OpenContext, pairing: object) -> PackedReader:
    documents, remainder = Documents(inner, pack), pack.remainder
    if context.rules is Rules.V1:
        remainder = remainder or "drop"
    else:
        documents.refuse_second_separator()
    if not pack.split:
        return FittedDocuments(documents, context, pairing)
    if inner.layout.flat:
        arrays = CutArrays(documents, remainder or "drop")
        if remainder is None and (dropped := arrays.dropped_tokens()) > _MOST_DROPPED * inner.layout.rows:
            raise DataError(
                f"Pack would lose {dropped / inner.layout.rows:.1%} of the tokens ({dropped:,} of "
                f"{inner.layout.rows:,}) of the dataset that starts with {inner.shards[0].entry.path!r}, as "
                'the end of each shard fills no row. Pass remainder="drop" to lose them, "pad" to fill those '
                'rows out, or "carry" to let rows run on from one shard into the next.'
            )
        return arrays
    needs_boundaries = pack.separators or pack.positions or pack.segments
    if not needs_boundaries and isinstance(inner, HasFlatForm):
        return CutArrays(Documents(inner.flattened(), pack), remainder or "carry", traced=documents)
    return CutDocuments(documents, remainder or "carry", context, pairing)
