"""A video file, opened so that any of its frames can be had as a decode of the whole would give them.

Demuxers seek badly, each in its own way. So all the packets are listed first, which costs little beside
decoding, and gives every frame's time and the key frames. Decoding then starts at the last key frame before
each wanted one. Where the frames that come out are not those that the packets promised, the packets are not
trusted: the whole file is decoded once to learn its frames, and again to give them.
"""

import contextlib
import itertools
import struct
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from batchwire_server.base import limits
from batchwire_server.base.progress import Progress
from batchwire_server.ops.media import ffmpeg, formats
from batchwire_server.ops.media.formats import MediaFormat
from batchwire_server.ops.stage import BadCell

_STORE_TIMES = ("mov", "matroska", "mpegts", "flv")  # FFmpeg guesses when the other formats' frames are shown
_LASTING_SETTINGS = ("palette", "new_extradata")  # A packet brings these for all the later ones too.
_ROUNDING_S = 0.002
_DECODER_OPTIONS = {
    # It then holds back as many frames as the standard allows, and so never drops one that comes late.
    "h264": {"strict": "strict"},
    # It marks no frame as damaged, and would leave out what it cannot decode.
    "hevc": {"err_detect": "explode"},
}
_TURNS = {  # EXIF's orientation, by the signs of a display matrix's first two rows
    (1, 0, 0, 1): 1,
    (-1, 0, 0, 1): 2,
    (-1, 0, 0, -1): 3,
    (1, 0, 0, -1): 4,
    (0, 1, 1, 0): 5,
    (0, 1, -1, 0): 6,
    (0, -1, -1, 0): 7,
    (0, -1, 1, 0): 8,
}


class MisleadingPackets(Exception):
    """The packets do not say which frames there are. `Clip.survey` finds out."""


def check_pixels(height: int, width: int) -> None:
    what = f"Pixels in a {width} x {height} frame of video"
    limits.enforce(height * width, limits.VIDEO_PIXELS, what, "Use smaller frames.")


def turn_of(frame: Any) -> int:
    """How a player turns the frame, as an EXIF orientation. Angles go to the nearest quarter turn."""
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return 1
    a, b, _, c, d = struct.unpack_from("5i", bytes(matrix))
    signs = np.sign((a, 0, 0, d) if abs(a) >= abs(b) else (0, b, c, 0))
    return _TURNS.get(tuple(signs.tolist()), 1)


