"""What the readers of packed rows share."""

import numpy as np

from batchwire import DataError
from batchwire._shared.columns import Column, Kind, Rows
from batchwire_server.base import limits
from batchwire_server.base.layout import Layout
from batchwire_server.formats.capabilities import ColumnCost, column_costs
from batchwire_server.formats.reader import Reader
from batchwire_server.selection.packing.documents import Documents

_MARK = np.dtype(np.int32)


class PackedReader(Reader):
    """A reader of packed rows. A subclass says how many rows each of its sections has, and makes them."""

    remainder = "drop"
    """What becomes of the shards' remainders. It is "drop" wherever that would give the same rows."""
    overlong_documents: int | None = None
    """Where documents are kept whole, how many are too long for a row, and so are cut or left out."""

    def __init__(self, documents: Documents, rows: np.ndarray, *, sequential: bool) -> None:
        inner, pack = documents.reader, documents.pack
        self.documents, self.inner, self.pack = documents, inner, pack
        self.format, self.shards, self.warnings = inner.format, inner.shards, inner.warnings
        forms = documents.forms | {name: (_MARK, ()) for name in (pack.positions, pack.segments) if name}
        self.columns = tuple(self._column(name, *form) for name, form in forms.items())
        limits.enforce(int(rows.sum()), limits.DATASET_ROWS, "Packed rows", "Use a larger stride.")
        # The marks are left out, so that adding them changes no order.
        self.layout = Layout(
            rows, max(1, pack.length * documents.token_bytes), sequential, inner.layout.remote
        )

    def _column(self, name: str, dtype: np.dtype, shape: tuple[int, ...]) -> Column:
        pack = self.pack
        marks = {pack.positions: "positions", pack.segments: "segments"}
        role = marks.get(name, "" if pack.split else "packed")
        counted = role == "packed" and np.can_cast(dtype, np.int64)
        pad_token = int(self.documents.pads[name]) if counted else None
        return Column(name, Kind.DENSE, dtype, (pack.length, *shape), role=role, pad_token=pad_token)

    def column_costs(self, section: int) -> dict[str, ColumnCost]:
        """Columns are cut together, so they count as one."""
        costs = column_costs(self.inner, self.first_inner_section(section)).values()
        return {self.columns[0].name: ColumnCost(*map(sum, zip(*costs, strict=True)))} if costs else {}

    def first_inner_section(self, section: int) -> int:
        return section

    def marks(self, stretches: np.ndarray, is_padding: np.ndarray | None = None) -> Rows:
        """`positions` and `segments` for whole rows, from the lengths of the stretches that make them up."""
        length, found = self.pack.length, {}
        starts = stretches.cumsum() - stretches
        if self.pack.positions:
            positions = np.repeat((-(starts % length)).astype(_MARK), stretches).reshape(-1, length)
            positions += np.arange(length, dtype=_MARK)
            for start in starts[is_padding].tolist() if is_padding is not None else ():
                positions[start // length, start % length :] = 0
            found[self.pack.positions] = positions
        if self.pack.segments:
            places = np.arange(len(starts))
            numbers = places + 1 - np.maximum.accumulate(np.where(starts % length == 0, places, 0))
            if is_padding is not None:
                numbers[is_padding] = 0
            found[self.pack.segments] = np.repeat(numbers.astype(_MARK), stretches).reshape(-1, length)
        return found

    def miscounted(self, section: int) -> DataError:
        where = self.locate(int(self.layout.section_starts[section]))
        return DataError(f"The tokens from {where} on are not those that were counted on opening.")

    def locate(self, row: int) -> str:
        section = int(self.layout.section_of(np.asarray(row)))
        shard = self.shard_of(section)
        number = row - int(self.layout.section_starts[self.first_sections[shard]])
        first = self.first_inner_section(section)
        if not self.inner.layout.section_rows[first]:  # nothing but a separator
            return f"packed row {number} of shard {shard}"
        where = self.inner.locate(int(self.inner.layout.section_starts[first]))
        return f"packed row {number} of the shard that holds {where}"
