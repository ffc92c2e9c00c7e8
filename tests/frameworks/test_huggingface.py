"""`batchwire.hf`. One run of hf_ranks.py on two gloo ranks serves most of the tests."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from batchwire import Dataset, Loader, Mix, StateMismatch, ops
from tests.support.torchrun import torchrun

pytestmark = [pytest.mark.slow, pytest.mark.timeout(360)]

ROWS = list(range(61))
X = np.random.default_rng(0).random((61, 3), np.float32)
LABELS = X.sum(axis=1) + np.arange(61) / 10


@pytest.fixture(scope="module", autouse=True)
def transformers():
    return pytest.importorskip("transformers")


@pytest.fixture(scope="module")
def ranks(tmp_path_factory, shared_server):
    folder = tmp_path_factory.mktemp("hf")
    x = pa.FixedSizeListArray.from_arrays(X.ravel(), 3)
    table = {"x": x, "number": ROWS, "label": LABELS.astype("f4"), "name": list(map(str, ROWS))}
    pq.write_table(pa.table(table), folder / "rows.parquet")
    torchrun(Path(__file__).with_name("hf_ranks.py"), folder, shared_server.address)
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


@pytest.mark.parametrize("run", ["whole 1", "whole 3"])
def test_a_trainer_sees_each_row_once_an_epoch(ranks, run):
    assert sorted(ranks[0][run]["seen"] + ranks[1][run]["seen"]) == sorted(2 * ROWS)


@pytest.mark.parametrize(
    ("whole", "resumed", "steps"), [("whole 1", "resumed 1", 3), ("whole 3", "resumed 3", 3)]
)
def test_a_trainer_resumed_in_mid_epoch_ends_with_the_same_weights(ranks, whole, resumed, steps):
    for found in ranks:
        assert found[resumed]["weights"] == found[whole]["weights"]
        assert found[resumed]["seen"] == found[whole]["seen"][4 * steps :]
        assert found[resumed]["read"] == len(found[resumed]["seen"]), "nothing is replayed"


def test_a_trainer_resumes_at_an_epochs_end(ranks):
    assert sorted(ranks[0]["next epoch"]["seen"] + ranks[1]["next epoch"]["seen"]) == ROWS
    assert ranks[0]["next epoch"]["weights"] == ranks[0]["whole 1"]["weights"]


def test_a_trainer_resumes_with_another_batch_size(ranks):
    seen = [row for found in ranks for row in found["whole 1"]["seen"][:12] + found["halved"]["seen"]]
    assert set(seen) == set(ROWS) and min(np.bincount(seen)) == 2
    assert len(seen) == 2 * 61


@pytest.mark.parametrize(("run", "steps", "updates"), [("more updates", 10, 22), ("fewer updates", 4, 10)])
def test_a_resumed_schedule_ends_with_the_rows_though_an_epoch_has_other_updates(ranks, run, steps, updates):
    before = [row for found in ranks for row in found["whole 1"]["seen"][: 4 * steps]]
    assert min(np.bincount(before + ranks[0][run]["seen"] + ranks[1][run]["seen"])) == 2
    assert [(found[run]["updates"], found[run]["rate"]) for found in ranks] == [(updates, 0)] * 2


def test_a_resumed_trainer_reaches_max_steps_though_an_epoch_has_more_updates(ranks):
    assert (ranks[0]["by steps"]["updates"], ranks[0]["by steps"]["rate"]) == (15, 0)


def test_a_lone_filler_adds_nothing_to_a_trainers_loss_or_gradient(ranks):
    assert [found["fillers"] for found in ranks] == [["as alone"] * 2] * 2


def test_batches_of_unequal_sizes_are_weighed_by_their_labels(ranks):
    assert [found["budget"] for found in ranks] == ["as alone"] * 2


def test_a_lone_filler_adds_nothing_to_a_plain_loops_gradient(ranks):
    assert [found["plain fillers"] for found in ranks] == [[sum(range(1, 62))] * 2] * 2


def test_a_bad_rows_filler_adds_nothing_even_when_it_is_a_whole_update(tmp_path, server):
    from batchwire import hf
    from tests.frameworks import documents as docs

    rows = docs.documents()
    path = docs.write(tmp_path / "a.parquet", [*rows, {"input_ids": None, "labels": None}])
    data = Dataset(path, ops=[ops.Pad(["input_ids", "labels"])], on_error="fill")
    docs.assert_as_alone(docs.tiny("llama"), rows, Loader(data, 1, server=server), tmp_path)

    weights = []
    for steps in 8, 9:
        model, args = docs.tiny("llama"), docs.arguments(tmp_path, max_steps=steps)
        with Loader(data, 1, server=server) as loader:
            hf.Trainer(model, args, train_dataset=loader).train()
        weights.append(docs.flat(model.parameters()))
    assert weights[0].equal(weights[1])


def test_a_schedule_sized_by_len_ends_with_a_plain_loop(ranks):
    for found in ranks:
        assert found["rates"] == [pytest.approx([1 - step / 16 for step in range(1, 17)])] * 2


def test_ranks_are_checked_against_the_accelerators_layout(ranks):
    for found in ranks:
        assert found["ranks"].pop("dp_replicate") == ["found", "own", "all"]
        assert found["ranks"] == {"tp": ["all"], "cp": ["all"], "sp": ["all"]}


def test_ranks_that_accelerate_does_not_see_are_told_to_use_the_cpu(tmp_path, server, transformers):
    from accelerate import Accelerator

    from batchwire import hf

    np.save(tmp_path / "rows.npy", np.arange(8))
    loader = Loader(tmp_path / "rows.npy", 2, rank=1, world_size=2, output="torch", server=server)
    with loader, pytest.raises(ValueError, match="use_cpu=True"):
        list(hf.prepare(Accelerator(cpu=True), loader))


def test_predictions_that_stay_in_batches_are_in_order(ranks):
    assert [found["batches"] for found in ranks] == [ROWS] * 2


def test_a_trainer_evaluates_61_rows_as_61_and_in_order(ranks):
    import torch

    torch.manual_seed(0)
    expected = (torch.nn.Linear(3, 1)(torch.from_numpy(X))[:, 0].detach().numpy() - LABELS) ** 2
    for found in ranks:
        for loss, numbers, predicted in found["evaluated"]:
            assert numbers == predicted == ROWS
            assert loss == pytest.approx(expected.mean(), rel=1e-5)


@pytest.mark.parametrize(("accumulation", "updates"), [("1", 16), ("3", 6)])
def test_a_plain_loop_resumes_with_the_same_weights(ranks, accumulation, updates):
    runs = [found["plain"][accumulation] for found in ranks]
    assert sorted(row for whole, _ in runs for row in whole["seen"]) == sorted(2 * ROWS)
    for whole, resumed in runs:
        assert whole["updates"] == updates, "an epoch's last step ends its accumulation"
        assert (resumed["weights"], resumed["seen"]) == (whole["weights"], whole["seen"][12:])


def test_a_plain_loop_gathers_61_rows_as_61(ranks):
    for found in ranks:
        for numbers, names in found["gathered"]:
            assert sorted(numbers) == ROWS
            assert names == list(map(str, numbers))


def test_a_loader_that_accelerate_would_shard_again_raises(ranks):
    assert "Accelerate is sharding them again" in ranks[0]["wrapped"]


def test_a_language_model_trains_on_lists_of_tokens(tmp_path, server, transformers):
    from batchwire import hf

    class Trainer(hf.TrainerMixin, transformers.Trainer):
        pass

    tokens = [[1 + (start + n) % 7 for n in range(3 + start % 4)] for start in range(20)]
    pq.write_table(pa.table({"input_ids": tokens, "labels": tokens}), tmp_path / "a.parquet")
    data = Dataset(tmp_path / "a.parquet", ops=[ops.Pad("input_ids"), ops.Pad("labels", value=-100)])
    config = transformers.GPT2Config(vocab_size=8, n_embd=16, n_layer=1, n_head=1, n_positions=8)
    args = transformers.TrainingArguments(
        tmp_path / "out", use_cpu=True, max_steps=30, learning_rate=0.02, save_steps=30, report_to=[]
    )
    with Loader(data, 6, shuffle=True, server=server) as train, Loader(data, 7, server=server) as held_out:
        model = transformers.GPT2LMHeadModel(config)
        trainer = Trainer(model, args, train_dataset=train, eval_dataset={"held": held_out})
        before = trainer.evaluate()["eval_held_loss"]
        trainer.train()
        assert trainer.evaluate()["eval_held_loss"] < before / 2

        (tmp_path / "out/checkpoint-30/batchwire_state.json").unlink()
        with pytest.raises(StateMismatch, match="ignore_data_skip"):
            trainer.train(True)
        with pytest.raises(TypeError, match=r"batchwire\.hf\.Trainer"):
            transformers.Trainer(model, args, train_dataset=train).train()
    with pytest.raises(TypeError, match="TrainerMixin first"):
        type("Backwards", (transformers.Trainer, hf.TrainerMixin), {})


def test_a_named_mix_is_remixed_on_resuming_only_when_asked(tmp_path, server, transformers):
    from batchwire import hf

    pq.write_table(pa.table({"input_ids": [[1, 2]] * 40, "labels": [[1, 2]] * 40}), tmp_path / "a.parquet")
    data = Dataset(tmp_path / "a.parquet", ops=[ops.Pad(["input_ids", "labels"])])
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=3, n_embd=4, n_layer=1, n_head=1))

    def train(weight, steps, resume, **options):
        args = transformers.TrainingArguments(tmp_path / "out", use_cpu=True, max_steps=steps, report_to=[])
        with Loader(Mix({"a": (data, 1), "b": (data, weight)}), 2, server=server) as loader:
            hf.Trainer(model, args, train_dataset=loader, **options).train(resume)
            return {name: source["rows"] for name, source in loader.stats()["sources"].items()}

    assert train(1, 2, None) == {"a": 2, "b": 2}
    with pytest.raises(StateMismatch, match="remix=True"):
        train(0, 4, True)
    assert train(0, 4, True, remix=True) == {"a": 6, "b": 2}
