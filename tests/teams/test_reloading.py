"""A changed config is taken up with no restart, and `serve --check` tries one beforehand."""

import itertools
import threading
import time

import numpy as np
import pytest

from batchwire import DataError, Dataset, Denied, Loader, NotFound, Server, ops
from tests.safety.processes import alive, children
from tests.support.numbered import numbered, ranks
from tests.support.operating import batchwire, next_address, reload, samples, scrape, streams_on, swap
from tests.support.reading import read_all
from tests.support.servers import ServerProcess, eventually
from tests.teams.jobs import Job

slow = pytest.mark.slow
A, B = 'datasets.a.source = "a"\n', 'datasets.b.source = "b"\n'
CODE = """
def add(row, rng, amount):
    return {"data": row["data"] + amount}

class Counting:
    def __iter__(self):
        return ({"data": number} for number in range(10**9))
"""
BROKEN = """
datasets.absent.source = "nowhere/*.npy"
datasets.empty.source = "a/*.parquet"
maps.misspelt.function = "team_cod:add"
maps.unnamed.function = "team_code:ad"
"""


def grant(name, *datasets, extra=""):
    return f'tokens.{name} = {{file = "{name}.token", datasets = {list(datasets)}{extra}}}\n'


def adding(amount):
    return f'maps.add = {{function = "team_code:add", arguments = {{amount = {amount}}}, workers = 1}}\n'


@pytest.fixture
def config(tmp_path):
    numbered(tmp_path / "a", [200, 200])
    numbered(tmp_path / "b", [200, 200], first=1000)
    for name in "vision", "speech":
        (tmp_path / f"{name}.token").write_text(name)
    (tmp_path / "team_code.py").write_text(CODE)
    return tmp_path / "server.toml"


def started(config, text, *flags):
    config.write_text(text)
    return ServerProcess("--config", config, *flags)


def changed(server, config, text):
    config.write_text(text)
    return reload(server)


def first_value(data, server, token=None):
    return read_all(data, 100, server=Server(server.address, token=token))["data"][0, 0]


@pytest.mark.parametrize("processes", [1, pytest.param(3, marks=slow)])
def test_under_load_it_adds_a_dataset_revokes_a_grant_and_survives_a_bad_file(config, processes):
    flags = "--processes", processes, "--metrics-listen", "127.0.0.1:0"
    with (
        started(config, A + grant("vision", "a") + grant("speech", "a"), *flags) as server,
        Job("a", server.address, 4, token="vision") as vision,
        Job("a", server.address, 2, token="speech") as speech,
    ):
        vision.take(3), speech.take(3)
        with pytest.raises(Denied):
            first_value("b", server, "vision")

        assert "['b']" in changed(server, config, A + B + grant("vision", "a", "b") + grant("speech", "a"))
        assert {first_value("b", server, "vision") for _ in range(3 * processes)} == {1000}
        vision.take(30), speech.take(30)

        good = A + B + grant("vision", "a", "b")
        changed(server, config, good)
        with pytest.raises(Denied):
            eventually(lambda: not speech.take(10))

        faults = {
            good + "[datasets.c": "not valid TOML",
            good + grant("new", "c"): "no dataset named 'c'",
            good + grant("new", "a"): "new.token",
            good + 'maps.m.function = "team_cod:add"': "team_cod",
            "": "emptied",
        }
        for text, complaint in faults.items():
            log = changed(server, config, text)
            assert "previous one stays" in log and complaint in log
            vision.take(10)
        assert first_value("b", server, "vision") == 1000
        assert vision.reconnects == 0
        found = samples(scrape(next_address(server, "metrics")))
        assert (found["batchwire_reloads_total"], found["batchwire_reload_failures_total"]) == (2, 5)


def test_a_running_job_keeps_its_definition_or_gets_data_error(config):
    with started(config, A) as server, Loader("a", 4, server=server.address) as loader:
        batches = iter(loader)
        next(batches)
        changed(server, config, 'datasets.a.source = "b"\nthreads = 1')
        assert first_value("a", server) == 1000
        assert [batch["data"][0, 0] for batch in batches] == list(range(4, 400, 4))
        loader.set_epoch(7)  # which needs a new stream
        with pytest.raises(DataError, match="changed"):
            next(iter(loader))
        assert "threads, which needs a restart" in server.log()


def test_ranks_that_open_on_either_side_of_a_reload_are_stopped(config):
    with started(config, A) as server, ranks("a", 4, 2, server=server.address) as (early, late):
        next(batches := iter(early))
        changed(server, config, A + 'datasets.a.ops = [{op = "Cast", column = "data", dtype = "int32"}]')
        with pytest.raises(ValueError, match="disagree on the dataset's definition"):
            next(iter(late))
        assert next(batches)["data"].dtype.name == "int64"


