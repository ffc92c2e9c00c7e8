"""Describes a CSV file: where its groups lie, and the forms of each column's values."""

import itertools
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from batchwire import Csv, Error
from batchwire_server.formats.csv import misreadings, values
from batchwire_server.formats.csv.preamble import ENCODING_ADVICE, Preamble, read_preamble
from batchwire_server.formats.csv.records import Malformed, Records, filled_rows
from batchwire_server.formats.csv.values import Form
from batchwire_server.formats.reader import OpenContext, Shard
from batchwire_server.formats.row_groups import text_groups
from batchwire_server.formats.row_groups.text_groups import BadLine, Group
from batchwire_server.storage import Entry


def describe(entry: Entry, options: Csv, context: OpenContext) -> Shard:
    """Scan a file with its quotes as CSV has them.

    Many TSV files quote nothing, and hold quotes as plain text. Where the quotes suggest that, and every line
    is then a whole row, the file is read so.
    """
    scan = _Scan(entry, options, context)
    try:
        shard = scan.run(quoted=True)
    except BadLine as bad:
        if isinstance(bad, Malformed) and (bare := scan.without_quoting()):
            return bare
        raise bad.error(entry.path) from None
    return (scan.bare_quotes and scan.without_quoting()) or shard


class _Learnt(NamedTuple):
    """What one piece has shown."""

    forms: list[Form]
    blanks: bool
    """Whether it has rows of delimiters alone."""
    bare_quotes: bool


class _Scan:
    def __init__(self, entry: Entry, options: Csv, context: OpenContext) -> None:
        self._entry, self._options, self._context = entry, options, context
        self._types = {name: values.type_named(kind) for name, kind in (options.types or {}).items()}
        self._may_be_bare = self.bare_quotes = False

    def without_quoting(self) -> Shard | None:
        with suppress(Malformed, Error):
            return self.run(quoted=False) if self._may_be_bare else None
        return None

    def run(self, *, quoted: bool) -> Shard:
        """Raises `BadLine`, numbered from the file's start."""
        entry, options = self._entry, self._options
        chunks, compression = text_groups.open_text(entry, self._context, options.encoding)
        preamble = read_preamble(head := next(chunks, b""), entry, options, quoted=quoted)
        names, dialect = preamble.names, preamble.dialect
        self._may_be_bare = preamble.may_be_bare
        pieces = dialect.pieces(
            itertools.chain([head[preamble.nbytes :]], chunks), entry.path, preamble.lines
        )
        del head
        numbers, forms, blanks = itertools.count(), np.zeros(len(names), np.int64), False

        def scan(data: bytes) -> tuple[Group, _Learnt]:
            return self._scan(data, preamble, names, is_first=not next(numbers))

        def join(learnt: _Learnt) -> None:
            nonlocal forms, blanks
            forms, blanks = forms | np.array(learnt.forms, np.int64), blanks or learnt.blanks
            self.bare_quotes |= learnt.bare_quotes

        try:
            groups = text_groups.scan_pieces(pieces, scan, join, self._context)
        except BadLine as bad:
            bad.number += preamble.lines
            raise
        schema = pa.schema([(name, pa.string()) for name in names])
        header = text_groups.places_header(schema, "", groups, compression, options.encoding) | {
            "start": [preamble.nbytes, preamble.lines],
            "options": asdict(options),
            "dialect": list(dialect),
            "forms": forms.tolist(),
            "unnamed": [place for place, label in enumerate(preamble.labels) if not label],
            "blanks": blanks,
        }
        reading = repr((names, tuple(dialect), options.types)).encode()
        return Shard(entry, header, text_groups.content_hash(groups, reading))

    def _scan(
        self, data: bytes, preamble: Preamble, names: Sequence[str], *, is_first: bool
    ) -> tuple[Group, _Learnt]:
        text_groups.require_utf8(data, ENCODING_ADVICE)
        (records := Records(data, preamble.dialect)).check_quotes()
        columns = records.columns(len(names))
        if (filled := filled_rows(columns)) is not None:
            columns = [column.filter(filled) for column in columns]
        if is_first:
            misreadings.check_first_rows(columns, preamble, self._options, self._entry.path)
        if self._options.header:
            _refuse_second_header(records, columns, preamble.labels)
        forms = [
            self._typed_forms(records, name, column, preamble)
            if name in self._types
            else values.forms_in(column)
            for name, column in zip(names, columns, strict=True)
        ]
        bare = preamble.may_be_bare and records.has_bare_quotes(len(names))
        group = Group.of(data, lines=text_groups.line_count(data), rows=len(columns[0]))
        return group, _Learnt(forms, filled is not None, bare)

    def _typed_forms(self, records: Records, name: str, column: pa.Array, preamble: Preamble) -> Form:
        """Of a column that `types` names, only the nulls matter, once its values are seen to fit."""
        kind, semicolons = self._types[name], preamble.dialect.delimiter == ";"
        with suppress(pa.ArrowInvalid):
            nulls = values.converted(column, kind, semicolons=semicolons).null_count
            return Form(Form.EMPTY * (nulls > 0) | Form.TEXT * (nulls < len(column)))
        low, high = 0, len(column)
        while high - low > 1:
            try:
                values.converted(column[low : (middle := (low + high) // 2)], kind, semicolons=semicolons)
                low = middle
            except pa.ArrowInvalid:
                high = middle
        hint = " in ISO 8601, with a zone only if the type has one" if pa.types.is_temporal(kind) else ""
        raise BadLine(
            _line_of_row(records, low),
            f"has a value in column {name!r} that is not {kind}{hint}. Mend it, or change `types`",
        )


def _refuse_second_header(records: Records, columns: Sequence[pa.Array], labels: Sequence[str]) -> None:
    """Joining files with `cat` leaves their headers among the rows. Numbers could be a row's own values."""
    named = [place for place, label in enumerate(labels) if label]
    if len(named) > 1 and any(values.form_of(label) is Form.TEXT for label in labels):
        for row in pc.indices_nonzero(pc.equal(columns[named[-1]], labels[named[-1]])).to_pylist():
            if all((columns[place][row].as_py() or "").strip("\ufeff ") == labels[place] for place in named):
                raise BadLine(
                    _line_of_row(records, row),
                    "repeats the first row. If that is the header, as in files that were joined, remove the "
                    "repeat. If it is data, pass Csv(header=False)",
                )


def _line_of_row(records: Records, row: int) -> int:
    start, _, _ = next(itertools.islice(records.spans(), row, None), (0, 0, 0))
    return records.line_of(start)
