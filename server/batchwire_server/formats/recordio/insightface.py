"""InsightFace's layout: images, and beside them records that only hold ranges of keys.

The record with key 0 has the label [a, b] and no payload. Keys 1 to a-1 are images, and keys a to b-1 are
identities, which have no payload either. Past 2**24 a float32 cannot hold `a`, so it only says where to look:
what makes a record an image is its payload.
"""

import numpy as np

from batchwire_server.formats.indexed import RecordPlaces, fetch
from batchwire_server.formats.reader import OpenContext
from batchwire_server.formats.recordio.framing import FRAME_BYTES, HEADER_BYTES, LENGTH_MASK, MAGIC
from batchwire_server.formats.recordio.index import Index
from batchwire_server.storage import File

_RANGE_BYTES = FRAME_BYTES + HEADER_BYTES + 8  # a record of two labels and no payload
_HEAD = np.dtype(
    [
        ("magic", "<u4"),
        ("length", "<u4"),
        ("labels", "<u4"),
        ("label", "<f4"),
        ("id", "<u8"),
        ("id2", "<u8"),
        ("range", "<f4", 2),
    ]
)
_ROWS_AT_ONCE = 1 << 14


def find_images(
    context: OpenContext,
    file: File,
    offsets: np.ndarray,
    rooms: np.ndarray,
    index: Index | None,
    *,
    forced: bool,
) -> np.ndarray | None:
    """Which records are images. None if the file is not InsightFace's, unless that format is `forced`."""

    def heads(rows: np.ndarray) -> np.ndarray:
        found = np.zeros((len(rows), _RANGE_BYTES), np.uint8)
        for at in range(0, len(rows), _ROWS_AT_ONCE):
            some = rows[at : at + _ROWS_AT_ONCE]
            spans = np.minimum(rooms[some], _RANGE_BYTES)
            places = RecordPlaces([file], np.zeros_like(some), offsets[some], rooms[some])
            found[at : at + len(some)][np.arange(_RANGE_BYTES) < spans[:, None]] = fetch(
                context.storage, places, spans
            )[0]
            context.progress.advance(0)
        return found.view(_HEAD).ravel()

    suspects = rooms <= _RANGE_BYTES
    if index is not None:
        zero = heads(offsets.searchsorted(index.offsets[index.keys == 0][-1:]))  # a key's last line wins
    else:
        zero = heads(np.flatnonzero(rooms == _RANGE_BYTES))
        zero = zero[zero["id"] == 0]
    first_identities = zero["range"][_is_range(zero), 0].tolist()
    if not first_identities and not forced:
        return None

    bound = int(first_identities[0]) if first_identities else 0
    doubt = bound >> 23 if bound >= 2**24 else 0  # how far float32 may have rounded it
    if index is not None and bound:
        past_images = (index.keys == 0) | (index.keys >= bound - doubt)
        suspects[offsets.searchsorted(index.offsets[past_images])] = True
    suspects[-1:] = True
    images = ~suspects
    images[suspects] = ~_is_empty(heads(np.flatnonzero(suspects)))
    if forced:
        return images

    # An ordinary file may hold such a record by chance, but hardly one that also counts its images.
    if index is None:
        agrees = np.float32(images.sum() + 1) in first_identities
    else:
        keys = index.keys[images[offsets.searchsorted(index.offsets)]]
        agrees = bool(((keys > 0) & (keys < bound + doubt)).all())
        agrees = agrees and not _is_empty(heads(np.flatnonzero(images)[:1])).any()
    return images if agrees and images.any() else None


def _is_empty(heads: np.ndarray) -> np.ndarray:
    whole = (heads["magic"] == MAGIC) & (heads["length"] <= LENGTH_MASK)
    return whole & (heads["length"] == HEADER_BYTES + 4 * heads["labels"].astype(np.int64))


def _is_range(heads: np.ndarray) -> np.ndarray:
    first, stop = heads["range"].T
    with np.errstate(invalid="ignore"):
        counts = (heads["range"] % 1 == 0).all(1) & (first >= 1) & (first <= stop) & (stop < 2**62)
    return _is_empty(heads) & (heads["labels"] == 2) & counts
