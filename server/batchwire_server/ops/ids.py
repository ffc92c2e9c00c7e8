"""What Hash and Lookup share: finding a column's strings or integers, and putting ids in their places."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from batchwire._shared.columns import Column, Kind
from batchwire._shared.columns.arrow_types import is_any_list, is_bytes, is_tensor, is_text, scalar_form
from batchwire._shared.columns.from_arrow import list_elements, null_mask, plain, to_tensor
from batchwire._shared.columns.json_text import is_json
from batchwire_server.base.rows import BadRows
from batchwire_server.ops import column_values
from batchwire_server.ops.stage import BadCell, ColumnStage, OpInput, each_cell, retyped

INT64 = np.dtype(np.int64)

Items = Any
"""A run of values with no nulls: a 1-D numpy array of integers, or an Arrow array of strings or bytes."""


class Numbering(NamedTuple):
    """How values become ids."""

    ids: Callable[[Items], np.ndarray]
    """Gives int64 ids, with -1 for a value that has none."""
    default: int | None = None
    """The id of those values, and of nulls. Without it their rows are bad."""


Problems = dict[int, str]
"""What is wrong, by place."""


def item_dtype(given: OpInput, column: Column) -> np.dtype | None:
    """The dtype of the column's integers, or None if it holds strings or bytes."""
    column_values.require_unpadded(given, column)
    dtype = column.dtype
    if column.kind is Kind.ARROW:
        kind = _storage(column.arrow_type)
        while is_any_list(kind):
            kind = _storage(kind.value_type)
        if is_text(kind) or is_bytes(kind):
            return None
        dtype = form[0] if (form := scalar_form(kind)) else dtype
    if dtype.kind not in "iuUS":
        raise given.refuse(column, "it takes strings, integers, or lists of them.")
    return dtype if dtype.kind in "iu" else None


def ids_stage(given: OpInput, column: Column, numbering: Numbering) -> ColumnStage:
    name = column.name

    def checked(ids: Any, problems: Problems) -> Any:
        if problems:
            raise BadRows({place: f"column {name!r} {problem}" for place, problem in problems.items()})
        return ids

    def of_cell(cell: np.ndarray) -> np.ndarray:
        if cell.dtype.kind not in ("US" if column.dtype.kind in "US" else "iu"):
            raise BadCell(f"is {cell.dtype} here, but {column.dtype} in the first row.")
        return checked(*_of_dense(cell[np.newaxis], numbering))[0, ...]

    if column.kind is Kind.RAGGED:
        result = retyped(column, Kind.RAGGED, INT64, column.shape)
        stage = ColumnStage(given, result, lambda cells, _: each_cell(name, cells, of_cell))
    elif column.kind is Kind.DENSE or is_tensor(column.arrow_type):
        _, shape, dense = column_values.dense(given, column)
        result = retyped(column, Kind.DENSE, INT64, shape)
        stage = ColumnStage(given, result, lambda values, _: checked(*_of_dense(dense(values), numbering)))
    elif is_any_list(_storage(column.arrow_type)):
        result = Column(name, Kind.ARROW, arrow_type=_ids_type(column.arrow_type))
        stage = ColumnStage(given, result, lambda values, _: checked(*_of_lists(values, numbering)))
    else:
        result = retyped(column, Kind.DENSE, INT64, ())
        stage = ColumnStage(given, result, lambda values, _: checked(*_of_scalars(values, numbering)))
    stage.lossy = True
    return stage


def _storage(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_dictionary(kind):
        return _storage(kind.value_type)
    wraps = isinstance(kind, pa.BaseExtensionType) and not is_json(kind)
    return _storage(kind.storage_type) if wraps else kind


def _ids_type(kind: pa.DataType) -> pa.DataType:
    kind = _storage(kind)
    if not is_any_list(kind):
        return pa.int64()
    if pa.types.is_large_list(kind):
        return pa.large_list(_ids_type(kind.value_type))
    return pa.list_(_ids_type(kind.value_type), getattr(kind, "list_size", -1))


def _of_items(items: Items, nulls: np.ndarray | None, numbering: Numbering) -> tuple[np.ndarray, Problems]:
    ids = numbering.ids(items)
    if nulls is not None:
        ids[nulls] = -1
    if not len(ids) or ids.min() >= 0:
        return ids, {}
    if numbering.default is not None:
        ids[ids < 0] = numbering.default
        return ids, {}

    def problem(place: int) -> str:
        if nulls is not None and nulls[place]:
            return "holds a null, which has no id. Put FillNull first."
        value = items[place].item() if isinstance(items, np.ndarray) else items[place].as_py()
        return f"holds {value!r:.80}, which is not in the vocabulary. Add it, or give Lookup a default."

    return ids, {place: problem(place) for place in np.flatnonzero(ids < 0).tolist()}


def _of_dense(values: np.ndarray, numbering: Numbering) -> tuple[np.ndarray, Problems]:
    items: Items = values.reshape(-1)
    if values.dtype.kind in "US":
        items = pa.array(items.tolist(), pa.large_string() if values.dtype.kind == "U" else pa.large_binary())
    ids, problems = _of_items(items, None, numbering)
    by_row = {place // (values.size // len(values)): problem for place, problem in problems.items()}
    return ids.reshape(values.shape), by_row


def _of_scalars(array: pa.Array, numbering: Numbering) -> tuple[np.ndarray, Problems]:
    array = plain(array)
    if pa.types.is_integer(array.type):
        return _of_items(*to_tensor(array), numbering)
    return _of_items(array, null_mask(array), numbering)


def _of_lists(array: pa.Array, numbering: Numbering) -> tuple[pa.Array, Problems]:
    """A null list stays null."""
    array = plain(array)
    array = array.storage if is_tensor(array.type) else array
    if not is_any_list(array.type):
        ids, problems = _of_scalars(array, numbering)
        return pa.Array.from_buffers(pa.int64(), len(ids), [None, pa.py_buffer(ids)]), problems
    (elements, bounds), nulls = list_elements(array), null_mask(array)
    inner, problems = _of_lists(elements, numbering)
    if problems:
        rows = (bounds.searchsorted(list(problems), "right") - 1).tolist()
        pairs = zip(rows, problems.values(), strict=True)
        problems = {row: problem for row, problem in pairs if nulls is None or not nulls[row]}
    return column_values.as_lists(_ids_type(array.type), bounds, inner, nulls), problems
