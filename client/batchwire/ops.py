"""Transforms that the server applies to rows, in the order listed.

Random draws depend on the seed, the epoch and the row's occurrence, never on workers or timing.
"""

from __future__ import annotations

import collections
import datetime as dt
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

import numpy as np

from batchwire._shared import checks as check
from batchwire._shared.checks import literal
from batchwire._shared.columns import dtype_named
from batchwire._shared.data.tokenizer import tokenizer_json
from batchwire._shared.data.tokenizer_chat import chat_tokenizer_json, template_text
from batchwire._shared.position import short_hash
from batchwire._shared.user_code import MAX_WORKERS

__all__ = [
    "Array",
    "Audio",
    "Cast",
    "Chat",
    "Crop",
    "FillNull",
    "Hash",
    "Image",
    "Jagged",
    "Lookup",
    "Map",
    "Normalize",
    "Nullable",
    "Op",
    "Pad",
    "Ragged",
    "Read",
    "Reinterpret",
    "Rename",
    "Stack",
    "Tokenize",
    "Video",
]

_MAX_SIZE = 2**31 - 1  # of one axis, so that sums and products of two stay within int64
_MAX_FRAMES = 2**20


@dataclass(frozen=True)
class Op:
    """The base of every op. Its fields are its arguments, and cross the wire as literals."""


@dataclass(frozen=True)
class _ColumnOp(Op):
    column: str

    def __post_init__(self) -> None:
        check.text("column", self.column)


@dataclass(frozen=True)
class _ColumnsOp(Op):
    """Takes a column, or a list of columns to treat alike. Its stage sees them one at a time."""

    column: Any

    def __post_init__(self) -> None:
        if isinstance(self.column, list | tuple):
            check.freeze(self, column=check.names("column", self.column))
        else:
            check.text("column", self.column)


@dataclass(frozen=True)
class Image(_ColumnOp):
    """Decode bytes, or a Hugging Face image struct, to pixels: uint8, unless `mode` is "stored".

    `resize` sets the shorter side. `crop` then takes a region of `size`, an int or (height, width);
    `size` alone scales the whole image to it. `flip` mirrors half of the rows. With `into`, the pixels go to
    a new column and the bytes stay. Images are first turned upright by their EXIF, unless `orient` is False.

    The columns `masks` and `boxes` get the same crop and flip. `boxes` may name a field, as "objects.bbox"
    does. They have `box_format`, in pixels, or with `normalized` in fractions of the image's size.
    """

    _: KW_ONLY
    size: int | Sequence[int] | None = None
    resize: int | None = None
    crop: Literal["center", "random", "random_resized"] | None = None
    flip: bool = False
    antialias: bool = True
    mode: Literal["RGB", "BGR", "RGBA", "L", "stored"] = "RGB"
    layout: Literal["HWC", "CHW"] = "HWC"
    scale: Sequence[float] = (0.08, 1.0)
    ratio: Sequence[float] = (3 / 4, 4 / 3)
    interpolation: Literal["bilinear", "nearest", "bicubic"] = "bilinear"
    orient: bool | None = None
    into: str | None = None
    masks: str | Sequence[str] = ()
    boxes: str | None = None
    box_format: Literal["xyxy", "xywh", "cxcywh"] = "xyxy"
    normalized: bool | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        size = None if self.size is None else _integers("size", self.size, least=1)
        if size and len(size) > 2:
            raise ValueError(f"size must be an integer or (height, width), not {self.size!r}.")
        check.freeze(
            self,
            size=size and (size[0], size[-1]),
            resize=check.optional_integer("resize", self.resize, least=1, most=_MAX_SIZE),
            flip=check.flag("flip", self.flip),
            antialias=check.flag("antialias", self.antialias),
            scale=_bounds("scale", self.scale, least=0, most=1000),
            ratio=_bounds("ratio", self.ratio, least=0.001, most=1000),
            orient=None if self.orient is None else check.flag("orient", self.orient),
            normalized=None if self.normalized is None else check.flag("normalized", self.normalized),
            into=None if self.into is None else check.text("into", self.into),
            masks=() if self.masks in ((), [], None) else check.names("masks", self.masks),
            boxes=None if self.boxes is None else check.text("boxes", self.boxes),
        )
        check.choice("crop", self.crop, (None, "center", "random", "random_resized"))
        check.choice("mode", self.mode, ("RGB", "BGR", "RGBA", "L", "stored"))
        check.choice("interpolation", self.interpolation, ("bilinear", "nearest", "bicubic"))
        check.choice("box_format", self.box_format, ("xyxy", "xywh", "cxcywh"))
        check.choice("layout", self.layout, ("HWC", "CHW"))
        if self.crop and not size:
            raise ValueError(f"crop={self.crop!r} needs the size to crop to.")
        if size and self.resize and not self.crop:
            raise ValueError('size and resize together need a crop between them, such as crop="center".')
        if self.crop != "random_resized" and (self.scale, self.ratio) != (Image.scale, Image.ratio):
            raise ValueError('scale and ratio need crop="random_resized".')
        named = [name for name in (self.column, self.into, *self.masks, self.boxes) if name]
        if len(set(named)) < len(named):
            raise ValueError(f"column, into, masks and boxes must all be different columns, not {named}.")


