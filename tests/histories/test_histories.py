"""Whatever happens, in whatever order, each batch is an undisturbed run's or the job ends as documented.

A seed fixes the jobs and the events, though not their timing. To try others: BATCHWIRE_SEEDS="7 8 9".
"""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]

SEEDS = os.environ.get("BATCHWIRE_SEEDS", "0 1").split()


@pytest.mark.parametrize("seed", SEEDS)
def test_a_history(seed, tmp_path, bucket, shared_server):
    command = [
        sys.executable,
        "-m",
        "tests.histories.play",
        seed,
        tmp_path,
        bucket.name,
        shared_server.address,
    ]
    with subprocess.Popen(command, cwd=Path(__file__).parents[2], start_new_session=True) as player:
        try:
            assert player.wait() == 0, "the history and its failure are in the captured output"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(player.pid, signal.SIGKILL)  # any replica that it left behind
