"""Loaders for Hugging Face's Accelerate and `Trainer`. `import batchwire` leaves this module out.

Both would shard a loader's batches a second time, and replay them to resume. Here the loader does the
sharding, and its state goes in each checkpoint. docs/huggingface.md is the guide.
"""

from __future__ import annotations

import contextlib
import functools
import json
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from batchwire._loader.loader import Loader
from batchwire._loader.outputs.accelerate import PreparedLoader
from batchwire._shared.errors import Error, StateMismatch

__all__ = ["Trainer", "TrainerMixin", "prepare"]  # noqa: F822 (`__getattr__` makes Trainer)

STATE_FILE = "batchwire_state.json"

if TYPE_CHECKING:
    _Base: Any
else:
    _Base = object


def prepare(accelerator: Any, loader: Loader, *, remix: bool = False) -> PreparedLoader:
    """What `accelerator.prepare` does for a DataLoader.

    `accelerator.save_state` and `load_state` then cover the loader, and during a loop over the result
    `accelerator.gather_for_metrics` gives each row once. `remix` is as for `Loader.load_state_dict`.
    """
    prepared = PreparedLoader(accelerator, loader)
    prepared.remix = remix
    if _has_state(loader):
        accelerator.register_for_checkpointing(prepared)
    if "gather_for_metrics" not in vars(accelerator):
        # Accelerate's own takes the ranks' batches to be of one size, with any repeats at the very end.
        own, state = accelerator.gather_for_metrics, accelerator.gradient_state

        @functools.wraps(own)
        def gather_for_metrics(input_data: Any, use_gather_object: bool = False) -> Any:
            active = state.active_dataloader
            return (active.gather if isinstance(active, PreparedLoader) else own)(
                input_data, use_gather_object
            )

        accelerator.gather_for_metrics = gather_for_metrics
    return prepared


