"""From a batch to a model's arguments, such that padding and packing leave each document's loss as it is.

The plan's columns say which of them are padded or packed, so this needs no sight of the dataset's ops.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple, TypeAlias, TypeGuard

import torch

from batchwire._hf.model import ModelNeeds
from batchwire._loader.batch import Batch
from batchwire._loader.outputs.torch import to_torch

IGNORED = -100
"""The label that transformers' losses leave out."""

Inputs: TypeAlias = dict[str, Any]

_LABELS = ("labels", "label", "label_ids", "shift_labels")
_SEQUENCES = ("input_ids", "inputs_embeds", "input_values", "input_features")
"""The arguments to which `attention_mask` may refer."""
_HELPERS = ("lengths", "mask", "positions", "segments")
_AS_THEY_ARE = "If your own code sees to that, pass fit_inputs=False."


class _Padded(NamedTuple):
    values: torch.Tensor
    real: torch.Tensor
    """(rows, length), False on padding."""


class ModelInputs:
    """Makes one model's arguments, on the trainer's thread."""

    def __init__(self, needs: ModelNeeds, label_names: Collection[str] = (), *, keep_helpers: bool) -> None:
        """With `keep_helpers`, lengths, positions and segments stay wherever the model would ignore them."""
        self.needs, self._labels = needs, {*_LABELS, *label_names}
        self._keep_helpers = keep_helpers and needs.takes_any

    def __call__(self, batch: Batch, inputs: Any, collate: Callable[[Inputs], Any] | None = None) -> Any:
        """`inputs` are the batch's columns, or what the loader's collate_fn made of them."""
        if not isinstance(inputs, Mapping):
            return inputs
        marked = _MarkedColumns(batch)
        step = _PackedBatch if marked.named("packed", "positions") else _PaddedBatch
        rows = step(self.needs, self._labels, marked)
        inputs = rows.fit(self._widened(inputs))
        if collate:
            if not isinstance(inputs := collate(inputs), Mapping):
                return inputs
            inputs = rows.fit(self._widened(inputs))
        unwanted = [name for name in marked.named(*_HELPERS) if not self._wants(name, moved=rows.moved)]
        supplied = rows.finish(inputs)
        return {name: value for name, value in inputs.items() if name not in unwanted} | supplied

    def _wants(self, helper: str, *, moved: bool) -> bool:
        if helper in self.needs.own_arguments or helper in self._labels:
            return True
        return self._keep_helpers and not moved and helper not in self.needs.arguments

    def _widened(self, inputs: Mapping[str, Any]) -> Inputs:
        """Casts ids, masks and labels to int64, which torch's embeddings and losses take."""

        def widen(value: Any) -> Any:
            if isinstance(value, list):
                return list(map(widen, value))
            return value.long() if _is_integer(value) else value

        return {
            name: widen(value) if name in self._labels or name.endswith(("_ids", "attention_mask")) else value
            for name, value in inputs.items()
        }


class _MarkedColumns:
    """The columns of a batch that Pad or a pack has made."""

    def __init__(self, batch: Batch) -> None:
        self.all = batch._form.columns
        self.columns = {name: column for name, column in self.all.items() if column.role and name in batch}
        self.values = to_torch({name: batch[name] for name in self.columns})

    def named(self, *roles: str) -> list[str]:
        return [name for name, column in self.columns.items() if column.role in roles]

    def padded(self) -> dict[str, _Padded]:
        """The padded columns whose rows' lengths are known."""
        found = {}
        for name, column in self.columns.items():
            values, lengths = self.values[name], self.values.get(column.lengths)
            if lengths is not None and isinstance(values, torch.Tensor):
                real = torch.arange(values.shape[1]) < lengths.long()[:, None]
                found[name] = _Padded(values, real.flip(1) if column.pads_left else real)
        return found


