"""What opening learned of a .rec file, in the form that manifests store."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from batchwire import DataError
from batchwire_server.base import limits
from batchwire_server.formats.indexed import pack_offsets, rooms, unpack_offsets
from batchwire_server.formats.reader import Shard
from batchwire_server.formats.recordio.framing import FRAME_BYTES

RECORDIO, INSIGHTFACE, RAW = "recordio", "insightface", "recordio-raw"


@dataclass(frozen=True, eq=False)
class RecordHeader:
    format: str
    offsets: np.ndarray
    """Where each row's record starts, in ascending order."""
    labels: int
    """The number of labels after the first row's IRHeader. 0 means that the label is a scalar."""
    record_bytes: int
    """The bytes of all the rows. It is an estimate if the file holds other records too."""
    reach: int
    """How much to read at most for a record of unknown length. A multiple of 4."""
    notes: list[str]
    """The oddities that opening found: keys of `describing.NOTES`, or `describing.UNLISTED`."""

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {"rows": len(self.offsets), "offsets": pack_offsets(self.offsets // 4)}

    @staticmethod
    def of(shard: Shard) -> "RecordHeader":
        """Parse a shard's header and check every item, since it may come from a damaged manifest."""
        stored, size = shard.header, shard.entry.file.size
        try:
            rows, labels, record_bytes, reach = (
                stored[key] for key in ("rows", "labels", "record_bytes", "reach")
            )
            if not (
                all(type(number) is int and number >= 0 for number in (rows, labels, record_bytes, reach))
                and rows * FRAME_BYTES <= size < 1 << 62
                and record_bytes <= size
                and labels * 4 <= min(size, limits.RECORD_BYTES)
                and FRAME_BYTES <= reach < 1 << 62
                and stored["format"] in (RECORDIO, INSIGHTFACE, RAW)
            ):
                raise ValueError
            offsets = unpack_offsets(stored["offsets"], rows) * 4
            if (offsets < 0).any() or (rooms(offsets, size) < FRAME_BYTES).any():
                raise ValueError
            notes = [note for note in stored["notes"] if isinstance(note, str)]
        except (KeyError, TypeError, ValueError):
            raise DataError(
                f"The stored description of {shard.entry.path!r} is damaged. Write its manifest again."
            ) from None
        return RecordHeader(stored["format"], offsets, labels, record_bytes, reach & ~3, notes)
