"""Refuses a file that parses, but whose first rows show that the arguments do not fit it.

Each check gives way to `types`, since whoever names a column has seen the file. No message quotes a cell.
"""

import math
import re
from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from batchwire import Csv, DataError
from batchwire_server.formats import FORMATS, extension_of, sidecars
from batchwire_server.formats.csv.preamble import Preamble
from batchwire_server.formats.csv.values import NULLS, Form, form_of

_ROWS, _COLUMNS = 100, 200
_DIGITS = re.compile(r"[0-9]+")
_NUMBER = re.compile(r" *[-+]?(?:[0-9]++[.,]?[0-9]*+|\.[0-9]+)(?:[eE][-+]?[0-9]+)? *")
_FILE = re.compile(r".+(\.[A-Za-z][A-Za-z0-9]{1,11})")
_URL = re.compile(r"[a-z][a-z0-9]*://\S+")
_EMAIL = re.compile(r"[\w.+-]+@[\w-]+\.[\w.-]+")
_HASH = re.compile(r"(?=.*[0-9])[0-9a-fA-F]{8}[-0-9a-fA-F]*")
_TOP_FOLDER = re.compile(r"[./\\]*[^/\\]+[/\\]")
_USUAL_NAMES = ("category", "class", "label", "name", "tag", "text", "title", "token", "type", "word")
"""Such a name may well be among its column's values too."""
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
    if options.header and not any(typed) and _is_data(labels, sample, columns):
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


def _is_data(labels: Sequence[str], sample: Sequence[Cells], columns: Sequence[pa.Array]) -> bool:
    """Whether some label is like the values under it, and none is a word above numbers.

    Sentences and classes are weaker signs, and a word above dates or the like overrules them too.
    Numbers that count from 0, as pandas writes them, and years are names like any others.
    """
    numbers = [label for label in labels if _NUMBER.fullmatch(label)]
    counted = numbers == list(map(str, range(len(numbers)))) and (len(numbers) > 2 or not labels[0])
    years = len(set(numbers)) == len(numbers) > 1 and all(map(_YEAR.fullmatch, numbers))
    alike = named = False
    for label, cells in zip(labels, sample, strict=False):
        if form_of(label) in NULLS or (label in numbers and (counted or years)):
            continue
        if _are_numbers(cells):
            if label not in numbers:
                return False
            alike = True
        else:
            values = [cell.strip() for cell in cells if cell]
            alike |= _is_like(label, values)
            named |= _is_word_above_others(label, values)
    return alike or (not named and (_are_sentences(labels, sample) or _are_classes(labels, columns)))


def _are_sentences(labels: Sequence[str], sample: Sequence[Cells]) -> bool:
    """Whether some columns hold sentences, and each of those has one for its label too."""
    prose = []
    for label, cells in zip(labels, sample, strict=False):
        values = [cell.strip() for cell in cells if cell]
        if 2 * sum(map(_is_sentence, values)) > len(cells):
            is_surveys = label.endswith("?") and not any(value.endswith("?") for value in values)
            prose.append(_is_sentence(label) and not is_surveys)
    return bool(prose) and all(prose)


def _is_sentence(text: str) -> bool:
    return text.endswith(tuple(".!?\u3002")) or len(text.split(maxsplit=_SENTENCE_WORDS)) >= _SENTENCE_WORDS


def _are_classes(labels: Sequence[str], columns: Sequence[pa.Array]) -> bool:
    """Whether some label is one of its column's few classes, and no column of classes lacks its own."""
    found = False
    for label, column in zip(labels[:_COLUMNS], columns, strict=False):
        if form_of(label) in NULLS:
            continue
        values = pc.utf8_trim_whitespace(column.drop_null())
        distinct, many = pc.unique(values), len(values) // 4
        if len(distinct) <= max(2, many) and label in distinct.to_pylist():
            found |= label.lower() not in _USUAL_NAMES
        elif 0 < len(distinct) <= many:
            return False
    return found


def _is_like(label: str, values: list[str]) -> bool:
    """Whether it is a URL, an address, a path, a date or an id among others."""

    def among(shape: re.Pattern[str]) -> bool:
        return bool(shape.fullmatch(label)) and 2 * sum(map(bool, map(shape.fullmatch, values))) > len(values)

    if among(_URL) or among(_EMAIL) or among(_HASH):
        return True
    if among(_FILE):  # A name such as image.path has an ending that no file has.
        is_media = FORMATS["files"].claims(label) or extension_of(label) in sidecars.RECORDING_EXTENSIONS
        if is_media or any(value.endswith(label[label.rindex(".") :]) for value in values):
            return True
    folder = _TOP_FOLDER.match(label)
    if (
        folder
        and all(map(_TOP_FOLDER.match, values))
        and any(value.startswith(folder[0]) for value in values)
    ):
        return True
    return bool(_DIGITS.search(label)) and _patterns(values) == _patterns([label])


def _is_word_above_others(label: str, values: list[str]) -> bool:
    """Whether it is a plain word, and the values are all URLs, addresses, files, dates or ids."""
    if len(values) < 3 or not label.replace("_", "").replace(" ", "").isalpha():
        return False
    numbered = len(_patterns(values)) == 1 and bool(_DIGITS.search(values[0]))
    return numbered or any(all(map(shape.fullmatch, values)) for shape in (_URL, _EMAIL, _HASH, _FILE))


def _patterns(values: list[str]) -> set[str]:
    return {_DIGITS.sub("0", value) for value in values}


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