class TrainerMixin(_Base):
    """Lets a subclass of `transformers.Trainer` take loaders. List it first among the bases.

    Any other kind of dataset is left to that subclass.
    """

    def __init__(self, *arguments: Any, remix: bool = False, **options: Any) -> None:
        """With `remix`, a named mix may resume with other weights and sources."""
        self._remix = remix
        if not hasattr(super(), "_init_training_state") or not hasattr(super(), "get_resumed_dataloader"):
            raise Error(
                "TrainerMixin must come before a transformers.Trainer among a class's bases, and that must "
                "be recent enough to have get_resumed_dataloader. Reorder the bases, or upgrade "
                "transformers."
            )
        super().__init__(*arguments, **options)

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        earlier = cls.__mro__[: cls.__mro__.index(TrainerMixin)]
        if any(base.__module__ == "transformers.trainer" for base in earlier):
            raise TypeError(
                f"List TrainerMixin first among the bases of {cls.__name__}, or it has no effect."
            )

    def get_train_dataloader(self) -> Any:
        if not isinstance(loader := self.train_dataset, Loader):
            return super().get_train_dataloader()
        if self.args.auto_find_batch_size:
            raise ValueError("The loader's batch size is the one used, so turn auto_find_batch_size off.")
        if rows := loader.rows_per_step:
            self._train_batch_size = self.args.per_device_train_batch_size = rows
        return self._prepare_loader(loader, training=True)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        given = self.eval_dataset if eval_dataset is None else eval_dataset
        if not isinstance(loader := self.eval_dataset[given] if isinstance(given, str) else given, Loader):
            return super().get_eval_dataloader(eval_dataset)
        return self._prepare_loader(loader, training=False)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        if not isinstance(test_dataset, Loader):
            return super().get_test_dataloader(test_dataset)
        return self._prepare_loader(test_dataset, training=False)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if not isinstance(self.train_dataset, Loader):
            return super().get_resumed_dataloader(dataloader, num_batches)
        return dataloader  # which `_init_training_state` has moved

    def num_examples(self, dataloader: Any) -> int:
        if not isinstance(dataloader, PreparedLoader):
            return super().num_examples(dataloader)
        return dataloader.loader._rows()[0]

    def evaluation_loop(self, dataloader: Any, *arguments: Any, **options: Any) -> Any:
        if not isinstance(dataloader, PreparedLoader):
            return super().evaluation_loop(dataloader, *arguments, **options)
        dataloader.set_epoch(0)  # so that evaluations compare, whatever the ops draw
        evaluation, args = _Evaluation(dataloader, self.args), self.args
        with contextlib.ExitStack() as changes:
            changes.enter_context(_setting(self, "gather_function", evaluation.gather))
            # Each rank's loss is then the mean over its own rows, which is how `gather` weighs it.
            changes.enter_context(_setting(args, "average_tokens_across_devices", False))
            if (compute := self.compute_metrics) and not args.batch_eval_metrics:
                in_order = functools.partial(evaluation.compute_in_order, compute)
                changes.enter_context(_setting(self, "compute_metrics", in_order))
            output = super().evaluation_loop(dataloader, *arguments, **options)
        return output._replace(
            predictions=evaluation.in_order(output.predictions),
            label_ids=evaluation.in_order(output.label_ids),
            num_samples=evaluation.rows or output.num_samples,
        )

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        loader = self.train_dataset
        if isinstance(loader, Loader) and _has_state(loader) and self.args.should_save:
            # It goes first, so that a checkpoint which has the trainer's own state has this one too.
            folder = Path(self._get_output_dir(trial=trial), f"checkpoint-{self.state.global_step}")
            folder.mkdir(parents=True, exist_ok=True)
            saved = {"loader": loader.state_dict(), "steps_per_epoch": _steps_per_epoch(loader)}
            (folder / STATE_FILE).write_text(json.dumps(saved))
        super()._save_checkpoint(model, trial)

    def _init_training_state(
        self, max_steps: int, updates_per_epoch: int, epochs: int, checkpoint: str | None, trial: Any
    ) -> tuple[int, int]:
        """The epoch to go on in, and the batches of it that are done."""
        found = super()._init_training_state(max_steps, updates_per_epoch, epochs, checkpoint, trial)
        loader, self._random_state_due = self.train_dataset, None
        if checkpoint is None or not isinstance(loader, Loader) or self.args.ignore_data_skip:
            return found
        _load_state(loader, Path(checkpoint, STATE_FILE), remix=self._remix)
        done = _steps_done(loader)
        done -= done % self.args.gradient_accumulation_steps  # after a change of batch size or ranks
        self._random_state_due = checkpoint if done else None
        return loader.epoch, done

    def get_batch_samples(self, *arguments: Any, **options: Any) -> Any:
        """`Trainer` restores the random state only after the first batches, since it expects to replay. A
        collator that masks at random would then draw other masks than an unbroken run's."""
        checkpoint, self._random_state_due = getattr(self, "_random_state_due", None), None
        if checkpoint:
            super()._load_rng_state(checkpoint)
        self._random_state_loaded = bool(checkpoint)
        return super().get_batch_samples(*arguments, **options)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        if not getattr(self, "_random_state_loaded", False):
            super()._load_rng_state(checkpoint)

    def _prepare_loader(self, loader: Loader, *, training: bool) -> PreparedLoader:
        from transformers import DataCollatorWithPadding, default_data_collator

        implied = self.data_collator is default_data_collator or (
            self.processing_class is not None and type(self.data_collator) is DataCollatorWithPadding
        )
        if loader._tracker.options.collate_fn and not implied:
            raise ValueError("The loader has a collate_fn and the trainer a data_collator. Keep one of them.")
        prepared = PreparedLoader(self.accelerator, loader, self._collate_columns)
        prepared.training = training
        return prepared

    def _collate_columns(self, columns: dict[str, Any]) -> Any:
        """What `Trainer` does to a list of rows. A batch is taken apart only for a collator that needs it."""
        from transformers import default_data_collator

        if self.args.remove_unused_columns:
            self._set_signature_columns_if_needed()
            columns = {name: value for name, value in columns.items() if name in self._signature_columns}
        if self.data_collator is default_data_collator:
            return dict(_as_labels(name, value) for name, value in columns.items())
        rows = zip(*columns.values(), strict=True)
        return self.data_collator([dict(zip(columns, row, strict=True)) for row in rows])


