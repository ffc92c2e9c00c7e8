"""What is new for operators either passes a released server by, or says that it needs a newer one."""

import time

import pytest

from tests.support.internals import balancer
from tests.support.numbered import flat, numbered
from tests.support.operating import batchwire, streams_on
from tests.teams.jobs import Job

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("words", [["status"], ["warm", "train", "--server"]])
def test_a_new_command_names_what_the_server_lacks(its_server, words):
    done = batchwire(*words, its_server)
    assert (done.returncode, "needs a newer Batchwire server" in done.stderr) == (1, True)


def test_no_stream_moves_to_or_from_it(root, its_server, our_server, monkeypatch):
    monkeypatch.setattr(balancer, "TICK_S", 0.05)
    with Job(numbered(root / "evened", [160]), [its_server, our_server], 4) as job:
        job.take(5)
        before = {stream.peer for stream in streams_on(our_server)}
        time.sleep(1)
        assert before and {stream.peer for stream in streams_on(our_server)} == before
        assert sorted(flat(flat(job.take(5).steps))) == list(range(160))
