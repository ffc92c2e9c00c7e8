"""Opens a row's bytes with PyAV, in such a way that FFmpeg can reach nothing else.

The demuxer is named and never guessed, so none of those that follow playlists can run. For the references
that an MP4 may hold, FFmpeg is also allowed no protocol, and our own function is what would open them.
"""

import contextlib
import io
from collections.abc import Iterator
from typing import Any, NoReturn

from batchwire._shared.errors import require
from batchwire_server.ops.media.formats import MP4, MediaFormat, require_bytes
from batchwire_server.ops.stage import BadCell

# With no codec allowed, opening decodes nothing. That is quicker, and allocates no frame of unchecked size.
_OPTIONS = {"protocol_whitelist": "none", "codec_whitelist": "none"}
_BUFFER_BYTES = 1 << 17


class _File:
    """Bytes as a file. `io.BytesIO` would copy them all first, under the GIL."""

    def __init__(self, data: memoryview) -> None:
        self._data, self._at = data, 0

    def read(self, size: int) -> bytes:
        piece = bytes(self._data[self._at : self._at + size])
        self._at += len(piece)
        return piece

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = max(0, offset + (0, self._at, len(self._data))[whence])
        return self._at

    def tell(self) -> int:
        return self._at


def _refuse_to_open(*_: object) -> NoReturn:
    raise BadCell("holds a file that refers to another, which is never opened.")


@contextlib.contextmanager
def opened_stream(format: MediaFormat, data: memoryview, kind: str) -> Iterator[Any]:
    """The file's first stream of this kind, "audio" or "video". FFmpeg's errors within become `BadCell`."""
    av: Any = require("av", extra="video", purpose=f"Decoding {format.title} and M4A files")
    try:
        with av.open(
            _File(data),
            "r",
            format.demuxer,
            container_options=_OPTIONS,
            metadata_errors="ignore",
            buffer_size=_BUFFER_BYTES,
            io_open=_refuse_to_open,
        ) as container:
            cover = av.stream.Disposition.attached_pic
            stream = next((s for s in getattr(container.streams, kind) if not s.disposition & cover), None)
            if stream is None or stream.codec_context is None:
                raise BadCell(f"holds a file with no {kind} that can be decoded.")
            if format is MP4 and len(index := stream.index_entries):
                require_bytes(format.title, data, index[-1].pos + index[-1].size)
            for other in container.streams:
                # Only the last packet shows that a stream with no index is cut, and it may be any stream's.
                if other is not stream and format.demuxer not in ("mpegts", "mpeg"):
                    other.discard = av.stream.Discard.all
            stream.codec_context.thread_count = 1  # The server's own threads already fill the cores.
            yield stream
    except av.FFmpegError as error:
        raise BadCell(f"holds a damaged {format.title} file: {error.strerror}.") from None


def packets_of(stream: Any) -> Iterator[Any]:
    for packet in stream.container.demux():
        if packet.is_corrupt:
            raise BadCell("holds a file that is truncated or damaged: one of its packets is incomplete.")
        if packet.stream is stream and packet.size:
            yield packet


def decoded(codec: Any, packet: Any) -> list[Any]:
    """The frames that a packet lets out, or with None all that are left. None has had its damage hidden."""
    frames = codec.decode(packet)
    if any(frame.is_corrupt for frame in frames):
        raise BadCell("holds a file that is truncated or damaged: one of its frames cannot be decoded whole.")
    return frames
