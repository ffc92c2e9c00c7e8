"""Rows of one length, made from the documents of each shard.

`documents` reads a dataset's rows as tokens. `cutting` lays them end to end and cuts rows wherever they fall,
and `fitting` keeps them whole. `reader` has what the two share.
"""

from batchwire import Pack
from batchwire_server.formats.reader import OpenContext, Reader
from batchwire_server.selection.packing.cutting import CutArrays, CutDocuments
from batchwire_server.selection.packing.documents import Documents
from batchwire_server.selection.packing.fitting import FittedDocuments


def packed(inner: Reader, pack: Pack, context: OpenContext, pairing: object) -> Reader:
    documents = Documents(inner, pack)
    if not pack.split:
        return FittedDocuments(documents, context, pairing)
    needs_boundaries = pack.separators or pack.positions or pack.segments
    if not needs_boundaries and (joined := inner.joined()):
        return CutArrays(Documents(joined, pack), traced=documents)
    return CutArrays(documents) if inner.flat else CutDocuments(documents, context, pairing)
