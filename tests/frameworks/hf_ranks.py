"""What each of two gloo ranks does for test_huggingface.py. Each writes what it found as JSON."""

import contextlib
import gc
import json
import sys
from pathlib import Path
from unittest import mock

import torch
import transformers
from accelerate import Accelerator, ParallelismConfig
from accelerate.utils import set_seed

from batchwire import Batching, Dataset, Loader, Pack, hf, ops

sys.path.append(str(Path(__file__).parents[2]))
from tests.frameworks import documents as docs

gc.freeze()  # Each run of a trainer collects garbage, which takes long among so many modules.
folder, address = Path(sys.argv[1]), sys.argv[2]


class Model(torch.nn.Module):
    """Takes no other column than these, and notes the rows that it trains on."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers, self.seen = torch.nn.Sequential(torch.nn.Dropout(0.2), torch.nn.Linear(3, 1)), []

    def forward(self, x, number, labels):
        if self.training:
            self.seen += number.tolist()
        return {"loss": (self.layers(x)[:, 0] - labels).square().mean(), "logits": number}

    def weights(self):
        return torch.nn.utils.parameters_to_vector(self.parameters()).tolist()


def loader(batch_size=4, columns=None, **options):
    return Loader(Dataset(folder / "rows.parquet", columns=columns), batch_size, server=address, **options)


def noisy(rows):
    batch = transformers.default_data_collator(rows)
    return batch | {"x": batch["x"] + torch.rand(batch["x"].shape)}


def trainer(name, accumulation=1, batch_size=4, args=(), **options):
    args = transformers.TrainingArguments(
        folder / name,
        use_cpu=True,
        ddp_backend="gloo",
        num_train_epochs=2,
        learning_rate=0.05,
        gradient_accumulation_steps=accumulation,
        per_device_train_batch_size=64,
        per_device_eval_batch_size=5,
        save_steps=1,
        report_to=[],
        disable_tqdm=True,
        **dict(args),
    )
    train = loader(batch_size, shuffle=True, output="torch", meta_columns=True)
    return hf.Trainer(Model(), args, train_dataset=train, **options)


def trained(name, checkpoint=None, **options):
    run = trainer(name, **options)
    run.accelerator.wait_for_everyone()
    run.train(checkpoint and str(folder / checkpoint))
    return {
        "weights": run.model.weights(),
        "seen": run.model.seen,
        "read": run.train_dataset.stats()["rows"],
        "updates": run.state.global_step,
        "rate": run.lr_scheduler.get_last_lr()[0],
    }


def evaluated(**options):
    def metrics(found):
        return {"numbers": found.predictions.tolist()}

    run = trainer("evaluated", eval_dataset=loader(**options), compute_metrics=metrics)
    found, predicted = run.evaluate(), run.predict(run.eval_dataset)
    return [found["eval_loss"], found["eval_numbers"], predicted.predictions.tolist()]


def predicted_batches():
    run = trainer("evaluated", args={"eval_do_concat_batches": False})
    return [number for batch in run.predict(loader(5)).predictions for number in batch.tolist()]


def plain_loop(name, accumulation, save_at=None):
    set_seed(0)
    accelerator, model = Accelerator(cpu=True, gradient_accumulation_steps=accumulation), Model()
    wrapped, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), 0.05))
    train = hf.prepare(accelerator, loader(columns=["x", "number", "label"], shuffle=True, pad_last=True))
    if save_at is None:
        accelerator.load_state(folder / name)
    steps = updates = 0
    for _ in range(train.epoch, 2):
        for batch in train:
            with accelerator.accumulate(wrapped):
                accelerator.backward(wrapped(labels=batch.pop("label"), **batch)["loss"])
                optimizer.step()
                optimizer.zero_grad()
            steps, updates = steps + 1, updates + accelerator.sync_gradients
            if steps == save_at:
                accelerator.save_state(folder / name)
    return {"weights": model.weights(), "seen": model.seen, "updates": updates}


def gathered(**options):
    accelerator, numbers, names = Accelerator(cpu=True), [], []
    with torch.no_grad():
        for batch in hf.prepare(accelerator, loader(**options)):
            numbers += accelerator.gather_for_metrics({"n": batch["number"]})["n"].tolist()
            names += accelerator.gather_for_metrics(batch["name"])
    return [numbers, names]


def error_of_a_wrapped_loader():
    """Accelerate reads on the first rank alone, for which any other would wait."""
    if torch.distributed.get_rank():
        return None

    class Wrapper(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(loader(columns=["number"], output="torch", drop_last=True))

    try:
        list(Accelerator(cpu=True).prepare(torch.utils.data.DataLoader(Wrapper(), batch_size=None)))
    except RuntimeError as error:
        return str(error)
    return ""


def update_with_a_filler(task, labels, **dataset):
    """Five documents, one to a batch, leave the second rank a filler in the last of three steps."""
    rows, rank = docs.documents(labels, [9, 12, 10, 11, 9]), torch.distributed.get_rank()
    (copy := folder / f"copy-{rank}").mkdir(exist_ok=True)
    data = Dataset(docs.write(copy / "documents.parquet", rows), **dataset)
    model = docs.tiny("llama" if task == "CausalLM" else "bert", task)
    try:
        docs.assert_as_alone(model, rows, Loader(data, 1, server=address), folder, {"ddp_backend": "gloo"})
    except AssertionError as error:
        return str(error)
    return "as alone"


def update_by_a_budget():
    """The ranks' batches differ in rows and in tokens, and one of them is split."""
    rows, rank = docs.documents("same", [20, 4, 5, 4, 9, 10]), torch.distributed.get_rank()
    (copy := folder / f"budget-{rank}").mkdir(exist_ok=True)
    data = Dataset(
        docs.write(copy / "documents.parquet", rows), ops=[ops.Pad("input_ids"), ops.Pad("labels")]
    )
    train = Loader(data, Batching(budget=20, length="input_ids"), server=address)
    docs.assert_as_alone(docs.tiny("llama", "CausalLM"), rows, train, folder, {"ddp_backend": "gloo"})
    return "as alone"