class _PaddedBatch:
    """One batch with a document in each row. `fit` is called before any collator, and again after it."""

    def __init__(self, needs: ModelNeeds, labels: Collection[str], marked: _MarkedColumns) -> None:
        self._needs, self._labels, self._marked = needs, labels, marked
        self._known, self._left = marked.padded(), False
        self.moved = False
        """Whether any padding has changed sides."""

    def fit(self, inputs: Inputs) -> Inputs:
        """Puts all padding on a side that suits the model, and masks it in the attention and the labels."""
        main = _sequence_in(inputs)
        if not (self._marked.named("padded") and (main or self._needs.core)):
            return inputs
        reals = {name: real for name in inputs if (real := self._unchanged(name, inputs[name])) is not None}
        if main and main not in reals and (real := self._changed(main, inputs)) is not None:
            reals[main] = real
        if main in reals:
            reals = {name: reals[main] for name in inputs if self._follows(name, inputs, reals[main])} | reals
            self._left = self._goes_left(main, inputs, reals)
        self._known = {name: self._arranged(name, inputs[name], real) for name, real in reals.items()}
        inputs = inputs | {name: values for name, (values, _) in self._known.items()}
        given = inputs.get("attention_mask")
        if main in reals and "attention_mask" in self._needs.arguments and getattr(given, "ndim", 2) == 2:
            real = self._known[main].real
            inputs["attention_mask"] = (real & given.bool() if _spans(given, real) else real).long()
        return inputs

    def finish(self, inputs: Inputs) -> Inputs:
        """The arguments to add after any collator, with a mask that replaces a helper column of its name."""
        supplied = {name: inputs[name] for name in ["attention_mask"] if name in inputs}
        if (main := _sequence_in(inputs)) not in self._known:
            return supplied
        needs, real = self._needs, self._known[main].real
        if self._left and needs.core and needs.left_padding and "position_ids" not in inputs:
            supplied |= needs.left_padding(real)
        if needs.predicts_next and _is_integer(labels := inputs.get("labels")) and _spans(labels, real):
            supplied["labels"] = labels.masked_fill(real.cumsum(1) == 1, IGNORED)
        return supplied

    def _unchanged(self, name: str, value: Any) -> torch.Tensor | None:
        """The mask of the padded column that this is, under whatever name."""
        if not isinstance(value, torch.Tensor):
            return None
        own = [self._known[name]] if name in self._known else []
        for values, real in own or ([] if self._is_plain(name) else self._known.values()):
            # An encoder-decoder's labels follow no other column, so theirs holds whatever was done to them.
            trusted = own and name in self._labels and self._needs.is_encoder_decoder
            if value.shape == values.shape and (trusted or value.equal(values.to(value))):
                return real.to(value.device)
        return None

    def _changed(self, main: str, inputs: Inputs) -> torch.Tensor | None:
        """The mask of a sequence that other code has made, perhaps of padded ones."""
        value, given = inputs[main], inputs.get("attention_mask")
        if self._is_plain(main):
            return None
        sources = [self._known[main]] if main in self._known else self._known.values()
        alike = [real for _, real in sources if _spans(value, real)]
        if isinstance(given, torch.Tensor) and given.ndim > 2:
            return None
        if isinstance(given, torch.Tensor) and _spans(value, given) and not (alike and given.bool().all()):
            return (given.cumsum(1) > 0) & (given.flip(1).cumsum(1) > 0).flip(1)
        if alike and all(real.equal(alike[0]) for real in alike):
            return alike[0].to(value.device)
        if "attention_mask" in self._needs.arguments:
            raise ValueError(
                f"The loader's rows are padded, but a Map, a Crop or a collator has changed {main!r} or "
                "dropped its lengths, so its padding is unknown. Have that code make an attention_mask, or "
                f"pad last. {_AS_THEY_ARE}"
            )
        return None

    def _is_plain(self, name: str) -> bool:
        return name in self._marked.all and name not in self._marked.columns

    def _follows(self, name: str, inputs: Inputs, real: torch.Tensor) -> bool:
        """Whether this has an item for each token of the sequence, and is not as wide only by chance."""
        value, needs = inputs[name], self._needs
        if name in self._labels or name.startswith("decoder_"):
            per_token = _is_integer(value) and not (needs.is_encoder_decoder or needs.classifies_rows)
            return per_token and _spans(value, real) and "input_ids" in inputs
        return _spans(value, real) and (name.endswith(("_ids", "_mask")) or not self._is_plain(name))

    def _goes_left(self, main: str, inputs: Inputs, reals: Collection[str]) -> bool:
        """Whether to pad on the left. The right is always safe, so the left is used only where it is too."""
        needs, columns = self._needs, self._marked.columns
        sources = [columns[main]] if main in columns else columns.values()
        left = any(column.pads_left for column in sources)
        if needs.core:
            return (left or needs.reads_last_place) and needs.left_padding is not None
        reads_lengths = any(column.lengths in needs.own_arguments for column in sources)
        return left and (reads_lengths or not any(name in reals for name in self._labels))

    def _arranged(self, name: str, values: torch.Tensor, real: torch.Tensor) -> _Padded:
        order = (real if self._left else ~real).argsort(dim=1, stable=True)
        if not (arranged := real.gather(1, order)).equal(real):
            values = values[torch.arange(len(values), device=values.device)[:, None], order]
            real, self.moved = arranged, True
        if _is_integer(values) and values.ndim == 2 and name in self._labels:
            values = values.masked_fill(~real, IGNORED)
        elif _is_integer(values) and name.endswith("_ids") and self._needs.core:
            token = self._needs.pad_token if name == "input_ids" else None
            values = values.clamp(min=0) if token is None else values.masked_fill(~real, token)
        return _Padded(values, real)


