"""What TRL's `SFTTrainer` and `DPOTrainer` need in order to take loaders.

They accept only a `datasets` object, which they map and filter before training. So each is shown a stand-in
that notes those steps, and the steps are then applied to each batch. Rows that are padded or packed already
are ready for the model, and skip them.
"""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import datasets
import numpy as np
import torch

from batchwire._hf.losses import patched
from batchwire._loader.batch import Batch
from batchwire._loader.loader import Loader
from batchwire._loader.outputs.accelerate import PreparedLoader

Row = dict[str, Any]

_MODEL_COLUMNS = ("input_ids", "labels", "attention_mask", "position_ids")
_MASKS = ("completion_mask", "assistant_masks")


class StandIn(datasets.IterableDataset):
    """Passes for a dataset, though it holds only the first row."""

    def __init__(self, first: Row, steps: tuple[Callable[[Row], Row | None], ...] = ()) -> None:
        self._first, self._steps = first, steps

    def __iter__(self) -> Iterator[Row]:
        yield self._first

    @property
    def column_names(self) -> list[str]:
        return list(self._first)

    def map(self, function: Any, *, fn_kwargs: Any = None, remove_columns: Any = None, **how: Any) -> StandIn:
        if how.get("batched"):
            raise ValueError(
                "This trainer prepares its rows several at a time, which it cannot do to a loader's. Give it "
                "a `datasets` object."
            )
        removed = [remove_columns] if isinstance(remove_columns, str) else remove_columns or ()

        def step(row: Row) -> Row:
            made = function(row := dict(row), **fn_kwargs or {})
            return {name: value for name, value in row.items() if name not in removed} | made

        return StandIn(step(self._first), (*self._steps, step))

    def filter(self, function: Any, **_: Any) -> StandIn:
        return StandIn(self._first, (*self._steps, lambda row: row if function(row) else None))

    def shuffle(self, **_: Any) -> StandIn:
        return self

    def prepare(self, row: Row) -> tuple[Row, bool]:
        """The row after the steps, and whether every filter keeps it."""
        kept = True
        for step in self._steps:
            made = step(row)
            row, kept = made or row, kept and made is not None
        return row, kept


