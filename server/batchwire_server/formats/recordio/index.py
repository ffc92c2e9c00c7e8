"""The .idx beside a .rec: lines of a key, a tab, and the offset of a record."""

import codecs
import io
import itertools
import os
import re
from array import array
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from batchwire import DataError, Denied
from batchwire_server.base import limits
from batchwire_server.base.progress import Progress
from batchwire_server.formats.reader import OpenContext
from batchwire_server.storage import Entry, File
from batchwire_server.storage.streams import read_with_progress

NO_KEY = -1

_EXTENSIONS = ["." + "".join(letters) for letters in itertools.product("iI", "dD", "xX")]
_NUMBER = re.compile(r"\+?[0-9]{1,18}")


class Index(NamedTuple):
    """The contents of an .idx, in the order of its lines."""

    keys: np.ndarray
    """`NO_KEY` where a key is anything but a count, such as a name."""
    offsets: np.ndarray


def find_index(entry: Entry, context: OpenContext) -> tuple[File | None, bool]:
    """The .idx, and whether that answer is sure: S3 hides what is missing from those who may not list."""
    stem, sure = os.path.splitext(entry.path)[0], True
    for extension in _EXTENSIONS:
        try:
            if (file := context.storage.stat(stem + extension, context.access)) and file != entry.file:
                return file, True
        except Denied:
            if entry.file.on_disk or not context.access.allows(stem + extension):
                raise
            sure = False
    return None, sure


def read_index(file: File, context: OpenContext) -> Index:
    limits.enforce(file.size, limits.INDEX_BYTES, f"Bytes in {file.uri!r}", "Split its .rec into shards.")
    text = read_with_progress(context.storage, file, 0, file.size, context.progress).tobytes()
    if text.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):  # as PowerShell's > writes
        text = text.decode("utf-16", "replace").encode()
    text = text.removeprefix(codecs.BOM_UTF8)
    return _parse_plain(text, context.progress) or _parse_lines(text, file, context.progress)


def _parse_plain(text: bytes, progress: Progress) -> Index | None:
    """Parse quickly with pyarrow. None unless the text is long, and each line is just two integers."""
    if len(text) < 16 * limits.KIB or text.translate(None, b"0123456789\t \r\n"):
        return None
    from pyarrow import csv

    batches = []
    try:
        reader = csv.open_csv(
            pa.BufferReader(text.replace(b" ", b"\t")),
            csv.ReadOptions(column_names=Index._fields, use_threads=False),
            csv.ParseOptions(delimiter="\t"),
            csv.ConvertOptions(column_types=dict.fromkeys(Index._fields, pa.int64()), null_values=[]),
        )
        for batch in reader:
            batches.append(batch)
            progress.advance(0)
    except pa.ArrowInvalid:
        return None
    table = pa.Table.from_batches(batches, reader.schema)
    return Index(*(np.from_dlpack(column.combine_chunks()) for column in table.columns))


def _parse_lines(text: bytes, file: File, progress: Progress) -> Index:
    keys, offsets = array("q"), array("q")
    hashed: list[int] = []  # the lines that start with #
    for number, line in enumerate(io.TextIOWrapper(io.BytesIO(text), "utf-8", "replace"), 1):
        if number % 65536 == 0:
            progress.advance(0)
        if not (line := line.strip().lstrip("\ufeff")):
            continue
        # A key may hold spaces only if a tab ends it. Like MXNet, ignore the fields after the offset.
        fields = [field.strip() for field in line.split("\t") if field] if "\t" in line else line.split()
        if len(fields) < 2 or (len(fields) > 2 and "\t" not in line) or not _NUMBER.fullmatch(fields[1]):
            raise DataError(
                f"Line {number:,} of {file.uri!r} is not a key, a tab and a byte offset. "
                "Mend the line, or remove the file to read every record."
            )
        keys.append(int(fields[0]) if _NUMBER.fullmatch(fields[0]) else NO_KEY)
        offsets.append(int(fields[1]))
        if line.startswith("#"):
            hashed.append(number)
    if hashed and len(keys) > len(hashed) == keys.count(NO_KEY):  # among numbers, it is hardly a key's name
        raise DataError(
            f"Line {hashed[0]:,} of {file.uri!r} starts with #, but an .idx has no comments. "
            "Remove the line to leave its record out, or the # to read it."
        )
    return Index(np.array(keys, np.int64), np.array(offsets, np.int64))
