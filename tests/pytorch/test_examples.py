"""Each script in examples/, run as its docstring says."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from tests.support.torchrun import torchrun

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[2] / "examples"
ONE_THREAD = {"OMP_NUM_THREADS": "1"}  # floating-point sums then repeat exactly


def run(script, folder):
    command = [sys.executable, EXAMPLES / script, folder]
    done = subprocess.run(command, env=os.environ | ONE_THREAD, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def losses(output):
    return [float(loss) for loss in re.findall(r"loss (\S+)", output)]


def test_the_image_classifier_learns_on_two_ranks(tmp_path):
    output = torchrun(EXAMPLES / "images.py", tmp_path)
    assert output.count("16 steps") == 4  # 1,000 images, 32 a step on each of two ranks
    assert losses(output)[-1] < losses(output)[0] / 2


def test_the_tabular_model_learns(tmp_path):
    output = run("tabular.py", tmp_path)
    held_out = pq.read_table(tmp_path).filter((pc.field("year") == 2025) & (pc.field("fare") > 0))
    assert output.count(f" {len(held_out)} held-out trips") == 4
    assert losses(output)[-1] < losses(output)[0] / 4


def test_the_segmenter_learns_masks_that_line_up(tmp_path):
    assert float(re.findall(r"([\d.]+)% of pixels", run("segmentation.py", tmp_path))[-1]) > 95


def test_the_speech_model_learns(tmp_path):
    assert losses(run("speech.py", tmp_path))[-1] < 0.5  # guessing gives 1.39


def test_the_recommender_learns(tmp_path):
    assert losses(run("recommender.py", tmp_path))[-1] < 0.35  # guessing gives 0.69


def test_the_language_model_learns_and_ends_with_the_same_weights_after_a_kill(tmp_path, torch):
    whole = run("language_model.py", tmp_path / "whole")
    assert losses(whole)[-1] < losses(whole)[0] / 2

    command = [sys.executable, EXAMPLES / "language_model.py", tmp_path / "killed"]
    with subprocess.Popen(command, env=os.environ | ONE_THREAD, stdout=subprocess.PIPE, text=True) as victim:
        for line in victim.stdout:
            if line.startswith("step 100:"):  # in the second epoch
                break
        victim.kill()
    assert victim.returncode == -signal.SIGKILL
    resumed = run("language_model.py", tmp_path / "killed")

    assert resumed.startswith("resuming after step")
    assert 0 < len(losses(resumed)) <= len(losses(whole)) - 10
    expected, found = (torch.load(tmp_path / name / "checkpoint.pt") for name in ("whole", "killed"))
    assert found["step"] == expected["step"]
    torch.testing.assert_close(found["model"], expected["model"], rtol=0, atol=0)
