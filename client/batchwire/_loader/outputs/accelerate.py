"""A loader as Accelerate expects a prepared DataLoader to be. Only `batchwire.hf` uses this."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
import torch
from accelerate.utils import gather_object, recursively_apply, send_to_device

from batchwire._loader.batch import Batch, as_tuple
from batchwire._loader.iterator import StepIterator
from batchwire._loader.loader import Loader
from batchwire._shared.columns import INDEX, SOURCE, VALID

if TYPE_CHECKING:
    from batchwire._loader.session import Session
    from batchwire._loader.unpack import Step

_META = {INDEX.name, SOURCE.name, VALID.name}


class PreparedLoader:
    """Gives a loader's steps on the accelerator's device, with neither fillers nor meta columns.

    Its position is the loader's own. During a loop it is Accelerate's active dataloader, so gradients are
    synchronised at an epoch's last step, and `gather` knows whose rows are real.
    """

    remainder = 0
    """How many gathered rows Accelerate's own code should keep of the last step. 0 means all."""

    def __init__(
        self,
        accelerator: Any,
        loader: Loader,
        to_inputs: Callable[[Batch, Any], Any],
        *,
        remix: bool = False,
    ) -> None:
        """`to_inputs` is given each step's rows, and their columns or what the loader's `collate_fn` made."""
        if not isinstance(loader, Loader):
            raise TypeError(f"Expected a batchwire.Loader, not {type(loader).__name__}.")
        options = loader._driver.options
        if options.output not in ("numpy", "torch"):
            raise ValueError(f'Hugging Face needs tensors, so use output="torch", not {options.output!r}.')
        if loader.rows_per_step == 1 and options.batch_size is None:
            raise ValueError("Hugging Face needs a batch axis, so give the loader a batch_size.")
        self.loader, self._accelerator, self._to_inputs, self._remix = loader, accelerator, to_inputs, remix
        self._check_ranks()
        self.end_of_dataloader = False
        self.batch: Batch | None = None
        """The latest step's rows. A filler is among them only if it is alone."""

    def __iter__(self) -> Iterator[Any]:
        driver, state = self.loader._driver, self._accelerator.gradient_state
        steps, self.end_of_dataloader = _RealSteps(self), False
        state._add_dataloader(self)
        try:
            for inputs in steps:
                session = driver.session
                assert session and session.run
                run = session.run
                # An iterable's end is known only by asking for more.
                self.end_of_dataloader = run.peek() is None if session.is_iterable else run.finished
                yield send_to_device(inputs, self._accelerator.device, non_blocking=driver.options.pin_memory)
        finally:
            state._remove_dataloader(self)

    def __len__(self) -> int:
        return len(self.loader)

    @property
    def epoch(self) -> int:
        return self.loader.epoch

    def set_epoch(self, epoch: int) -> None:
        self.loader.set_epoch(epoch)

    @property
    def batch_size(self) -> int | None:
        return self.loader.rows_per_step

    @property
    def has_state(self) -> bool:
        return not self.loader._driver.current().is_iterable

    @property
    def has_collate_fn(self) -> bool:
        return self.loader._driver.options.collate_fn is not None

    @property
    def steps_done(self) -> int:
        """Of the present epoch, as if it had all been read at this batch size and world size."""
        driver = self.loader._driver
        if self.loader.batch_sampler is not None:  # whose position counts its batches
            return driver.cursor.position.consumed // driver.options.batches_per_step
        return len(self.loader) - driver.current().schedule.steps_left(driver.cursor.position)

    @property
    def dataset(self) -> NoReturn:
        raise AttributeError(
            "A prepared loader has no dataset. It needs no skip_first_batches either: "
            "accelerator.load_state has put it after the last batch that was saved."
        )

    def state_dict(self) -> dict[str, Any]:
        return self.loader.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.loader.load_state_dict(state, remix=self._remix)

    def gather(self, data: Any, use_gather_object: bool = False) -> Any:
        """What all the ranks made of this step's real rows, however many each has."""
        assert self.batch is not None
        real, rank = bool(self.batch.valid.any()), self.loader._driver.ranks()[0]
        if use_gather_object or not _all_tensors(data):
            # Processes that share a rank have the same rows, so each rank counts once.
            by_rank = dict(gather_object([(rank, data if real else [])]))
            shares = [share for _, share in sorted(by_rank.items())]
            return shares[0] if len(shares) == 1 and real else [item for share in shares for item in share]
        return recursively_apply(lambda tensor: self._gather_tensor(tensor, rank, real), data)

    def _gather_tensor(self, tensor: torch.Tensor, rank: int, real: bool) -> torch.Tensor:
        accelerator = self._accelerator
        if accelerator.num_processes == 1:
            return tensor if real else torch.atleast_1d(tensor)[:0]
        tensor = torch.atleast_1d(tensor)[: None if real else 0]
        shares = accelerator.gather(torch.tensor([[rank, len(tensor)]], device=tensor.device)).tolist()
        most = max(1, *(count for _, count in shares))
        padded = torch.cat([tensor, tensor.new_zeros((most - len(tensor), *tensor.shape[1:]))])
        pieces = accelerator.gather(padded).split(most)
        by_rank = {rank: piece[:count] for (rank, count), piece in zip(shares, pieces, strict=True)}
        return torch.cat([by_rank[rank] for rank in sorted(by_rank)])

    def _check_ranks(self) -> None:
        accelerator, driver = self._accelerator, self.loader._driver
        sharing = _processes_per_batch(accelerator)
        wanted = accelerator.process_index // sharing, accelerator.num_processes // sharing
        found = driver.ranks()
        reads_alone = sharing == 1 and driver.options.rank is not None and found == (0, 1)
        if found != wanted and not reads_alone and accelerator.distributed_type != "MEGATRON_LM":
            if accelerator.num_processes == 1:  # changing the loader would train a model in each process
                raise ValueError(
                    f"The loader reads as rank {found[0]} of {found[1]}, but Accelerate sees one process. On "
                    "CPUs, give the Trainer's arguments use_cpu=True, or the Accelerator cpu=True. If this "
                    "process does train alone, give the loader rank=0 and world_size=1."
                )
            raise ValueError(
                f"The loader reads as rank {found[0]} of {found[1]}, but Accelerate gives each batch to "
                f"{sharing} of its {accelerator.num_processes} processes, and this one is data-parallel rank "
                f"{wanted[0]} of {wanted[1]}. Give the loader rank=accelerator.process_index // {sharing} "
                f"and world_size={wanted[1]}."
            )


