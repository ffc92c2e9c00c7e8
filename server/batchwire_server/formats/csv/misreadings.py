"""Refuses a file that parses, but whose first rows show that the arguments do not fit it.

Each check gives way to `types`, since whoever names a column has seen the file. No message quotes a cell.
"""

import math
import re
from collections.abc import Sequence

import pyarrow as pa

from batchwire import Csv, DataError
from batchwire_server.formats.csv.preamble import Preamble
from batchwire_server.formats.csv.values import NULLS, Form, form_of

_ROWS, _COLUMNS = 100, 200
_DIGITS = re.compile(r"[0-9]+")
_NUMBER = re.compile(r" *[-+]?(?:[0-9]++[.,]?[0-9]*+|\.[0-9]+)(?:[eE][-+]?[0-9]+)? *")
_FILE = re.compile(r".+(\.[A-Za-z][A-Za-z0-9]{1,3})")
_URL = re.compile(r"[a-z][a-z0-9]*://\S+")
_SENTENCE_WORDS = 6
_YEAR = re.compile(r"(?:1[89]|20)[0-9]{2}")
_TOTAL = re.compile(r"\s*(?:grand )?(?:totals?|sum):?\s*", re.IGNORECASE)

Cells = list[str | None]


def check_first_rows(columns: Sequence[pa.Array], preamble: Preamble, options: Csv, path: str) -> None:
    """`columns` are those of the file's first piece."""
    typed = [name in (options.types or {}) for name in preamble.names]
    sample: list[Cells] = [column[:_ROWS].to_pylist() for column in columns[:_COLUMNS]]
    if not sample[0]:
        return
    labels, header = preamble.labels, f"Line {preamble.lines:,} of {path!r}"
    if options.header and not any(typed) and _is_data(labels, sample):
        raise DataError(
            f"{header} looks like a row of data, not like a header. Pass Csv(header=False). If it is the "
            "header, show that by naming any column in `types`."
        )
    if options.header and (place := _unnamed_column(labels, sample)) and not typed[place]:
        raise DataError(
            f"{header} has no name for column {place + 1}, so it seems to be a title. Pass Csv(skip_rows=N) "
            f'for the lines above the header. If it is the header, give "Unnamed: {place}" a type in `types`.'
        )
    if (place := _labelled_column(sample)) is not None and not typed[place]:
        cure = "pass Csv(skip_rows=N) for the lines above it" if options.header else "pass header=True"
        raise DataError(
            f"The first row of data in {path!r} has only words, but column {place + 1} has numbers below it. "
            f"If that row is the header, {cure}. If it gives units, remove it. If it is data, give that "
            'column as "string" in `types`.'
        )
    if not typed[0] and _ends_in_total(columns):
        raise DataError(
            f"The last row of {path!r} is the total of the others. Remove it. To read it as a row, give the "
            'first column as "string" in `types`.'
        )


def _unnamed_column(labels: Sequence[str], sample: Sequence[Cells]) -> int | None:
    """A column that lacks a name, and is neither an index that pandas wrote nor a few stray notes."""
    named = [place for place, label in enumerate(labels) if label]
    for place, cells in enumerate(sample):
        notes = len(cells) // 2 if len(named) > 1 else 0
        if named and place > named[0] and not labels[place] and len(cells) - cells.count(None) > notes:
            return place
    return None


def _are_numbers(cells: Cells) -> bool:
    present = [cell for cell in cells if cell and form_of(cell) not in NULLS]
    return bool(present) and all(map(_NUMBER.fullmatch, present))


def _is_data(labels: Sequence[str], sample: Sequence[Cells]) -> bool:
    """Whether some label is like the values under it, and none is a word above numbers.

    Numbers that count from 0, as pandas writes them, and years are names like any others.
    """
    numbers = [label for label in labels if _NUMBER.fullmatch(label)]
    counted = numbers == list(map(str, range(len(numbers)))) and (len(numbers) > 2 or not labels[0])
    years = len(set(numbers)) == len(numbers) > 1 and all(map(_YEAR.fullmatch, numbers))
    alike = _are_sentences(labels, sample)
    for label, cells in zip(labels, sample, strict=False):
        if form_of(label) in NULLS or (label in numbers and (counted or years)):
            continue
        if _are_numbers(cells):
            if label not in numbers:
                return False
            alike = True
        else:
            alike |= _is_like(label, [cell.strip() for cell in cells if cell])
    return alike


def _are_sentences(labels: Sequence[str], sample: Sequence[Cells]) -> bool:
    """Whether some columns hold sentences, and each of those has one for its label too."""
    prose = [
        label
        for label, cells in zip(labels, sample, strict=False)
        if 2 * sum(_is_sentence(cell.strip()) for cell in cells if cell) > len(cells)
    ]
    return bool(prose) and all(map(_is_sentence, prose))


def _is_sentence(text: str) -> bool:
    return text.endswith(tuple(".!?\u3002")) or len(text.split(maxsplit=_SENTENCE_WORDS)) >= _SENTENCE_WORDS


def _is_like(label: str, values: list[str]) -> bool:
    """Whether it is a URL, a file's name, a date or an id among others, or one of a few classes."""
    if not values:
        return False
    if _URL.fullmatch(label):
        return all(map(_URL.fullmatch, values))
    if file := _FILE.fullmatch(label):  # A name such as image.path has an ending that no value shares.
        return all(map(_FILE.fullmatch, values)) and any(value.endswith(file[1]) for value in values)
    if _DIGITS.search(label):
        return {_DIGITS.sub("0", value) for value in values} == {_DIGITS.sub("0", label)}
    return label in values and len(set(values)) <= max(2, len(values) // 4)


def _labelled_column(sample: Sequence[Cells]) -> int | None:
    """A column of numbers that starts with a word, in a first row that has no number."""
    first = [cells[0] or "" for cells in sample]
    if len(sample) < 2 or len(sample[0]) < 3 or any(_NUMBER.fullmatch(cell) for cell in first):
        return None
    for place, cells in enumerate(sample):
        if form_of(cells[0]) is Form.TEXT and not _DIGITS.search(first[place]) and _are_numbers(cells[1:]):
            return place
    return None


def _ends_in_total(columns: Sequence[pa.Array]) -> bool:
    if len(columns[0]) < 3 or not _TOTAL.fullmatch(columns[0][-1].as_py() or ""):
        return False
    for column in columns[1:_COLUMNS]:
        cells = column.to_pylist()
        if cells[-1] and all(_NUMBER.fullmatch(cell) for cell in cells if cell):
            *parts, total = (float(cell.replace(",", ".")) for cell in cells if cell)
            if total and math.isclose(sum(parts), total, rel_tol=1e-4):
                return True
    return False
