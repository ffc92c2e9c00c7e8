"""Hive partitions: columns whose values are in the names of folders, as in `lang=en/`."""

import itertools
import json
import posixpath
import re
from collections.abc import Sequence
from urllib.parse import unquote

import pyarrow as pa

from batchwire import DataError
from batchwire_server.storage import Entry

_NULL = "__HIVE_DEFAULT_PARTITION__"
_OLDER_NULLS = frozenset(["NULL", "null", "None", "nan", "NaN", "NaT", "<NA>", "__null__", ""])
"""What DuckDB, Iceberg and pandas have written for a null. Any of them could also be a word."""
_DATE = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}")
_PLAIN_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,18}")


class Partitions:
    """The partition keys of some shards, and each shard's values.

    A key below the source's folder is a column, and so is one in the folders that lead straight to the files
    of a list. Any other is a column if it tells shards apart. Otherwise it is most likely an accident of
    where the data lies, and is a column only when asked for by name.
    """

    def __init__(self, entries: Sequence[Entry]) -> None:
        self._entries = entries
        self._texts = [_pairs(entry.path) | _pairs(entry.name) for entry in entries]
        below = {key for entry in entries for key in _pairs(entry.name)}
        if len(entries) > 1 and all(entry.explicit for entry in entries):
            below = set.intersection(*(_nearest_keys(entry.path) for entry in entries))
        self.dates: set[str] = set()
        """The keys whose `values` have turned out to be ISO dates."""
        self.keys: list[str] = []
        self.default_keys: list[str] = []
        for key in dict.fromkeys(key for texts in self._texts for key in texts):
            found = {texts.get(key) for texts in self._texts}
            if key in below or None not in found:
                self.keys.append(key)
                if key in below or len(found) > 1:
                    self.default_keys.append(key)

    def values(self, key: str) -> dict[int, pa.Scalar]:
        """A key's values, all of one type, by the number of each shard that has the key."""
        decoded: dict[int, str | None] = {}
        for shard, texts in enumerate(self._texts):
            if key in texts:
                try:
                    raw = texts[key].encode().decode()  # a name on disk can hold any bytes
                    decoded[shard] = None if raw == _NULL else unquote(raw, errors="strict")
                except UnicodeError as error:
                    raise DataError(
                        f"Partition {key!r} of {self._entries[shard].path!r} is not UTF-8. Rename the folder."
                    ) from error
        distinct = {text for text in decoded.values() if text is not None}
        nulls, others = distinct & _OLDER_NULLS, distinct - _OLDER_NULLS
        if others and all(map(_DATE.fullmatch, others)):
            self.dates.add(key)
        if nulls and (key in self.dates or _type_of(others) != pa.string()):  # among these it is no word
            decoded = {shard: None if text in nulls else text for shard, text in decoded.items()}
            distinct = others
        kind = _type_of(distinct)
        scalars: dict[str | None, pa.Scalar] = {None: pa.scalar(None, kind)}
        scalars |= {text: pa.scalar(text if kind == pa.string() else int(text), kind) for text in distinct}
        return {shard: scalars[text] for shard, text in decoded.items()}


def _pairs(path: str) -> dict[str, str]:
    """The key=value folders of a path. If a key comes twice, the deeper folder counts."""
    if "=" not in path:
        return {}
    folders = (folder.partition("=") for folder in _folders(path))
    return {unquote(key): text for key, equals, text in folders if key and equals}


def _nearest_keys(path: str) -> set[str]:
    """The keys of the file's folder and of those above it, up to the first that has none."""
    folders = itertools.takewhile(lambda folder: "=" in folder, reversed(_folders(path)))
    return {key for folder in folders for key in _pairs(f"{folder}/file")}


def _folders(path: str) -> list[str]:
    """The folders that a file lies in, without those that its path leaves again by `..`."""
    return posixpath.normpath(path).split("/")[:-1]


def _type_of(texts: set[str]) -> pa.DataType:
    if texts and all(map(_PLAIN_INTEGER.fullmatch, texts)):
        numbers = list(map(int, texts))
        for kind in pa.int32(), pa.int64():
            if -(2 ** (kind.bit_width - 1)) <= min(numbers) and max(numbers) < 2 ** (kind.bit_width - 1):
                return kind
    return pa.string()


def logged_values(text: str, schema: pa.Schema) -> dict[str, pa.Scalar]:
    """A shard's partition values as its table's log has them, from the JSON in its header."""
    return {
        key: pa.scalar(value, pa.string()).cast(schema.field(key).type)
        for key, value in json.loads(text).items()
    }
