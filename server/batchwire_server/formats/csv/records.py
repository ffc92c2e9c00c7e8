"""Finds the records in some CSV text, and parses them into columns of text.

pyarrow does the parsing, but it lets an open quote swallow the rows after it, and its errors give no line.
So the quotes are followed here too, by pyarrow's own rule: one opens a value only at the start of a field.
"""

import codecs
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.csv

from batchwire_server.formats.row_groups.text_groups import BadLine, cut, line_count

_QUOTE, _SPACE, _FEED, _RETURN = b'" \n\r'


class Dialect(NamedTuple):
    delimiter: str
    padded: bool = False
    """Whether a space follows each delimiter, and is no part of the value."""
    quoted: bool = True
    """False where a quote is a character like any other, as in many TSV files."""

    def pieces(self, chunks: Iterator[bytes], path: str, line: int) -> Iterator[bytes]:
        advice = "Does it open a quote that is never closed?"
        return cut(chunks, lambda data: Records(data, self).whole_bytes(), path, advice, line)


class Malformed(BadLine):
    """A ragged row or a stray quote, which another dialect might explain."""


class _Quotes(NamedTuple):
    """The runs of quotes in a text."""

    starts: np.ndarray
    stops: np.ndarray
    opening: np.ndarray
    """Whether each starts a quoted value."""
    inside: np.ndarray
    """Whether a quoted value is open before each run, and then after the last."""


