import contextlib
import json
import re
import subprocess
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from batchwire import Denied, LimitExceeded, Loader, NotFound, Server
from tests.support.numbered import checked, flat, numbered
from tests.support.operating import next_address, numbers, samples, scrape
from tests.support.proxy import Proxy
from tests.support.reading import read_all
from tests.support.servers import ServerProcess, eventually
from tests.support.tools import tool

ROOT = Path(__file__).parents[2]
DASHBOARD = json.loads((ROOT / "deploy/grafana/batchwire.json").read_text())
QUERIES = [target["expr"] for panel in DASHBOARD["panels"] for target in panel.get("targets", [])]
CONFIG = """
allow = ["."]
max_streams = 2
metrics_listen = "127.0.0.1:0"

[datasets.fragile]
indexable = "fragile:Rows"
workers = 1
"""
FRAGILE = """
import os, pathlib

class Rows:
    def __len__(self):
        return 4
    def __getitem__(self, number):
        if number == 2 and not (mark := pathlib.Path(__file__).with_name("died")).exists():
            mark.touch()
            os._exit(1)
        return number
"""


@pytest.fixture(scope="module")
def watched(tmp_path_factory):
    root = tmp_path_factory.mktemp("metrics")
    (root / "server.toml").write_text(CONFIG)
    (root / "fragile.py").write_text(FRAGILE)
    with ServerProcess("--config", root / "server.toml") as server:
        yield SimpleNamespace(root=root, address=server.address, metrics=next_address(server, "metrics"))


@contextlib.contextmanager
def growth(metrics):
    """Gives a dict that, after the block, holds how much each sample grew, without `batchwire_`."""

    def at_rest():
        return found if (found := samples(scrape(metrics)))["batchwire_streams"] == 0 else None

    before, grown = eventually(at_rest), {}
    yield grown
    after = eventually(at_rest)
    grown.update({name.removeprefix("batchwire_"): after[name] - before[name] for name in after})


def exported(watched):
    return {name.partition("{")[0] for name in samples(scrape(watched.metrics))}


def test_promtool_accepts_the_metrics(watched):
    command = [tool("promtool"), "check", "metrics"]
    result = subprocess.run(command, input=scrape(watched.metrics), capture_output=True, text=True)
    assert (result.returncode, result.stdout + result.stderr) == (0, "")


def test_the_counts_agree_with_what_was_read(watched, transport):
    data = numbered(watched.root / transport, [600, 400], width=8)
    for path in (watched.root / transport).glob("*.npy"):
        np.save(path, np.load(path).astype(">i8"))  # rows that need converting go through the block cache
    server = Server(watched.address, shared_memory=transport == "shared_memory")
    with (
        growth(watched.metrics) as grown,
        Loader(data, 64, shuffle=True, pad_last=True, server=server) as loader,
    ):
        assert len(flat(checked(loader.repeat(until=2)))) == 2 * 1024
        stats = loader.stats()
    assert (grown["rows_total"], grown["fillers_total"]) == (
        stats["rows"] + stats["fillers"],
        stats["fillers"],
    )
    assert (stats["rows"], stats["fillers"]) == (2000, 48)
    assert grown["bytes_total"] >= 2048 * 64
    assert 1000 * 64 <= grown["local_bytes_total"] < 2 * 1000 * 64
    assert grown["cache_misses_total"] > 0
    assert grown['stage_seconds_total{stage="decode"}'] > 0
    assert (grown['stage_seconds_total{stage="network"}'] > 0) == (transport == "grpc")
    assert 0 < grown["client_wait_seconds_total"] <= stats["wait_s"]


def test_a_full_server_refuses_a_stream_and_does_not_queue_it(watched):
    data = numbers(watched.root / "full.npy", 1000)
    patient = Server(watched.address, timeout_s=3600)
    with growth(watched.metrics) as grown, contextlib.ExitStack() as stack:
        first, second, third = (iter(stack.enter_context(Loader(data, server=patient))) for _ in range(3))
        next(first), next(second)
        assert samples(scrape(watched.metrics))["batchwire_streams"] == 2
        with pytest.raises(LimitExceeded, match="is full"):
            next(third)
        assert len(list(first)) == 999
    assert grown['refusals_total{reason="full"}'] >= 1