@dataclass(frozen=True)
class Audio(_ColumnOp):
    """Decode bytes, or a Hugging Face audio struct, to float32 samples: (length, channels) unless `mono`.

    They are resampled to `rate`. With none, a row whose rate is not the first row's is bad. With `seconds`,
    each is cut where `crop` says or padded with zeros, and `COLUMN_length` is added.
    """

    _: KW_ONLY
    rate: int | None = None
    mono: bool = True
    seconds: float | None = None
    crop: Literal["start", "center", "random"] = "start"
    into: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check.freeze(
            self,
            rate=check.optional_integer("rate", self.rate, least=1, most=_MAX_SIZE),
            mono=check.flag("mono", self.mono),
            seconds=None if self.seconds is None else _amount("seconds", self.seconds),
            crop=check.choice("crop", self.crop, ("start", "center", "random")),
            into=_other_column(self.column, self.into),
        )
        if self.crop != "start" and self.seconds is None:
            raise ValueError(f"crop={self.crop!r} needs the seconds to crop to.")


@dataclass(frozen=True)
class Video(_ColumnOp):
    """Decode bytes, or a Hugging Face video struct, to uint8 RGB frames, turned as a player would turn them.

    It takes `frames` of them at `fps` from `start`, which may also be seconds or a column of seconds. With no
    `fps` they are spread over the clip. `size`, `crop` and `flip` are Image's, drawn once for all the frames.
    """

    _: KW_ONLY
    frames: int
    fps: float | None = None
    start: Literal["random", "center"] | str | float = "random"
    size: int | Sequence[int] | None = None
    crop: Literal["center", "random", "random_resized"] | None = None
    flip: bool = False
    layout: Literal["THWC", "TCHW", "CTHW"] = "THWC"
    into: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        image = Image(self.column, size=self.size, crop=self.crop, flip=self.flip)
        named = isinstance(self.start, str)
        check.freeze(
            self,
            frames=check.integer("frames", self.frames, least=1, most=_MAX_FRAMES),
            fps=None if self.fps is None else _amount("fps", self.fps),
            start=check.text("start", self.start) if named else _amount("start", self.start, zero=True),
            size=image.size,
            flip=image.flip,
            layout=check.choice("layout", self.layout, ("THWC", "TCHW", "CTHW")),
            into=_other_column(self.column, self.into),
        )