def gradient_with_a_filler(drawn_first):
    """Of the sum of the rows' numbers, each counted from 1."""
    accelerator, model = Accelerator(cpu=True), torch.nn.Linear(1, 1, bias=False)
    wrapped, train = accelerator.prepare(model), hf.prepare(accelerator, loader(1, shuffle=True))
    for batch in list(train) if drawn_first else train:
        accelerator.backward(wrapped(batch["number"][:, None] + 1.0).sum() * accelerator.num_processes)
    return model.weight.grad.item()


def rates(loader_first):
    accelerator, train, found = Accelerator(cpu=True), loader(), []
    train = hf.prepare(accelerator, train) if loader_first else train
    optimizer = torch.optim.SGD(Model().parameters(), 1.0)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, 0, 2 * len(train))
    optimizer, schedule = accelerator.prepare(optimizer, schedule)
    train = train if loader_first else hf.prepare(accelerator, train)
    for _ in range(2):
        for _ in train:
            optimizer.step()
            schedule.step()
            found += schedule.get_last_lr()
    return found


def accepted_ranks(**sizes):
    """Accelerate sets up such parallelism only on GPUs, so it is merely told of it."""
    accelerator, accepted = Accelerator(cpu=True), []
    own = accelerator.process_index
    given = {"found": (None, None), "own": (own, 2), "other's": (1 - own, 2), "all": (0, 1), "4": (own, 4)}
    with mock.patch.object(Accelerator, "parallelism_config", ParallelismConfig(**sizes)):
        for name, (rank, world_size) in given.items():
            with contextlib.suppress(ValueError):
                hf.prepare(accelerator, loader(rank=rank, world_size=world_size))
                accepted.append(name)
    return accepted


ENDINGS = {"uneven": {}, "one row": {"batch_size": 5}, "padded": {"pad_last": True, "output": "torch"}}
found = {
    "whole 1": trained("whole 1"),
    "resumed 1": trained("resumed", "whole 1/checkpoint-3"),
    "next epoch": trained("resumed", "whole 1/checkpoint-8"),
    "whole 3": trained("whole 3", accumulation=3, data_collator=noisy),
    "resumed 3": trained("resumed", "whole 3/checkpoint-1", accumulation=3, data_collator=noisy),
    "halved": trained("resumed", "whole 1/checkpoint-3", accumulation=2, batch_size=2),
    "more updates": trained("resumed", "whole 1/checkpoint-10", batch_size=2),
    "fewer updates": trained("resumed", "whole 1/checkpoint-4", batch_size=8),
    "by steps": trained("resumed", "whole 1/checkpoint-10", batch_size=2, args={"max_steps": 15}),
    "batches": predicted_batches(),
    "fillers": [
        update_with_a_filler("SequenceClassification", "class", ops=[ops.Pad("input_ids", 12)]),
        update_with_a_filler(
            "CausalLM", "same", pack=Pack(["input_ids", "labels"], 16, split=False, positions="at")
        ),
    ],
    "budget": update_by_a_budget(),
    "plain fillers": [gradient_with_a_filler(drawn_first) for drawn_first in (False, True)],
    "rates": [rates(loader_first) for loader_first in (False, True)],
    "ranks": {axis: accepted_ranks(**{f"{axis}_size": 2}) for axis in ("dp_replicate", "tp", "cp", "sp")},
    "evaluated": [evaluated(**options) for options in (*ENDINGS.values(), {"rank": 0, "world_size": 1})],
    "plain": {
        each: [plain_loop(f"plain {each}", each, 3), plain_loop(f"plain {each}", each)] for each in (1, 3)
    },
    "gathered": [gathered(**options) for options in ENDINGS.values()],
    "wrapped": error_of_a_wrapped_loader(),
}
(folder / f"{torch.distributed.get_rank()}.json").write_text(json.dumps(found))
torch.distributed.barrier()
torch.distributed.destroy_process_group()
