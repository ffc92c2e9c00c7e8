"""The record that `batchwire tokenize` leaves in each file, by which tokens that differ are kept apart."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from batchwire_server.formats.reader import Reader

COLUMN = "input_ids"
KEY = b"batchwire.tokenize"
"""The key under which a file's metadata holds the record."""
HEADER = "tokenized"
"""In a shard's header, the part of the record that all the files of one run share."""
VERSION = 2


class Record(NamedTuple):
    """What a file was tokenized from, and how. Version 1 was a list, without the last four fields."""

    source: list[Any]
    """The URI, size and version of the shard of texts."""
    column: str
    schema: str
    saved: str
    """A hash of the text of tokenizer.json."""
    tokenizer: str | None = None
    """A hash of what the tokenizer does, however it is saved."""
    special_tokens: Sequence[int] = ()
    """The ids that were added to each text."""
    version: int = VERSION
    flags: dict[str, str] = {}  # noqa: RUF012 (never changed)
    """The command's settings for chats, and its filter, where it had any."""

    @classmethod
    def among(cls, metadata: Mapping[bytes, bytes] | None) -> "Record | None":
        if not metadata or KEY not in metadata:
            return None
        try:
            if isinstance(found := json.loads(metadata[KEY]), list):
                *source, saved, column, schema = found
                return cls(source, column, schema, saved, version=1)
            return cls(**{name: found[name] for name in cls._fields[:-1]}, flags=dict(found.get("flags", {})))
        except (ValueError, TypeError, KeyError):
            return None

    def metadata(self) -> dict[bytes, str]:
        return {KEY: json.dumps(self._asdict())}

    def header(self) -> dict[str, Any]:
        return {HEADER: {name: getattr(self, name) for name in ("saved", "tokenizer", "special_tokens")}}


def tokenizers_of(reader: Reader) -> dict[tuple[str, str], str]:
    """The quoted path of a shard for each `saved` and `tokenizer` that made the reader's tokens."""
    found: dict[tuple[str, str], str] = {}
    for shard in reader.shards if any(column.name == COLUMN for column in reader.columns) else ():
        if made := shard.header.get(HEADER):
            found.setdefault((str(made["saved"]), str(made["tokenizer"] or "")), repr(shard.entry.path))
    return found


def clash(places: Iterable[tuple[tuple[str, str], str]]) -> str | None:
    """The error message if these shards or datasets were tokenized differently, and otherwise None."""
    places = list(places)
    known = {saved: tokenizer for (saved, tokenizer), _ in places if tokenizer}
    distinct: dict[str, str] = {}
    for (saved, tokenizer), place in places:
        distinct.setdefault(tokenizer or known.get(saved, saved), place)
    if len(distinct) < 2:
        return None
    first, second, *_ = distinct.values()
    return (
        f"`batchwire tokenize` wrote {first} and {second} with different tokenizers, so their ids do not "
        "mean the same. Tokenize both with one."
    )
