"""`filter` and then `pack`, over a reader of any format."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from batchwire._shared.dataset import Filter, Pack
from batchwire_server.formats.reader import OpenContext, Reader


def select(
    make: Callable[[OpenContext], Reader],
    context: OpenContext,
    filter: Filter | None,
    pack: Pack | None,
    pairing: Sequence[str] = (),
) -> Reader:
    """`make` builds the plain reader for a context.

    `pairing` names the columns of parallel arrays in the order of their shards. Scans are cached by the
    shards, which alone do not say whose they are.
    """
    if pack is not None:
        context = replace(context, columns=(pack.column,), ragged=frozenset())
    plain = reader = make(context)
    # These are imported late because they load pyarrow's compute functions, which is slow.
    if pack is not None:
        from batchwire_server.selection import packing

        packing.token_dtype(plain, pack)  # a mistake must not wait for the filter's scan
    if filter is not None:
        from batchwire_server.selection.filtering import filtered

        names = tuple(dict.fromkeys(name for clause in filter for name, _, _ in clause))
        reader = filtered(
            plain, make(replace(context, columns=names, ragged=frozenset())), filter, context, pairing
        )
    return reader if pack is None else packing.packed(reader, plain, pack, context)