class Clip:
    """Frames are numbered in the order of showing. Only the thread that opened it may call it."""

    times: np.ndarray
    """When each frame comes on screen, in seconds after the first does."""
    seconds: float
    """When the last one leaves it."""

    def __init__(self, format: MediaFormat, data: memoryview, stream: Any, progress: Progress) -> None:
        self._format, self._data, self._stream, self._progress = format, data, stream, progress
        self._codec = codec = stream.codec_context
        check_pixels(codec.height, codec.width)
        self.pixels = codec.height * codec.width
        codec.options = {"max_pixels": str(limits.VIDEO_PIXELS), **_DECODER_OPTIONS.get(codec.name, {})}
        self._surveyed = False

    def list_packets(self) -> None:
        """Sets `times`, or raises `MisleadingPackets`."""
        # A recording may begin between key frames, with packets that cannot be decoded.
        usable = itertools.dropwhile(lambda packet: not packet.is_keyframe, ffmpeg.packets_of(self._stream))
        self._packets = packets = list(usable)
        if not packets:
            raise BadCell("holds a video with no frames that can be decoded.")
        stamps = [packet.pts for packet in packets]
        if self._format.demuxer in ("mpegts", "mpeg"):
            decoding = [packet.dts for packet in packets if packet.dts is not None]
            if any(later < earlier for earlier, later in itertools.pairwise(decoding)):
                raise BadCell("holds a video whose clock jumps back, as when recordings are joined.")
        if None in stamps or len(set(stamps)) < len(stamps):
            raise MisleadingPackets
        self._stamps = np.array(stamps)
        self._reordered = bool((np.diff(self._stamps) < 0).any())
        self._keys = np.flatnonzero([packet.is_keyframe for packet in packets])
        if any(packets[key].has_sidedata(kind) for key in self._keys for kind in _LASTING_SETTINGS):
            self._keys = self._keys[:1]
        shown = np.flatnonzero((self._stamps >= stamps[0]) & [not packet.is_discard for packet in packets])
        self._shown = shown[self._stamps[shown].argsort()]
        """The packet of each frame."""
        self._set_times(self._stamps[self._shown], packets[self._shown[-1]].duration if len(shown) else 0)
        if formats.may_end_within_a_frame(self._format, self._data):
            self._require_whole_last_frame()

    def _require_whole_last_frame(self) -> None:
        """Decoders object to a cut frame, but HEVC's reads past its end. Bytes put there then change it."""
        last = int(self._shown.argmax())
        [(_, frame)] = self.frames([last])
        if self._codec.name == "hevc":
            packet = self._packets[self._shown[last]]
            self._packets[self._shown[last]] = longer = type(packet)(bytes(packet) + b"U" * 256)
            longer.pts = packet.pts
            [(_, other)] = self.frames([last])
            if not np.array_equal(frame.to_ndarray(format="gray"), other.to_ndarray(format="gray")):
                raise formats.cut_short(self._format.title, "its last frame is incomplete")

    def survey(self) -> None:
        """Sets `times` by decoding the whole clip."""
        self._surveyed = True
        found = [(frame.pts, frame.duration) for frame in self._decoded(self._packets)]
        stamps = [stamp for stamp, _ in found]
        if None not in stamps and len(set(stamps)) == len(stamps):
            self._set_times(np.sort(stamps), found[-1][1] if found else 0)
        elif rate := self._stream.average_rate or self._stream.guessed_rate:
            self.times, self.seconds = np.arange(len(found)) / float(rate), float(len(found) / rate)
        else:
            raise BadCell("holds a video whose frames have no times.")

    def _set_times(self, stamps: np.ndarray, last_duration: int | None) -> None:
        if not len(stamps):
            raise BadCell("holds a video with no frames that can be decoded.")
        tick, count = float(self._stream.time_base), len(stamps)
        self.times = (stamps - stamps[0]) * tick
        # At a steady rate the stored times are only rounded, which Matroska does to milliseconds.
        rates = [self._stream.guessed_rate, self._stream.average_rate] if tick <= _ROUNDING_S else []
        for rate in map(float, filter(None, rates)):
            if np.abs((steady := np.arange(count) / rate) - self.times).max() < 0.999 * tick:
                self.times, self.seconds = steady, count / rate
                return
        shortest = np.diff(stamps).min() if count > 1 else 1
        self.seconds = self.times[-1] + tick * max(last_duration or 0, shortest)

    def frames(self, numbers: Sequence[int]) -> Iterator[tuple[int, Any]]:
        """These frames, with their numbers, which must ascend. May raise `MisleadingPackets` at any point."""
        if self._surveyed:
            frames = itertools.islice(self._decoded(self._packets), numbers[-1] + 1)
            yield from (pair for pair in enumerate(frames) if pair[0] in numbers)
            return
        keys, stamps = self._keys, self._stamps
        if (np.diff(stamps[keys]) < 0).any():
            raise MisleadingPackets
        starts = keys[stamps[keys].searchsorted(stamps[self._shown[numbers]], "right") - 1].tolist()
        trusted = self._reordered and self._format.demuxer in _STORE_TIMES
        for start, group in itertools.groupby(zip(starts, numbers, strict=True), key=lambda pair: pair[0]):
            wanted = {int(stamps[self._shown[number]]): number for _, number in group}
            try:
                for frame in (self._by_times if trusted else self._in_turn)(start, dict(wanted)):
                    if frame.pts == stamps[start] and start and not frame.key_frame:
                        raise MisleadingPackets
                    if frame.pts in wanted:
                        yield wanted.pop(frame.pts), frame
            except (BadCell, ValueError):  # which may be no damage, but a key frame that needs earlier ones
                raise MisleadingPackets from None
            if wanted:
                raise MisleadingPackets

    def _by_times(self, start: int, wanted: dict[int, int]) -> Iterator[Any]:
        """Decodes no further than the last wanted packet, and leaves out frames that nothing refers to."""
        skips = self._codec.name == "h264"  # HEVC's frames of that kind may serve a higher temporal layer.
        first = self._stamps[start]

        def needed() -> Iterator[Any]:
            for packet in self._packets[start : self._shown[list(wanted.values())].max() + 1]:
                if skips:
                    self._codec.skip_frame = "DEFAULT" if packet.pts in wanted else "NONREF"
                if packet.pts >= first:  # The others are shown before the key frame, and need the last one.
                    yield packet

        return self._decoded(needed())

    def _in_turn(self, start: int, wanted: dict[int, int]) -> Iterator[Any]:
        """Decodes until the last wanted frame comes out, and checks that each comes when its time says."""
        first, last, shown = self._stamps[start], max(wanted), self._stamps[self._shown]
        due = deque(shown[(shown >= first) & (shown <= last)].tolist())
        for frame in self._decoded(itertools.takewhile(lambda _: due, self._packets[start:])):
            guessed = not (self._reordered or self._format.demuxer in _STORE_TIMES)
            if due and (frame.pts != due.popleft() or (guessed and self._codec.has_b_frames)):
                raise MisleadingPackets
            yield frame

    def _decoded(self, packets: Any) -> Iterator[Any]:
        """All the frames of these packets, from a decoder that has forgotten any others."""
        if self._codec.is_open:
            self._codec.flush_buffers()
        self._codec.skip_frame = "DEFAULT"
        for packet in itertools.chain(packets, [None]):
            self._progress.check()
            yield from ffmpeg.decoded(self._codec, packet)


@contextlib.contextmanager
def opened_clip(cell: memoryview | None, progress: Progress) -> Iterator[Clip]:
    """Raises `BadCell` for a file that is cut or damaged, on opening or on reading."""
    format, data = formats.checked(cell, "video")
    if not format.demuxer:
        raise BadCell(f"holds a {format.title} file, which has no video.")
    with ffmpeg.opened_stream(format, data, "video") as stream:
        yield Clip(format, data, stream, progress)
