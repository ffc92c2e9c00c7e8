"""How documents are packed into rows of one length."""

import numbers
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal

import numpy as np

from batchwire import ops
from batchwire._shared import checks as check

Token = int | float
LABELS, IGNORED_LABEL = "labels", -100
"""The column that trainers take their targets from, and the value in it that their losses pass over."""


@dataclass(frozen=True)
class Pack:
    """Join documents, and cut rows of `length` every `stride` tokens.

    `column` may be a list of columns, which are cut alike. `separator` is a token to put after each document.
    The tokens at a shard's end that fill no row are its `remainder`. By default that of documents is carried
    into the next shard, and that of a flat array is dropped. With `split=False` documents stay whole, and
    `pad` fills each row out, as the `value` of `ops.Pad` does. `separator` and `pad` may be dicts by column.
    `positions` and `segments` name new columns that mark where documents begin.
    """

    column: str | Sequence[str]
    length: int
    _: KW_ONLY
    stride: int | None = None
    separator: Token | Mapping[str, Token] | None = field(default=None, hash=False)
    split: bool = True
    pad: Token | Mapping[str, Token] | None = field(default=None, hash=False)
    overlong: Literal["error", "truncate", "drop"] = "error"
    remainder: Literal["carry", "pad", "drop"] | None = None
    positions: str | None = None
    segments: str | None = None

    def __post_init__(self) -> None:
        columns = check.names("column", self.column)
        check.freeze(
            self,
            column=columns[0] if len(columns) == 1 else columns,
            length=check.integer("length", self.length, least=1),
            stride=check.optional_integer("stride", self.stride, least=1),
            separator=None if self.separator is None else _tokens("separator", self.separator, columns),
            split=check.flag("split", self.split),
            pad=None if self.pad is None else _tokens("pad", self.pad, columns),
            overlong=check.choice("overlong", self.overlong, ("error", "truncate", "drop")),
            remainder=check.choice("remainder", self.remainder, (None, "carry", "pad", "drop")),
        )
        added = [name for name in (self.positions, self.segments) if name is not None]
        check.names("Pack's column, positions and segments", [*columns, *added])
        if isinstance(self.separator, dict) and (lacking := set(columns) - set(self.separator)):
            raise ValueError(
                f"The columns are cut alike, so separator needs a token for {min(lacking)!r} too."
            )
        if not self.split and self.stride not in (None, self.length):
            raise ValueError("With split=False rows never overlap, so leave stride out.")

    @property
    def columns(self) -> tuple[str, ...]:
        return (self.column,) if isinstance(self.column, str) else tuple(self.column)

    @property
    def separators(self) -> dict[str, Token]:
        """By column. Empty if there is no separator."""
        if isinstance(self.separator, Mapping):
            return {name: self.separator[name] for name in self.columns}
        return {} if self.separator is None else dict.fromkeys(self.columns, self.separator)

    @property
    def pads(self) -> dict[str, Token]:
        return pads_of(self)


def pads_of(pack: Pack, later: Sequence[object] = ()) -> dict[str, Token]:
    """The token that pads each column. `later` is as for `is_labels`."""
    alone = len(pack.columns) == 1
    return {
        name: padding_of(name, pack.pad, alone=alone, labels=is_labels(name, later)) for name in pack.columns
    }


def padding_of(column: str, given: Any, *, alone: bool, labels: bool) -> Any:
    """What Pack, Pad and Crop pad a column with. `given` is None, one value, or values by column.

    One value for several columns is meant for the inputs. In the labels, a model would learn to predict it.
    """
    if isinstance(given, Mapping | tuple):
        given = dict(given).get(column)
    elif labels and not alone:
        given = None
    if given is None:
        return IGNORED_LABEL if labels else 0
    return given


def is_labels(column: str, later: Sequence[object] = ()) -> bool:
    """Whether the column is called `labels`, now or after a Rename among the `later` ops."""
    for op in later:
        if column != LABELS and isinstance(op, ops.Rename) and op.old == column:
            column = op.new
    return column == LABELS


def widened(dtype: np.dtype, padding: object) -> np.dtype:
    """The dtype of a column once it is padded. Unsigned labels become signed, to hold the ignored label."""
    if dtype.kind in "bu" and padding == IGNORED_LABEL:
        return np.dtype(np.int64) if dtype == np.uint64 else np.promote_types(dtype, np.int8)
    return dtype


def _tokens(name: str, given: Any, columns: Sequence[str]) -> Token | dict[str, Token]:
    if not isinstance(given, Mapping):
        return check.integer(name, given, least=-check.MAX_INTEGER)
    for column, token in given.items():
        if column not in columns:
            raise ValueError(f"{name} names {column!r}, which is not among Pack's columns, {list(columns)}.")
        if not isinstance(token, numbers.Real | np.bool_):
            raise TypeError(f"{name}[{column!r}] must be a number, not {token!r}.")
    return {column: check.literal(token) for column, token in given.items()}
