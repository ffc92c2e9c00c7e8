"""A sound file, opened so that any stretch of it can be read as a decode of the whole would give it."""

import contextlib
import functools
import importlib.util
import io
import itertools
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

import numpy as np

from batchwire._shared.errors import require
from batchwire._shared.memfd import new_memfd
from batchwire_server.base import limits
from batchwire_server.base.kernel import compiled
from batchwire_server.ops.media import ffmpeg, formats, mp3, wav
from batchwire_server.ops.media.formats import MediaFormat, cut_short
from batchwire_server.ops.stage import BadCell

FLOAT = np.dtype(np.float32)

_BLOCK = 1 << 16  # samples decoded at a time, where they are only passed over or their number is not known
_UNKNOWN_LENGTH = 1 << 62
_MOST_RATE = 1 << 22
_OPUS_LEAD_S = 4  # Decoding starts this long before a crop, by when the decoder has settled.
_MP3_LEAD = 12 * 1152  # Its bit reservoir reaches back up to nine frames, and its filters up to two.
_OGG_ROUNDING_S = 0.01  # A count of samples that came from another container's clock may be this far out.
_OGG_PACKET_UNITS = {"VORBIS": 32, "OPUS": 120}  # A packet's samples are a multiple of this.
_VORBIS_NEAR_S = 2  # libsndfile skips so far, and searches beyond.
_VORBIS_BLOCK = 8192  # the largest that there is
_FLAC_KERNEL = compiled.load("ops.media._flac")


class Sound(ABC):
    """Only the thread that opened it may call it. Samples are float32, of shape (length, channels)."""

    rate: int
    channels: int
    length: int | None
    """None if only decoding can tell."""

    def measure(self, enough: int | None) -> int:
        """Its length. Where that takes decoding, it may stop once it has `enough` samples."""
        assert self.length is not None
        return self.length

    @abstractmethod
    def read(self, start: int, stop: int) -> np.ndarray:
        """Called once, for a stretch within the length that was measured. The result must not be altered."""


def check_samples(count: int) -> None:
    what = "Bytes in one sound, once decoded"
    limits.enforce(count * FLOAT.itemsize, limits.ROW_BYTES, what, "Pass `seconds`, or store shorter sounds.")


def _as_floats(samples: np.ndarray) -> np.ndarray:
    """Integers are scaled as libsndfile scales them."""
    if samples.dtype.kind == "f":
        return samples.astype(FLOAT, copy=False)
    floats, half = samples.astype(FLOAT), 2.0 ** (8 * samples.itemsize - 1)
    if samples.dtype.kind == "u":
        floats -= half
    floats *= 1 / half
    return floats


class _Plain(Sound):
    """Samples that are stored as numpy stores them."""

    def __init__(self, found: wav.Wav, dtype: np.dtype) -> None:
        self.rate, self.channels = found.rate, found.channels
        self.length = len(found.samples) // (dtype.itemsize * found.channels)
        self._samples = np.ndarray((self.length, self.channels), dtype, found.samples)

    def read(self, start: int, stop: int) -> np.ndarray:
        return _as_floats(self._samples[start:stop])


class _Flac(Sound):
    """An ordinary FLAC file, which `flac.c` decodes more quickly than libsndfile."""

    def __init__(self, kernel: Any, data: memoryview, form: tuple[int, int, int]) -> None:
        self._kernel, self._data = kernel, data
        self.rate, self.channels, self.length = form

    def read(self, start: int, stop: int) -> np.ndarray:
        samples = np.empty((stop - start, self.channels), FLOAT)
        if self._kernel.decode(self._data, start, samples):
            return samples
        with contextlib.ExitStack() as stack:
            return _open_with_libsndfile(stack, formats.FLAC, self._data).read(start, stop)


class _Sequential(Sound):
    """A sound that has to be decoded from its start, and kept, to be measured."""

    length = None

    def __init__(self, rate: int, channels: int, blocks: Iterator[np.ndarray], *, known_whole: bool) -> None:
        """Unless the file is `known_whole`, all of it is decoded, which shows whether it is cut."""
        self.rate, self.channels, self._blocks, self._known_whole = rate, channels, blocks, known_whole

    def measure(self, enough: int | None) -> int:
        kept, length = [np.empty((0, self.channels), FLOAT)], 0
        for block in self._blocks:
            kept.append(block)
            length += len(block)
            check_samples(length * self.channels)
            if self._known_whole and enough is not None and length >= enough:
                break
        self._samples = np.concatenate(kept)
        return length

    def read(self, start: int, stop: int) -> np.ndarray:
        return self._samples[start:stop]