def test_narrowing_a_grant_ends_only_the_streams_that_lost_their_data(config, tmp_path):
    wide = grant("vision", "a", "b", extra=', allow = ["a"]')
    with (
        started(config, A + B + wide) as server,
        Job("a", server.address, token="vision") as kept,
        Job("b", server.address, token="vision") as by_name,
        Job(tmp_path / "a", server.address, token="vision") as by_path,
    ):
        kept.take(), by_name.values(), by_path.take()
        changed(server, config, A + B + grant("vision", "a"))
        for job in by_name, by_path:
            with pytest.raises(Denied):
                eventually(lambda job=job: not [job.values() for _ in range(10)])
        assert kept.take(200).reconnects == 0

        # Without its last token, the server must not become one that needs none.
        assert "every caller is denied" in changed(server, config, A)
        for token in "vision", None:
            with pytest.raises(Denied):
                first_value("a", server, token)


@slow
def test_only_changed_code_gets_new_workers(config):
    stream = 'datasets.stream.iterable = "team_code:Counting"\n'
    mapped = Dataset("a", ops=[ops.Map("add")])
    with (
        started(config, A + stream + adding(1)) as server,
        Job("stream", server.address, shuffle=False) as endless,
        Job(mapped, server.address) as job,
    ):
        endless.values()
        (lasting,) = children(server.pid)
        job.values()
        changed(server, config, A + stream + adding(2))
        assert first_value(mapped, server) == 2
        with pytest.raises(DataError, match="definition has changed"):
            for _ in range(400):
                index, values = job.values()
                assert (values[:, 0] == index + 1).all()

        changed(server, config, A + stream)
        with pytest.raises(NotFound, match="no Map function"):
            first_value(mapped, server)
        eventually(lambda: set(filter(alive, children(server.pid))) == {lasting})
        assert np.concatenate([endless.values()[1] for _ in range(50)]).tolist() == list(range(4, 204))


@slow
def test_an_opening_never_sees_half_of_each_config(config):
    def version(source, amount):
        return f'datasets.x = {{source = "{source}", ops = [{{op = "Map", f = "add"}}]}}\n' + adding(amount)

    seen, stop = set(), threading.Event()

    def open_again_and_again():
        while not stop.is_set():
            try:
                with Loader("x", 4, server=server.address) as loader:
                    seen.add(int(next(iter(loader))["data"][0, 0]))
            except Exception as error:
                seen.add(type(error))

    with started(config, version("a", 1)) as server:
        threads = [threading.Thread(target=open_again_and_again) for _ in range(2)]
        for thread in threads:
            thread.start()
        try:
            for number, text in enumerate([version("b", 2), version("a", 1)] * 4):
                time.sleep(0.1 * number)
                changed(server, config, text)
            eventually(lambda: 1 in seen)
        finally:
            stop.set()
            for thread in threads:
                thread.join()
    assert seen <= {1, 1002, DataError}


@slow
def test_a_watched_file_is_taken_once_it_has_stood_and_its_token_has_come(config, tmp_path):
    versions = (tmp_path / f"{number}.toml" for number in itertools.count())

    def publish(text):
        (version := next(versions)).write_text(text)
        swap(config, version)

    publish(A + grant("vision", "a"))
    with ServerProcess("--config", config, "--watch-config") as server:
        for number in range(10):  # a writer that takes its time, and whose drafts are all valid
            publish(A + f"# {number}")
            time.sleep(0.3)
        publish(A + B + grant("vision", "a") + grant("late", "b"))
        eventually(lambda: "late.token" in server.log())
        assert "Reloaded" not in server.log() and not streams_on(server.address, "vision")
        (tmp_path / "late.token").write_text("late")
        eventually(lambda: "Reloaded the config" in server.log())
        assert first_value("b", server, "late") == 1000


@slow
def test_sighup_with_no_config_ends_nothing(serve, config, tmp_path):
    server = serve()
    assert "no --config" in reload(server)
    assert first_value(tmp_path / "b", server) == 1000
    refused = batchwire("serve", "--watch-config")
    assert (refused.returncode, "needs a --config" in refused.stderr) == (1, True)


def test_what_is_missing_is_reported_at_start_up_and_the_rest_is_served(config, bucket):
    with started(config, A + BROKEN + f'datasets.far.source = "{bucket.uri}/none"') as server:
        log = server.log()
        assert all(name in log for name in ("'absent'", "'empty'", "team_cod'", "team_code:ad'"))
        assert "Dataset 'a'" not in log and not children(server.pid)
        eventually(lambda: "Dataset 'far' cannot be read" in server.log())
        assert first_value("a", server) == 0


@slow
def test_check_opens_everything_and_binds_nothing(config, shared_server, tmp_path):
    unsuited = 'datasets.unsuited = {source = "a", columns = ["label"]}\n'
    flags = "serve", "--check", "--config", config, "--listen", shared_server.address
    config.write_text(A + unsuited + BROKEN)
    bad = batchwire(*flags)
    assert (bad.returncode, bad.stdout) == (1, "Dataset 'a' opens, with 400 rows.\nFound 5 problems.\n")
    assert all(
        f"'{name}' does" in bad.stderr for name in ("absent", "empty", "misspelt", "unnamed", "unsuited")
    )

    config.write_text(A + adding(1) + grant("vision", "a"))
    good = batchwire(*flags, "--cache-dir", tmp_path / "cache")
    assert (good.returncode, good.stderr, good.stdout.splitlines()[-1]) == (0, "", "No problems.")
    assert not (tmp_path / "cache").exists()
