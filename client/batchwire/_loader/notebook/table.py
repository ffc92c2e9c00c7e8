"""A batch's first rows as an HTML table.

Names, types and values all come from the data, so each goes through `_escaped`. The limits below keep the
whole under 2 MB, whatever the batch holds, since a notebook saves it.
"""

import base64
import html
import itertools
from collections.abc import Iterable
from typing import Any

import numpy as np

from batchwire._loader.batch import Batch
from batchwire._loader.notebook.pictures import thumbnail
from batchwire._shared.columns import Column, Values
from batchwire._shared.columns.to_numpy import to_cells
from batchwire._shared.errors import DataError

MAX_ROWS, MAX_COLUMNS, MAX_PICTURES = 8, 30, 24
MAX_CHARACTERS = 200
"""Of any one text."""
MAX_ITEMS, MAX_DEPTH = 8, 3
"""Of the lists and objects within a cell."""

# MathJax would take text between dollar signs for a formula. Its versions each have a class that stops it.
_TABLE = '<table class="tex2jax_ignore mathjax_ignore">'
_LEFT = 'style="text-align:left;vertical-align:top;white-space:pre-wrap"'


def batch_html(batch: Batch) -> str:
    all_columns = list(batch._form.columns.values())
    columns, rows = all_columns[:MAX_COLUMNS], min(batch.num_rows, MAX_ROWS)
    cells = [_cells(column, batch._values[column.name][:rows]) for column in columns]
    titles = [f"{_escaped(column.name)}<br>{_small(column.describe())}" for column in columns]
    lines, pictures = [_line("th", ["row", *titles])], 0
    for row in range(rows):
        shown = [_row_name(batch, row)]
        for cell in (of_column[row] for of_column in cells):
            if pictures < MAX_PICTURES and (png := thumbnail(cell)):
                pictures += 1
                source = f"data:image/png;base64,{base64.b64encode(png).decode()}"
                shown.append(f'<img src="{source}"><br>{_small(_caption(cell))}')
            else:
                shown.append(_escaped(cell if isinstance(cell, str) else _text(cell, MAX_DEPTH)))
        lines.append(_line("td", shown))
    summary = (
        f"Batch of epoch {batch.epoch}, step {batch.step}: {_count(rows, batch.num_rows, 'row')}, "
        f"{_count(len(columns), len(all_columns), 'column')}"
    )
    return f"<p>{summary}</p>{_TABLE}<thead>{lines[0]}</thead><tbody>{''.join(lines[1:])}</tbody></table>"


def _cells(column: Column, values: Values) -> Any:
    """A column that has no Python form shows why, so that the others can still be seen."""
    try:
        return to_cells(column, values)
    except (DataError, ValueError, OverflowError) as error:
        return [f"({error})"] * len(values)


def _row_name(batch: Batch, row: int) -> str:
    if (number := batch._index[row]) < 0:
        return "filler"
    return str(number) if batch._source is None else f"{number} of source {batch._source[row]}"


def _line(tag: str, cells: Iterable[str]) -> str:
    return f"<tr>{''.join(f'<{tag} {_LEFT}>{cell}</{tag}>' for cell in cells)}</tr>"


def _small(text: str) -> str:
    return f"<small>{_escaped(text)}</small>"


def _count(shown: int, total: int, noun: str) -> str:
    return f"{f'the first {shown} of ' if shown < total else ''}{total:,} {noun}{'' if total == 1 else 's'}"


def _escaped(text: str) -> str:
    """Cut short, and with what cannot be printed, such as a NUL or half a surrogate pair, spelt out."""
    kept = text[: MAX_CHARACTERS + 1]
    kept = "".join(each if each.isprintable() or each == "\n" else ascii(each)[1:-1] for each in kept)
    return html.escape(kept if len(kept) <= MAX_CHARACTERS else f"{kept[:MAX_CHARACTERS]}…")


def _caption(cell: Any) -> str:
    if isinstance(cell, np.ndarray):
        return f"{cell.dtype}{list(cell.shape)}"
    return f"{len(cell['bytes'] if isinstance(cell, dict) else cell):,} bytes"


def _text(value: Any, depth: int) -> str:
    """Like a repr, but it looks at only the start of a large value."""
    if isinstance(value, str):
        return repr(value[:MAX_CHARACTERS])
    if isinstance(value, bytes):
        return repr(value) if len(value) <= 4 * MAX_ITEMS else _caption(value)
    if isinstance(value, np.ndarray):
        items = _items((_text(item, depth - 1) for item in value.flat), value.size, depth)
        return f"[{items}]" if value.ndim == 1 and value.size <= MAX_ITEMS else f"{_caption(value)}: {items}"
    if isinstance(value, dict):
        pairs = (f"{_text(key, 0)}: {_text(item, depth - 1)}" for key, item in value.items())
        return f"{{{_items(pairs, len(value), depth)}}}"
    if isinstance(value, list | tuple):
        return f"[{_items((_text(item, depth - 1) for item in value), len(value), depth)}]"
    return str(value)


def _items(texts: Iterable[str], total: int, depth: int) -> str:
    first = list(itertools.islice(texts, MAX_ITEMS if depth else 0))
    return ", ".join([*first, "…"] if len(first) < total else first)
