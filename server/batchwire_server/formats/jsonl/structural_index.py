"""Cuts the text of top-level values out of lines that are known to be valid.

That takes numpy far less time than `json.loads` and `json.dumps` would, and holds no GIL.
"""

import json
from collections.abc import Iterable

import numpy as np
import pyarrow as pa

from batchwire._shared.columns.json_text import JSON

_QUOTE, _BACKSLASH, _COLON, _COMMA = b'"\\:,'
DEPTH_STEPS = np.zeros(256, np.int8)
DEPTH_STEPS[list(b"{[")], DEPTH_STEPS[list(b"}]")] = 1, -1


class StructuralIndex:
    """Where the strings of some lines lie, and so which of their brackets, colons and commas count."""

    def __init__(self, data: bytes) -> None:
        self._raw = np.frombuffer(data, np.uint8)
        self._quotes = unescaped_quotes(self._raw)
        self._bounds = np.concatenate([[0], self._quotes, [len(data)]])
        self._bare = _between(self._raw, self._bounds[::2], self._bounds[1::2])
        """The text without its strings. Each leaves its closing quote."""

    def texts(self, names: Iterable[str]) -> dict[str, pa.Array]:
        """The values of these top-level keys, just as each line spells them."""
        import pyarrow.compute as pc  # slow to import, and uniform lines never need it

        bare, steps = self._bare, DEPTH_STEPS.take(self._bare)
        depths = steps.cumsum(dtype=np.int32)
        colons = np.flatnonzero((bare == _COLON) & (depths == 1))
        line_ends = np.flatnonzero((steps < 0) & (depths == 0))
        ends = np.flatnonzero(((bare == _COMMA) & (depths == 1)) | ((steps < 0) & (depths == 0)))
        starts, stops = self._in_raw(colons) + 1, self._in_raw(ends[ends.searchsorted(colons)])
        closing = self._quotes.searchsorted(starts - 1) - 1
        keys = self._strings(self._quotes[closing - 1], self._quotes[closing] + 1).dictionary_encode()
        decoded = [json.loads(key) for key in keys.dictionary.to_pylist()]
        found = {}
        for name in names:
            own = np.array([key == name for key in decoded], bool)[keys.indices.to_numpy()]
            values = pc.ascii_trim_whitespace(self._strings(starts[own], stops[own]))
            places = np.full(len(line_ends), -1)
            # Of a key that comes twice in a line, the last value counts.
            np.maximum.at(places, line_ends.searchsorted(colons[own]), np.arange(len(values)))
            cells = values.take(pa.array(places, mask=places < 0))
            found[name] = pa.ExtensionArray.from_storage(
                JSON, pc.if_else(pc.equal(cells, "null"), None, cells)
            )
        return found

    def _in_raw(self, places: np.ndarray) -> np.ndarray:
        """Convert positions in the text without strings to positions in the whole text."""
        ends = (self._bounds[1::2] - self._bounds[::2]).cumsum()
        spans = ends.searchsorted(places, "right")
        return self._bounds[1::2][spans] - (ends[spans] - places)

    def _strings(self, starts: np.ndarray, stops: np.ndarray) -> pa.Array:
        offsets = np.append(0, (stops - starts).cumsum()).astype(np.int32)
        buffers = [None, pa.py_buffer(offsets), pa.py_buffer(_between(self._raw, starts, stops))]
        return pa.Array.from_buffers(pa.string(), len(starts), buffers)


def unescaped_quotes(raw: np.ndarray) -> np.ndarray:
    quotes = np.flatnonzero(raw == _QUOTE)
    if not len(doubtful := np.flatnonzero((raw[quotes - 1] == _BACKSLASH) & (quotes > 0))):
        return quotes
    slashes = np.flatnonzero(raw == _BACKSLASH)
    firsts = slashes[np.diff(slashes, prepend=-2) != 1]  # of each run
    lengths = quotes[doubtful] - firsts[firsts.searchsorted(quotes[doubtful]) - 1]
    return np.delete(quotes, doubtful[lengths % 2 == 1])


def _between(raw: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    """These spans, which ascend, end to end."""
    lengths = np.diff(np.column_stack([starts, stops]).ravel(), prepend=0, append=len(raw))
    return raw[np.repeat(np.arange(len(lengths)) % 2 == 1, lengths)]
