"""What the trainer feels: its CPU, its waits, the first batch, and several ranks at once."""

import itertools
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import psutil

from batchwire import Loader
from benchmarks.harness import child, median_of, report, result_of, run_chosen, serve, timed, warm
from benchmarks.trial import available, read_epoch, trial
from benchmarks.workloads import BASIC, WORKLOADS

RANK_S, WARM_S, PACED_S = 3.0, 2.0, 4.0


def median_trial(key, *arguments):
    return median_of(lambda: trial(*arguments)[key])


def cpu():
    for loader, how, target in (
        ("batchwire", "shared memory", "0.1"),
        ("batchwire_direct", "direct", "0.35"),
        ("batchwire_grpc", "gRPC", "1.0"),
    ):
        seconds = median_trial("trainer_cpu_s_per_gb", loader, "tensors")
        report(f"Trainer's CPU-s per GB of `tensors`, {how}", f"{seconds:.3f}", target)
    w = WORKLOADS["tokens"]
    seconds = median_trial("trainer_cpu_s_per_gb", "batchwire", w.data) * w.batch * w.row_bytes / 1e9
    report("Trainer's CPU time a batch of `tokens`, all threads", f"{seconds * 1e6:.0f} µs", "40 µs")


def paced(w, step_s):
    """The shares of a trainer's time that it spends with no batch ready, and in `next` at all."""
    with serve() as server, Loader(w.dataset(), w.batch, shuffle=True, server=server.address) as loader:
        batches = ([*batch.values()] for _ in itertools.count() for batch in loader)
        read_epoch(w, batches, step_s=step_s)
        began, waited, in_next = time.perf_counter(), loader.stats()["wait_s"], 0.0
        while (seconds := time.perf_counter() - began) < PACED_S:
            in_next += read_epoch(w, batches, step_s=step_s).next_s
        return (loader.stats()["wait_s"] - waited) / seconds, in_next / seconds


def waits():
    """The step takes twice as long as our batch does at full speed."""
    for name, w in BASIC.items():
        step_s = 2 * w.batch / trial("batchwire", name)["later"]
        starved, in_next = map(statistics.median, zip(*(paced(w, step_s) for _ in range(3)), strict=True))
        figures = [f"{starved:.1%} with no batch ready, {in_next:.1%} in `next`"]
        for peer, loaders in ("torch", ("torch_batched", "torch_workers")), ("DALI", ("dali",)):
            if available(loaders[0]) and (peer, name) != ("DALI", "tabular"):
                share = min(trial(loader, name, step_s=step_s)["next_share"] for loader in loaders)
                figures.append(f"{peer} {share:.1%}")
        report(f"Trainer's wait on `{name}`, step of {step_s * 1e3:.2f} ms", "; ".join(figures), "1%")


def first_batch():
    """Each time in a new trainer process, from a server that has not seen the data."""
    warm(WORKLOADS["tensors"].folder)

    def standing():
        with serve() as server:
            return result_of(child("trainer", "--first", server.address))

    report("First batch of `tensors`, standing server", f"{median_of(standing, 5):.2f} s", "0.3 s")
    embedded = median_of(lambda: result_of(child("trainer", "--first", "")), 5)
    report("First batch of `tensors`, embedded server", f"{embedded:.2f} s", "1.5 s")


def total_rate(address, name, world_size):
    ranks = [child("trainer", "--rank", address, name, rank, world_size) for rank in range(world_size)]
    for rank in ranks:
        rank.stdout.readline()
    for rank in ranks:
        print(file=rank.stdin, flush=True)
    return sum(map(result_of, ranks))


def ranks():
    for name, w in BASIC.items():
        warm(w.folder)
        with serve() as server:
            pairs = [
                [total_rate(server.address, name, world_size) for world_size in (1, 8)] for _ in range(3)
            ]
        one, eight = map(statistics.median, zip(*pairs, strict=True))
        report(f"Eight ranks' total rate on `{name}`, against one's", f"{eight / one:.0%}", "80%")


def gil():
    """py-spy samples who holds the GIL. One process is capped where that comes to a whole core."""
    if not shutil.which("py-spy"):
        return report("Share of the server's CPU time that holds the GIL", "needs py-spy")
    for name, w in BASIC.items():
        warm(w.folder)
        with serve() as server, tempfile.TemporaryDirectory() as folder:
            rank, process = child("trainer", "--rank", server.address, name, 0, 1), psutil.Process(server.pid)
            rank.stdout.readline()
            print(file=rank.stdin, flush=True)
            time.sleep(WARM_S / 2)
            out, began, cpu_s = Path(folder, "samples"), time.perf_counter(), sum(process.cpu_times()[:2])
            record = (
                f"record --gil --nonblocking --format raw --rate 500 --duration 3 --pid {server.pid} -o {out}"
            )
            subprocess.run(["py-spy", *record.split()], capture_output=True, check=True)
            cores = (sum(process.cpu_times()[:2]) - cpu_s) / (time.perf_counter() - began)
            held = sum(int(line.rpartition(" ")[2]) for line in out.read_text().splitlines()) / 1500
            result_of(rank)
        report(
            f"Server's CPU time that holds the GIL, `{name}`",
            f"{held / cores:.1%}, a cap at {cores / held:.0f} cores",
        )
    return None


def kernel():
    for name in BASIC:
        compiled = trial("batchwire", name)["later"]
        with mock.patch.dict(os.environ, BATCHWIRE_NO_KERNEL="1"):
            report(
                f"Rate on `{name}` with nothing compiled",
                f"{trial('batchwire', name)['later'] / compiled:.0%}",
            )


def be_first(address):
    w = WORKLOADS["tensors"]
    with Loader(w.dataset(), w.batch, shuffle=True, server=address or None) as loader:
        return timed(lambda: next(iter(loader)))


def be_rank(address, name, rank, world_size):
    """Reads one epoch, waits for the word, warms up beside the other ranks, and gives its rows/s."""
    w = WORKLOADS[name]
    with Loader(
        w.dataset(), w.batch, shuffle=True, rank=int(rank), world_size=int(world_size), server=address
    ) as loader:
        batches = loader.repeat()
        for _ in range(len(loader)):
            next(batches)
        print("ready", flush=True)
        input()
        until = time.perf_counter() + WARM_S
        while time.perf_counter() < until:
            next(batches)
        began, rows = time.perf_counter(), 0
        while (seconds := time.perf_counter() - began) < RANK_S:
            rows += next(batches).num_rows
        return rows / seconds


if __name__ == "__main__":
    if role := {"--first": be_first, "--rank": be_rank}.get("".join(sys.argv[1:2])):
        print(json.dumps(role(*sys.argv[2:])))
    else:
        run_chosen(cpu, waits, first_batch, ranks, gil, kernel)
