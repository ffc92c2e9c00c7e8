"""What the benchmarks share."""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.support.proxy import ProxyProcess
from tests.support.s3 import CREDENTIALS, S3
from tests.support.servers import ServerProcess

ROOT = Path(__file__).parents[1]
DATA = Path(os.environ.get("BATCHWIRE_BENCH_DATA") or ROOT / ".bench").resolve()
PEER_PYTHON = os.environ.get("BATCHWIRE_PEER_PYTHON") or sys.executable
"""An interpreter that has the peers, if they are installed apart from Batchwire."""
SAMPLE_S = 0.002


def say(text):
    """Progress goes to stderr, so that stdout holds only the tables."""
    print(text, file=sys.stderr, flush=True)


def serve(*arguments, **options):
    return ServerProcess("--allow", DATA, "--allow", f"s3://{S3.BUCKET}", *arguments, **options)


def made(name, write):
    """A folder under DATA, which `write(folder)` fills the first time."""
    folder, partial = DATA / name, DATA / f"{name}.partial"
    if not folder.exists():
        say(f"Writing {folder} ...")
        partial.mkdir(parents=True, exist_ok=True)
        write(partial)
        partial.rename(folder)
    return folder


def distinct_files(folder):
    """One name for each file, however many hard links it has."""
    return {path.stat().st_ino: path for path in folder.rglob("*") if path.is_file()}.values()


def warm(folder):
    """Bring a folder into the page cache."""
    for path in distinct_files(folder):
        with path.open("rb", buffering=0) as file:
            while file.read(1 << 22):
                pass


def evict(folder):
    """Drop a folder from the page cache, but for pages that some process has mapped."""
    for path in distinct_files(folder):
        with path.open("rb") as file:
            os.fdatasync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def status_bytes(pid, *fields):
    """The sum of some of the sizes that the kernel reports for a process."""
    status = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    return sum(int(status[field].split()[0]) * 1024 for field in fields)


def own_bytes(pid):
    """Anonymous and shared memory. Pages of mapped files are left out, since they are the page cache's."""
    return status_bytes(pid, "RssAnon", "RssShmem")


@contextlib.contextmanager
def sampled_memory(pid):
    """Gives a growing list of `own_bytes`. The kernel's own high-water mark would count mapped files."""
    samples, done = [own_bytes(pid)], threading.Event()

    def sample():
        while not done.wait(SAMPLE_S):
            samples.append(own_bytes(pid))

    with ThreadPoolExecutor(1) as pool:
        sampling = pool.submit(sample)
        try:
            yield samples
        finally:
            done.set()
        sampling.result()


@contextlib.contextmanager
def s3_server():
    os.environ.update(CREDENTIALS)
    DATA.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=DATA) as folder:
        server = S3(folder)
        os.environ["AWS_ENDPOINT_URL"] = server.endpoint
        try:
            yield server
        finally:
            server.stop()


@contextlib.contextmanager
def behind_proxy(s3, latency_s=0.0):
    """Points the processes started within it at a proxy, which delays and counts their requests."""
    with ProxyProcess(s3.endpoint, latency_s=latency_s) as proxy:
        os.environ["AWS_ENDPOINT_URL"] = proxy.endpoint
        yield proxy
    os.environ["AWS_ENDPOINT_URL"] = s3.endpoint


def upload(s3, w):
    """Gives the workload's URI."""
    prefix = s3.prefix(w.data)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(prefix.put, w.paths))
    return prefix.uri


@contextlib.contextmanager
def on_s3(w):
    """Within it, trials find the workload on S3, 30 ms away."""
    with s3_server() as s3:
        upload(s3, w)
        with behind_proxy(s3, 0.03):
            yield


def child(module, *words, python=sys.executable, prefix=()):
    """Start `python -m benchmarks.MODULE`, whose last line of output is JSON."""
    command = [*prefix, python, "-m", f"benchmarks.{module}", *map(str, words)]
    return subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def result_of(process):
    output = process.communicate()[0]
    if process.returncode:
        raise RuntimeError(f"{process.args} failed.")
    return json.loads(output.splitlines()[-1])


def timed(work):
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def median_of(measure, times=3):
    return statistics.median(measure() for _ in range(times))


def report(what, figure, target=""):
    print(f"| {what} | {figure} | {target} |", flush=True)


def run_chosen(*benchmarks):
    """Run those named on the command line, or all of them."""
    known = {benchmark.__name__: benchmark for benchmark in benchmarks}
    if unknown := set(sys.argv[1:]) - set(known):
        sys.exit(f"Unknown: {', '.join(unknown)}. Choose from {', '.join(known)}.")
    print("| measure | figure | target |\n|---|---|---|")
    for name in sys.argv[1:] or known:
        known[name]()
