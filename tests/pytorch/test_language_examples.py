"""The pre-training example. tests/frameworks/test_trl.py has the fine-tuning one."""

import re

import pytest

from tests.pytorch.test_examples import losses, run

pytestmark = pytest.mark.slow


def test_pretraining_learns_and_traces_a_row_to_its_texts(tmp_path):
    output = run("pretraining.py", tmp_path)
    assert losses(output)[-1] < losses(output)[0] / 2
    assert "60 steps on world size 2" in output and "40 steps on world size 1" in output
    [row] = re.findall(r"^row: (.*)", output, re.M)
    assert row.split() == " ".join(re.findall(r"^from line \d+ of \S+:(.*)", output, re.M)).split()