class _Evaluation:
    """Gathers for one of `Trainer`'s evaluation loops, and remembers which rows that gave."""

    def __init__(self, prepared: PreparedLoader, args: Any) -> None:
        self._prepared, self._args = prepared, args
        self._batch: object = None
        self._seen: list[np.ndarray] = []
        """For each step, its real rows on all ranks, as pairs of source and row number."""

    @property
    def rows(self) -> int:
        return sum(map(len, self._seen))

    def gather(self, data: Any) -> Any:
        import torch

        prepared, batch = self._prepared, self._prepared.batch
        assert batch is not None
        if batch is not self._batch:
            self._batch = batch
            pairs = torch.from_numpy(np.stack([batch.source, batch.index], axis=1))
            self._seen.append(prepared.gather(pairs.to(self._args.device)).cpu().numpy())
        # The loss comes repeated for the arguments' batch size, and must count once for each of these rows.
        if isinstance(data, torch.Tensor) and data.shape == (self._args.eval_batch_size,) != (
            batch.num_rows,
        ):
            data = data[:1].repeat(batch.num_rows)
        return prepared.gather(data)

    def in_order(self, values: Any) -> Any:
        """Gathered arrays in the dataset's order, which is not the one in which ranks read it."""
        if not self._seen or not self._args.eval_do_concat_batches:
            return values
        if isinstance(values, Mapping):
            return {name: self.in_order(item) for name, item in values.items()}
        if isinstance(values, list | tuple):
            return type(values)(map(self.in_order, values))
        if not isinstance(values, np.ndarray) or values.shape[:1] != (self.rows,):
            return values
        sources, numbers = np.concatenate(self._seen).T
        return values[np.lexsort((numbers, sources))]

    def compute_in_order(self, compute_metrics: Any, found: Any) -> Any:
        parts = ("predictions", "label_ids", "inputs", "losses")
        return compute_metrics(type(found)(**{name: self.in_order(getattr(found, name)) for name in parts}))


@contextlib.contextmanager
def _setting(target: Any, name: str, value: Any) -> Iterator[None]:
    before = getattr(target, name)
    setattr(target, name, value)
    try:
        yield
    finally:
        setattr(target, name, before)


def _as_labels(name: str, value: Any) -> tuple[str, Any]:
    """As `default_data_collator` names and types a column of labels."""
    if name not in ("label", "label_ids"):
        return name, value
    if hasattr(value, "is_floating_point"):
        value = value.float() if value.is_floating_point() else value.long()
    return "labels", value


def _has_state(loader: Loader) -> bool:
    return not loader._tracker.current().is_iterable


def _steps_per_epoch(loader: Loader) -> int | None:
    with contextlib.suppress(TypeError):  # a batch_sampler may have no length
        return len(loader)
    return None


def _load_state(loader: Loader, path: Path, *, remix: bool) -> None:
    if not path.exists():
        raise StateMismatch(
            f"{str(path.parent)!r} holds no loader's state: another trainer wrote it, or the source is an "
            "iterable. To resume the model and start its epoch afresh, set ignore_data_skip=True."
        )
    saved = json.loads(path.read_text())
    loader.load_state_dict(saved["loader"], remix=remix)
    if (before := saved["steps_per_epoch"]) != (now := _steps_per_epoch(loader)):
        warnings.warn(
            f"An epoch had {before} steps when this checkpoint was saved, and now has {now}. The rows go on "
            "where they stopped, but Trainer counts its schedule and its end in steps. To keep those, keep "
            "the product of batch_size, the ranks and gradient_accumulation_steps, or set max_steps.",
            stacklevel=2,
        )


def _steps_done(loader: Loader) -> int:
    """Of the present epoch, at this batch size and world size, rounded down."""
    tracker = loader._tracker
    if (rows := loader.rows_per_step) is None:  # a sampler's position counts its batches
        return tracker.position().consumed // tracker.options.batches_per_step
    return tracker.position().consumed // (rows * tracker.ranks()[1])


def __getattr__(name: str) -> Any:
    """`prepare` needs only Accelerate, so transformers is imported when `Trainer` is first asked for."""
    if name != "Trainer":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    import transformers

    class Trainer(TrainerMixin, transformers.Trainer):
        """A `transformers.Trainer` that takes loaders as `train_dataset` and `eval_dataset`."""

    Trainer.__qualname__ = name
    return globals().setdefault(name, Trainer)
