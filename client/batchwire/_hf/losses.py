"""How much each batch's loss counts, so that an update is the mean over its real labels, on all ranks.

Left to itself, `Trainer` gives the model the whole update's count of labels, and trusts it to divide by that.
Many models take that argument and ignore it. So here each batch is given its own count, which makes its loss
its own mean in either kind of model, and that mean is then weighed. A filler's weight is 0.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from batchwire._hf.inputs import IGNORED
from batchwire._hf.model import ModelNeeds
from batchwire._loader.batch import Batch


class BatchCount(NamedTuple):
    labels: int
    """What a model divides the sum of its losses by."""
    weight: int
    """How many things the batch's mean loss is a mean of. 0 for a filler."""


def count(batch: Batch, inputs: Any, needs: ModelNeeds) -> BatchCount:
    labels, rows = None, int(batch.valid.sum())
    if isinstance(inputs, Mapping):
        labels = inputs.get("shift_labels", inputs.get("labels"))
    if not isinstance(labels, torch.Tensor):
        return BatchCount(batch.num_rows, rows)
    if needs.predicts_next and "shift_labels" not in inputs:
        labels = labels[..., 1:]
    items = int((labels != IGNORED).sum())
    by_row = not rows or type(needs.core).__name__.endswith("ForCTC")
    return BatchCount(items, rows if by_row else items)


class Update:
    """This rank's batches for one optimizer step, which `Trainer` draws together and then runs in turn."""

    def __init__(self, trainer: Any, counts: list[BatchCount]) -> None:
        """All ranks must make theirs together, since it gathers their counts."""
        self._trainer, self._counts, self._batches = trainer, iter(counts), len(counts)
        totals = torch.tensor([sum(each.weight for each in counts)], device=trainer.args.device)
        if trainer.args.average_tokens_across_devices:
            totals = trainer.accelerator.gather(totals)
        self._total = int(totals.sum()) / len(totals)  # the ranks' gradients are averaged

    def run_next(self, training_step: Callable[..., Any], model: Any, inputs: Any, items: Any = None) -> Any:
        trainer, (labels, weight) = self._trainer, next(self._counts)
        share = weight / self._total if weight else 0.0
        if items is None or trainer.loss_is_scaled_for_ga is False:  # The loss is then divided by this.
            share *= self._batches
        if items is not None:
            devices = trainer.get_cp_size() * max(1, trainer.args.n_gpu)  # each has a part of the batch
            items = torch.full_like(torch.as_tensor(items), max(1, labels) / devices, dtype=torch.float32)
        backward = trainer.accelerator.backward
        with (
            patched(trainer.args, "average_tokens_across_devices", False),
            patched(
                trainer.accelerator, "backward", lambda loss, **options: backward(loss * share, **options)
            ),
        ):
            loss = training_step(model, inputs, items)
        return loss * share if share else torch.zeros_like(loss)  # the mean of no labels is NaN


@contextlib.contextmanager
def patched(target: Any, name: str, value: Any) -> Iterator[None]:
    """Sets an attribute of an instance for the length of a `with` block."""
    before = {name: vars(target)[name]} if name in vars(target) else {}
    setattr(target, name, value)
    try:
        yield
    finally:
        delattr(target, name)
        vars(target).update(before)
