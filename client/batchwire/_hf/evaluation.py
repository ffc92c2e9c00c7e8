"""One of `Trainer`'s evaluation loops: each row once, in the dataset's order, and all labels' mean loss."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from batchwire._hf.inputs import IGNORED
from batchwire._hf.losses import count
from batchwire._hf.model import ModelNeeds
from batchwire._loader.outputs.accelerate import PreparedLoader


class Evaluation:
    """Stands in for the trainer's `prediction_step` and `gather_function`, and remembers what they gave."""

    def __init__(self, prepared: PreparedLoader, args: Any, needs: ModelNeeds) -> None:
        self._prepared, self._args, self._needs = prepared, args, needs
        self._seen: list[np.ndarray] = []
        """For each step, its real rows on all ranks, as pairs of source and row number."""
        self._loss_is_next = False
        self._loss_sum, self._weight = 0.0, 0

    @property
    def rows(self) -> int:
        return sum(map(len, self._seen))

    def step(
        self, prediction_step: Callable[..., Any], model: Any, inputs: Any, *more: Any, **options: Any
    ) -> Any:
        prepared, batch = self._prepared, self._prepared.batch
        assert batch is not None
        pairs = torch.from_numpy(np.stack([batch.source, batch.index], axis=1))
        self._seen.append(prepared.gather(pairs.to(self._args.device)).cpu().numpy())
        weight = count(batch, inputs, self._needs).weight
        loss, *rest = prediction_step(model, inputs, *more, **options)
        self._loss_is_next = loss is not None
        if loss is not None and weight:
            self._loss_sum += float(loss) * weight
            self._weight += weight
        return loss, *rest

    def gather(self, data: Any) -> Any:
        assert self._prepared.batch is not None
        if self._loss_is_next:  # It comes repeated for the arguments' batch size, and not for these rows.
            data, self._loss_is_next = data[:1].repeat(self._prepared.batch.num_rows), False
        return self._prepared.gather(data)

    def mean_loss(self, accelerator: Any) -> float:
        """The mean over all labels, a collective call. `Trainer`'s is a mean of batches."""
        sums = torch.tensor([[self._loss_sum, self._weight]], device=self._args.device)
        loss, weight = accelerator.gather(sums).sum(0)
        return float(loss / weight)

    def in_order(self, values: Any) -> Any:
        """Gathered arrays in the dataset's order, which is not the one in which ranks read it."""
        if not self._seen:
            return values
        sources, numbers = np.concatenate(self._seen).T
        order = np.lexsort((numbers, sources))
        if (np.diff(order) > 0).all():
            return values
        if self._args.eval_do_concat_batches or not values:
            return self._take(values, order)
        from transformers.trainer_pt_utils import nested_concat

        joined = functools.reduce(functools.partial(nested_concat, padding_index=IGNORED), values)
        edges = np.cumsum([len(step) for step in self._seen])[:-1]
        return [self._take(joined, rows) for rows in np.split(order, edges)]

    def compute_in_order(self, compute_metrics: Any, found: Any) -> Any:
        parts = ("predictions", "label_ids", "inputs", "losses")
        return compute_metrics(type(found)(**{name: self.in_order(getattr(found, name)) for name in parts}))

    def _take(self, values: Any, rows: np.ndarray) -> Any:
        if isinstance(values, Mapping):
            return {name: self._take(item, rows) for name, item in values.items()}
        if isinstance(values, list | tuple):
            return type(values)(self._take(item, rows) for item in values)
        return values[rows] if isinstance(values, np.ndarray) and values.shape[:1] == (self.rows,) else values
