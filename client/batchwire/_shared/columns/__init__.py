"""What a column is, in the terms that the server's stages and the client share.

`to_numpy`, `from_arrow` and `to_arrow` convert its values, with the help of `arrow_types`, `json_text` and
`ragged`. `chunks` says how columns lie in a chunk's body.
"""

from __future__ import annotations

import difflib
import enum
import json
import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from batchwire._shared.errors import NotFound

if TYPE_CHECKING:
    import pyarrow as pa

Values: TypeAlias = "np.ndarray | pa.Array"
"""Some rows of one column, in the form that its `Kind` names."""
Rows: TypeAlias = dict[str, Any]
"""Column name to `Values`, all of one length."""


class Kind(enum.IntEnum):
    DENSE = 1
    """A C-contiguous numpy array of shape (rows, *shape), in native byte order, with no nulls.

    Any dtype but object will do: the client turns strings and structs into Python objects.
    """
    ARROW = 2
    """A `pyarrow.Array` (never chunked) of `arrow_type`."""
    RAGGED = 3
    """A 1-D object array holding, for each row, a numpy array in native byte order, or None."""


@dataclass(frozen=True)
class Column:
    """One column's name and type. Its `kind` says what holds its values."""

    name: str
    kind: Kind
    dtype: np.dtype = np.dtype("V0")  # noqa: RUF009 (dtypes are immutable)
    """Of DENSE values, and of the first row's RAGGED ones."""
    shape: tuple[int, ...] = ()
    """Of one row. -1 marks an axis whose size varies: by step if DENSE, by row if RAGGED."""
    arrow_type: pa.DataType | None = None
    """Always set for ARROW. For DENSE, the stored type where `to_arrow` could not tell it from the rest."""
    has_nulls: bool = False
    """The shards' statistics show nulls, so a conversion that cannot hold them fails from the start."""
    masked: bool = False
    """The client gives this ARROW column as a masked array."""
    padding: Any = None
    """What fills out the varying axes of a DENSE column. It stays on the server."""
    pads_left: bool = False
    """Whether that padding goes before a row's values."""
    jagged: bool = False
    """The client gives this ARROW column of lists as two arrays, under its `jagged_names`."""
    # The next three are left out of the repr, by which manifests know the scans that they hold.
    role: str = field(default="", repr=False)
    """Tells a trainer what Pad or a pack made of this column.

    Pad gives "padded" (on its first axis), "lengths" and "mask". A pack gives "packed" (of whole documents),
    "positions" and "segments".
    """
    lengths: str = field(default="", repr=False)
    """Of a padded column: the one that counts each row's real items, unless an op has made that untrue."""
    pad_token: int | None = field(default=None, repr=False)
    """Of a packed column of integers: what fills out a row."""

    @property
    def fixed(self) -> bool:
        """Whether every row takes the same, known number of bytes."""
        return self.kind is Kind.DENSE and -1 not in self.shape

    @property
    def row_bytes(self) -> int:
        """Of a `fixed` column."""
        return self.dtype.itemsize * math.prod(self.shape)

    def describe(self) -> str:
        if self.kind is Kind.ARROW:
            return str(self.arrow_type)
        axes = ", ".join("?" if size < 0 else str(size) for size in self.shape)
        return f"{self.dtype}[{axes}]" if axes else str(self.dtype)


INDEX = Column("_index", Kind.DENSE, np.dtype(np.int64))
SOURCE = Column("_source", Kind.DENSE, np.dtype(np.int32))
VALID = Column("_valid", Kind.DENSE, np.dtype(bool))


def jagged_names(name: str) -> tuple[str, str]:
    return f"{name}_values", f"{name}_offsets"


def unknown_column(name: str, known: Iterable[str], where: str) -> NotFound:
    known = list(known)
    close = difflib.get_close_matches(name, known, n=1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    listed = ", ".join(map(repr, known[:50])) + (", ..." if len(known) > 50 else "")
    return NotFound(f"There is no column {name!r} in {where}.{hint} The columns are: {listed}.")


def dtype_named(name: str) -> np.dtype:
    """`np.dtype(name)`, knowing also bfloat16 and the other types of ml_dtypes."""
    if name.startswith(("bfloat", "float8_", "float6_", "float4_")):
        import ml_dtypes  # noqa: F401 (importing it registers the names)
    return np.dtype(name)


def dtype_to_text(dtype: np.dtype) -> str:
    if dtype.type.__module__.startswith("ml_dtypes"):
        return json.dumps(dtype.name)
    return json.dumps(np.lib.format.dtype_to_descr(dtype))


def dtype_from_text(text: str) -> np.dtype:
    def descr(value: Any) -> Any:  # JSON has lists where numpy wants tuples
        if isinstance(value, str):
            return value
        return [
            (name if isinstance(name, str) else tuple(name), descr(kind), *map(tuple, shape))
            for name, kind, *shape in value
        ]

    value = json.loads(text)
    dtype = dtype_named(value) if isinstance(value, str) else np.lib.format.descr_to_dtype(descr(value))
    if dtype.hasobject:
        raise ValueError(f"{text} holds Python objects, which never cross the wire.")
    return dtype


def object_array(items: Iterable[Any]) -> np.ndarray:
    """A 1-D object array of these items, whatever their own shapes."""
    return np.fromiter(items, object)
