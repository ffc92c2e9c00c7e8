"""The server as a service: failing over, under many streams, and over time."""

import contextlib
import itertools
import json
import os
import statistics
import sys
import threading
import time

import grpc
import numpy as np
import psutil
from grpc_health.v1 import health_pb2, health_pb2_grpc

from batchwire import Dataset, Loader, Server
from benchmarks.harness import child, median_of, own_bytes, report, result_of, run_chosen, serve, timed, warm
from benchmarks.workloads import WORKLOADS

BUSY_S = 15.0
SOAK_S = float(os.environ.get("BATCHWIRE_SOAK_S", 600))
TRANSPORTS = {"shared memory": True, "gRPC": False}


def cpu_s(server):
    return sum(psutil.Process(server.pid).cpu_times()[:2])


def failover():
    w = WORKLOADS["tensors"]
    warm(w.folder)

    def stall(harm, shared_memory):
        with serve() as a, serve() as b:
            server = Server([a.address, b.address], shared_memory=shared_memory)
            with Loader(w.dataset(), w.batch, shuffle=True, server=server) as loader:
                batches, idle_s = loader.repeat(), {replica: cpu_s(replica) for replica in (a, b)}
                sum(1 for _ in itertools.islice(batches, 100))
                busy = max(a, b, key=lambda replica: cpu_s(replica) - idle_s[replica])
                getattr(busy, harm)()
                longest = max(timed(lambda: next(batches)) for _ in range(30))
                assert loader.stats()["reconnects"]
                return longest

    for harm, target in ("kill", "2 s"), ("freeze", "10 s"):
        for transport, shared in TRANSPORTS.items():
            seconds = median_of(lambda harm=harm, shared=shared: stall(harm, shared))
            report(
                f"Stall on moving to a cold replica after a {harm}, {transport}", f"{seconds:.2f} s", target
            )


def ending():
    def close():
        loader = Loader(Dataset.from_indexable(range(10**6), workers=4), 64)
        next(batches := iter(loader))
        seconds = timed(loader.close)
        assert batches and not psutil.Process().children(recursive=True)
        return seconds

    report(
        "`close()` in mid-epoch, with an embedded server and 4 workers", f"{median_of(close):.2f} s", "2 s"
    )


def be_streams(address, name, shared_memory, count):
    """Several busy streams, each a job of its own. Gives each one's rows."""
    w, rows, stop = WORKLOADS[name], [0] * int(count), threading.Event()
    server = Server(address, shared_memory=shared_memory == "True")

    def read(number):
        with Loader(w.dataset(), w.batch, shuffle=True, seed=os.getpid() + number, server=server) as loader:
            for batch in itertools.takewhile(lambda _: not stop.is_set(), loader.repeat()):
                rows[number] += batch.num_rows

    for number in range(len(rows)):
        threading.Thread(target=read, args=(number,)).start()
    while not all(rows):
        time.sleep(0.1)
    print("ready", flush=True)
    input()
    before = list(rows)
    input()
    stop.set()
    return [now - then for now, then in zip(rows, before, strict=True)]


def streams():
    for name, transport in ("tensors", "shared memory"), ("tokens", "shared memory"), ("tokens", "gRPC"):
        with serve() as server, grpc.insecure_channel(server.address) as channel:
            clients = [
                child("service", "--streams", server.address, name, TRANSPORTS[transport], 8)
                for _ in range(8)
            ]
            for client in clients:
                client.stdout.readline()
            check, latencies = health_pb2_grpc.HealthStub(channel).Check, []
            for seconds in BUSY_S, 0:
                for client in clients:
                    print(file=client.stdin, flush=True)
                deadline = time.monotonic() + seconds
                while time.monotonic() < deadline:
                    latencies.append(timed(lambda check=check: check(health_pb2.HealthCheckRequest())))
                    time.sleep(0.02)
            rows = [each for client in clients for each in result_of(client)]
        what = f"64 streams of `{name}`, {transport}"
        report(
            f"Health at the 99th percentile, {what}", f"{np.percentile(latencies, 99) * 1e3:.0f} ms", "200 ms"
        )
        report(f"Slowest stream against the mean, {what}", f"{min(rows) / statistics.mean(rows):.0%}", "50%")


def soak():
    """Two endless streams, and a third that is opened, read for a moment and abandoned, over and over."""
    stop, samples = threading.Event(), []

    def read(address, name, shared_memory, steps):
        w, server = WORKLOADS[name], Server(address, shared_memory=shared_memory)
        for seed in itertools.takewhile(lambda _: not stop.is_set(), itertools.count()):
            with Loader(w.dataset(), w.batch, shuffle=True, seed=seed, server=server) as loader:
                for _ in itertools.islice(loader.repeat(), steps):
                    if stop.wait(0.005):
                        break

    with serve("--memory", "1G") as server, contextlib.ExitStack() as stack:
        for job in ("tabular", True, None), ("tokens", False, None), ("tensors", True, 20):
            thread = threading.Thread(target=read, args=(server.address, *job))
            thread.start()
            stack.callback(thread.join)
        stack.callback(stop.set)
        for _ in range(500):
            time.sleep(SOAK_S / 500)
            samples.append([own_bytes(pid) >> 20 for pid in (server.pid, "self")])
    for side, fifths in zip(
        ("server", "clients"), np.median(np.reshape(samples, (5, -1, 2)), axis=1).T, strict=True
    ):
        figure = ", ".join(f"{mib:.0f}" for mib in fifths) + " MiB"
        report(
            f"Median memory of the {side}, in each fifth of a {SOAK_S / 60:.0f}-minute soak", figure, "flat"
        )


if __name__ == "__main__":
    if sys.argv[1:2] == ["--streams"]:
        print(json.dumps(be_streams(*sys.argv[2:])))
    else:
        run_chosen(failover, ending, streams, soak)