class Records:
    """Text that starts with a record. A record is one line, unless a quoted value holds line ends."""

    def __init__(self, data: bytes, dialect: Dialect) -> None:
        self.data, self._dialect = data, dialect
        self._raw, self._mark = np.frombuffer(data, np.uint8), ord(dialect.delimiter)
        self._ends_field = np.zeros(256, bool)
        self._ends_field[[self._mark, _FEED, _RETURN]] = True

    @cached_property
    def _quotes(self) -> _Quotes:
        raw = self._raw
        places = np.flatnonzero((raw if self._dialect.quoted and b'"' in self.data else raw[:0]) == _QUOTE)
        starts = places[np.diff(places, prepend=-2) != 1]
        stops = places[np.diff(places, append=-1) != 1] + 1
        leads = self._ends_field[raw[starts - 1]] | (starts == 0)
        if self._dialect.padded:
            leads |= (raw[starts - 1] == _SPACE) & (raw.take(starts - 2, mode="clip") == self._mark)
        # An even run changes nothing. An odd one opens or closes a value if it leads a field. Elsewhere it
        # closes a value or is plain text, so that none is open after it.
        odd = (stops - starts) & 1 == 1
        turns = (odd & leads).cumsum()
        inside = np.append(False, (turns - np.maximum.accumulate(turns * (odd & ~leads))) & 1 == 1)
        return _Quotes(starts, stops, leads & ~inside[:-1], inside)

    def _are_quoted(self, places: np.ndarray) -> np.ndarray:
        return self._quotes.inside[self._quotes.starts.searchsorted(places)]

    def _unquoted(self, wanted: np.ndarray) -> np.ndarray:
        """The places of the `wanted` bytes that lie in no quoted value."""
        places = np.flatnonzero(wanted)
        return places[~self._are_quoted(places)]

    def _line_ends(self) -> np.ndarray:
        return self._unquoted((self._raw == _FEED) | (self._raw == _RETURN))

    def whole_bytes(self) -> int:
        """The length of some records that surely end in this text. A line feed may follow its last byte."""
        last = self.data.rfind(b"\n")
        if last > len(self.data) // 2 and not self._are_quoted(np.array([last]))[0]:
            return last + 1
        ends = self._line_ends()
        ends = ends[(self._raw[ends] == _FEED) | (ends < len(self.data) - 1)]
        return int(ends[-1]) + 1 if len(ends) else 0

    def spans(self) -> Iterator[tuple[int, int, int]]:
        """The start, the stop and the number of fields of each record that is not blank."""
        stops = np.append(self._line_ends(), len(self.data))
        widths = np.diff(self._unquoted(self._raw == self._mark).searchsorted(stops), prepend=0) + 1
        for start, stop, width in zip(np.append(0, stops[:-1] + 1), stops, widths, strict=True):
            if not self._is_blank(self.data[start:stop].decode(errors="replace")):
                yield int(start), int(stop), int(width)

    def _is_blank(self, record: str) -> bool:
        return not record.strip(f" \t\x1a{self._dialect.delimiter}")  # DOS ends a file with 0x1a

    def line_of(self, place: int) -> int:
        return line_count(self.data[:place])

    def check_quotes(self) -> None:
        starts, stops, opening, inside = self._quotes
        closing = (inside[:-1] | opening) & ~inside[1:]
        follows = ~self._ends_field[self._raw.take(stops, mode="clip")] & (stops < len(self.data))
        wrong = np.flatnonzero(closing & follows)
        if len(wrong) or inside[-1]:
            opened = starts[np.flatnonzero(opening[: wrong[0] + 1] if len(wrong) else opening)[-1]]
            how = "is not closed at the end of its field" if len(wrong) else "is never closed"
            raise Malformed(
                self.line_of(opened),
                f'opens a quote that {how}. Put the whole value in quotes, and write each quote in it as "". '
                "If that is so already, the file is cut short, or has another `delimiter`",
            )

    def has_bare_quotes(self, width: int) -> bool:
        """Whether the quotes seem to be plain text.

        They do if one lies in a value that is not quoted, or if they join lines that are whole rows already.
        """
        if (~self._quotes.inside[:-1] & ~self._quotes.opening).any():
            return True
        feeds = np.flatnonzero(self._raw == _FEED)
        if width == 1 or not len(lines := np.flatnonzero(self._are_quoted(feeds))):
            return False
        marks = np.flatnonzero(self._raw == self._mark).searchsorted(np.append(feeds, len(self.data)))
        return bool(np.isin(np.diff(marks, prepend=0)[np.union1d(lines, lines + 1)], (0, width - 1)).all())

    def columns(self, width: int, wanted: Sequence[int] = ()) -> list[pa.Array]:
        """The `wanted` columns, or all. An empty value is null. The text must be known to be UTF-8."""
        data, dialect, names = self.data, self._dialect, list(map(str, range(width)))
        if dialect.padded:
            spaces = self._unquoted((self._raw[:-1] == self._mark) & (self._raw[1:] == _SPACE)) + 1
            data = np.delete(self._raw, spaces).tobytes()
        if data.startswith(codecs.BOM_UTF8) or not data.endswith(b"\n"):
            data = b"\n" + data + b"\n"  # pyarrow would drop the mark, and wants a line end
        try:
            table = pyarrow.csv.read_csv(
                pa.BufferReader(data),
                pyarrow.csv.ReadOptions(use_threads=False, block_size=len(data) + 1, column_names=names),
                pyarrow.csv.ParseOptions(
                    delimiter=dialect.delimiter,
                    quote_char=dialect.quoted and '"',
                    newlines_in_values=True,
                    invalid_row_handler=lambda row: "skip" if self._is_blank(row.text) else "error",
                ),
                pyarrow.csv.ConvertOptions(
                    check_utf8=False,
                    column_types=dict.fromkeys(names, pa.string()),
                    null_values=[""],
                    strings_can_be_null=True,
                    include_columns=[names[place] for place in wanted],
                ),
            )
        except pa.ArrowInvalid:
            for start, _, found in self.spans():
                if found != width:
                    raise Malformed(
                        self.line_of(start),
                        f"has {found:,} field{'s' * (found > 1)}, but the first row has {width:,}. Mend that "
                        "line. If the file has a title or another delimiter, pass `skip_rows` or `delimiter`",
                    ) from None
            raise
        return [own.chunk(0) if own.num_chunks == 1 else own.combine_chunks() for own in table.columns]


def filled_rows(columns: Sequence[pa.Array]) -> np.ndarray | None:
    """Which rows have any value, or None if all do. A spreadsheet saves a blank row as delimiters alone."""
    if len(columns) == 1 or not all(column.null_count for column in columns):
        return None
    filled = np.logical_or.reduce([column.is_valid().to_numpy(zero_copy_only=False) for column in columns])
    return None if filled.all() else filled
