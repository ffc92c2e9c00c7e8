"""What a `Batching` needs to know of each row, from a scan of the columns that it names.

It is all kept in memory, so each number is stored in the narrowest type that holds it.
"""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import pyarrow as pa
from pyarrow import types as t

from batchwire import DataError
from batchwire._shared.columns import Column, Kind, Values
from batchwire._shared.columns.arrow_types import is_any_list, is_list_view
from batchwire._shared.columns.from_arrow import plain
from batchwire._shared.columns.json_text import is_json, parsed
from batchwire._shared.errors import InvalidRequest
from batchwire_server.base.hashing import scramble
from batchwire_server.formats.capabilities import HasLengths
from batchwire_server.formats.reader import OpenContext, Reader
from batchwire_server.selection import scans
from batchwire_server.selection.comparing import Comparison
from batchwire_server.selection.fields import NamedField
from batchwire_server.selection.group_split import value_codes

_TYPES = tuple(map(np.dtype, ("u1", "<u2", "<u4", "<f4", "<f8")))
"""A section's lengths are stored after one byte that says which of these they have."""


def row_lengths(probe: Reader, name: str, budget: float, context: OpenContext, pairing: object) -> np.ndarray:
    """Raises unless each is a number from 0 to `budget`."""
    field = NamedField(name, probe.columns)
    measure = _measurer(field.column)

    def read(section: int) -> bytes:
        whole = field.column in probe.columns and isinstance(probe, HasLengths)
        known = probe.lengths(section, name) if whole else None  # type: ignore[attr-defined]
        if not isinstance(known, np.ndarray):
            known = np.concatenate(
                [measure(field.values(part)) for part in scans.parts(probe, section, context)]
            )
        with np.errstate(all="ignore"):
            number = next(n for n, kind in enumerate(_TYPES) if _holds(kind, known))
        return bytes([number]) + known.astype(_TYPES[number]).tobytes()

    found = []
    for first, rows, result in _sections(
        probe, scans.scan(probe, context, "measuring rows", ("length", name, pairing), read)
    ):
        if not result or result[0] >= len(_TYPES):
            raise scans.damaged()
        found.append(lengths := scans.numbers_in(memoryview(result)[1:], _TYPES[result[0]], rows))
        if len(bad := np.flatnonzero(~((lengths >= 0) & (lengths <= np.float64(budget))))):
            raise _bad_length(name, probe.locate(first + int(bad[0])), float(lengths[bad[0]]), budget)
    return np.concatenate(found or [np.zeros(0, np.uint8)])


def row_groups(probe: Reader, names: Sequence[str], context: OpenContext, pairing: object) -> np.ndarray:
    """A number for each row, counted from 0, that is equal where these columns are."""
    fields = [NamedField(name, probe.columns) for name in names]
    comparisons = [Comparison(field.column, user="Batching's `same`") for field in fields]

    def read(section: int) -> bytes:
        """How many distinct hashes the section has, then those, and then each row's place among them."""
        hashes = []
        for part in scans.parts(probe, section, context):
            own: int | np.ndarray = 0
            for field, comparison in zip(fields, comparisons, strict=True):
                own = scramble(own, value_codes(comparison, field.values(part)))
            hashes.append(own)
        distinct, places = np.unique(np.concatenate(hashes), return_inverse=True)
        pieces = (
            np.array(len(distinct), "<u8"),
            distinct.astype("<u8"),
            places.astype(_numbering(len(distinct))),
        )
        return b"".join(piece.tobytes() for piece in pieces)

    sections = []
    for first, rows, result in _sections(
        probe, scans.scan(probe, context, "grouping rows", ("same", names, pairing), read)
    ):
        count, data = int.from_bytes(result[:8], "little"), memoryview(result)[8:]
        distinct = scans.numbers_in(data[: 8 * count], "<u8", count)
        places = scans.numbers_in(data[8 * count :], _numbering(count), rows)
        if places.max() >= count:
            raise scans.damaged()
        sections.append((first, distinct, places))
    with context.progress.computing("grouping rows"):
        every = np.unique(
            np.concatenate([np.zeros(0, np.uint64), *(distinct for _, distinct, _ in sections)])
        )
        groups = np.empty(probe.layout.rows, _numbering(len(every)))
        for first, distinct, places in sections:
            groups[first : first + len(places)] = every.searchsorted(distinct)[places]
    return groups


def _sections(probe: Reader, results: Sequence[bytes]) -> Iterator[tuple[int, int, bytes]]:
    """For each section that has rows: its first row, how many it has, and its result."""
    layout = probe.layout
    every = zip(layout.section_starts.tolist(), layout.section_rows.tolist(), results, strict=False)
    return (section for section in every if section[1])


def _numbering(count: int) -> np.dtype:
    return np.min_scalar_type(count).newbyteorder("<")


def _holds(kind: np.dtype, lengths: np.ndarray) -> bool:
    return kind is _TYPES[-1] or bool((lengths.astype(kind) == lengths).all())


def _measurer(column: Column) -> Callable[[Values], np.ndarray]:
    """What gives the lengths of some of a column's rows. A null's is NaN."""
    kind = column.arrow_type
    if column.kind is Kind.RAGGED and column.shape:
        return lambda cells: np.array([np.nan if cell is None else len(cell) for cell in cells], float)
    if column.kind is Kind.DENSE and column.shape:
        return lambda values: np.full(len(values), float(values.shape[1]))
    if column.kind is Kind.DENSE and column.dtype.kind in "iuf":
        return lambda values: values.astype(float)
    if column.kind is Kind.ARROW and is_json(kind):
        return lambda cells: np.array(list(map(_json_length, parsed(cells))), float)
    if column.kind is Kind.ARROW and (is_any_list(kind) or is_list_view(kind)):
        import pyarrow.compute as pc

        return lambda lists: _floats(pc.list_value_length(lists))
    if column.kind is Kind.ARROW and any(test(kind) for test in (t.is_integer, t.is_floating, t.is_decimal)):
        return lambda numbers: _floats(plain(numbers))
    raise InvalidRequest(
        f"Batching's length must name a column of lists or of numbers, but {column.name!r} is "
        f"{column.describe()}. It is read before any op, so store the tokens, as `batchwire tokenize` does, "
        "or store each row's length."
    )


def _floats(numbers: pa.Array) -> np.ndarray:
    return numbers.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)


def _json_length(value: object) -> float:
    return len(value) if isinstance(value, list) else value if type(value) in (int, float) else np.nan  # type: ignore[return-value]


def _bad_length(name: str, where: str, length: float, budget: float) -> DataError:
    if length > budget:
        return DataError(
            f"The length in column {name!r} of {where} is {length:,.10g}, which is over the whole budget of "
            f"{budget:,.10g}. Raise the budget, or leave such rows out with a filter on a stored length."
        )
    return DataError(
        f"The length in column {name!r} of {where} is "
        f"{'null or NaN' if np.isnan(length) else f'{length:g}'}. Batching needs lengths of 0 or more: mend "
        "it, or leave the row out with a filter."
    )
