"""The rows that a scan has found to match, as a filter's do."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
import xxhash

from batchwire_server.base.layout import Layout
from batchwire_server.base.rows import groups
from batchwire_server.selection import scans
from batchwire_server.selection.subsets import Subset

NONE_KEPT, ALL_KEPT, _SOME = b"", b"*", b"?"
"""How a section's result starts. After `_SOME` comes a bit for each row."""
_RUN_BYTES = 64
_BITS = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1)
_PLACES = np.argsort(1 - _BITS, axis=1, kind="stable")  # [byte, n] is where the byte's nth set bit is


def packed_masks(masks: Iterable[np.ndarray]) -> bytes:
    """One section's result for `Matches`, from the masks of its parts."""
    packed, left, some, every = [_SOME], np.zeros(0, bool), False, True
    for mask in masks:
        some, every = some or bool(mask.any()), every and bool(mask.all())
        mask = np.concatenate([left, mask])
        whole = len(mask) // 8 * 8
        packed.append(np.packbits(mask[:whole]).tobytes())
        left = mask[whole:]
    return NONE_KEPT if not some else ALL_KEPT if every else b"".join([*packed, np.packbits(left).tobytes()])


class Matches(Subset):
    """A bit for each row of the sections that are kept only in part."""

    def __init__(self, whole: Layout, results: Sequence[bytes]) -> None:
        self.whole = whole
        counts = np.where([result == ALL_KEPT for result in results], whole.section_rows, 0).astype(np.int64)
        self._bits: dict[int, _Bits] = {}
        for section, result in enumerate(results):
            if result.startswith(_SOME):
                self._bits[section] = bits = _Bits(result[1:], int(whole.section_rows[section]))
                counts[section] = bits.count
        self.layout = replace(whole, section_rows=counts)

    def rows(self, numbers: np.ndarray) -> np.ndarray:
        sections = self.layout.section_of(numbers)
        within = numbers - self.layout.section_starts[sections]
        for section, places in groups(sections):
            if bits := self._bits.get(section):
                within[places] = bits.rows(within[places])
        return self.whole.section_starts[sections] + within

    def mask(self, section: int, start: int, stop: int) -> np.ndarray:
        if bits := self._bits.get(section):
            return bits.mask(start, stop)
        return np.full(stop - start, self.layout.section_rows[section] > 0)

    def key(self, section: int) -> str:
        bits = self._bits.get(section)
        return bits.hash if bits else str(self.layout.section_rows[section])


class _Bits:
    def __init__(self, data: bytes, rows: int) -> None:
        bits = scans.numbers_in(data, "u1", -(-rows // 8))
        if bits[-1] & (1 << -rows % 8) - 1:  # which would stand for rows past the end
            raise scans.damaged()
        self._runs = np.pad(bits, (0, -len(bits) % _RUN_BYTES)).reshape(-1, _RUN_BYTES)
        self._before = np.append(0, _ones(self._runs).sum(1, np.int64).cumsum())
        self.count, self.hash = int(self._before[-1]), xxhash.xxh3_128_hexdigest(data)

    def mask(self, start: int, stop: int) -> np.ndarray:
        bits = np.unpackbits(self._runs.reshape(-1)[start // 8 : -(-stop // 8)])
        return bits[start % 8 :][: stop - start].view(bool)

    def rows(self, numbers: np.ndarray) -> np.ndarray:
        """The rows of the section at which these matches, counted from zero, lie."""
        run = self._before.searchsorted(numbers, "right") - 1
        within, runs, each = numbers - self._before[run], self._runs[run], np.arange(len(numbers))
        counts = _ones(runs)
        through = counts.cumsum(1, np.int16)
        byte = (through > within[:, None]).argmax(1)
        nth = within - through[each, byte] + counts[each, byte]
        return (run * _RUN_BYTES + byte) * 8 + _PLACES[runs[each, byte], nth]


_ones = _BITS.sum(axis=1, dtype=np.uint8).take
"""How many bits are set in each byte."""