@dataclass(frozen=True)
class Read(_ColumnOp):
    """Replace paths or URIs with their files' bytes. With `into`, those go to a new column.

    Each file must lie under `root`, from which relative paths start. By default it is the dataset's folder.
    """

    _: KW_ONLY
    root: str | os.PathLike[str] | None = None
    into: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        root = os.fspath(self.root) if isinstance(self.root, os.PathLike) else self.root
        check.freeze(
            self,
            root=None if root is None else check.text("root", root),
            into=None if self.into is None else check.text("into", self.into),
        )


@dataclass(frozen=True)
class Array(_ColumnOp):
    """Decode cells that each hold an .npy or .npz file, as Petastorm writes them."""


@dataclass(frozen=True)
class Crop(Op):
    """Cut the same region of `shape` from each of `columns`.

    `axes` are a row's axes to cut: by default its first ones, and negative ones count from its last.
    Where the region overruns a row, "trim" gives a smaller result, and "pad" adds `value`, as in `Pad`.
    """

    columns: str | Sequence[str]
    shape: int | Sequence[int]
    _: KW_ONLY
    start: Literal["random", "center"] | int | Sequence[int] = "random"
    axes: int | Sequence[int] | None = None
    out_of_bounds: Literal["error", "pad", "trim"] = "error"
    value: Any = None

    def __post_init__(self) -> None:
        check.choice("out_of_bounds", self.out_of_bounds, ("error", "pad", "trim"))
        shape = _integers("shape", self.shape, least=1)
        axes = None if self.axes is None else _integers("axes", self.axes, least=-_MAX_SIZE)
        if isinstance(self.start, str):
            start = check.choice("start", self.start, ("random", "center"))
        else:
            start = _integers("start", self.start, least=0 if self.out_of_bounds == "error" else -_MAX_SIZE)
        for name, given in ("axes", axes), ("start", start):
            if isinstance(given, tuple) and len(given) != len(shape):
                raise ValueError(f"{name} {given} must be as long as shape {shape}.")
        if axes and len(set(axes)) < len(axes):
            raise ValueError(f"axes names an axis twice: {axes}.")
        check.freeze(self, columns=check.names("columns", self.columns), shape=shape, start=start, axes=axes)
        check.freeze(self, value=_padding(self.value, self.columns))


@dataclass(frozen=True)
class Pad(_ColumnsOp):
    """Pad each row along `axis` to `length` (default: the batch's longest). Adds `COLUMN_length`.

    The padding goes on one `side`, and runs on to a `multiple`. Its `value` is 0 by default, and may be a
    dict by column. A column named `labels` gets -100, unless `value` is given for it alone or in such a dict.
    A row longer than `length` is bad, unless `overlong` is "truncate". `mask` names a new column that is 1 on
    real items and 0 on padding.
    """

    length: int | None = None
    _: KW_ONLY
    value: Any = None
    side: Literal["right", "left"] = "right"
    multiple: int = 1
    overlong: Literal["error", "truncate"] = "error"
    mask: str | None = None
    axis: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        check.choice("side", self.side, ("right", "left"))
        check.choice("overlong", self.overlong, ("error", "truncate"))
        check.freeze(
            self,
            length=check.optional_integer("length", self.length, least=1, most=_MAX_SIZE),
            value=_padding(self.value, self.column),
            multiple=check.integer("multiple", self.multiple, least=1, most=_MAX_SIZE),
            mask=None if self.mask is None else check.text("mask", self.mask),
            axis=check.integer("axis", self.axis, least=-_MAX_SIZE, most=_MAX_SIZE),
        )


@dataclass(frozen=True)
class Ragged(_ColumnsOp):
    """Give an object array of arrays, so that rows may differ in shape. A scalar has shape (1,)."""


@dataclass(frozen=True)
class Jagged(_ColumnsOp):
    """Give a column of lists as `COLUMN_values`, and `COLUMN_offsets` with rows + 1 entries from 0."""


