"""Learns a file's dialect and its columns' names from its first lines."""

import codecs
import itertools
import re
from collections import Counter
from contextlib import suppress
from typing import NamedTuple

from batchwire import Csv, DataError
from batchwire_server.base import limits
from batchwire_server.formats import OpenContext, extension_of
from batchwire_server.formats.csv.records import Dialect, Records
from batchwire_server.formats.row_groups import text_groups
from batchwire_server.formats.row_groups.text_groups import BadLine, line_count
from batchwire_server.storage import Entry

ENCODING_ADVICE = (
    'Pass the encoding that it was saved in, such as Csv(encoding="cp1252") for Excel\'s CSV, or "utf-16" '
    "for its Unicode text"
)
_DELIMITERS = ",\t;|"
_SAMPLE_ROWS = 50
_LINE = re.compile(rb"[^\r\n]*(?:\r\n?|\n|\Z)")
_EXCELS_HINT = re.compile(rb'"?sep=([\t !#-~])"?[,;\t]*(?:\r\n?|\n)', re.IGNORECASE)
_BLANK_LINES = re.compile(rb"(?:[ \t,;]*+(?:\r\n?|\n))*+")
_QUOTED = re.compile(rb'(?<![^,;\t|\r\n ])"[^"]*+(?:""[^"]*+)*+(?:"(?![^,;\t|\r\n ])|\Z)')
"""A quoted value, whichever the delimiter is."""
_WHOLLY_QUOTED = re.compile(rb'(?<![^\t])"[^"\t]*+"(?![^\t])')
_DOUBLED_QUOTES = re.compile(rb'"(?<![^\t\r\n]")[^"\t\n]*+(?:""[^"\t\n]*+)++"(?![^\t\r\n])')
_NUMBER = re.compile(rb"(?<!\S)-?[0-9.]+(?:e[-+][0-9]+)?(?!\S)")


class Preamble(NamedTuple):
    dialect: Dialect
    labels: list[str]
    """What the header calls each column, which may be nothing. With no header, they are numbers."""
    nbytes: int
    lines: int
    """These two count all that comes before the first row of data."""
    may_be_bare: bool = False
    """Whether it is a TSV whose first lines do not show that its writer quotes values."""

    @property
    def names(self) -> list[str]:
        """A distinct name for each column, as pandas gives it."""
        names: dict[str, None] = {}
        taken, uses = set(self.labels), Counter[str]()
        for place, label in enumerate(self.labels):
            name = stem = label or f"Unnamed: {place}"
            while name in names or (name != label and name in taken):
                uses[stem] += 1
                name = f"{stem}.{uses[stem]}"
            names[name] = None
        return list(names)


def read_preamble(head: bytes, entry: Entry, options: Csv, *, quoted: bool = True) -> Preamble:
    """`head` is the file's first chunk. Raises `BadLine`."""
    text_groups.check_start(head, ENCODING_ADVICE)
    start = len(codecs.BOM_UTF8) if head.startswith(codecs.BOM_UTF8) else 0
    hint = _EXCELS_HINT.match(head, start)
    start = _end_of(_BLANK_LINES, head, _end_of(_LINE, head, start, max(options.skip_rows, bool(hint))))
    lines, text = line_count(head[:start]), head[start:]
    if not text.strip():
        if options.skip_rows > lines + 1 or len(head) >= text_groups.GROUP_BYTES // 2:
            raise DataError(f"{entry.path!r} has no table in its first lines. Check `skip_rows`.")
        return Preamble(Dialect(","), [], len(head), lines)
    sample = text[: _end_of(_LINE, text, 0, _SAMPLE_ROWS)]
    try:
        given = options.delimiter or (hint[1].decode() if hint else None)
        dialect = _dialect(sample, given, entry, options)._replace(quoted=quoted)
        _, stop, width = next(Records(sample, dialect).spans(), (0, 0, 1))
        if stop == len(sample):  # the first record has more lines than that
            _, stop, width = next(Records(text, dialect).spans())
        limits.enforce(width, limits.COLUMNS, f"Columns in {entry.path!r}", "Check `delimiter`.")
        may_be_bare = dialect.delimiter == "\t" and not (
            _WHOLLY_QUOTED.search(text[:stop]) or _DOUBLED_QUOTES.search(text)
        )
        if not options.header:
            return Preamble(dialect, list(map(str, range(width))), start, lines, may_be_bare)
        text_groups.require_utf8(text[:stop], ENCODING_ADVICE)
        (header := Records(text[:stop], dialect)).check_quotes()
        labels = ["".join(column.drop_null().to_pylist()).strip() for column in header.columns(width)]
    except BadLine as bad:
        bad.number += lines
        raise
    stop = _end_of(_LINE, head, start + stop)
    return Preamble(dialect, labels, stop, line_count(head[:stop]), may_be_bare)


