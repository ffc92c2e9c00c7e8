"""Audio: decode, mix down, resample, and cut or pad."""

import math
from typing import Any, NamedTuple

import numpy as np

from batchwire import DataError, ops
from batchwire._shared.columns import Column, Kind, Rows
from batchwire._shared.errors import require
from batchwire_server.base import limits
from batchwire_server.base.rows import Destinations, RowContext
from batchwire_server.ops import column_values, draws
from batchwire_server.ops.history import Cut
from batchwire_server.ops.media.sounds import FLOAT, Sound, check_samples, opened_sound
from batchwire_server.ops.media.synchrony import refuse_unsynchronised
from batchwire_server.ops.stage import (
    BadCell,
    Binder,
    OpInput,
    SampleRate,
    Stage,
    allocate_rows,
    check_row_bytes,
    each,
)

_REACH = 256  # of soxr's filter on either side, in samples at the lower rate, with room to spare
_LONGEST_CYCLE = 1280
_MOST_RATIO = 1000
_COPIES = 3  # of a row's samples, while it is decoded, mixed and resampled
_SAMPLES_PER_BYTE = 16  # a guess, for a compressed file that does not give its length


class _Resampling(NamedTuple):
    """From one rate to another, which may be the same."""

    stored: int
    wanted: int

    def length(self, stored: int) -> int:
        """Rounded as soxr rounds it."""
        return int(stored / (self.stored / self.wanted) + 0.5)

    def stored_stop(self, stop: int) -> int:
        """The end of the stored samples on which those before `stop` depend."""
        return stop if self.stored == self.wanted else -(-(stop + self._reach) * self.stored // self.wanted)

    def starts(self, start: int) -> tuple[int, int]:
        """An instant early enough for the sample `start`, as the number of a sample at each rate."""
        if self.stored == self.wanted:
            return start, start
        common = math.gcd(self.stored, self.wanted)
        stored, wanted = self.stored // common, self.wanted // common
        # For a longer cycle soxr's clock is not exact, so its result depends on where it began.
        cycles = max(0, start - self._reach) // wanted if max(stored, wanted) <= _LONGEST_CYCLE else 0
        return cycles * stored, cycles * wanted

    @property
    def _reach(self) -> int:
        return _REACH * -(-self.wanted // self.stored)


class AudioStage(Stage):
    """Decodes a column of sounds, one row after another, on the thread that calls it."""

    lossy = True

    def __init__(self, op: ops.Audio, given: OpInput) -> None:
        self._op, self._files = op, column_values.files(given, given.column(op.column))
        self._soxr: Any = require("soxr", extra="audio", purpose="Audio")
        first_rate, self._channels = self._first_form(given)
        self._rate, self._same_on_all_ranks = op.rate or first_rate, given.same_on_all_ranks
        self.rate = SampleRate(self._rate, stated=bool(op.rate))
        self._width = width = None if op.seconds is None else max(1, round(op.seconds * self._rate))
        name = op.into or op.column
        channels = () if op.mono else (self._channels if width else -1,)
        if width:
            lengths = Column(f"{name}_length", Kind.DENSE, np.dtype(np.int64), role="lengths")
            result = Column(name, Kind.DENSE, FLOAT, (width, *channels), role="padded", lengths=lengths.name)
            self._made = [result, lengths]
            self.cut = Cut("Audio", [op.column], [name], op.crop == "random")
        else:
            self._made = [Column(name, Kind.RAGGED, FLOAT, (-1, *channels))]
        check_row_bytes(given, self._made[0])
        self.columns = given.writing(op.column, *self._made)
        self.writes = tuple(column.name for column in self._made)
        self.random, self.per_step = op.crop == "random", not width
        refuse_unsynchronised(op, given)

    def _first_form(self, given: OpInput) -> tuple[int, int]:
        """The rate and channels of the first row that opens, if they are needed. The rate is 0 if none."""
        op = self._op
        if op.rate and (op.mono or op.seconds is None):
            return 0, 1

        def form(cell: memoryview | None) -> tuple[int, int]:
            with opened_sound(cell) as sound:
                return sound.rate, sound.channels

        first = given.first(op.column, lambda values: each(op.column, self._files(values), form))
        return (0, 1) if first is None else (first[0], first[1])

    def apply(self, rows: Rows, context: RowContext, out: Destinations) -> Rows:
        op, count = self._op, len(context.keys)
        if not (op.rate or self._same_on_all_ranks) and context.world_size > 1:
            raise DataError(
                f"Audio of {op.column!r} needs a `rate` here: each rank of an iterable source has a first "
                "row of its own, so their sample rates could differ."
            )
        cells, made = self._files(rows[op.column]), {}
        for column in self._made:
            made[column.name] = allocate_rows(column, count, out.get(column.name))
        result, lengths = made[self.writes[0]], made[self.writes[-1]]
        places = draws.uniform(context.keys, 0).tolist() if self.random else [0.0] * count
        step_bytes = 0

        def decode(row: int) -> None:
            nonlocal step_bytes
            context.progress.check()
            cell = cells[row]
            with opened_sound(cell) as sound, context.scratch(self._scratch_bytes(sound, len(cell or b""))):
                samples = self._samples(sound, places[row])
                if self._width:
                    lengths[row] = length = len(samples)
                    result[row, :length] = samples
                    if length < self._width:
                        result[row, length:] = 0
                else:
                    step_bytes += samples.nbytes
                    limits.enforce_step_bytes(step_bytes)
                    result[row] = np.require(samples, requirements=["C", "A", "W"])

        each(op.column, range(count), decode)
        return {**rows, **made}

    def _scratch_bytes(self, sound: Sound, file_bytes: int) -> int:
        if sound.length is None:
            samples = _SAMPLES_PER_BYTE * file_bytes
        else:
            samples = sound.channels * min(sound.length, int((self._op.seconds or 1e9) * sound.rate))
        return file_bytes + _COPIES * min(samples * FLOAT.itemsize, limits.ROW_BYTES)

    def _check_form(self, sound: Sound) -> None:
        op = self._op
        if not op.rate and sound.rate != self._rate:
            first = f"the first row has {self._rate:,}" if self._rate else "the first rows are all bad"
            raise BadCell(f"has {sound.rate:,} samples a second, but {first}. Give Audio a `rate`.")
        if max(sound.rate, self._rate) > _MOST_RATIO * min(sound.rate, self._rate):
            raise BadCell(f"has {sound.rate:,} samples a second, too far from {self._rate:,} to resample.")
        if self._width and not op.mono and sound.channels != self._channels:
            raise BadCell(
                f"has {sound.channels} channels, but the first row has {self._channels}. Pass mono=True."
            )

    def _samples(self, sound: Sound, place: float) -> np.ndarray:
        """The part of the whole, resampled sound that the op keeps. `place` is the row's draw."""
        self._check_form(sound)
        op, width, resampling = self._op, self._width, _Resampling(sound.rate, self._rate)
        stored = sound.measure(resampling.stored_stop(width) if width and op.crop == "start" else None)
        start, stop = 0, resampling.length(stored)
        if width and (room := stop - width) > 0:
            start = room // 2 if op.crop == "center" else int(place * (room + 1))
            stop = start + width
        stored_start, first = resampling.starts(start)
        stored_stop = min(stored, resampling.stored_stop(stop))
        check_samples(max(stored_stop - stored_start, stop - first) * sound.channels)
        samples = sound.read(stored_start, stored_stop)
        samples = _mean_of_channels(samples) if op.mono else samples
        if sound.rate == self._rate:
            return samples
        if resampling.length(len(samples)) < stop - first:  # where half a sample is rounded the other way
            samples = np.concatenate([samples, np.zeros_like(samples[:1])])
        return self._soxr.resample(samples, sound.rate, self._rate)[start - first : stop - first]


def _mean_of_channels(samples: np.ndarray) -> np.ndarray:
    """numpy's own `mean` is many times slower over so short an axis."""
    first, *others = samples.T
    if not others:
        return first
    total = first + others[0]
    for channel in others[1:]:
        total += channel
    total /= samples.shape[1]
    return total


BINDER = Binder(AudioStage, varying=lambda op, after: after - {op.into or op.column})
