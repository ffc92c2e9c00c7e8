"""What a loader hands over."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from batchwire._loader.outputs.pytree import register_with_jax
from batchwire._shared.columns import VALID, Column, Kind, Rows, Values, jagged_names
from batchwire._shared.columns.to_numpy import to_numpy

if TYPE_CHECKING:
    import pandas as pd
    import pyarrow as pa


@dataclass(frozen=True)
class BatchForm:
    """What all the batches of a loader share."""

    columns: dict[str, Column]
    single: bool
    """batch_size=None: there is one row, and no batch axis."""
    marks_fillers: bool
    """Arrow, torch and JAX forms get `_valid`, since they have no `valid` attribute."""

    @cached_property
    def keys(self) -> dict[str, Column]:
        """The column behind each of a batch's keys. A jagged one has two."""
        return {
            key: column
            for name, column in self.columns.items()
            for key in (jagged_names(name) if column.jagged else [name])
        }


class Batch(Mapping[str, np.ndarray]):
    """Column name to numpy array. The caller owns the arrays: Batchwire never changes them."""

    __slots__ = ("_arrays", "_batch_rows", "_form", "_index", "_source", "_values", "epoch", "step")

    def __init__(
        self,
        form: BatchForm,
        values: Rows,
        index: np.ndarray,
        source: np.ndarray | None,
        batch_rows: Sequence[int],
        epoch: int,
        step: int,
    ) -> None:
        """Only loaders make batches."""
        self._form, self._values, self._batch_rows = form, values, batch_rows
        self._index, self._source = index, source
        self._arrays: dict[str, Any] = {}
        self.epoch, self.step = epoch, step

    def __getitem__(self, name: str) -> np.ndarray:
        try:
            return self._arrays[name]
        except KeyError:
            if (column := self._form.keys.get(name)) is None:
                if name == VALID.name and self._form.marks_fillers:
                    return self.valid
                raise KeyError(f"There is no column {name!r}. The columns are {list(self)}.") from None
        if column.jagged:
            from batchwire._shared.columns.from_arrow import values_and_offsets

            pair = values_and_offsets(column, self._values[column.name])
            self._arrays.update(zip(jagged_names(column.name), pair, strict=True))
        else:
            self._arrays[name] = self._shaped(to_numpy(column, self._values[name]))
        return self._arrays[name]

    def __contains__(self, name: object) -> bool:
        return name in self._form.keys

    def __iter__(self) -> Iterator[str]:
        return iter(self._form.keys)

    def __len__(self) -> int:
        """The number of columns, as for any mapping. See `num_rows`."""
        return len(self._form.keys)

    def __repr__(self) -> str:
        columns = ", ".join(f"{name!r}: {column.describe()}" for name, column in self._form.columns.items())
        return f"Batch(epoch={self.epoch}, step={self.step}, num_rows={self.num_rows}, columns={{{columns}}})"

    def _repr_html_(self) -> str:
        """What a notebook shows: a table of the first rows, with their pictures."""
        from batchwire._loader.notebook.table import batch_html

        return batch_html(self)

    def __getstate__(self) -> dict[str, Any]:
        """Plain values, which name no private class."""
        return {
            "version": 2,
            "columns": [vars(column) | {"kind": int(column.kind)} for column in self._form.columns.values()],
            "form": (self._form.single, self._form.marks_fillers),
            "values": {name: copy_of(values) for name, values in self._values.items()},
            "rows": (self._index, self._source, self._batch_rows, self.epoch, self.step),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        columns = {
            fields["name"]: Column(**fields | {"kind": Kind(fields["kind"])}) for fields in state["columns"]
        }
        register_with_jax(Batch)
        Batch.__init__(self, BatchForm(columns, *state["form"]), state["values"], *state["rows"])

    @property
    def num_rows(self) -> int:
        return len(self._index)

    @property
    def index(self) -> np.ndarray:
        """Row numbers in the unshuffled dataset, as int64. A filler has -1."""
        return self._shaped(self._index)

    @property
    def valid(self) -> np.ndarray:
        """False on fillers."""
        return self._shaped(self._index >= 0)

    @property
    def source(self) -> np.ndarray:
        """Each row's dataset, by its place in the Mix. Outside a mix, zeros."""
        return self._shaped(np.zeros(self.num_rows, np.int32) if self._source is None else self._source)

    def parts(self) -> list[Batch]:
        """The batches that `batches_per_step` joined, as views of this one."""
        edges = [0, *itertools.accumulate(self._batch_rows)]
        return [self._cut(a, b, [b - a], self.step) for a, b in itertools.pairwise(edges)]

    def to_arrow(self) -> pa.RecordBatch:
        """Exact for every column, nulls included."""
        import pyarrow as pa

        from batchwire._shared.columns.to_arrow import arrow_field, rebased, to_arrow

        pairs = self._marked_columns()
        schema = pa.schema([arrow_field(column) for column, _ in pairs])
        return pa.RecordBatch.from_arrays([rebased(to_arrow(*pair)) for pair in pairs], schema=schema)

    def to_pandas(self) -> pd.DataFrame:
        """A frame whose index is `index`. Arrays keep their shape, and integers with nulls stay integers."""
        from batchwire._loader.outputs.pandas import to_pandas

        return to_pandas(self._marked_columns(), self._index)

    def to_torch(self, device: Any = None) -> dict[str, Any]:
        """A dict of tensors, with strings as lists. On the CPU nothing is copied."""
        from batchwire._loader.outputs.torch import to_torch

        return to_torch(self._marked(), device)

    def _marked(self) -> dict[str, np.ndarray]:
        """Its arrays, with `_valid` if there may be fillers. It is for outputs with no `valid` attribute."""
        return {**self, VALID.name: self.valid} if self._form.marks_fillers else dict(self)

    def _marked_columns(self) -> list[tuple[Column, Values]]:
        """Each column with its values as they arrived, and then `_valid` where there may be fillers."""
        pairs = [(self._form.columns[name], values) for name, values in self._values.items()]
        return [*pairs, (VALID, self._index >= 0)] if self._form.marks_fillers else pairs

    def _shaped(self, array: np.ndarray) -> Any:
        if not self._form.single:
            return array
        masked = isinstance(array, np.ma.MaskedArray)  # whose null item would be a float, of any column
        return array[0] if array.dtype == object and not masked else array[0, ...]

    def _cut(self, start: int, stop: int, batch_rows: Sequence[int], step: int) -> Batch:
        values = {name: values[start:stop] for name, values in self._values.items()}
        source = None if self._source is None else self._source[start:stop]
        return Batch(self._form, values, self._index[start:stop], source, batch_rows, self.epoch, step)

    def _only(self, places: np.ndarray) -> Batch:
        """A copy of these rows, which ascend. Each stays in its part."""
        values = {
            name: values[places] if isinstance(values, np.ndarray) else values.take(places)
            for name, values in self._values.items()
        }
        source = None if self._source is None else self._source[places]
        parts = np.bincount(np.cumsum(self._batch_rows).searchsorted(places, "right"))
        batch_rows = parts[parts > 0].tolist()
        return Batch(self._form, values, self._index[places], source, batch_rows, self.epoch, self.step)


def copy_of(values: Any) -> Any:
    """A copy that shares no memory with the rest of its chunk."""
    if isinstance(values, np.ndarray):
        return values.copy()
    import pyarrow as pa

    return pa.concat_arrays([values])


def as_tuple(batch: Any) -> tuple[Any, ...]:
    """A `collate_fn` that gives the columns in order, for `for x, y in loader`.

    Where there may be fillers, the last item is their mark, `_valid`.
    """
    if isinstance(batch, Batch):
        batch = batch._marked()
    return tuple(batch.values() if isinstance(batch, Mapping) else batch.columns)
