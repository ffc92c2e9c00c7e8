"""A batch as a pandas frame. Arrow's conversion would flatten tensors, and round integers beside a null."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa

from batchwire._loader.outputs import import_framework
from batchwire._shared.columns import Column, Values
from batchwire._shared.columns.arrow_types import is_extension
from batchwire._shared.columns.to_arrow import arrow_field, to_arrow
from batchwire._shared.columns.to_numpy import to_cells


def to_pandas(columns: Iterable[tuple[Column, Values]], index: np.ndarray) -> Any:
    pandas = import_framework("pandas", "pandas")
    series = {column.name: _series(pandas, column, values) for column, values in columns}
    return pandas.DataFrame(series, index=range(len(index)), copy=True).set_axis(index.copy())


def _series(pandas: Any, column: Column, values: Values) -> Any:
    kind = arrow_field(column).type
    if pa.types.is_nested(kind) or is_extension(kind):
        return pandas.Series(to_cells(column, values), dtype=object)
    array = to_arrow(column, values)
    numpy_lacks_null = pa.types.is_integer(kind) or pa.types.is_boolean(kind)
    return array.to_pandas(types_mapper=pandas.ArrowDtype if array.null_count and numpy_lacks_null else None)
