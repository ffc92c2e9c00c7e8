"""Tells what kind of file a cell holds, and which op would decode it."""

from typing import Any, NamedTuple

from batchwire_server.ops.media.formats import MP4, OGG, format_of, is_ogg_sound

_IMAGE, _AUDIO, _VIDEO = "Image({!r}, size=224)", "Audio({!r}, rate=16000)", "Video({!r}, frames=8, size=224)"
_MP4_IMAGES, _MP4_SOUNDS = (b"avif", b"avis", b"heic", b"heix", b"mif1"), (b"M4A ", b"M4B ")  # by brand


class Encoding(NamedTuple):
    title: str
    op: str | None = None
    """As `--op` takes it, with a gap for the column."""


_BY_MAGIC = {
    b"\xff\xd8\xff": Encoding("JPEG", _IMAGE),
    b"\x89PNG": Encoding("PNG", _IMAGE),
    b"\x93NUMPY": Encoding("npy", "Array({!r})"),
    b"PK\x03\x04": Encoding("zip or npz"),
}


def encoding_of(cell: bytes) -> Encoding | None:
    if found := next((each for magic, each in _BY_MAGIC.items() if cell.startswith(magic)), None):
        return found
    format, brand = format_of(data := memoryview(cell)), cell[8:12]
    if format is None or (format is MP4 and brand in _MP4_IMAGES):
        return None
    if format is MP4 and brand in _MP4_SOUNDS:
        return Encoding("M4A", _AUDIO)
    is_sound = not format.demuxer or (format is OGG and is_ogg_sound(data))
    return Encoding(format.title, _AUDIO if is_sound else _VIDEO)


def suggested_op(name: str, cell: Any) -> str | None:
    """The cell may be a Hugging Face struct."""
    data = cell.get("bytes") if isinstance(cell, dict) else cell
    encoding = encoding_of(data) if isinstance(data, bytes) else None
    return encoding.op.format(name) if encoding and encoding.op else None