class _Seekable(Sound):
    """A file that libsndfile has opened. Its sound is `length` samples, after `skipped` others."""

    length: int
    _unsure = 0
    """How many of its last samples may turn out not to be there."""

    def __init__(self, file: Any, title: str, length: int, skipped: int = 0) -> None:
        self._file, self._title, self._skipped = file, title, skipped
        self.rate, self.channels, self.length = file.samplerate, file.channels, length

    def read(self, start: int, stop: int) -> np.ndarray:
        start, stop = start + self._skipped, stop + self._skipped
        at = self._seek_before(start)
        while at < start:
            at += len(self._next(min(_BLOCK, start - at)))
        return self._next(stop - start, spare=max(0, stop + self._unsure - self._skipped - self.length))

    def _seek_before(self, start: int) -> int:
        """Goes to a place from which decoding gives the right samples by `start`."""
        file = self._file
        if file.subtype.startswith("MPEG"):
            # A frame draws on those before it. Below 32 kHz, libmpg123 prints a complaint after most seeks.
            start = max(0, start - _MP3_LEAD) if self.rate >= 32_000 else 0
            return file.seek(start - start % (mp3.CYCLE_FRAMES * 1152))
        return file.seek(start) if file.can_seek() and (start or file.format == "FLAC") else 0

    def _next(self, count: int, spare: int = 0) -> np.ndarray:
        samples = np.empty((count, self.channels), FLOAT)
        if (found := count and self._file.buffer_read_into(samples, "float32")) < count - spare:
            raise cut_short(self._title, "it has fewer samples than its header says")
        return samples[:found]


class _Ogg(_Seekable):
    """Vorbis or Opus. libsndfile seeks by the pages' counts of samples, so it is led only to exact ones."""

    def __init__(self, file: Any, data: memoryview) -> None:
        super().__init__(file, formats.OGG.title, file.frames)
        self._data, self._unsure = data, int(_OGG_ROUNDING_S * self.rate)

    def _seek_before(self, start: int) -> int:
        """It seeks even to 0, as soundfile does. Opus whose count begins above 0 would else start early."""
        return self._file.seek(start and self._exact_place_before(start))

    def _exact_place_before(self, start: int) -> int:
        counts, codec = [n for _, n, _ in formats.ogg_pages(self._data) if n > 0], self._file.subtype
        # A file that was cut, or copied from another container, has counts that no whole packets add up to.
        if len(counts) < 3 or any(count % _OGG_PACKET_UNITS[codec] for count in counts[:-1]):
            return 0
        if codec == "OPUS":  # whose decoder forgets its past only gradually
            return max(0, start - _OPUS_LEAD_S * self.rate)
        # The last page's count leaves out padding, so a seek there lands late. The first's may be short too,
        # and a seek near it then gives silence.
        start = min(start, self.length - (counts[-1] - counts[-2]) - _VORBIS_BLOCK)
        return start if start > counts[0] + _VORBIS_NEAR_S * self.rate else 0


@functools.cache
def _file_class() -> Any:
    soundfile: Any = require("soundfile", extra="audio", purpose="Audio")

    class File(soundfile.SoundFile):
        """soundfile seeks after each read of a seekable file, which is slow and disturbs lossy decoders."""

        can_seek = soundfile.SoundFile.seekable

        def seekable(self) -> bool:
            return False

    return File


def _descriptor_of(data: memoryview | bytes) -> int | io.BytesIO:
    """libsndfile reads a descriptor by itself, and closes it. It would take the GIL to read an object."""
    try:
        descriptor = new_memfd("sound")
    except (AttributeError, OSError):
        return io.BytesIO(data)
    with contextlib.suppress(OSError):
        if os.pwrite(descriptor, data, 0) == len(data):
            return descriptor
    os.close(descriptor)
    return io.BytesIO(data)


@contextlib.contextmanager
def _with_libsndfile(format: MediaFormat, data: memoryview | bytes) -> Iterator[Any]:
    opening = _file_class()
    try:
        with opening(_descriptor_of(data)) as file:
            yield file
    except RuntimeError as error:
        if not (cause := getattr(error, "error_string", None)):
            raise
        raise BadCell(
            f"holds a {format.title} file that is truncated or damaged, or in a form that libsndfile does "
            f"not read ({cause.rstrip('.')}). If it plays to its end, encode it again."
        ) from None


def _blocks_of(file: Any) -> Iterator[np.ndarray]:
    while len(block := file.read(_BLOCK, "float32", always_2d=True)):
        yield block


