"""Times one loader on one workload, in a process of its own.

Importing torch takes longer than most trials do. So trials are forked from a standing process, which is
this module run as a program: it has done the imports, and nothing else.
"""

import contextlib
import functools
import gc
import json
import math
import multiprocessing
import os
import subprocess
import sys
import time
import traceback
import warnings
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import numpy as np

from benchmarks import by_hand
from benchmarks.harness import PEER_PYTHON, child, warm
from benchmarks.loaders import LOADERS, is_ours
from benchmarks.workloads import IMAGE_COLUMNS, WORKLOADS

STEADY_S = 2.0
OWN_NETWORK = ("unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "-")


class TrialFailed(Exception):
    """Its text is the trial's traceback."""


class Reading(NamedTuple):
    rows: int
    next_s: float
    """The time spent in `next`."""


def interpreter(loader):
    """The Python that runs a loader, and a command to run that under."""
    python = PEER_PYTHON if LOADERS[loader].needs and not is_ours(loader) else sys.executable
    return python, OWN_NETWORK if loader == "tfdata" else ()


@functools.cache
def available(loader):
    if not (module := LOADERS[loader].needs):
        return True
    python, prefix = interpreter(loader)
    find = f"import importlib.util as u; assert u.find_spec({module!r})"
    with contextlib.suppress(FileNotFoundError):
        return subprocess.run([*prefix, python, "-c", find], capture_output=True).returncode == 0
    return False


@functools.cache
def forker(python, prefix, with_torch):
    """It ends when its input does, which is when this process ends."""
    return child("trial", *["--torch"] * with_torch, python=python, prefix=prefix)


def trial(loader, workload, *, warmed=False, **options):
    """Gives what `measure` does with these options. `warmed` says that the files are in the page cache."""
    w = WORKLOADS[workload]
    if not warmed:
        warm(w.folder)
    process = forker(*interpreter(loader), LOADERS[loader].needs == "torch")
    print(json.dumps([dict(os.environ), loader, workload, options]), file=process.stdin, flush=True)
    answer = json.loads(process.stdout.readline())
    if "error" in answer:
        raise TrialFailed(answer["error"])
    return answer


def read_epoch(w, batches, *, step_s=0.0, limit_s=math.inf):
    """Stops early `limit_s` after the first batch. A step sleeps, as a trainer does while its GPU works."""
    rows, epoch_rows, next_s, deadline = 0, w.rows, 0.0, None
    while rows < epoch_rows:
        began = time.perf_counter()
        batch = next(batches)
        now = time.perf_counter()
        next_s += now - began
        column = np.asarray(batch[0])
        column.item(0)
        rows += len(column)
        if step_s:
            time.sleep(step_s)
        deadline = deadline or now + limit_s
        if now > deadline:
            break
    if w.shape and w.data != "vectors":  # whose rows gain a label
        assert sum(np.asarray(array).nbytes for array in batch) == len(column) * w.row_bytes
    return Reading(rows, next_s)


def prepare_peer(w):
    """What a peer is given before the clock starts."""
    assert w.paths  # which lists the files
    if w.data in IMAGE_COLUMNS:
        by_hand.import_decoders()
    # Once glibc has freed this much at a go, it keeps the pages of freed batches for the next ones.
    np.empty(30 << 20, np.uint8)


def measure(loader, workload, *, first_s=math.inf, later_s=math.inf, step_s=0.0):
    """Rows a second in the first epoch, with opening, and in as many later epochs as fill `STEADY_S`.

    `first_s` and `later_s` cut an epoch short. With `later_s=0` there are no later epochs.
    """
    w = WORKLOADS[workload]
    if not is_ours(loader):
        prepare_peer(w)
    with contextlib.closing(LOADERS[loader].start(w)) as stages:
        next(stages)
        began = time.perf_counter()
        batches = next(stages)
        rows = read_epoch(w, batches, step_s=step_s, limit_s=first_s).rows
        result = {"first": rows / (time.perf_counter() - began)}
        if later_s:
            result |= measure_later(w, batches, step_s=step_s, limit_s=later_s)
        next(stages, None)  # the loader's own checks
    return result


def measure_later(w, batches, **options):
    began, cpu_began, readings = time.perf_counter(), time.process_time(), []
    while (seconds := time.perf_counter() - began) < STEADY_S:
        readings.append(read_epoch(w, batches, **options))
    rows = sum(reading.rows for reading in readings)
    result = {"later": rows / seconds, "next_share": sum(reading.next_s for reading in readings) / seconds}
    if w.shape:
        result["trainer_cpu_s_per_gb"] = (time.process_time() - cpu_began) / (rows * w.row_bytes / 1e9)
    return result


def be_trial(environment, loader, workload, options):
    os.environ.clear()
    os.environ.update(environment)
    warnings.filterwarnings("ignore", "The given NumPy array is not writable")  # torch, on Arrow's buffers
    return measure(loader, workload, **options)


def be_forker():
    """Answers each line of input with a line of output, once the trial's process has gone."""
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # in case a loader prints
    if "--torch" in sys.argv:
        import torch.utils.data  # noqa: F401
    gc.freeze()  # or a trial's first collection would copy every page that the imports filled
    for line in sys.stdin:
        try:
            with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
                answer = pool.submit(be_trial, *json.loads(line)).result()
        except Exception:
            answer = {"error": traceback.format_exc()}
        print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    be_forker()
