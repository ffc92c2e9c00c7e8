"""Several readers with equal columns, laid end to end."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from batchwire._shared.columns import Rows
from batchwire_server.base.rows import BadRows, Destinations, RowContext, groups, join_rows
from batchwire_server.base.source import Source, stored_bytes
from batchwire_server.formats.capabilities import HasPlacement
from batchwire_server.formats.placement import FILE, FIRST, STOP, Placement


class Concat(Source):
    """The members agree in their layouts' flags. A `Cached` or a `Mapped` goes around it, as around a
    reader."""

    def __init__(self, members: Sequence[Source]) -> None:
        self.members, self.columns = members, members[0].columns
        layouts = [member.layout for member in members]
        self.firsts = np.cumsum([0, *(layout.rows for layout in layouts)])
        """The number that each member's row 0 has here, and then the number of rows."""
        self._first_sections = np.cumsum([0, *(len(layout.section_rows) for layout in layouts)])
        row_bytes = sum(layout.rows * layout.row_bytes for layout in layouts) // max(1, int(self.firsts[-1]))
        section_rows = np.concatenate([layout.section_rows for layout in layouts])
        self.layout = replace(layouts[0], section_rows=section_rows, row_bytes=max(1, row_bytes))

    def take(self, rows: np.ndarray, out: Destinations, context: RowContext | None = None) -> Rows:
        pieces, order = [], []
        for member, places, own in self._by_member(rows):
            order.append(np.arange(len(rows))[places])
            try:
                pieces.append(member.take(own, {}))
            except BadRows as error:
                raise BadRows({int(order[-1][at]): cause for at, cause in error.causes.items()}) from None
        return join_rows(pieces, np.concatenate(order))

    def read_parts(self, section: int, start: int, stop: int, part_bytes: int) -> Iterator[Rows]:
        member, own = self.member_at(section)
        return member.read_parts(own, start, stop, part_bytes)

    def sizes(self, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        sizes, counts = np.empty_like(starts), stops - starts
        for member, places, own in self._by_member(starts):
            sizes[places] = stored_bytes(member, own, own + counts[places])
        return np.maximum(sizes - counts * sum(c.row_bytes for c in self.columns if c.fixed), 0)

    def locate(self, row: int) -> str:
        member, _, own = next(self._by_member(np.array([row])))
        return member.locate(int(own[0]))

    def placement(self) -> Placement | None:
        found = [own for m in self.members if isinstance(m, HasPlacement) and (own := m.placement())]
        if len(found) < len(self.members):
            return None
        shifts = np.zeros((len(found), 5), np.int64)
        shifts[:, FIRST] = shifts[:, STOP] = self.firsts[:-1]
        shifts[1:, FILE] = np.cumsum([len(own.files) for own in found[:-1]])
        shifts = shifts.repeat(np.diff(self._first_sections), axis=0)
        tables = {
            c.name: np.concatenate([own.tables[c.name] for own in found]) + shifts for c in self.columns
        }
        first_sections = self._first_sections  # and not self, whose cycle would keep the files mapped

        def confirm(sections: Sequence[int]) -> None:
            for section in sections:
                number = int(first_sections.searchsorted(section, "right")) - 1
                found[number].confirm([section - int(first_sections[number])])

        files = [file for own in found for file in own.files]
        return Placement(found[0].storage, files, self.columns, self.layout.rows, tables, confirm)

    def member_at(self, section: int) -> tuple[Source, int]:
        """The member that has a section, and the section's number there."""
        number = int(self._first_sections.searchsorted(section, "right")) - 1
        return self.members[number], section - int(self._first_sections[number])

    def _by_member(self, rows: np.ndarray) -> Iterator[tuple[Source, np.ndarray | slice, np.ndarray]]:
        for number, places in groups(self.firsts.searchsorted(rows, "right") - 1):
            yield self.members[number], places, rows[places] - self.firsts[number]
