"""What earlier ops have done to the columns, as far as a later op needs it to notice a mistake.

Three mistakes span several ops: cropping an image and its mask apart, normalising 8-bit pixels as if they
ran from 0 to 1, and filling nulls that are NaN by then. A `History` holds only what JSON can, since a server
passes it on to a finisher.
"""

import operator
from collections.abc import Mapping, Sequence
from itertools import compress, count
from typing import Any, NamedTuple

from batchwire import DataError
from batchwire._shared.columns import Column, Kind
from batchwire._shared.columns.arrow_types import numpy_form
from batchwire._shared.data.accept import how_to_accept

_KEEP_VALUES = ("Cast", "Crop", "FillNull", "Nullable", "Pad", "Ragged", "Rename", "Stack")
_KEEP_NAN = ("Cast", "Crop", "Normalize", "Rename", "Stack")
_MAX_PIXEL = {"uint8": 255, "uint16": 65535}


class Cut(NamedTuple):
    """One Image, Audio, Video or Crop op, which gives the same region of each of its columns."""

    op: str
    reads: Sequence[str]
    writes: Sequence[str]
    """The name of the result of each of `reads`. It is updated when a later op renames one."""
    random: bool
    origins: Sequence[str] = ()
    """The `History.origins` of the columns that it reads."""


class Pixels(NamedTuple):
    """A column whose values are, or were, whole numbers from 0 to `max_value`."""

    max_value: int
    certain: bool = True
    """False once a Map has had the chance to scale them."""


class History(NamedTuple):
    """What the stages so far have done. The pipeline makes a new one after each stage."""

    cuts: Sequence[Cut] = ()
    origins: Mapping[str, Sequence[str]] = {}
    """What each column that ops have added was made from. Any other column is its own origin."""
    pixels: Mapping[str, Pixels] = {}
    """The columns that hold unscaled pixels, though their dtype does not show it."""
    nulls_as_nan: Sequence[str] = ()
    """The arrays that ops made from columns which could hold nulls. In floats, those nulls are now NaN."""

    @classmethod
    def from_json(cls, fields: Sequence[Any]) -> "History":
        cuts, origins, pixels, nulls_as_nan = fields
        pixels = {name: Pixels(*its) for name, its in pixels.items()}
        return cls([Cut(*cut) for cut in cuts], origins, pixels, nulls_as_nan)

    def pixels_in(self, column: Column) -> Pixels | None:
        return Pixels(255) if _dtype_name(column) == "uint8" else self.pixels.get(column.name)

    def has_decoded(self, name: str) -> bool:
        """Whether an Image op has made or moved this column, or this field of a struct."""
        return any(name in cut.writes for cut in self.cuts if cut.op == "Image")

    def refuse_misaligned(self, cut: Cut) -> None:
        """Each op draws for itself, so columns that are cut by different ops do not line up."""
        origins = set(self._origins_of(cut.reads))
        for earlier in self.cuts:
            if {earlier.op, cut.op} == {"Image", "Audio"}:
                continue  # one is cut in space, and the other in time
            same_result = bool(set(earlier.writes) & set(cut.writes))
            if origins == set(earlier.origins) or (origins & set(earlier.origins) and not same_result):
                continue  # the same columns again, or another view of one
            if (
                (earlier.random and cut.random)
                or (earlier.op == cut.op != "Crop" and (earlier.random or cut.random))
                or (cut.random and same_result and not origins >= set(earlier.origins))
            ):
                raise _misaligned(earlier, cut)

    def after(
        self,
        op: str,
        before: Sequence[Column],
        after: Sequence[Column],
        writes: Sequence[str],
        cut: Cut | None,
    ) -> "History":
        """The history once a stage of `op` has turned the columns `before` into those `after`."""
        if op != "Map" and len(before) == len(after):  # A table may have thousands that it hands on.
            changed = list(compress(count(), map(operator.is_not, before, after)))
            before, after = [before[place] for place in changed], [after[place] for place in changed]
        old, new = ({column.name: column for column in columns} for columns in (before, after))
        dropped, added = sorted(old.keys() - new.keys()), new.keys() - old.keys()
        cuts, origins, pixels = list(self.cuts), dict(self.origins), dict(self.pixels)
        made_from = {name: [name] if name in old else [] for name in (*writes, *added)}
        if dropped and len(added) == 1:  # as by Rename or Stack
            made_from[name := min(added)] = dropped
            cuts = [each._replace(writes=[_renamed(w, dropped, name) for w in each.writes]) for each in cuts]
        if cut:
            made_from |= {result: [source] for source, result in zip(cut.reads, cut.writes, strict=True)}
            cuts.append(cut._replace(origins=self._origins_of(cut.reads)))
        for name in sorted(added):  # A new column is numbered, since an earlier one may have had its name.
            origins[name] = self._origins_of(made_from[name]) or [f"{name} {len(origins)}"]
        had_nulls = {*self.nulls_as_nan, *(name for name in old if old[name].kind is Kind.ARROW)}
        nulls_as_nan = set(self.nulls_as_nan) - old.keys()
        for name in made_from.keys() & new.keys():
            if op in _KEEP_NAN and new[name].kind is Kind.DENSE and not had_nulls.isdisjoint(made_from[name]):
                nulls_as_nan.add(name)
            found = {self.pixels_in(old[source]) for source in made_from[name] if source in old}
            kept = found.pop() if len(found) == 1 else None
            pixels.pop(name, None)
            if op == "Image" and (max_value := _MAX_PIXEL.get(_dtype_name(new[name]))):
                pixels[name] = Pixels(max_value)
            elif kept and op == "Map":
                pixels[name] = kept._replace(certain=False)
            elif kept and op in _KEEP_VALUES and _dtype_name(new[name]) != "bool":
                pixels[name] = kept
        return History(cuts, origins, pixels, sorted(nulls_as_nan))

    def _origins_of(self, names: Sequence[str]) -> list[str]:
        return [origin for name in names for origin in self.origins.get(name, [name])]


def _dtype_name(column: Column) -> str:
    form = None if column.arrow_type is None else numpy_form(column.arrow_type)
    return (form[0] if form else column.dtype).name


def _renamed(name: str, old: Sequence[str], new: str) -> str:
    """`name` may be that of a field, such as "objects.bbox"."""
    root = next((root for root in old if name == root or name.startswith(root + ".")), None)
    return name if root is None else new + name.removeprefix(root)


def _misaligned(earlier: Cut, later: Cut) -> DataError:
    first, second = (f"{cut.op} of {', '.join(map(repr, cut.reads))}" for cut in (earlier, later))
    both = list(dict.fromkeys([*earlier.writes, *later.writes]))
    cure = (
        "If one is a mask of an image, drop its op and name it in the image's, as in "
        f"Image({both[0]!r}, ..., masks={both[1:]}). Otherwise use"
    )
    if {earlier.op, later.op} & {"Audio", "Video"}:
        cure = "Give both the same fixed start, or decode them uncut and use"
    return DataError(
        f"The {first} and the {second} do not share their random crops and flips, so these columns would not "
        f"line up. {cure} one Crop of both: Crop({both}, ...). "
        f"Unrelated columns may be cut apart. {how_to_accept('independent_crops')}"
    )
