"""A loader passed straight to Lightning's `Trainer.fit`.

Lightning calls `iter` before `set_epoch`, stops after `len` steps without exhausting the iterator, and
loads a loader's state from some kinds of checkpoint but not from others.
"""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

from batchwire import Batching, Loader, Mix

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:::lightning")]

EPOCHS, STEPS = 3, 6  # 22 rows, 4 a step


@pytest.fixture
def fit(numbers, server, tmp_path, torch):
    lightning = pytest.importorskip("lightning")

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(()))
            self.trained, self.validated = [], []

        def training_step(self, batch):
            self.trained.append(batch["data"].tolist())
            return (self.weight - batch["data"]).square().mean()

        def on_validation_start(self):
            self.validated.append([])

        def validation_step(self, batch):
            self.validated[-1] += batch["data"].tolist()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    def run(data=numbers, *, save=None, resume=None, validate=False, sampler=None, batch_size=4, **options):
        checkpoints = lightning.pytorch.callbacks.ModelCheckpoint(
            tmp_path / "checkpoints", "{step}", save_top_k=-1, auto_insert_metric_name=False, **save or {}
        )
        trainer = lightning.Trainer(
            accelerator="cpu",
            logger=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            enable_checkpointing=bool(save),
            callbacks=[checkpoints] if save else [],
            **{"max_epochs": EPOCHS, **options},
        )
        model = Model()
        order = {"batch_sampler": sampler} if sampler else {"batch_size": batch_size, "shuffle": True}
        with (
            Loader(data, output="torch", server=server, **order) as training,
            Loader(numbers, 4, output="torch", server=server) as validation,
        ):
            checkpoint = resume and tmp_path / "checkpoints" / f"{resume}.ckpt"
            trainer.fit(model, training, validation if validate else None, ckpt_path=checkpoint)
        return model

    return run


def test_it_trains_on_every_row_and_reshuffles_each_epoch(fit):
    model = fit()
    assert len(model.trained) == EPOCHS * STEPS
    epochs = [np.concatenate(model.trained[n * STEPS : (n + 1) * STEPS]).tolist() for n in range(EPOCHS)]
    assert [sorted(rows) for rows in epochs] == [list(range(22))] * EPOCHS
    assert len(set(map(tuple, epochs))) == EPOCHS
    assert 7 < model.weight < 14  # the mean is 10.5


def test_every_validation_reads_the_whole_set_even_after_the_sanity_check(fit):
    model = fit(validate=True, val_check_interval=0.5)
    assert model.validated == [list(range(8))] + [list(range(22))] * 2 * EPOCHS


def test_it_trains_by_a_budget_and_resumes(fit):
    budget = Batching(budget=40, length="data")
    whole = fit(batch_size=budget, save={"every_n_train_steps": 4}).trained
    assert sorted(np.concatenate(whole)) == sorted([*range(22)] * EPOCHS)
    assert max(len(batch) * max(batch) for batch in whole) <= 40
    assert fit(batch_size=budget, resume=4).trained == whole[4:]


WAYS = {
    "every step": ({"every_n_train_steps": 1}, {}, [1, 5, 6, 7, 12, 17]),
    "epoch end": ({"save_on_train_epoch_end": True}, {}, [6, 12]),
    "epoch end, validated": ({"save_on_train_epoch_end": True}, {"validate": True}, [6, 12]),
    "every step, validated": ({"every_n_train_steps": 1}, {"validate": True}, [4, 6, 12]),
    "after validation": ({"save_on_train_epoch_end": False}, {"validate": True}, [6, 12]),
    "after validation, mid-epoch": (
        {"save_on_train_epoch_end": False},
        {"validate": True, "val_check_interval": 3},
        [3, 6, 9],
    ),
    "every step, by max_steps": ({"every_n_train_steps": 1}, {"max_epochs": -1, "max_steps": 16}, [4, 6, 13]),
    "short epochs": ({"every_n_train_steps": 1}, {"limit_train_batches": 4}, [2, 4, 5]),
}


@pytest.mark.parametrize(("save", "options", "stops"), WAYS.values(), ids=WAYS)
def test_a_resumed_run_has_the_rows_and_weights_of_an_unbroken_one(fit, save, options, stops):
    whole = fit(save=save, **options)
    for step in stops:
        resumed = fit(resume=step, **options)
        assert resumed.trained == whole.trained[step:], f"after step {step}"
        assert resumed.weight == whole.weight


@pytest.mark.parametrize(
    ("save", "step"), [({"every_n_train_steps": 1}, 8), ({"save_on_train_epoch_end": True}, 6)], ids=str
)
def test_a_mix_resumes_too(fit, numbers, tmp_path, save, step):
    np.save(tmp_path / "more.npy", np.arange(100, 109))
    mix = Mix([(numbers, 0.7), (tmp_path / "more.npy", 0.3)], rows=22)
    whole = fit(mix, save=save)
    assert fit(mix, resume=step).trained == whole.trained[step:]


def test_a_sampler_has_its_own_order_in_each_epoch_and_resumes(fit, distributed_batches):
    wanted = [batch for epoch in range(EPOCHS) for batch in distributed_batches(epoch=epoch)]
    assert fit(sampler=distributed_batches(), save={"every_n_train_steps": 1}).trained == wanted
    for step in 3, 4:
        assert fit(sampler=distributed_batches(), resume=step).trained == wanted[step:]


DDP = """
import json, os, socket, sys, warnings
import lightning, torch
from batchwire import Loader

path, server, folder = sys.argv[1:]
warnings.filterwarnings("error", "This loader|Ranks disagree")
loader = Loader(path, 4, shuffle=True, output="torch", server=server)
seen = {"before": len(loader.start()), "epochs": [[], []]}
if "MASTER_PORT" not in os.environ:  # torch's own store would listen on every interface
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = torch.distributed.TCPStore(
        "127.0.0.1", port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach()
    )
    os.environ["MASTER_PORT"] = str(port)

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))

    def training_step(self, batch):
        seen["epochs"][self.current_epoch] += batch["data"].tolist()
        return (self.weight - batch["data"]).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=2, barebones=True)
trainer.fit(Model(), loader)
with open(f"{folder}/{trainer.global_rank}.json", "w") as file:
    json.dump(seen | {"after": len(loader)}, file)
trainer.strategy.barrier()
"""


def test_ddp_ranks_share_the_rows_though_the_loader_was_used_before_fit(numbers, shared_server, tmp_path):
    pytest.importorskip("lightning")
    (tmp_path / "ddp.py").write_text(DDP)
    env = {name: value for name, value in os.environ.items() if name != "MASTER_PORT"}
    env |= {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, tmp_path / "ddp.py", numbers, shared_server.address, tmp_path]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    assert [(rank["before"], rank["after"]) for rank in (first, second)] == [(6, 3)] * 2
    for one, other in zip(first["epochs"], second["epochs"], strict=True):
        assert sorted(one + other) == list(range(22))