def names_in(entry: Entry, options: Csv, context: OpenContext) -> set[str]:
    """A file's columns, or none if they cannot be read."""
    with suppress(BadLine, DataError):
        head = next(text_groups.open_text(entry, context, options.encoding)[0], b"")
        return set(read_preamble(head, entry, options).names)
    return set()


def _end_of(pattern: re.Pattern[bytes], text: bytes, start: int, times: int = 1) -> int:
    """Where some matches end, which follow one another from `start`."""
    matches = itertools.islice(pattern.finditer(text, start), times)
    return max((match.end() for match in matches), default=start)


def _dialect(sample: bytes, given: str | None, entry: Entry, options: Csv) -> Dialect:
    lines = [line for line in _QUOTED.sub(b"_", sample).splitlines() if line.strip(b" \t,;")] or [b""]
    if len(lines) > 2 and sample.count(b'"') % 2:  # the last record is cut short
        lines.pop()
    counts = {mark: [line.count(mark.encode()) for line in lines] for mark in {*_DELIMITERS, given or ","}}
    leading = [mark for mark in _DELIMITERS if counts[mark][0]]
    even = [mark for mark in leading if len(set(counts[mark])) == 1]
    usual = "\t" if extension_of(entry.name, under_compression=True) == "tsv" else ","
    if given:
        delimiter = given
        if even and options.header and not counts[given][0]:
            raise BadLine(0, f"has no {given!r}, but every row has {even[0]!r}. Pass that as `delimiter`")
    elif "\t" in even or (usual == "\t" and usual in leading):
        delimiter = "\t"
    elif len(even) > 1:
        raise BadLine(
            0,
            f"could be divided at {even[0]!r} or at {even[1]!r}, as could the rest. Pass Csv(delimiter=...)",
        )
    elif leading:
        delimiter = max(even or leading, key=lambda mark: counts[mark][0])
    else:
        delimiter = usual
        _check_one_column(lines, counts)
    spaced = lines[0].rstrip().count(f"{delimiter} ".encode())
    marks = lines[0].rstrip(f" {delimiter}".encode()).count(delimiter.encode())
    return Dialect(delimiter, padded=delimiter not in " \t" and spaced >= marks > 0)


def _check_one_column(lines: list[bytes], counts: dict[str, list[int]]) -> None:
    """Refuse a file whose first line has no delimiter, but whose later lines make a table."""
    for mark in _DELIMITERS:
        later = set(counts[mark][min(len(lines) // 2, len(lines) - 2) :])
        if len(lines) > 2 and len(later) == 1 and max(later):
            raise BadLine(
                0,
                f"has no {mark!r}, but the rows below it do. If it is a title, pass Csv(skip_rows=N) for the "
                "lines above the header. If the file has one column, pass a `delimiter` that it lacks",
            )
    words = {len(line.split()) for line in lines}
    if len(lines) > 1 and len(words) == 1 and max(words) > 1 and all(map(_NUMBER.search, lines[1:])):
        raise BadLine(
            0, 'seems to be divided by spaces. Pass Csv(delimiter=" "), or "," if the file has one column'
        )
