"""A reader's rows as documents: runs of tokens, in one column or in several of equal lengths.

A token is whatever lies along a cell's first axis, and may itself be an array. In a `flat` reader each row is
one token, and each shard one document.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from batchwire import DataError, Pack
from batchwire._shared.columns import Column, Kind, Values
from batchwire._shared.columns.arrow_types import Form, is_any_list, is_text, numpy_form
from batchwire._shared.columns.from_arrow import list_elements, to_tensor
from batchwire._shared.data.pack import widened
from batchwire._shared.errors import InvalidRequest
from batchwire_server.base import limits
from batchwire_server.base.source import Origin
from batchwire_server.formats import tokenized
from batchwire_server.formats.capabilities import Columnar, HasLengths
from batchwire_server.formats.reader import OpenContext, Reader
from batchwire_server.selection import scans

_SCAN_BYTES = limits.MIB
_SAMPLED_DOCUMENTS = 64


class DocumentTokens(NamedTuple):
    """The tokens of some consecutive documents."""

    columns: dict[str, np.ndarray]
    """Their tokens, end to end."""
    lengths: np.ndarray


class Documents:
    """Reads a reader's rows as documents for a pack. It refuses columns that cannot be packed."""

    def __init__(self, reader: Reader, pack: Pack) -> None:
        self.reader, self.pack = reader, pack
        self._stored = {column.name: self._token_form(column) for column in reader.columns}
        pads = pack.pads if pack.remainder == "pad" or not pack.split else {}
        self.forms = dict(self._stored)
        """The dtype and shape of each column's tokens, as they are served."""
        for name, token in (*pack.separators.items(), *pads.items()):
            dtype, shape = self.forms[name]
            self.forms[name] = widened(dtype, token), shape
        if reader.layout.flat and not pack.split:
            raise InvalidRequest(
                f"split=False keeps documents whole, but {reader.shards[0].entry.path!r} is one flat run of "
                "tokens, which does not say where they end. Leave `split` out."
            )
        self.separators = {
            name: self._token("separator", name, token) for name, token in pack.separators.items()
        }
        self.pads = {name: self._token("pad", name, token) for name, token in pads.items()}
        self.token_bytes = sum(dtype.itemsize * math.prod(shape) for dtype, shape in self._stored.values())
        """The bytes of one token as it is stored, so that the order does not depend on the padding."""
        row_bytes = pack.length * (self.token_bytes + 4 * bool(pack.positions) + 4 * bool(pack.segments))
        limits.enforce(row_bytes, limits.ROW_BYTES, "Bytes in a packed row", "Use a smaller length.")

    def read(self, section: int, start: int, stop: int, part_bytes: int) -> Iterator[DocumentTokens]:
        """Reads documents without separators, from a reader that is not flat. A null one has no tokens."""
        row = int(self.reader.layout.section_starts[section]) + start
        for part in self.reader.read(section, start, stop, part_bytes):
            found = {name: self._flattened(name, values, row) for name, values in part.items()}
            (first, (_, lengths)), *others = found.items()
            for name, (_, own) in others:
                if len(odd := np.flatnonzero(own != lengths)):
                    raise DataError(
                        f"Pack cuts its columns alike, but in {self.reader.locate(row + int(odd[0]))}, "
                        f"{first!r} has {lengths[odd[0]]:,} tokens and {name!r} has {own[odd[0]]:,}. Give "
                        f"them equal lengths."
                    )
            yield DocumentTokens(self.served({name: tokens for name, (tokens, _) in found.items()}), lengths)
            row += len(lengths)

    def served(self, columns: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Stored tokens, in the dtypes of `forms`."""
        found = {name: own.astype(self.forms[name][0], copy=False) for name, own in columns.items()}
        for name, own in columns.items():
            if own.dtype == np.uint64 != found[name].dtype and (found[name] < 0).any():
                raise DataError(
                    f"Column {name!r} of {self.reader.shards[0].entry.path!r} or its neighbours has a value "
                    "too large for int64, which its padding of -100 needs. Give Pack another `pad`."
                )
        return found

    def lengths(self, section: int, context: OpenContext | None = None) -> np.ndarray:
        """The lengths of one section's documents, without separators."""
        if len(self.forms) == 1 and isinstance(known := self._stated(section)[0], np.ndarray):
            return known
        if len(self.forms) > 1 and self._count_in_footer(section) is not None:
            # The columns agree in their totals. Each document's lengths are compared when it is read.
            return self._first_column.lengths(section, context)
        found = [np.zeros(0, np.int64)]
        for tokens in self.read(section, 0, int(self.reader.layout.section_rows[section]), _SCAN_BYTES):
            found.append(tokens.lengths)
            if context:
                context.progress.advance(0)
        return np.concatenate(found)

    def all_lengths(self, context: OpenContext, pairing: object) -> list[np.ndarray]:
        def measure(section: int) -> bytes:
            return self.lengths(section, context).astype("<u4").tobytes()

        results = scans.scan(self.reader, context, "measuring documents", ("lengths", pairing), measure)
        counts = self.reader.layout.section_rows.tolist()
        return [scans.numbers_in(result, "<u4", rows) for result, rows in zip(results, counts, strict=True)]

    def counts(self, context: OpenContext, pairing: object) -> np.ndarray:
        """The tokens in each section, without separators."""

        def count(section: int) -> bytes:
            total = self._count_in_footer(section)
            return np.array(self.lengths(section, context).sum() if total is None else total, "<u8").tobytes()

        results = scans.scan(self.reader, context, "counting tokens", ("tokens", pairing), count)
        counts = scans.numbers_in(b"".join(result or bytes(8) for result in results), "<u8", len(results))
        limits.enforce(int(counts.max()), limits.DATASET_ROWS, "Tokens in a row group", "Is it damaged?")
        return counts.astype(np.int64)

    def separated(self, tokens: DocumentTokens) -> DocumentTokens:
        if not self.separators:
            return tokens
        ends = tokens.lengths.cumsum()
        columns = {
            name: np.insert(own, ends, self.separators[name], 0) for name, own in tokens.columns.items()
        }
        return DocumentTokens(columns, tokens.lengths + 1)

    def refuse_second_separator(self) -> None:
        """Refuses a separator that `batchwire tokenize` has added already, going by the first documents."""
        if (separator := self.separators.get(tokenized.COLUMN)) is None:
            return
        firsts, kinds = self.reader.first_sections.tolist(), defaultdict[str, list[int]](list)
        for number, shard in enumerate(self.reader.shards):
            if tokenized.HEADER in shard.header:
                kinds[str(shard.header[tokenized.HEADER])] += range(firsts[number], firsts[number + 1])
        for sections in kinds.values():
            lasts = itertools.islice(self._last_tokens(sections), _SAMPLED_DOCUMENTS)
            if next(lasts, None) == separator and all(token == separator for token in lasts):
                raise DataError(
                    f"The documents of {self.reader.shards[self.reader.shard_of(sections[0])].entry.path!r} "
                    f"already end with token {separator}, so Pack's `separator` would put it there twice. "
                    "Leave `separator` out, or tokenize with --no-special-tokens."
                )

    def _last_tokens(self, sections: list[int]) -> Iterator[int]:
        for section in sections:
            rows = int(self.reader.layout.section_rows[section])
            for columns, lengths in self.read(section, 0, rows, 32 * limits.KIB):
                yield from columns[tokenized.COLUMN][lengths.cumsum()[lengths > 0] - 1].tolist()

    def origin(self, row: int, length: int, start: int, stop: int) -> Origin:
        """Where some tokens of a document came from, given its row and length. A separator is left out."""
        [stored] = self.reader.origins(row)
        return stored._replace(tokens=(min(start, length), min(stop, length)))

    def _count_in_footer(self, section: int) -> int | None:
        """The section's tokens, if the file states the same number for every column."""
        known = {total if isinstance(total, int) else None for total in self._stated(section)}
        scalars = not any(shape for _, shape in self.forms.values())
        return known.pop() if len(known) == 1 and scalars else None

    def _stated(self, section: int) -> list[np.ndarray | int | None]:
        reader = self.reader
        return [
            reader.lengths(section, name) if isinstance(reader, HasLengths) else None for name in self.forms
        ]

    @cached_property
    def _first_column(self) -> "Documents":
        assert isinstance(self.reader, Columnar)
        name = self.pack.columns[0]
        return Documents(self.reader.narrowed([name]), Pack(name, self.pack.length))

    def _token_form(self, column: Column) -> Form:
        reader, kind = self.reader, column.arrow_type
        form: Form | None = (column.dtype, column.shape)
        if column.kind is Kind.ARROW:
            form = numpy_form(kind) if is_any_list(kind) else None
        elif column.kind is Kind.RAGGED and len(column.shape) > 1 and reader.layout.rows:
            form = column.dtype, reader.take(np.array([0]), {})[column.name][0].shape
        if form and not reader.layout.flat:
            form = (form[0], form[1][1:]) if form[1] else None
        if form and -1 not in form[1] and form[0].kind not in "US" and not form[0].names:
            return form
        text = column.dtype.kind in "US" or (kind is not None and is_text(kind))
        advice = " Turn text into tokens first, with `batchwire tokenize`." if text else ""
        raise InvalidRequest(
            f"Pack needs an array or a list of numbers, but column {column.name!r} of "
            f"{reader.shards[0].entry.path!r} holds {column.describe()}.{advice}"
        )

    def _token(self, what: str, name: str, given: float) -> np.ndarray:
        dtype = self.forms[name][0]
        with np.errstate(all="ignore"):
            token = np.array(given).astype(dtype)
        if token.item() != given if dtype.kind in "biu" else np.isinf(token) and np.isfinite(given):
            raise InvalidRequest(f"Pack's {what}, {given}, does not fit the {dtype} of column {name!r}.")
        return token

    def _flattened(self, name: str, cells: Values, row: int) -> tuple[np.ndarray, np.ndarray]:
        """The tokens of these documents, the first of which is `row`, and their lengths."""
        dtype, shape = self._stored[name]
        if isinstance(cells, pa.Array):
            elements, bounds = list_elements(cells)
            lengths = np.diff(bounds).astype(np.int64)
            if cells.null_count:
                elements, lengths = cells.flatten(), np.where(to_tensor(cells.is_null())[0], 0, lengths)
            tokens, nulls = to_tensor(elements)
            if nulls is not None:
                at = lengths.cumsum().searchsorted(np.nonzero(nulls)[0][0], "right")
                raise DataError(
                    f"Column {name!r} has a null token, in {self.reader.locate(row + int(at))}. "
                    "Pack cannot tell what to put in its place, so rewrite the shard without it."
                )
            return tokens, lengths
        if cells.dtype != object:
            return cells.reshape(len(cells) * cells.shape[1], *shape), np.full(len(cells), cells.shape[1])
        for at, cell in enumerate(cells):
            if cell.ndim == 0 or (cell.dtype, cell.shape[1:]) != (dtype, shape):
                raise DataError(
                    f"Pack needs {dtype} tokens of shape {shape}, but column {name!r} of "
                    f"{self.reader.locate(row + at)} is {cell.dtype}{list(cell.shape)}."
                )
        return np.concatenate(list(cells)), np.array(list(map(len, cells)), np.int64)