def _processes_per_batch(accelerator: Any) -> int:
    """How many processes get the same batch.

    They are consecutive, since tensor, context and sequence parallelism are a mesh's innermost axes.
    """
    if accelerator.distributed_type == "DEEPSPEED":
        # Under its sequence parallelism, each process reads batches of its own, and they exchange those.
        config = accelerator.state.deepspeed_plugin.deepspeed_config
        return max(1, config.get("tensor_parallel", {}).get("autotp_size", 1))
    return getattr(accelerator.parallelism_config, "non_data_parallel_size", 1)


class _RealSteps(StepIterator):
    """Makes each step a model's inputs, before it counts as handed over."""

    def __init__(self, prepared: PreparedLoader) -> None:
        super().__init__(prepared.loader._driver, repeats=False, until=None)
        self._prepared = prepared

    def _payload(self, session: Session, step: Step) -> Any:
        prepared, collate, output = self._prepared, self._driver.options.collate_fn, session.output
        batch, payload = step.batch, step.payload
        if step.fillers:
            batch = batch._only(np.flatnonzero(batch.valid) if step.rows else np.zeros(1, np.int64))
            payload = output.send(batch) if output.send else batch
        prepared.batch = batch
        if collate is as_tuple:
            return as_tuple(_for_model(output.finish(payload, None)))
        return prepared._to_inputs(batch, _for_model(output.finish(payload, collate)))


def _for_model(payload: Any) -> Any:
    if isinstance(payload, Batch):
        payload = payload.to_torch()
    if isinstance(payload, Mapping) and not _META.isdisjoint(payload):
        return {name: value for name, value in payload.items() if name not in _META}
    return payload


def _all_tensors(data: Any) -> bool:
    try:
        recursively_apply(lambda tensor: tensor, data, error_on_other_type=True)
    except TypeError:
        return False
    return True