class Adapter:
    """Stands between one TRL trainer and its loaders. It is made before that trainer's `__init__` is run."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._own_prepare, self._own_loss = trainer._prepare_dataset, trainer.compute_loss
        self._preparations: dict[int, Callable[[StandIn], StandIn]] = {}
        """By a loader's id, how the trainer asked to prepare it."""
        self._steps: dict[int, StandIn] = {}
        self._train: tuple[StandIn, Loader] | None = None
        trainer._prepare_dataset, trainer.compute_loss = self._prepare_dataset, self._compute_loss
        if check := getattr(trainer, "_reject_skip_prepare_without_labels", None):
            trainer._reject_skip_prepare_without_labels = lambda given, collator: check(
                {name: data for name, data in given.items() if not isinstance(data, Loader)}, collator
            )

    def initialize(self, own_init: Callable[..., None], arguments: tuple[Any, ...], options: Row) -> None:
        """Runs the trainer's `__init__`, which may be a subclass's that only hands its arguments on."""
        trl = next(base for base in type(self._trainer).__mro__ if base.__module__.startswith("trl."))
        names = list(inspect.signature(trl).parameters)[: len(arguments)]
        given = dict(zip(names, arguments, strict=True)) | options
        loader, evaluated = given.get("train_dataset"), given.get("eval_dataset")
        data = [loader, *(evaluated.values() if isinstance(evaluated, dict) else [evaluated])]
        precomputes = getattr(given.get("args"), "precompute_ref_log_probs", False)
        if precomputes and any(isinstance(each, Loader) for each in data):
            raise ValueError("A loader has nowhere to keep them, so turn precompute_ref_log_probs off.")
        if isinstance(loader, Loader):
            first = _first_row(loader)
            if "input_ids" in first and "labels" in first:  # The labels are made, which TRL cannot tell.
                first = {"messages": [{"role": "user", "content": ""}]} if _wants_turns(given) else first
            self._train = StandIn(first), loader
            given = given | {"train_dataset": self._train[0]}
        own_init(*(given[name] for name in names), **{name: given[name] for name in options})
        if self._train:
            self._trainer.train_dataset = loader

    @property
    def has_own_collator(self) -> bool:
        return type(self._trainer.data_collator).__module__.startswith("trl.")

    def collate(self, prepared: PreparedLoader, columns: dict[str, Any]) -> Any:
        """Makes a model's inputs. Rows that TRL would have left out of its dataset leave `prepared.batch`."""
        trainer, batch = self._trainer, prepared.batch
        assert batch is not None
        roles = {column.role for name, column in batch._form.columns.items() if name.endswith("_ids")}
        if "input_ids" in columns and roles & {"padded", "packed", "positions"}:
            return self._as_they_are(columns) if self.has_own_collator else trainer._collate_columns(columns)
        if "padded" in roles:
            raise ValueError(
                f"{type(trainer).__name__} would take the padding for tokens. Leave ops.Pad out."
            )
        rows, key = _rows(columns), id(prepared.loader)
        if key not in self._steps and key in self._preparations:
            self._steps[key] = self._preparations[key](StandIn(rows[0]))
        if key in self._steps:
            made = list(map(self._steps[key].prepare, rows))
            places = np.flatnonzero([kept for _, kept in made])
            if len(places) < len(rows):
                prepared.batch = batch._only(places) if len(places) else _as_filler(batch)
            rows = [made[place][0] for place in (places if len(places) else [0])]
        if trainer.args.remove_unused_columns:
            trainer._set_signature_columns_if_needed()
            rows = [{name: row[name] for name in trainer._signature_columns if name in row} for row in rows]
        return trainer.data_collator(rows)

    def _as_they_are(self, columns: dict[str, Any]) -> dict[str, Any]:
        args, ids = self._trainer.args, columns["input_ids"]
        options = (getattr(args, name, None) for name in ("assistant_only_loss", "completion_only_loss"))
        if "labels" not in columns and (any(options) or any(name in columns for name in _MASKS)):
            raise ValueError(
                "The loader's rows are padded or packed, and have no `labels`, so every token would be "
                "learnt. Make labels with ops.Chat, or `batchwire tokenize --chat`."
            )
        labels = columns.get("labels", ids)
        if not (isinstance(labels, torch.Tensor) and labels.shape == ids.shape):
            raise ValueError("`input_ids` is padded, and `labels` is not. Give ops.Pad both of them.")
        defaults = {"labels": ids, "attention_mask": torch.ones_like(ids)}
        return defaults | {name: columns[name] for name in _MODEL_COLUMNS if name in columns}

    def _prepare_dataset(self, dataset: Any, *arguments: Any, **options: Any) -> Any:
        if self._train and dataset is self._train[0]:
            dataset = self._train[1]
        if not isinstance(dataset, Loader):
            return self._own_prepare(dataset, *arguments, **options)

        def preparation(rows: StandIn) -> StandIn:
            # SFTTrainer's one flag here says whether to pack, which cannot be done a row at a time.
            packs = any(given is True for given in arguments)
            if packs and (strategy := self._trainer.args.packing_strategy) != "bfd":
                raise ValueError(
                    f"TRL cannot pack a loader's rows, so packing_strategy={strategy!r} would lose each "
                    "row's tokens beyond max_length. Write them with `batchwire tokenize`, and use a Pack."
                )
            unpacked = [False if given is True else given for given in arguments]
            return self._own_prepare(rows, *unpacked, **options)

        self._preparations[id(dataset)] = preparation
        self._steps.pop(id(dataset), None)
        return dataset

    def _compute_loss(self, *arguments: Any, **options: Any) -> Any:
        """TRL gathers its metrics as if every rank's batch were real, and of one size."""
        accelerator = self._trainer.accelerator
        active, own_gather = accelerator.gradient_state.active_dataloader, accelerator.gather

        def gather(data: Any) -> Any:
            with patched(accelerator, "gather", own_gather):
                return active.gather(data)

        uneven = isinstance(active, PreparedLoader) and accelerator.num_processes > 1
        with patched(accelerator, "gather", gather) if uneven else contextlib.nullcontext():
            return self._own_loss(*arguments, **options)


def _wants_turns(given: Mapping[str, Any]) -> bool:
    return bool(getattr(given.get("args"), "assistant_only_loss", False))


def _first_row(loader: Loader) -> Row:
    """The trainers tell a dataset's kind by it. A peek moves nothing."""
    if loader._driver.options.collate_fn is not None:
        return dict.fromkeys(["input_ids", "labels"])
    if not loader._driver.current().is_iterable and "input_ids" in (names := loader.schema.names):
        return dict.fromkeys(names)
    batch = next(iter(loader))
    return _rows(batch.to_torch() if isinstance(batch, Batch) else batch)[0]


def _rows(columns: Mapping[str, Any]) -> list[Row]:
    """With lists in place of arrays, as `datasets` gives them."""

    def plain(value: Any) -> Any:
        if isinstance(value, torch.Tensor | np.ndarray | np.generic):
            is_objects = isinstance(value, np.ndarray) and value.dtype == object
            return plain(value.tolist()) if is_objects else value.tolist()
        if isinstance(value, dict):
            return {key: plain(item) for key, item in value.items()}
        return list(map(plain, value)) if isinstance(value, list) else value

    return [dict(zip(columns, row, strict=True)) for row in zip(*map(plain, columns.values()), strict=True)]


def _as_filler(batch: Batch) -> Batch:
    """Its first row, which stays only to keep the ranks level."""
    filler = batch._only(np.zeros(1, np.int64))
    filler._index[:] = -1
    return filler
