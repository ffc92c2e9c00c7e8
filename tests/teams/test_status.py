"""Who sees which streams, how many each grant may have, and what the metrics and the log say of them."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from batchwire import Dataset, Denied, LimitExceeded, Loader, Mix, Server, ops
from tests.cli.commands import documented, flowed, json_of, output_of
from tests.support.numbered import numbered
from tests.support.operating import batchwire, next_address, samples, scrape, streams_on, unshared
from tests.support.reading import read_all
from tests.support.servers import BATCHWIRE, ServerProcess, eventually, free_port
from tests.support.tools import tool
from tests.teams.jobs import Job

slow = pytest.mark.slow
CONFIG = """
processes = 2
metrics_listen = "127.0.0.1:0"
datasets.images.source = "images"
datasets.sounds.source = "sounds"
maps.dawdle = {function = "dawdling:dawdle", workers = 1}
tokens.vision = {file = "vision", datasets = ["images"], allow = ["open"], maps = ["dawdle"]}
tokens.speech = {file = "speech", datasets = ["sounds"], max_streams = 3}
tokens.operators = {file = "operators", admin = true}
"""
ROOT = Path(__file__).parents[2]
BOTH_KINDS = """
import socket, sys
from tests.support.operating import scrape
from tests.support.servers import ServerProcess

if not socket.has_dualstack_ipv6():
    sys.exit(print("no IPv6"))
with ServerProcess("--metrics-listen", "0.0.0.0:7422"):
    print(*("batchwire_streams" in scrape(f"{host}:7422") for host in ("127.0.0.1", "[::1]")))
"""
CODE = """
import pathlib, time

def dawdle(row, rng):
    time.sleep(0.02)
    while pathlib.Path(__file__).with_name("stuck").exists():
        time.sleep(0.05)
    return row