@dataclass(frozen=True)
class Hash(_ColumnsOp):
    """Give each string or integer an int64 id below `buckets`. docs/ops.md defines the frozen hash."""

    buckets: int

    def __post_init__(self) -> None:
        super().__post_init__()
        check.freeze(self, buckets=check.integer("buckets", self.buckets, least=1))


@dataclass(frozen=True)
class Lookup(_ColumnsOp):
    """Give each string or integer its place in `vocabulary`. Others get `default`, or else make a bad row."""

    vocabulary: Sequence[Any]
    _: KW_ONLY
    default: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        default = check.optional_integer("default", self.default, least=-check.MAX_INTEGER)
        check.freeze(self, vocabulary=_vocabulary(self.vocabulary), default=default)


@dataclass(frozen=True)
class Nullable(_ColumnsOp):
    """Give a numpy masked array, in which nulls are masked."""


@dataclass(frozen=True)
class Reinterpret(_ColumnOp):
    """Name the type of raw bytes, such as "bfloat16". No byte changes."""

    dtype: Any

    def __post_init__(self) -> None:
        super().__post_init__()
        check.freeze(self, dtype=_dtype(self.dtype))


@dataclass(frozen=True)
class FillNull(_ColumnsOp):
    """Put `value` in place of each null."""

    value: Any

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.value is None:
            raise ValueError("FillNull needs a value other than None. To keep nulls, use Nullable.")
        check.freeze(self, value=literal(self.value))


@dataclass(frozen=True)
class Cast(_ColumnsOp):
    """Convert values to `dtype`. One that would wrap, be cut or overflow makes its row bad."""

    dtype: Any

    def __post_init__(self) -> None:
        super().__post_init__()
        check.freeze(self, dtype=_dtype(self.dtype))
        if not dtype_named(self.dtype).isnative:
            raise ValueError(f"Batches are in native byte order, so Cast cannot give {self.dtype!r}.")


@dataclass(frozen=True)
class Normalize(_ColumnOp):
    """(value * scale - mean) / std, as floats. `mean` and `std` are numbers, or lists with one a channel.

    Constants for values from 0 to 1, such as torchvision's, need `scale=1/255` on uint8 pixels.
    """

    mean: Any
    std: Any
    _: KW_ONLY
    scale: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.scale is not None:
            check.freeze(self, scale=_numbers("scale", self.scale))
            if isinstance(self.scale, tuple) or not self.scale:
                raise ValueError(
                    f"scale must be one number other than zero, such as 1/255, not {self.scale}."
                )
        check.freeze(self, mean=_numbers("mean", self.mean), std=_numbers("std", self.std))
        if not np.all(self.std):
            raise ValueError(f"std must not be zero: {self.std}.")
        try:
            np.broadcast_shapes(np.shape(self.mean), np.shape(self.std))
        except ValueError:
            raise ValueError(f"mean {self.mean} and std {self.std} differ in length.") from None


@dataclass(frozen=True)
class Rename(Op):
    """Give a column another name."""

    old: str
    new: str

    def __post_init__(self) -> None:
        check.text("old", self.old)
        check.text("new", self.new)


@dataclass(frozen=True)
class Stack(Op):
    """Replace `columns`, all of one shape, with the column `into`, whose first axis runs over them."""

    columns: Sequence[str]
    into: str

    def __post_init__(self) -> None:
        check.freeze(self, columns=check.names("columns", self.columns), into=check.text("into", self.into))


