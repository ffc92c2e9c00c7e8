"""A running job that gains a replica: what a move costs it, and what it gains."""

import contextlib
import socket
import threading
import time

from batchwire import Loader, Server
from benchmarks.harness import report, run_chosen, serve, warm
from benchmarks.workloads import WORKLOADS
from tests.support.operating import streams_on
from tests.support.relay import Relay
from tests.support.servers import free_port
from tests.support.transports import DIRECT

RANKS = 4
LINK_BYTES_PER_S = 100e6
MEASURED_S = 6.0
TRANSPORTS = {
    "shared memory": {},
    "direct": {"shared_memory": False},
    "gRPC": {"shared_memory": False, "direct": False},
}


class CappedLink(Relay):
    """All its connections share one rate, as those of a machine share its network card."""

    def __init__(self, upstream, listen):
        self._free_at, self._lock = 0.0, threading.Lock()
        super().__init__(upstream, listen=listen)

    def _pump(self, source, target, rate, flip_at):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 18):
                with self._lock:  # it may catch up on a late wake-up, but not on idle time
                    start = max(self._free_at, time.monotonic() - 0.01)
                    self._free_at = due = start + len(data) / LINK_BYTES_PER_S
                time.sleep(max(0, due - time.monotonic()))
                target.sendall(data)
            target.shutdown(socket.SHUT_RDWR)


class Job:
    """Its ranks wait for each other at every step, as they would for their gradients."""

    def __init__(self, stack, w, server):
        options = {"shuffle": True, "world_size": RANKS, "server": server}
        self.loaders = [
            stack.enter_context(Loader(w.dataset(), w.batch, rank=r, **options)) for r in range(RANKS)
        ]
        self._iterators = [loader.repeat() for loader in self.loaders]

    def run(self, seconds):
        """Gives its rows a second, and the longest that any step waited."""
        began = last = time.perf_counter()
        rows = longest_s = 0
        while last - began < seconds:
            rows += sum(next(iterator).num_rows for iterator in self._iterators)
            before, last = last, time.perf_counter()
            longest_s = max(longest_s, last - before)
        return rows / (last - began), longest_s

    def run_until_even(self, replicas):
        """Gives the seconds that it took, and the longest wait then or just after."""
        began, longest_s = time.perf_counter(), 0
        while [len(streams_on(replica.address)) for replica in replicas] != [RANKS // 2] * 2:
            longest_s = max(longest_s, self.run(0.5)[1])
        seconds, longest_s = time.perf_counter() - began, max(longest_s, self.run(2)[1])
        assert not any(loader.stats()["reconnects"] for loader in self.loaders)
        return seconds, longest_s


def moving():
    for name, transport in [*(("tensors", each) for each in TRANSPORTS), ("tabular", "gRPC")]:
        w, later = WORKLOADS[name], f"127.0.0.1:{free_port()}"
        warm(w.folder)
        with contextlib.ExitStack() as stack:
            first = stack.enter_context(serve(*DIRECT))
            job = Job(stack, w, Server([first.address, later], **TRANSPORTS[transport]))
            job.run(1)
            _, usual_s = job.run(1)
            seconds, longest_s = job.run_until_even(
                [first, stack.enter_context(serve(*DIRECT, listen=later))]
            )
        figure = f"{longest_s:.2f} s ({usual_s:.2f} s before; even after {seconds:.0f} s)"
        report(f"Longest step while streams move, `{name}`, {transport}", figure, "1 s")


def scaling():
    w, addresses = WORKLOADS["tensors"], [f"127.0.0.1:{free_port()}" for _ in range(2)]
    warm(w.folder)
    with contextlib.ExitStack() as stack:

        def replica(address):
            server = stack.enter_context(serve())
            stack.enter_context(contextlib.closing(CappedLink(server.address, address)))
            return server

        first = replica(addresses[0])
        job = Job(stack, w, Server(addresses, shared_memory=False))
        job.run(2)
        before, _ = job.run(MEASURED_S)
        seconds, longest_s = job.run_until_even([first, replica(addresses[1])])
        after, _ = job.run(MEASURED_S)
    what = f"`tensors` from one replica to two, each on a link of {LINK_BYTES_PER_S / 1e6:.0f} MB/s"
    figure = f"{after / before:.2f}x ({before:,.0f} to {after:,.0f} rows/s; even after {seconds:.0f} s)"
    report(f"A running job's rate on {what}", figure, "1.7x")
    report(f"Longest step on {what}", f"{longest_s:.2f} s", "1 s")


if __name__ == "__main__":
    run_chosen(moving, scaling)
