"""Explains files that cannot be read, or that are not what their names say."""

from collections.abc import Mapping

from batchwire._shared.data.unread_formats import UNREAD_FORMATS
from batchwire_server.formats import SourceFiles, extension_of, sidecars
from batchwire_server.formats.files import LFS_ADVICE, LFS_MAGIC
from batchwire_server.storage import Entry

_HEADERLESS = (
    "seems to be an array with no header, as nanoGPT's token files are. Nothing in it gives the width, so "
    'pass it: format=Raw("uint16"). If it is Megatron\'s, put its .idx beside it.'
)
_BY_MAGIC = {
    LFS_MAGIC: LFS_ADVICE,
    b"<!doctype html": "is a web page, such as a failed download leaves. Download the data again.",
    b"<html": "is a web page, such as a failed download leaves. Download the data again.",
    b"\x89hdf": f"is an HDF5 file. {UNREAD_FORMATS['h5'].refusal}",
    b"tntidx": "is an index in fairseq's older form, which is not read. Write it with --dataset-impl mmap.",
    b"\xfd7zxz": "is compressed with xz, which is not read. Decompress it, or compress it with zstd.",
}
"""By a file's first bytes, in lower case. Each text continues a sentence that starts with its name."""
_MARKER_FILES = {"zarr.json": "zarr", ".zarray": "zarr", ".zgroup": "zarr"}


def identify_by_magic(entry: Entry, head: bytes) -> str | None:
    """What a file really is, if its first bytes leave no doubt."""
    start = head.lstrip().lower()
    return next(
        (f"{entry.path!r} {what}" for magic, what in _BY_MAGIC.items() if start.startswith(magic)), None
    )


def unread_format(found: SourceFiles, heads: Mapping[Entry, bytes]) -> str | None:
    """For a source in which no shard was found: what it holds instead, and the way forward."""
    for entry, head in heads.items():
        if what := identify_by_magic(entry, head):
            return what
    for path in [found.root.rstrip("/"), *sorted(found.hidden), *(entry.path for entry in found.entries)]:
        if kind := _MARKER_FILES.get(path.rpartition("/")[2]):
            return UNREAD_FORMATS[kind].refusal
        if path.endswith(".lance"):
            return UNREAD_FORMATS["lance"].refusal
    # The data is likely to be the largest file, and text is as likely to be a note on it.
    by_size = sorted(found.entries, key=lambda entry: -entry.file.size)
    for entry in by_size:
        extension = extension_of(entry.name, under_compression=True)
        if extension == "bin":
            return f"{entry.path!r} {_HEADERLESS}"
        if extension in UNREAD_FORMATS and (
            entry is by_size[0] or extension not in sidecars.SIDECAR_EXTENSIONS
        ):
            return UNREAD_FORMATS[extension].refusal
    return None