@dataclass(frozen=True)
class Map(Op):
    """Run `f(row: dict, rng) -> dict` in worker processes. With `batched`, `f` maps whole columns.

    `f` is a name from the server's config, or any callable. A callable runs on the trainer's host, with the
    ops after it, in `workers` processes: by default one for each core, up to 16.
    All of a loader's uses of one function share those, and get the most `workers` that any of them asks for.

    `f` may hand on or leave out a column of structs or decimals, but must give changed values a new name.
    A batched `f` is called again where a later op finds a row bad, with a filler in that row's place.
    """

    f: str | Callable[..., dict[str, Any]]
    _: KW_ONLY
    workers: int | None = None
    batched: bool = False

    def __post_init__(self) -> None:
        if not (callable(self.f) or (isinstance(self.f, str) and self.f)):
            raise TypeError(f"Map takes a function or a registered name, not {self.f!r}.")
        check.freeze(
            self,
            workers=check.optional_integer("workers", self.workers, least=1, most=MAX_WORKERS),
            batched=check.flag("batched", self.batched),
        )
        if self.workers and isinstance(self.f, str):
            raise ValueError(
                f"The server's config sets the workers of {self.f!r}, so leave workers out here."
            )


@dataclass(frozen=True, repr=False)
class Tokenize(_ColumnOp):
    """Add a column of each text's token ids, as transformers gives them, and at most `max_length` of them.

    `tokenizer` is a tokenizer.json, a name on the Hugging Face Hub, or a fast tokenizer. It is read here.
    """

    tokenizer: Any
    _: KW_ONLY
    into: str = "input_ids"
    max_length: int | None = None
    special_tokens: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check.freeze(
            self,
            tokenizer=tokenizer_json(self.tokenizer),
            into=check.text("into", self.into),
            max_length=check.optional_integer("max_length", self.max_length, least=1, most=_MAX_SIZE),
            special_tokens=check.flag("special_tokens", self.special_tokens),
        )

    def __repr__(self) -> str:
        """Ops with equal reprs are taken to be equal, so a hash stands for the tokenizer's megabytes."""
        tokenizer = f"<tokenizer {short_hash(self.tokenizer)}>"
        options = f"into={self.into!r}, max_length={self.max_length}, special_tokens={self.special_tokens}"
        return f"Tokenize({self.column!r}, {tokenizer}, {options})"


@dataclass(frozen=True, repr=False)
class Chat(_ColumnOp):
    """Add each chat's `input_ids`, as transformers' `apply_chat_template` gives them, and its `labels`.

    Labels are -100 outside the turns that `train_on` names. `tokenizer` is as for `Tokenize`, and `template`,
    which is Jinja text or a file of it, replaces its own. `tools` names a column. A chat of more than
    `max_length` tokens is bad, unless `overlong` is "truncate". `date` is the day that a template may print.

    A template is code, so this op runs on the trainer's host, with the ops after it.
    """

    tokenizer: Any
    _: KW_ONLY
    tools: str | None = None
    template: Any = None
    train_on: Literal["assistant", "last", "all"] = "assistant"
    max_length: int | None = None
    overlong: Literal["error", "truncate"] = "error"
    date: Any = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check.choice("train_on", self.train_on, ("assistant", "last", "all"))
        check.choice("overlong", self.overlong, ("error", "truncate"))
        check.freeze(
            self,
            tools=None if self.tools is None else check.text("tools", self.tools),
            max_length=check.optional_integer("max_length", self.max_length, least=1, most=_MAX_SIZE),
            date=None if self.date is None else _day(self.date),
            tokenizer=chat_tokenizer_json(self.tokenizer),
        )
        check.freeze(self, template=template_text(self.template, self.tokenizer))

    def __repr__(self) -> str:
        """As for `Tokenize`, hashes stand for the long texts."""
        template = self.template and f"<template {short_hash(self.template)}>"
        names = "tools", "train_on", "max_length", "overlong", "date"
        options = ", ".join(f"{name}={getattr(self, name)!r}" for name in names)
        return (
            f"Chat({self.column!r}, <tokenizer {short_hash(self.tokenizer)}>, template={template}, {options})"
        )


def _day(value: Any) -> str:
    try:
        return dt.date.fromisoformat(str(value)).isoformat()
    except ValueError:
        raise ValueError(f'date must be a day, such as "2025-01-31", not {value!r}.') from None


