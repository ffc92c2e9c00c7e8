"""What each of two gloo ranks does for test_huggingface.py. Each writes what it found as JSON."""

import json
import sys
import warnings
from pathlib import Path

import torch
import transformers
from accelerate import Accelerator
from accelerate.utils import set_seed

from batchwire import Dataset, Loader, hf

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


def trainer(name, accumulation=1, batch_size=4, **options):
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
    )
    train = loader(batch_size, shuffle=True, output="torch", meta_columns=True)
    return hf.Trainer(Model(), args, train_dataset=train, **options)


def trained(name, checkpoint=None, **options):
    run = trainer(name, **options)
    run.accelerator.wait_for_everyone()
    run.train(checkpoint and str(folder / checkpoint))
    return {"weights": run.model.weights(), "seen": run.model.seen, "read": run.train_dataset.stats()["rows"]}


def evaluated(**options):
    def metrics(found):
        return {"numbers": found.predictions.tolist()}

    run = trainer("evaluated", eval_dataset=loader(**options), compute_metrics=metrics)
    found, predicted = run.evaluate(), run.predict(run.eval_dataset)
    return [found["eval_loss"], found["eval_numbers"], predicted.predictions.tolist()]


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


def warnings_of_a_wrapped_loader():
    class Wrapper(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(loader(columns=["number"], output="torch", drop_last=True))

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        list(Accelerator(cpu=True).prepare(torch.utils.data.DataLoader(Wrapper(), batch_size=None)))
    return [str(warning.message) for warning in caught]


ENDINGS = {"uneven": {}, "one row": {"batch_size": 5}, "padded": {"pad_last": True, "output": "torch"}}
found = {
    "whole 1": trained("whole 1"),
    "resumed 1": trained("resumed", "whole 1/checkpoint-3"),
    "next epoch": trained("resumed", "whole 1/checkpoint-8"),
    "whole 3": trained("whole 3", accumulation=3, data_collator=noisy),
    "resumed 3": trained("resumed", "whole 3/checkpoint-1", accumulation=3, data_collator=noisy),
    "halved": trained("resumed", "whole 1/checkpoint-3", accumulation=2, batch_size=2),
    "evaluated": [evaluated(**options) for options in (*ENDINGS.values(), {"rank": 0, "world_size": 1})],
    "plain": {
        each: [plain_loop(f"plain {each}", each, 3), plain_loop(f"plain {each}", each)] for each in (1, 3)
    },
    "gathered": [gathered(**options) for options in ENDINGS.values()],
    "wrapped": warnings_of_a_wrapped_loader(),
}
(folder / f"{torch.distributed.get_rank()}.json").write_text(json.dumps(found))
torch.distributed.barrier()
torch.distributed.destroy_process_group()
