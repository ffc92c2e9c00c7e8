"""What must change in an accelerator that runs a loop of the user's own over a loader."""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Iterator
from typing import Any

from batchwire._hf.inputs import ModelInputs
from batchwire._hf.model import ModelNeeds, transformers_model
from batchwire._loader.batch import Batch
from batchwire._loader.loader import Loader
from batchwire._loader.outputs.accelerate import PreparedLoader


class LoopLoader(PreparedLoader):
    """What `batchwire.hf.prepare` returns."""

    def __init__(
        self, accelerator: Any, loader: Loader, model: Any, *, fit_inputs: bool, remix: bool
    ) -> None:
        super().__init__(accelerator, loader, self._fitted, remix=remix)
        self._model, self._fit_inputs = model, fit_inputs
        self._inputs: ModelInputs | None = None
        self._waiting: deque[bool] = deque()
        """For each batch that awaits its backward pass, whether it is real. A loop may draw several first."""
        self._after_backward = False
        """Whether there has been a backward pass since the latest batch was drawn."""
        if not hasattr(accelerator, "_batchwire_latest"):
            _patch_accelerator(accelerator)

    def __iter__(self) -> Iterator[Any]:
        accelerator = self._accelerator
        accelerator._batchwire_latest = self
        self._waiting.clear()
        _step_schedules_once(accelerator, True)
        try:
            for inputs in super().__iter__():
                if self._after_backward:
                    self._waiting.clear()
                self._after_backward = False
                self._waiting.append(self._is_real)
                yield inputs
        finally:
            if accelerator._dataloaders:  # an ordinary DataLoader may be the one that trains
                _step_schedules_once(accelerator, False)

    def next_loss_counts(self) -> bool:
        """False if the next backward pass is a filler's."""
        self._after_backward = True
        if self._waiting:
            return self._waiting.popleft()
        return self._is_real or self._accelerator.gradient_state.active_dataloader is not self

    @property
    def _is_real(self) -> bool:
        return self.batch is None or bool(self.batch.valid.any())

    def _fitted(self, batch: Batch, inputs: Any) -> Any:
        if self._fit_inputs and self._inputs is None:
            prepared = (model for model in self._accelerator._models if transformers_model(model))
            if (model := self._model if self._model is not None else next(prepared, None)) is not None:
                self._inputs = ModelInputs(ModelNeeds(model, self._accelerator), keep_helpers=True)
        return self._inputs(batch, inputs) if self._inputs else inputs


def _step_schedules_once(accelerator: Any, once: bool) -> None:
    """Makes schedulers step once for each update, or gives them back their own setting.

    Unless it splits batches, Accelerate steps a scheduler once for each process, since it expects one that
    was sized by a loader that is not yet sharded.
    """
    for scheduler in (each for each in accelerator._schedulers if hasattr(each, "split_batches")):
        own = vars(scheduler).setdefault("_batchwire_split_batches", scheduler.split_batches)
        scheduler.split_batches = once or own


def _patch_accelerator(accelerator: Any) -> None:
    accelerator._batchwire_latest = None  # the loader whose loop began last, which may have drawn to its end
    own_gather, own_backward = accelerator.gather_for_metrics, accelerator.backward
    state = accelerator.gradient_state

    @functools.wraps(own_gather)
    def gather_for_metrics(input_data: Any, use_gather_object: bool = False) -> Any:
        # Accelerate's own takes the ranks' batches to be of one size, with any repeats at the very end.
        active = state.active_dataloader
        return (active.gather if isinstance(active, PreparedLoader) else own_gather)(
            input_data, use_gather_object
        )

    @functools.wraps(own_backward)
    def backward(loss: Any, **options: Any) -> Any:
        # A filler's pass must still be made, since the other ranks wait for its gradients.
        loader = state.active_dataloader if state.in_dataloader else accelerator._batchwire_latest
        _step_schedules_once(accelerator, isinstance(loader, LoopLoader))
        is_filler = isinstance(loader, LoopLoader) and not loader.next_loss_counts()
        return own_backward(loss * 0 if is_filler else loss, **options)

    accelerator.gather_for_metrics, accelerator.backward = gather_for_metrics, backward