def test_failures_are_counted_and_what_callers_wrote_stays_out(watched):
    name = 'private"} 1\nbatchwire_forged{a="\\'
    with growth(watched.metrics) as grown:
        for source, error in (name, Denied), (watched.root / name, NotFound):
            with pytest.raises(error):
                read_all(source, server=watched.address)
    assert grown['refusals_total{reason="denied"}'] == grown['failures_total{reason="not_found"}'] == 1
    assert not re.search("private|forged", scrape(watched.metrics))


def test_a_workers_death_is_counted(watched):
    with growth(watched.metrics) as grown:
        assert read_all("fragile", server=watched.address)["data"].tolist() == [0, 1, 2, 3]
    assert grown["worker_deaths_total"] == 1


@pytest.mark.slow
def test_the_s3_counts_agree_with_what_s3_saw(serve, s3, bucket, tmp_path):
    uri = bucket.put(numbered(tmp_path / "data", [2000] * 6, width=16))
    with Proxy(s3.endpoint, faults={"503": 0.35}) as proxy:
        flags = "--metrics-listen", "127.0.0.1:0", "--cache-dir", tmp_path / "cache"
        server = serve(*flags, env={"AWS_ENDPOINT_URL": proxy.endpoint})
        with growth(next_address(server, "metrics")) as grown:
            assert np.array_equal(read_all(uri, 500, server=server.address)["data"][:, 0], np.arange(12_000))
        seen = proxy.stats()
    assert grown["s3_retries_total"] == seen["503"] > 0
    assert (grown["s3_requests_total"], grown["s3_bytes_total"]) == (seen["requests"], seen["bytes"])
    assert grown["disk_cache_misses_total"] > 0
    assert grown['stage_seconds_total{stage="storage"}'] > 0


def test_the_dashboard_names_only_metrics_that_a_server_exports(watched):
    named = set(re.findall(r"\b(?:batchwire|process)_\w+", json.dumps(DASHBOARD)))
    assert (
        {"batchwire_client_wait_seconds_total", "batchwire_stage_seconds_total"} <= named <= exported(watched)
    )


def test_the_dashboards_queries_are_valid(tmp_path):
    rules = [{"record": f"q{n}", "expr": q.replace("$__rate_interval", "1m")} for n, q in enumerate(QUERIES)]
    (path := tmp_path / "rules.json").write_text(json.dumps({"groups": [{"name": "all", "rules": rules}]}))
    result = subprocess.run([tool("promtool"), "check", "rules", path], capture_output=True, text=True)
    assert f"SUCCESS: {len(QUERIES)} rules" in result.stdout, result.stderr


@pytest.mark.parametrize(("waited_s", "verdict", "value"), [(60, "storage", 2), (0, "nothing", 0)])
def test_the_dashboard_names_the_stage_only_when_trainers_wait(tmp_path, waited_s, verdict, value):
    (query,) = (p["targets"][0]["expr"] for p in DASHBOARD["panels"] if p["title"] == "Waiting for")
    each_minute = {
        "batchwire_streams": "2+0x10",
        "batchwire_client_wait_seconds_total": f"0+{waited_s}x10",
        'batchwire_stage_seconds_total{stage="storage"}': "0+120x10",
        'batchwire_stage_seconds_total{stage="ops"}': "0+30x10",
    }
    check = {
        "expr": re.sub(r"\$job|\$instance", ".*", query).replace("$__rate_interval", "4m"),
        "eval_time": "8m",
        "exp_samples": [{"labels": f'{{stage="{verdict}"}}', "value": value}],
    }
    series = [{"series": name, "values": values} for name, values in each_minute.items()]
    test = {"interval": "1m", "input_series": series, "promql_expr_test": [check]}
    (path := tmp_path / "test.json").write_text(json.dumps({"tests": [test]}))
    result = subprocess.run([tool("promtool"), "test", "rules", path], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_page_lists_every_metric(watched):
    listed = set(re.findall(r"`(batchwire_\w+)", (ROOT / "docs/metrics.md").read_text()))
    assert listed == {name for name in exported(watched) if name.startswith("batchwire_")}
