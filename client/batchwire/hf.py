"""Loaders for Hugging Face's Accelerate, `Trainer` and TRL. `import batchwire` leaves this module out.

They would shard a loader's batches a second time, and replay them to resume. Here the loader does the
sharding, and its state goes in each checkpoint. docs/huggingface.md is the guide.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from batchwire._hf import checkpoints
from batchwire._hf.evaluation import Evaluation
from batchwire._hf.inputs import ModelInputs
from batchwire._hf.loops import LoopLoader
from batchwire._hf.losses import Update, count, patched
from batchwire._hf.model import ModelNeeds
from batchwire._loader.batch import Batch
from batchwire._loader.loader import Loader
from batchwire._loader.outputs.accelerate import PreparedLoader
from batchwire._shared.errors import Error

__all__ = ["Trainer", "TrainerMixin", "prepare"]  # noqa: F822 (`__getattr__` makes Trainer)

if TYPE_CHECKING:
    _Base: Any
else:
    _Base = object


def prepare(
    accelerator: Any, loader: Loader, *, model: Any = None, fit_inputs: bool = True, remix: bool = False
) -> PreparedLoader:
    """What `accelerator.prepare` does for a DataLoader.

    `accelerator.save_state` and `load_state` then cover the loader. During a loop over the result,
    `gather_for_metrics` gives each row once, `backward` ignores a filler, and schedules step once an update.

    With `fit_inputs`, padded and packed rows get the masks, positions and labels that `model` needs. By
    default that is the first transformers model that the accelerator has prepared, if there is one.
    `remix` is as for `Loader.load_state_dict`.
    """
    prepared = LoopLoader(accelerator, loader, model, fit_inputs=fit_inputs, remix=remix)
    if prepared.has_state:
        accelerator.register_for_checkpointing(prepared)
    return prepared


class TrainerMixin(_Base):
    """Lets a subclass of `transformers.Trainer` take loaders. List it first among the bases.

    Any other kind of dataset is left to that subclass.
    """

    def __init__(self, *arguments: Any, fit_inputs: bool = True, remix: bool = False, **options: Any) -> None:
        """Takes the arguments of `Trainer`, and two more.

        With `fit_inputs`, padded and packed rows get the masks, positions and labels that the model needs.
        With `remix`, a named mix may resume with other weights and sources.
        """
        self._fit_inputs, self._remix = fit_inputs, remix
        self._train_loader: PreparedLoader | None = None
        self._known_needs: tuple[Any, ModelNeeds] | None = None
        self._update: Update | None = None
        self._checkpoint: str | None = None
        self._resumed: checkpoints.Resumed | None = None
        self._random_state_due: str | None = None
        self._random_state_loaded = False
        if not hasattr(super(), "_init_training_state") or not hasattr(super(), "get_resumed_dataloader"):
            raise Error(
                "TrainerMixin must come before a transformers.Trainer among a class's bases, and that must "
                "be recent enough to have get_resumed_dataloader. Reorder the bases, or upgrade "
                "transformers."
            )
        self._trl: Any = None
        if any(base.__module__.startswith("trl.") for base in type(self).__mro__) and hasattr(
            self, "_prepare_dataset"
        ):
            from batchwire._hf.trl import Adapter

            self._trl = Adapter(self)
            self._trl.initialize(super().__init__, arguments, options)
        else:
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
            self._train_loader = None
            return super().get_train_dataloader()
        if self.args.auto_find_batch_size:
            raise ValueError("The loader's batch size is the one used, so turn auto_find_batch_size off.")
        if rows := loader.rows_per_step:
            self._train_batch_size = self.args.per_device_train_batch_size = rows
        self._train_loader = self._prepare_loader(loader)
        return self._train_loader

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        given = self.eval_dataset if eval_dataset is None else eval_dataset
        if not isinstance(loader := self.eval_dataset[given] if isinstance(given, str) else given, Loader):
            return super().get_eval_dataloader(eval_dataset)
        return self._prepare_loader(loader)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        if not isinstance(test_dataset, Loader):
            return super().get_test_dataloader(test_dataset)
        return self._prepare_loader(test_dataset)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if not isinstance(self.train_dataset, Loader):
            return super().get_resumed_dataloader(dataloader, num_batches)
        return dataloader  # which `set_initial_training_values` has moved

    def num_examples(self, dataloader: Any) -> int:
        if not isinstance(dataloader, PreparedLoader):
            return super().num_examples(dataloader)
        return dataloader.loader.num_rows

    def evaluation_loop(self, dataloader: Any, *arguments: Any, **options: Any) -> Any:
        if not isinstance(dataloader, PreparedLoader):
            return super().evaluation_loop(dataloader, *arguments, **options)
        dataloader.set_epoch(0)  # so that evaluations compare, whatever the ops draw
        evaluation = Evaluation(dataloader, self.args, self._needs)
        with contextlib.ExitStack() as changes:
            changes.enter_context(patched(self, "gather_function", evaluation.gather))
            step = functools.partial(evaluation.step, self.prediction_step)
            changes.enter_context(patched(self, "prediction_step", step))
            # Each batch's loss is then the mean over its own labels, which is how `evaluation` weighs it.
            changes.enter_context(patched(self.args, "average_tokens_across_devices", False))
            changes.enter_context(patched(self, "model_accepts_loss_kwargs", False))
            if (compute := self.compute_metrics) and not self.args.batch_eval_metrics:
                in_order = functools.partial(evaluation.compute_in_order, compute)
                changes.enter_context(patched(self, "compute_metrics", in_order))
            output = super().evaluation_loop(dataloader, *arguments, **options)
        if (loss := f"{options.get('metric_key_prefix', 'eval')}_loss") in output.metrics:
            output.metrics[loss] = evaluation.mean_loss(self.accelerator)
        return output._replace(
            predictions=evaluation.in_order(output.predictions),
            label_ids=evaluation.in_order(output.label_ids),
            num_samples=evaluation.rows or output.num_samples,
        )

    def _inner_training_loop(self, *arguments: Any, **options: Any) -> Any:
        self._checkpoint, self._resumed = options.get("resume_from_checkpoint"), None
        replicated = self.accelerator.distributed_type.startswith("MULTI_") and self.get_tp_size() == 1
        if replicated and self.model_wrapped is self.model:
            # An evaluation leaves this mark, and Accelerate would then never average the ranks' gradients.
            self.model._is_accelerate_prepared = False
        own = self.training_step  # wrapped from outside, since a subclass's may never call this class's

        def training_step(model: Any, inputs: Any, num_items_in_batch: Any = None) -> Any:
            step = functools.partial(self._update.run_next, own) if self._update else own
            return step(model, inputs, num_items_in_batch)

        with patched(self, "training_step", training_step):
            return super()._inner_training_loop(*arguments, **options)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        if (prepared := self._train_loader) is not None and prepared.has_state and self.args.should_save:
            # It goes first, so that a checkpoint which has the trainer's own state has this one too.
            folder = Path(self._get_output_dir(trial=trial), f"checkpoint-{self.state.global_step}")
            checkpoints.save(prepared, folder)
        super()._save_checkpoint(model, trial)

    def set_initial_training_values(self, args: Any, dataloader: Any) -> tuple[Any, ...]:
        epochs, updates_per_epoch, *others, max_steps = super().set_initial_training_values(args, dataloader)
        if self._checkpoint and (prepared := self._train_loader) is not None and not args.ignore_data_skip:
            self._resumed = checkpoints.resume(
                prepared, Path(self._checkpoint), args.gradient_accumulation_steps
            )
            epochs, max_steps = self._resumed.run_length(args, updates_per_epoch, epochs, max_steps)
        return epochs, updates_per_epoch, *others, max_steps

    def _init_training_state(self, *arguments: Any, **options: Any) -> tuple[int, int]:
        """The epoch to go on in, and the batches of it that are done."""
        found, resumed = super()._init_training_state(*arguments, **options), self._resumed
        self._random_state_due = self._checkpoint if resumed and resumed.updates_done else None
        if resumed is None:
            return found
        return resumed.epoch, resumed.updates_done * self.args.gradient_accumulation_steps

    def get_batch_samples(self, epoch_iterator: Iterator[Any], *arguments: Any, **options: Any) -> Any:
        # `Trainer` restores the random state only after the first batches, since it expects to replay. A
        # collator that masks at random would then draw other masks than an unbroken run's.
        checkpoint, self._random_state_due = self._random_state_due, None
        if checkpoint:
            super()._load_rng_state(checkpoint)
        self._random_state_loaded, self._update = bool(checkpoint), None
        # DeepSpeed's sequence parallelism makes other batches of the loader's, and weighs those itself.
        if (prepared := self._train_loader) is None or (self.is_deepspeed_enabled and self.get_sp_size() > 1):
            return super().get_batch_samples(epoch_iterator, *arguments, **options)
        counts = []

        def counted(inputs: Any) -> Any:
            assert prepared.batch is not None
            counts.append(count(prepared.batch, inputs, self._needs))
            return inputs

        samples = super().get_batch_samples(map(counted, epoch_iterator), *arguments, **options)
        self._update = Update(self, counts)
        return samples

    def _load_rng_state(self, checkpoint: str | None) -> None:
        if not self._random_state_loaded:
            super()._load_rng_state(checkpoint)

    @property
    def _needs(self) -> ModelNeeds:
        """The needs of the present model, which `model_init` and FSDP replace."""
        if self._known_needs is None or self._known_needs[0] is not self.model:
            self._known_needs = self.model, ModelNeeds(self.model, self.accelerator)
        return self._known_needs[1]

    def _prepare_loader(self, loader: Loader) -> PreparedLoader:
        from transformers import DataCollatorWithPadding, default_data_collator

        def to_inputs(batch: Batch, inputs: Any) -> Any:
            own = functools.partial(self._trl.collate, prepared) if self._trl else self._collate_columns
            collate = None if prepared.has_collate_fn else own
            if not self._fit_inputs:
                return collate(inputs) if collate else inputs
            # A loss of the user's own may read any column.
            own_loss = not type(self).compute_loss.__module__.startswith(("transformers.trainer", "trl."))
            keep = own_loss and (prepared.has_collate_fn or not self.args.remove_unused_columns)
            return ModelInputs(self._needs, self.label_names, keep_helpers=keep)(batch, inputs, collate)

        prepared = PreparedLoader(self.accelerator, loader, to_inputs, remix=self._remix)
        implied = self.data_collator is default_data_collator or (
            self.processing_class is not None and type(self.data_collator) is DataCollatorWithPadding
        )
        if prepared.has_collate_fn and not (implied or (self._trl and self._trl.has_own_collator)):
            raise ValueError("The loader has a collate_fn and the trainer a data_collator. Keep one of them.")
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


def _as_labels(name: str, value: Any) -> tuple[str, Any]:
    """As `default_data_collator` names and types a column of labels."""
    if name not in ("label", "label_ids"):
        return name, value
    if hasattr(value, "is_floating_point"):
        value = value.float() if value.is_floating_point() else value.long()
    return "labels", value


def __getattr__(name: str) -> Any:
    """`prepare` needs only Accelerate, so transformers is imported when `Trainer` is first asked for."""
    if name != "Trainer":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    import transformers

    class Trainer(TrainerMixin, transformers.Trainer):
        """A `transformers.Trainer` that takes loaders as `train_dataset` and `eval_dataset`."""

    Trainer.__qualname__ = name
    return globals().setdefault(name, Trainer)
