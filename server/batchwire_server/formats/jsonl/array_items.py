"""Reads the items of a file's one JSON array, by rewriting runs of them as JSON Lines.

A piece starts after the array's bracket or after one of its commas. It ends with such a comma, or with the
closing bracket.
"""

from collections.abc import Iterator

import numpy as np

from batchwire_server.base import limits
from batchwire_server.formats.jsonl.lines import Lines
from batchwire_server.formats.jsonl.structural_index import DEPTH_STEPS, unescaped_quotes
from batchwire_server.formats.row_groups.text_groups import BadLine, cut

_SPACE, _TAB, _FEED, _COMMA, _BRACE = b" \t\n,{"
_BLANK = b" \t\r\n"
_MARKS = bytes(byte in b",[]{}" for byte in range(256))


def item_pieces(chunks: Iterator[bytes], path: str) -> Iterator[bytes]:
    advice = "Is it an array of objects, with every quote and bracket closed?"
    return cut(chunks, lambda data: Items(data, path).whole_bytes(), path, advice)


class _ItemLines(Lines):
    @staticmethod
    def advice(line: bytes) -> str:
        return 'Each item of the array must be an object, such as {"text": ...}, and the file must be whole'


class Items:
    """Text that starts with an item of the array."""

    def __init__(self, data: bytes, path: str) -> None:
        self._data, self._raw = data, np.frombuffer(data, np.uint8)
        marks = np.flatnonzero(np.frombuffer(data.translate(_MARKS), bool))
        self._marks = marks[unescaped_quotes(self._raw).searchsorted(marks) & 1 == 0]
        """The places of the brackets and commas that lie in no string."""
        found = self._raw[self._marks]
        depths = DEPTH_STEPS.take(found).cumsum(dtype=np.int32)
        self.closed = bool((depths < 0).any())
        """Whether the array ends in this text."""
        inner = int(np.argmax(depths < 0)) if self.closed else len(depths)
        self._end = int(self._marks[inner]) if self.closed else len(data)
        self._commas = np.flatnonzero((found[:inner] == _COMMA) & (depths[:inner] == 0))
        """Which of the marks lie between items."""
        most = int(np.diff(self._commas, prepend=0, append=inner).max()) // 2  # a value has one or two
        advice = "Store arrays so large as parquet or npy."
        limits.enforce(most, limits.LINE_VALUES, f"Values in an item of {path!r}", advice)

    def _has_sequel(self) -> bool:
        return self.closed and self._data[self._end :].rstrip(_BLANK) != b"]"

    def whole_bytes(self) -> int:
        """The length up to the last comma between items. Text that is sure to be refused is all taken."""
        if self._has_sequel():
            return len(self._data)
        return int(self._marks[self._commas[-1]]) + 1 if len(self._commas) else 0

    def lines(self) -> Lines:
        """A line for each item. A tab replaces the items' own line feeds, as no string may hold either."""
        raw = self._raw[: self._end].copy()
        raw[raw == _FEED] = _TAB
        raw[commas := self._marks[self._commas]] = _FEED
        # Lines are parsed far sooner if each starts with its brace.
        nexts = self._marks.take(self._commas + 1, mode="clip")
        moved = (self._raw[nexts] == _BRACE) & np.isin(self._raw[nexts - 1], list(_BLANK))
        raw[commas[moved]], raw[nexts[moved] - 1] = _SPACE, _FEED
        lines = _ItemLines(raw.tobytes().lstrip(b" \t\r") or b"\n")
        if self._has_sequel():
            lines.objects()  # whose fault would come first
            raise BadLine(
                lines.count - 1, "is followed by more than the array's end. Keep one array in a file"
            )
        return lines
