"""An image's boxes, given the same crop, resize and flip as its pixels."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from batchwire import ops
from batchwire._shared.columns import Column, Kind, object_array, unknown_column
from batchwire._shared.columns.arrow_types import is_any_list
from batchwire._shared.columns.from_arrow import list_elements, null_mask, plain, to_tensor
from batchwire_server.base.rows import RowContext
from batchwire_server.ops import column_values
from batchwire_server.ops.image.geometry import ImagePlacement
from batchwire_server.ops.stage import BadCell, OpInput, each, reject

_FIELDS = {
    "xyxy": "(x1, y1, x2, y2)",
    "xywh": "(x, y, width, height)",
    "cxcywh": "(centre x, centre y, width, height)",
}
_LARGEST_FRACTION = 1.1  # A box may overhang its image a little.
_SMALLEST_IN_PIXELS = 2


def bind_boxes(op: ops.Image, given: OpInput, name: str) -> "Boxes | FieldBoxes":
    """A name such as "objects.bbox" means a field of a struct, unless a column is called just that."""
    roots = [column.name for column in given.columns if (name + ".").startswith(column.name + ".")]
    column = given.column(max(roots, key=len, default=name))
    return Boxes(op, given, column) if column.name == name else FieldBoxes(op, given, column, name)


class Boxes:
    """A column in which each row has any number of boxes."""

    def __init__(self, op: ops.Image, given: OpInput, column: Column) -> None:
        self._op, self._stored = op, column
        column_values.require_unpadded(given, column)
        form = column_values.arrow_form(column.arrow_type) if column.kind is Kind.ARROW else None
        dtype, shape = form or (column.dtype, column.shape)
        if dtype.kind not in "iuf" or len(shape) not in (1, 2) or shape[-1] not in (-1, 4):
            raise given.refuse(
                column,
                f"boxes are lists of {_FIELDS[op.box_format]}. In a struct, name their field, as in "
                f'boxes="{column.name}.bbox".',
            )
        self.column = Column(column.name, Kind.RAGGED, np.dtype(np.float32), (-1, 4))

    def apply(
        self, values: Any, placements: Sequence[ImagePlacement], context: RowContext, out: Any
    ) -> np.ndarray:
        pairs = zip(column_values.cells(self._stored, values), placements, strict=True)
        return object_array(each(self.column.name, pairs, lambda pair: _moved(self._op, *pair)))


class FieldBoxes:
    """Boxes in a field of a struct, or of a list of structs. They become float32, and the rest is kept."""

    def __init__(self, op: ops.Image, given: OpInput, column: Column, name: str) -> None:
        self._op, self._name, self._path = op, name, name[len(column.name) + 1 :]
        if column.kind is not Kind.ARROW:
            raise given.refuse(column, f"it is not an Arrow struct, so it has no field {self._path!r}.")
        try:
            empty = self._rebuilt(pa.nulls(0, column.arrow_type), self._path, np.empty(0, np.int64), [])
        except TypeError:
            raise given.refuse(column, f"{name!r} must hold lists of {_FIELDS[op.box_format]}.") from None
        self.column = dataclasses.replace(column, arrow_type=empty.type)

    def apply(
        self, values: Any, placements: Sequence[ImagePlacement], context: RowContext, out: Any
    ) -> pa.Array:
        return self._rebuilt(values, self._path, np.arange(len(values)), placements)

    def _rebuilt(
        self, array: pa.Array, path: str, rows: np.ndarray, placements: Sequence[ImagePlacement]
    ) -> pa.Array:
        """`array` with the boxes at `path` moved. `rows` has the row that each of its items belongs to."""
        array = plain(array)
        kind, nulls = array.type, null_mask(array)
        if path and pa.types.is_struct(kind):
            names = [field.name for field in kind]
            if not (fitting := [name for name in names if (path + ".").startswith(name + ".")]):
                raise unknown_column(path, names, f"the struct that {self._name!r} names a field of")
            name = max(fitting, key=len)
            children, place = [array.field(place) for place in range(len(names))], names.index(name)
            children[place] = self._rebuilt(children[place], path[len(name) + 1 :], rows, placements)
            fields = [field.with_type(child.type) for field, child in zip(kind, children, strict=True)]
            mask = None if nulls is None else pa.array(nulls)
            return pa.StructArray.from_arrays(children, fields=fields, mask=mask)
        if not is_any_list(kind):
            raise TypeError(kind)
        elements, bounds = list_elements(array)
        if not path and (pa.types.is_integer(elements.type) or pa.types.is_floating(elements.type)):
            elements = self._moved_numbers(elements, bounds, rows, placements)
        else:
            elements = self._rebuilt(elements, path, rows.repeat(np.diff(bounds)), placements)
        return column_values.as_lists(_list_of(elements.type, like=kind), bounds, elements, nulls)

    def _moved_numbers(
        self, numbers: pa.Array, bounds: np.ndarray, rows: np.ndarray, placements: Sequence[ImagePlacement]
    ) -> pa.Array:
        """`numbers` are those of all the boxes, end to end, and `bounds` divides them into boxes."""
        misshapen = np.isin(np.arange(len(placements)), rows[~np.isin(np.diff(bounds), (0, 4))])
        reject(self._name, misshapen, lambda _: _not_four(self._op))
        values, nulls = to_tensor(numbers)
        values = values if nulls is None else np.where(nulls, np.nan, values)
        edges = bounds[rows.searchsorted(np.arange(1, len(placements)))]
        cells = (cell.reshape(-1, 4) for cell in np.split(values, edges))
        moved = each(self._name, zip(cells, placements, strict=False), lambda pair: _moved(self._op, *pair))
        return pa.array(np.concatenate([np.empty((0, 4), np.float32), *moved]).reshape(-1), mask=nulls)


def _list_of(item: pa.DataType, *, like: pa.DataType) -> pa.DataType:
    field = like.value_field.with_type(item)
    if pa.types.is_fixed_size_list(like):
        return pa.list_(field, like.list_size)
    return pa.large_list(field) if pa.types.is_large_list(like) else pa.list_(field)


def _not_four(op: ops.Image) -> str:
    return f"holds something other than boxes, each of which is four numbers: {_FIELDS[op.box_format]}."


def corners_of(boxes: np.ndarray, box_format: str) -> np.ndarray:
    """Each box as ((x1, y1), (x2, y2))."""
    corners = boxes.astype(float).reshape(-1, 2, 2)
    if box_format == "cxcywh":
        corners[:, 0] -= corners[:, 1] / 2
    if box_format != "xyxy":
        corners[:, 1] += corners[:, 0]
    return corners


def _boxes_of(corners: np.ndarray, box_format: str) -> np.ndarray:
    if box_format != "xyxy":
        corners[:, 1] -= corners[:, 0]
    if box_format == "cxcywh":
        corners[:, 0] += corners[:, 1] / 2
    return corners.reshape(-1, 4).astype(np.float32)


def _moved(op: ops.Image, cell: np.ndarray | None, placement: ImagePlacement) -> np.ndarray:
    if cell is None or not cell.size:
        return np.empty((0, 4), np.float32)
    if cell.ndim not in (1, 2) or cell.shape[-1] != 4:
        raise BadCell(_not_four(op))
    if (cell > 0).any():  # Anything else only pads a row that has no boxes.
        _refuse_ambiguous(op, np.nanmax(cell), placement)
    corners = corners_of(cell, op.box_format)[:, :, ::-1]  # as (y, x), like the sizes
    if (corners[:, 1] < corners[:, 0]).any():
        raise BadCell(
            f"holds a box that ends before it starts, when read as {_FIELDS[op.box_format]}. "
            f"Set box_format to the form that they have: one of {list(_FIELDS)}."
        )
    corners = corners * placement.scaled / (1 if op.normalized else placement.stored) - placement.box[:2]
    corners = np.clip(corners * placement.size / placement.box[2:], 0, placement.size)
    if placement.flip:
        corners[:, :, 1] = placement.size[1] - corners[:, ::-1, 1]
    if op.normalized:
        corners /= placement.size
    return _boxes_of(corners[:, :, ::-1], op.box_format)


def _refuse_ambiguous(op: ops.Image, largest: float, placement: ImagePlacement) -> None:
    if op.orient is None and placement.turn != 1:
        raise BadCell(
            "holds boxes of an image that its EXIF orientation turns. Pass orient=True if they were drawn on "
            "the upright image, or orient=False if on the image as it is stored."
        )
    if op.normalized is None and largest <= _LARGEST_FRACTION:
        raise BadCell(
            "holds boxes that all lie within 0 to 1. Pass normalized=True if they are fractions of the "
            "image's size, or normalized=False if they are pixels."
        )
    if op.normalized and largest > _SMALLEST_IN_PIXELS:
        raise BadCell("holds boxes far beyond 0 to 1. If they are pixels, pass normalized=False.")
