"""The two examples of docs/language-models.md."""

import re
import runpy

import pyarrow.parquet as pq
import pytest

from batchwire import Loader
from tests.pytorch.test_examples import EXAMPLES, losses, run

pytestmark = pytest.mark.slow


def test_pretraining_learns_and_traces_a_row_to_its_texts(tmp_path):
    output = run("pretraining.py", tmp_path)
    assert losses(output)[-1] < losses(output)[0] / 2
    assert "60 steps on world size 2" in output and "40 steps on world size 1" in output
    [row] = re.findall(r"^row: (.*)", output, re.M)
    assert row.split() == " ".join(re.findall(r"^from line \d+ of \S+:(.*)", output, re.M)).split()


def test_finetuning_learns(tmp_path):
    found = losses(run("finetuning.py", tmp_path))
    assert found[-1] < found[0] / 2


def test_the_loss_on_a_packed_row_is_that_on_its_documents_one_by_one(server, tmp_path, torch):
    example = runpy.run_path(str(EXAMPLES / "finetuning.py"))
    example["make_data"](tmp_path)
    model, stored = example["Transformer"]().double(), pq.read_table(tmp_path).to_pylist()

    def losses_alone(document):
        ids, labels = torch.tensor([document["input_ids"]]), torch.tensor(document["labels"][1:])
        logits = model(ids, torch.arange(ids.shape[1])[None], torch.ones_like(ids))[0, :-1]
        return torch.nn.functional.cross_entropy(logits, labels, reduction="none")[labels >= 0]

    with Loader(example["packed"](tmp_path), 1, shuffle=True, server=server) as loader:
        for batch in loader.steps(5):
            origins = loader.locate(batch.index[0])
            alone = torch.cat([losses_alone(stored[origin["row"]]) for origin in origins])
            assert len(origins) > 1
            torch.testing.assert_close(example["loss_of"](model, batch.to_torch()), alone.mean())