def _open_with_libsndfile(stack: contextlib.ExitStack, format: MediaFormat, data: Any) -> Sound:
    counted = mp3.counted_length(data) if format is formats.MP3 else None
    file = stack.enter_context(_with_libsndfile(format, data))
    if counted is not None:
        if counted <= file.frames:
            return _Seekable(file, format.title, counted)
        # libsndfile reads no further than its guess, which it makes from the size of the first frame.
        frame, samples = mp3.silent_frame(data)
        file = stack.enter_context(_with_libsndfile(format, mp3.CYCLE_FRAMES * frame + data))
        return _Seekable(file, format.title, counted, skipped=mp3.CYCLE_FRAMES * samples)
    if file.frames > _UNKNOWN_LENGTH or (file.format == "WAV" and file.subtype.startswith("MPEG")):
        return _Sequential(file.samplerate, file.channels, _blocks_of(file), known_whole=False)
    if file.subtype in _OGG_PACKET_UNITS:
        return _Ogg(file, data)
    sound = _Seekable(file, format.title, file.frames)
    if format is formats.FLAC and file.frames:  # which is whole if its last sample can be decoded
        sound.read(file.frames - 1, file.frames)
    return sound


def _unpadded(stream: Any, last: Any, before: int) -> int:
    """The real samples in AAC's last frame. An MP4 gives its duration, or less exactly the whole's."""
    own, whole = (
        round((each or 0) * stream.time_base * last.sample_rate) for each in (last.duration, stream.duration)
    )
    return next((count for count in (own, whole - before) if 0 < count < last.samples), last.samples)


def _open_with_ffmpeg(
    stack: contextlib.ExitStack, format: MediaFormat, data: memoryview, least_s: float = 0
) -> Sound:
    """AAC's noise depends on all that was decoded before it, so there is no seeking."""
    stream = stack.enter_context(ffmpeg.opened_stream(format, data, "audio"))
    packets = itertools.chain(ffmpeg.packets_of(stream), [None])
    frames = (frame for packet in packets for frame in ffmpeg.decoded(stream.codec_context, packet))
    if (first := next(frames, None)) is None:
        raise BadCell("holds a file with no audio that can be decoded.")
    rate, channels = first.sample_rate, first.layout.nb_channels

    def blocks() -> Iterator[np.ndarray]:
        done = 0
        for frame, following in itertools.pairwise(itertools.chain([first], frames, [None])):
            assert frame is not None
            if (frame.sample_rate, frame.layout.nb_channels) != (rate, channels):
                raise BadCell("holds a sound whose sample rate or number of channels changes.")
            samples = frame.to_ndarray()
            samples = samples.T if frame.format.is_planar else samples.reshape(-1, channels)
            if following is None and format is formats.MP4 and stream.codec_context.name == "aac":
                samples = samples[: _unpadded(stream, frame, done)]
            done += len(samples)
            yield _as_floats(samples)
        if done < least_s * rate:
            raise cut_short(format.title, "it has fewer samples than its header says")

    return _Sequential(rate, channels, blocks(), known_whole=format is formats.MP4)


def _open_opus(stack: contextlib.ExitStack, data: memoryview) -> Sound:
    """libsndfile refuses a first page that counts too few samples, which FFmpeg's cuts and copies have."""
    try:
        return _open_with_libsndfile(stack, formats.OGG, data)
    except BadCell:
        if not importlib.util.find_spec("av"):
            raise
    # FFmpeg passes over a damaged page without a word.
    *_, (_, counted, _) = formats.ogg_pages(data)
    skipped = int.from_bytes(data[38:40], "little")
    return _open_with_ffmpeg(stack, formats.OGG, data, least_s=(counted - skipped) / 48_000 - _OGG_ROUNDING_S)


def _open(stack: contextlib.ExitStack, format: MediaFormat, data: memoryview) -> Sound:
    if format is formats.WAV:
        if (found := wav.parse(data)).dtype is not None:
            return _Plain(found, np.dtype(found.dtype))
        return _open_with_libsndfile(stack, format, data if found.sized else found.with_sizes())
    if format is formats.FLAC and _FLAC_KERNEL and (form := _FLAC_KERNEL.describe(data)):
        return _Flac(_FLAC_KERNEL, data, form)
    if format is formats.AAC:
        return _open_with_ffmpeg(stack, format._replace(demuxer="aac"), data)
    if format is formats.OGG and formats.is_opus(data):
        return _open_opus(stack, data)
    if format.demuxer and not (format is formats.OGG and formats.is_ogg_sound(data)):
        return _open_with_ffmpeg(stack, format, data)
    return _open_with_libsndfile(stack, format, data)


@contextlib.contextmanager
def opened_sound(cell: memoryview | None) -> Iterator[Sound]:
    """Raises `BadCell` for a file that is cut or damaged, on opening or on reading."""
    with contextlib.ExitStack() as stack:
        sound = _open(stack, *formats.checked(cell, "sound"))
        if not 0 < sound.rate <= _MOST_RATE:
            raise BadCell(f"holds a damaged sound file, which claims {sound.rate:,} samples a second.")
        yield sound