"""


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    root = tmp_path_factory.mktemp("teams")
    for name in "images", "sounds":
        numbered(root / name, [400])
    for name in "vision", "speech", "operators":
        (root / name).write_text(f"{name}-secret")
    (root / "dawdling.py").write_text(CODE)
    (root / "server.toml").write_text(CONFIG)
    with ServerProcess("--config", root / "server.toml") as process:
        metrics = next_address(process, "metrics")
        yield SimpleNamespace(root=root, address=process.address, log=process.log, metrics=metrics)


@pytest.fixture
def service(shared):
    eventually(lambda: not streams_on(shared.address, "operators-secret"))
    return shared


def job_of(team, service, data, *arguments, **options):
    return Job(data, service.address, *arguments, token=f"{team}-secret", **options)


def as_team(team):
    return {"env": os.environ | {"BATCHWIRE_TOKEN": f"{team}-secret"}}


def test_a_token_sees_its_own_streams_in_every_process_and_an_admin_sees_all(service):
    with job_of("vision", service, "images", 8) as vision, job_of("speech", service, "sounds", 2) as speech:
        vision.take(3), speech.take(3)
        for _ in range(6):  # each connection may reach either process
            assert [stream.dataset for stream in streams_on(service.address, "speech-secret")] == [
                "sounds"
            ] * 2
        report = json_of("status", service.address, **as_team("operators"))
        refused = batchwire("status", service.address)
    streams = report["streams"]
    assert [(s["grant"], s["dataset"], s["rank"], s["world_size"]) for s in streams] == [
        *(("speech", "sounds", rank, 2) for rank in range(2)),
        *(("vision", "images", rank, 8) for rank in range(8)),
    ]
    for stream in streams:
        assert re.fullmatch(r"127\.0\.0\.1:\d+", stream["peer"]) and stream["transport"] == "shared_memory"
        assert (stream["epoch"], stream["step"]) >= (0, 3) and stream["rows_per_s"] > 0
    assert report["replicas"] == [{"address": service.address, "streams": 10}]
    assert {*report, *streams[0]} == documented("### Streams as JSON")
    assert (refused.returncode, "needs a token" in refused.stderr) == (1, True)
    with pytest.raises(Denied):
        read_all("images", server=Server(service.address, token="operators-secret"))


def test_it_covers_each_replica_once_and_says_which_it_could_not(service, shared_server):
    port, absent = service.address.rpartition(":")[2], f"127.0.0.1:{free_port()}"
    folder = numbered(service.root / "open" / "a\x1b[2J\nb", [400])
    listed = f"{service.address},[::ffff:127.0.0.1]:{port},{shared_server.address},{absent}"
    with job_of("vision", service, folder) as here, Job(folder, shared_server.address, 2) as there:
        here.take(), there.take()
        text = output_of("status", listed, code=1, **as_team("vision"))
    rows = [line.split() for line in text.splitlines() if r"a\x1b[2J\nb" in line]
    assert [(row[1], row[3]) for row in rows] == [
        ("(default)", "0/2"),
        ("(default)", "1/2"),
        ("vision", "0/1"),
    ]
    assert "\x1b" not in text and "on 2 replicas" in text and f"Not shown: {absent}" in flowed(text)


@slow
def test_it_names_what_holds_a_stream_back_even_while_that_is_stuck(service):
    def slow_stream():
        return streams_on(service.address, "vision-secret")[0]

    with job_of("vision", service, Dataset("images", ops=[ops.Map("dawdle")]), prefetch=2) as job:
        began = time.monotonic()
        job.take(25)
        stream, rate = slow_stream(), 100 / (time.monotonic() - began)
        assert (stream.slowest_stage, stream.wait_share > 0.5) == ("ops", True)
        assert rate / 2 < stream.rows_per_s <= 51
        assert "held back by ops" in output_of("status", service.address, **as_team("vision"))
        eventually(lambda: slow_stream().slowest_stage == "trainer" and not slow_stream().rows_per_s)

        (stuck := service.root / "stuck").touch()
        try:
            job.take(2)  # all that was prefetched
            eventually(lambda: slow_stream().wait_share > 0.1)
            assert slow_stream().slowest_stage == "ops"
        finally:
            stuck.unlink()


def test_it_sees_a_wait_for_a_map_on_the_trainers_host(service):
    dawdle = ops.Map(lambda row, rng: time.sleep(0.02) or row, workers=1)
    with job_of("vision", service, Dataset("images", ops=[dawdle])) as job:
        job.take(15)
        (stream,) = streams_on(service.address, "vision-secret")
    assert (stream.slowest_stage, stream.wait_share > 0.3) == ("ops", True)


@slow
def test_watch_prints_again_until_interrupted(service):
    command = [BATCHWIRE, "status", service.address, "--watch", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **as_team("vision")) as watcher:
        try:
            assert json.loads(watcher.stdout.readline())["streams"] == []
            with job_of("vision", service, "images") as job:
                job.take()
                eventually(lambda: json.loads(watcher.stdout.readline())["streams"])
        finally:
            watcher.send_signal(signal.SIGINT)
        assert watcher.wait(30) == 130


def test_max_streams_holds_across_processes_and_for_that_grant_alone(service):
    with job_of("speech", service, "sounds", 3) as first, job_of("vision", service, "images", 4) as other:
        first.take(), other.take()
        with (
            pytest.raises(LimitExceeded, match=r"'speech' is full.*max_streams is 3"),
            job_of("speech", service, "sounds") as extra,
        ):
            extra.take()
        first.loaders[0].close()
        with job_of("speech", service, "sounds") as extra:
            extra.take()
    eventually(
        lambda: samples(scrape(service.metrics))[
            'batchwire_grant_refusals_total{grant="speech",reason="full"}'
        ]
    )


def test_metrics_go_by_the_configs_names_and_the_log_says_who(service):
    def rows(dataset):
        return samples(scrape(service.metrics))[
            f'batchwire_dataset_rows_total{{dataset="{dataset}",grant="vision"}}'
        ]

    time.sleep(0.6)  # for the other process's last report
    server, folder = (
        Server(service.address, token="vision-secret"),
        numbered(service.root / "open/mine", [70]),
    )
    for label, data, count in (
        ("images", "images", 400),
        ("(paths)", folder, 70),
        ("(mix)", Mix([("images", 1), (folder, 1)], rows=90), 90),
    ):
        before = rows(label)
        with Loader(data, 10, server=server) as loader:
            assert sum(batch.num_rows for batch in loader.repeat(until=1)) == count
        eventually(lambda label=label, after=before + count: rows(label) == after)
    for data, token in ("sounds", "vision-secret"), ("images", "wrong"):
        with pytest.raises(Denied):
            read_all(data, server=Server(service.address, token=token))
    assert "mine" not in scrape(service.metrics)
    log, peer = service.log(), r"peer 127\.0\.0\.1:\d+"
    assert re.search(rf"Opened 'images' \(grant vision, {peer}\)", log)
    assert re.search(rf"Denied: .*sounds.* \(grant vision, {peer}\)", log)
    assert re.search(rf"Denied: .*wrong.* \(no grant, {peer}\)", log)
    assert "-secret" not in log


@slow
def test_metrics_on_a_wildcard_answer_both_kinds_of_address():
    """In a network namespace of its own, where nothing else can reach a wildcard."""
    command = [*unshared("--net"), "sh", "-c", f'{tool("ip")} link set lo up && exec "$@"', "sh"]
    done = subprocess.run(
        [*command, sys.executable, "-c", BOTH_KINDS], cwd=ROOT, capture_output=True, text=True
    )
    if done.stdout == "no IPv6\n":
        pytest.skip("this machine has no IPv6")
    assert done.stdout.split() == ["True", "True"], done.stderr
