"""Running streams move until the replicas are even, and no batch changes."""

import os
import re
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from batchwire import TLS, Server
from tests.cli.commands import json_of
from tests.support.certificates import CertificateAuthority
from tests.support.internals import balancer
from tests.support.numbered import flat, numbered
from tests.support.operating import next_address, samples, scrape, streams_on
from tests.support.servers import eventually, free_port
from tests.support.transports import DIRECT
from tests.teams.jobs import Job, resolve_as

slow = pytest.mark.slow
ROWS = 3200
METRICS = "--metrics-listen", "127.0.0.1:0"


@pytest.fixture
def data(tmp_path):
    return numbered(tmp_path / "data", [ROWS // 4] * 4)


def loads(replicas, token=None):
    return [len(streams_on(replica.address, token)) for replica in replicas]


def settle(job, replicas, expected, seconds=20):
    """Trains, unless `job` is None, until the replicas have these loads in some order."""

    def even():
        if job:
            job.take()
        return sorted(loads(replicas)) == expected

    eventually(even, seconds)


def arrivals(replica):
    return len(re.findall(r"Rank \d+ asks for", replica.log()))


def assert_undisturbed(job, data, calm):
    """Whole epochs hold each row once, and every step is that of a job which nothing happened to."""
    each = ROWS // (4 * len(job.loaders))
    job.take(-len(job.steps) % each)
    for at in range(0, len(job.steps), each):
        assert sorted(flat(flat(job.steps[at : at + each]))) == list(range(ROWS))
    with Job(data, calm, len(job.loaders)) as undisturbed:
        assert undisturbed.take(len(job.steps)).steps == job.steps


@given(st.lists(st.integers(0, 40), min_size=1, max_size=9), st.randoms())
def test_in_any_order_the_fewest_streams_move(counts, dice):
    # The even loads that are nearest: the replicas that have most keep the remainder.
    each, rest = divmod(sum(counts), len(counts))
    nearest = [each + 1] * rest + [each] * (len(counts) - rest)
    fewest = sum(
        max(0, has - keeps) for has, keeps in zip(sorted(counts, reverse=True), nearest, strict=True)
    )
    for _ in range(fewest):
        bounds = balancer.fewest_moves(counts)
        source = dice.choice([n for n, count in enumerate(counts) if count > bounds.leave_above])
        target = dice.choice([n for n, count in enumerate(counts) if count < bounds.arrive_below])
        counts[source] -= 1
        counts[target] += 1
    assert max(counts) - min(counts) <= 1


def test_one_replica_to_three_and_back_behind_a_name(serve, data, server, hurried, monkeypatch):
    ips, port = ["127.0.0.2"], free_port()
    resolve_as(monkeypatch, "replicas.test", ips)
    replicas = [serve(*METRICS, listen=f"127.0.0.{n}:{port}") for n in (2, 3, 4)]
    with Job(data, f"replicas.test:{port}", 8) as job:
        job.take(5)
        assert loads(replicas) == [8, 0, 0]
        ips += "127.0.0.3", "127.0.0.4"
        settle(job, replicas, [2, 3, 3])
        assert job.reconnects == 0
        moves = [samples(scrape(next_address(each, "metrics")))["batchwire_moves_total"] for each in replicas]
        assert moves == [0, *loads(replicas[1:])]
        for expected in [4, 4], [8]:
            ips.pop()
            assert replicas.pop().terminate() == 0
            settle(job, replicas, expected)
        assert_undisturbed(job, data, server)


@pytest.mark.parametrize("transport", ["grpc", pytest.param("direct", marks=slow)])
def test_the_streams_of_idle_jobs_move_within_a_list_and_then_stay(serve, data, server, hurried, transport):
    addresses = [f"127.0.0.1:{free_port()}" for _ in range(2)]
    replicas = [serve(listen=addresses[0])]
    listed = Server(addresses, shared_memory=False)
    with Job(data, listed, 2) as job, Job(data, listed, 3, seed=1) as other:
        job.take(3), other.take(3)
        replicas.append(serve(listen=addresses[1]))
        settle(None, replicas, [2, 3])
        time.sleep(1.5)  # several surveys, and more than a stream rests after a move
        assert (loads(replicas), arrivals(replicas[1])) == ([3, 2], 2)
        assert {stream.transport for stream in streams_on(addresses[1])} == {transport}
        assert_undisturbed(job, data, server)


@slow
def test_a_rolling_restart_ends_even(serve, data, server, hurried):
    replicas = [serve(*DIRECT) for _ in range(3)]
    with Job(data, Server([replica.address for replica in replicas], shared_memory=False), 8) as job:
        for number, old in enumerate(replicas):
            job.take(7)
            assert old.terminate() == 0
            job.take(7)
            replicas[number] = serve(*DIRECT, listen=old.address)
        settle(job, replicas, [2, 3, 3])
        assert_undisturbed(job, data, server)


@slow
def test_at_the_real_pace_it_takes_under_a_minute_and_counts_every_process(serve, data, server):
    replicas = [serve("--processes", 2)]
    addresses = [replicas[0].address, f"127.0.0.1:{free_port()}"]
    with Job(data, addresses, 8) as job:
        job.take(3)
        replicas.append(serve("--processes", 2, listen=addresses[1]))
        settle(None, replicas, [4, 4], seconds=60)
        assert arrivals(replicas[1]) == 4
        assert_undisturbed(job, data, server)


@slow
def test_streams_that_cannot_move_hold_no_others_back(serve, data, hurried):
    replicas = [serve(), serve()]
    addresses = [replicas[1].address, f"127.0.0.1:{free_port()}", replicas[0].address]
    with Job(data, replicas[0].address, 10) as fixed, Job(data, addresses[:2], 4) as job:
        fixed.take(), job.take()
        replicas.append(serve(listen=addresses[1]))
        settle(job, replicas, [2, 2, 10])
    with Job(data, replicas[0].address, 10) as fixed, Job(data, addresses, 6) as job:
        fixed.take(), job.take()
        settle(job, replicas, [3, 3, 10])


@slow
@pytest.mark.parametrize("fault", ["other files", "no such dataset", "a full grant"])
def test_a_replica_that_cannot_serve_a_stream_does_not_get_it(serve, data, tmp_path, hurried, fault):
    (tmp_path / "token").write_text("secret")
    source = numbered(tmp_path / "other", [ROWS]) if fault == "other files" else data
    name = "other" if fault == "no such dataset" else "train"
    (config := tmp_path / "server.toml").write_text(
        f'datasets.{name}.source = "{source}"\n'
        f'tokens.team = {{file = "token", datasets = ["{name}"], max_streams = 1}}\n'
    )
    good = serve(f"train={data}", "--token-file", tmp_path / "token")
    addresses = [good.address, f"127.0.0.1:{free_port()}"]
    with Job("train", addresses, 6, token="secret") as job:
        job.take()
        odd = serve("--config", config, listen=addresses[1])
        eventually(lambda: arrivals(odd) or "A call failed" in odd.log())
        time.sleep(1.5)
        before = job.reconnects
        job.take(150)
        assert loads([good, odd], "secret") == ([5, 1] if fault == "a full grant" else [6, 0])
        assert job.reconnects == before


@slow
def test_streams_move_and_are_listed_under_mutual_tls(serve, data, tmp_path_factory, hurried):
    authority = CertificateAuthority(tmp_path_factory.mktemp("secrets") / "ca")
    cert, key = authority.issue("both")
    flags = "--tls-cert", cert, "--tls-key", key, "--tls-client-ca", authority.path
    addresses = [serve(*flags).address, f"127.0.0.1:{free_port()}"]
    files = {"ca": authority.path, "cert": cert, "key": key}
    env = os.environ | {f"BATCHWIRE_TLS_{name.upper()}": str(path) for name, path in files.items()}
    with Job(data, Server(addresses, tls=TLS(**files), shared_memory=False), 2) as job:
        job.take()
        serve(*flags, listen=addresses[1])
        eventually(
            lambda: (
                {s["replica"] for s in json_of("status", ",".join(addresses), env=env)["streams"]}
                == set(addresses)
            )
        )
        job.take(20)


@slow
def test_forks_and_moves_do_not_disturb_each_other(serve, data, server, hurried):
    addresses = [f"127.0.0.1:{free_port()}" for _ in range(2)]
    replicas = [serve(listen=addresses[0])]
    with Job(data, Server(addresses, shared_memory=False), 4) as job:
        job.take()
        replicas.append(serve(listen=addresses[1]))
        for _ in range(30):
            if not (pid := os.fork()):
                os._exit(0)
            assert os.waitpid(pid, 0)[1] == 0
            job.take(3)
            time.sleep(0.05)
        settle(job, replicas, [2, 2])
        assert_undisturbed(job, data, server)