class _PackedBatch:
    """One batch with several documents in each row."""

    moved = False

    def __init__(self, needs: ModelNeeds, labels: Collection[str], marked: _MarkedColumns) -> None:
        self._needs, self._labels, self._marked = needs, labels, marked

    def fit(self, inputs: Inputs) -> Inputs:
        return inputs

    def finish(self, inputs: Inputs) -> Inputs:
        """Takes any mask of padding out of `inputs`, since it would hide where the documents begin."""
        needs, ids = self._needs, inputs.get("input_ids")
        supplied = {name: inputs[name] for name in ["position_ids"] if name in inputs}
        if not isinstance(ids, torch.Tensor):
            return supplied
        marks = set(self._marked.named("positions", "segments")) - {"position_ids"}
        # The user's own model may read the marks, or their own collator may have made a mask of blocks.
        own_way = marks & needs.own_arguments or getattr(inputs.get("attention_mask"), "ndim", 2) > 2
        positions, real = self._documents(inputs, ids, needed=not own_way)
        if positions is None:
            return supplied
        left_out = ~real | (positions == 0) if needs.predicts_next or not needs.core else ~real
        supplied |= {
            name: labels.masked_fill(~real if name == "shift_labels" else left_out, IGNORED)
            for name in self._labels
            if _is_integer(labels := inputs.get(name)) and labels.shape == real.shape
        }
        if own_way:
            return supplied
        if (arguments := needs.packing(positions)) is None:
            raise ValueError(
                f"{needs.name} cannot keep the documents in a packed row apart, by position_ids or by an "
                "attention mask. Give each its own row, with ops.Pad in place of the pack; or, to let them "
                f"see one another, use a plain Pack with no positions. {_AS_THEY_ARE}"
            )
        inputs.pop("attention_mask", None)
        supplied.pop("position_ids", None)
        return supplied | arguments | {"input_ids": ids.clamp(min=0)}

    def _documents(self, inputs: Inputs, ids: torch.Tensor, *, needed: bool) -> tuple[Any, Any]:
        """Each token's position in its document, and whether it is real. Padding has the position 0."""
        marked = self._marked
        found = (*(marked.values[name] for name in marked.named("positions")), inputs.get("position_ids"))
        given = next((each.to(ids.device).long() for each in found if _spans(each, ids)), None)
        if given is None and needed:
            raise ValueError(
                "The loader's rows are packed documents, and no column as wide as input_ids says where each "
                'begins, so they would see one another. Give the Pack positions="position_ids". '
                + _AS_THEY_ARE
            )
        if given is None:
            return None, None
        real = self._real(given)
        if _spans(mask := inputs.get("attention_mask"), ids) and mask.ndim == 2:
            real &= mask.bool()
        begins = (given.diff(dim=1, prepend=given[:, :1]) != 1) | ~real | ~real.roll(1, 1)
        places = torch.arange(ids.shape[1], device=ids.device)
        return places - (places * begins).cummax(1).values, real

    def _real(self, positions: torch.Tensor) -> torch.Tensor:
        marked = self._marked
        values = {
            name: each.to(positions.device) for name, each in marked.values.items() if _spans(each, positions)
        }
        if segments := [name for name in marked.named("segments") if name in values]:
            return values[segments[0]].long() > 0
        # Padding is the positions of 0 that end a row, except for any documents of one token among them.
        real = positions > 0
        for name, each in values.items():
            if (token := marked.columns[name].pad_token) is not None and each.ndim == 2:
                real |= each.long() != token
        return (real.flip(1).cumsum(1) > 0).flip(1)


def _sequence_in(inputs: Inputs) -> str:
    """The name of the input that attention runs over, or "" if there is none."""
    for name in _SEQUENCES:
        if isinstance(value := inputs.get(name), torch.Tensor):
            return name if value.ndim == 2 or value.is_floating_point() else ""
    return ""


def _spans(value: Any, tokens: torch.Tensor) -> TypeGuard[torch.Tensor]:
    """Whether `value` is a tensor with an item for each of `tokens`."""
    return isinstance(value, torch.Tensor) and value.shape[:2] == tokens.shape[:2]


def _is_integer(value: Any) -> TypeGuard[torch.Tensor]:
    return isinstance(value, torch.Tensor) and not (
        value.is_floating_point() or value.is_complex() or value.dtype is torch.bool
    )