def _bounds(name: str, value: Any, *, least: float, most: float) -> tuple[float, float]:
    pair = _numbers(name, value)
    if np.shape(pair) != (2,) or not (least <= pair[0] <= pair[1] <= most and pair[1]):
        raise ValueError(f"{name} must be (lowest, highest), between {least} and {most}, not {value!r}.")
    return pair


def _amount(name: str, value: Any, *, zero: bool = False) -> float:
    """One number above zero, or with `zero` not below it."""
    number = _numbers(name, value)
    if isinstance(number, tuple) or not (0 if zero else 1 / _MAX_SIZE) <= number <= _MAX_SIZE:
        raise ValueError(f"{name} must be one number {'from' if zero else 'above'} 0, not {value!r}.")
    return number


def _other_column(column: str, into: Any) -> str | None:
    if into is not None and check.text("into", into) == column:
        raise ValueError(f"into must be another column than {column!r}. Leave it out to replace that one.")
    return into


def _padding(given: Any, columns: str | Sequence[str]) -> Any:
    """One value, or values by column. A dict is kept as pairs, which are hashable and can cross the wire."""
    value = literal(list(given.items()) if isinstance(given, Mapping) else given)
    if not isinstance(value, tuple):
        return value
    names = set(check.names("column", columns))
    for pair in value:
        is_pair = isinstance(pair, tuple) and len(pair) == 2 and isinstance(pair[0], str)
        if not is_pair or isinstance(pair[1], tuple):
            raise TypeError(f"value must be a single value to pad with, or a dict of them, not {given!r}.")
        if pair[0] not in names:
            raise ValueError(f"value names {pair[0]!r}, which is not among the op's columns, {columns!r}.")
    return value or None


def _vocabulary(given: Any) -> tuple[Any, ...]:
    if not isinstance(given, list | tuple | range | np.ndarray):
        raise TypeError(
            f"vocabulary must be a list, in which each value's place is its id, not {type(given).__name__}."
        )
    values = literal(given)
    kinds = set(map(type, values))
    if kinds not in ({str}, {bytes}, {int}):
        raise ValueError("vocabulary must hold only strings, only bytes or only integers, and at least one.")
    if len(set(values)) < len(values):
        twice = next(value for value, count in collections.Counter(values).items() if count > 1)
        raise ValueError(f"vocabulary holds {twice!r} more than once, so its id is not clear.")
    return values


def _integers(name: str, value: Any, *, least: int) -> tuple[int, ...]:
    """One integer or several, as a tuple."""
    value = value.tolist() if isinstance(value, np.ndarray) else value
    items = value if isinstance(value, list | tuple) else [value]
    if not items:
        raise ValueError(f"{name} must not be empty.")
    return tuple(check.integer(name, item, least=least, most=_MAX_SIZE) for item in items)


def _numbers(name: str, value: Any) -> Any:
    """A finite float, or nested tuples of them."""
    array = np.asarray(value)
    if array.dtype.kind not in "iuf":
        raise TypeError(f"{name} must be a number or a list of numbers, not {value!r}.")
    if not array.size or not np.isfinite(array).all():
        raise ValueError(f"{name} must hold finite numbers, not {value!r}.")
    return literal(array.astype(np.float64))


def _dtype(value: Any) -> str:
    """The name of a numpy or torch dtype of numbers or times."""
    if type(value).__module__ == "torch":
        value = str(value).removeprefix("torch.")
    problem = f'dtype must be a type of numbers or times, such as "float32" or "bfloat16", not {value!r}.'
    try:
        dtype = dtype_named(value) if isinstance(value, str) else np.dtype(value)
    except (TypeError, ValueError, SyntaxError):
        raise (ValueError if isinstance(value, str) else TypeError)(problem) from None
    if value is None:  # numpy reads it as float64
        raise TypeError(problem)
    if dtype.kind not in "biufcMm" and not dtype.name.startswith(("bfloat", "float")):
        raise ValueError(problem)
    return dtype.name if dtype.isnative else dtype.str
