"""A feed whose chunks go through a finisher on their way to the trainer."""

import contextlib
import queue
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from typing import Any

import numpy as np

from batchwire._loader.code.finisher import ATTEMPTS, MOVED_ON, Finisher, FinisherLink, FirstRow, Packet
from batchwire._loader.unpack import Step
from batchwire._shared.children.finishing import first_row_span
from batchwire._shared.stages import Seconds
from batchwire._transport.buffers import Leases
from batchwire._transport.calls import POLL_S
from batchwire._transport.feed import Delivered, Feed
from batchwire._transport.replicas import Endpoints
from batchwire.v1 import batchwire_pb2 as pb

MOST_THREADS = 64
SPARE_LEASES = 3
"""Of each thread's buffers. When the trainer keeps more, batches are copied."""

Finished = tuple[list[Step], pb.Chunk]


class FinishingFeed(Feed[Any]):
    """Each chunk that arrives is queued for a thread, which has it finished and then unpacks it.

    A chunk holds its credit until the trainer comes for it, so `prefetch` bounds this work too. Failover is
    the plain feed's: what it has received is here already, whatever becomes of the server.
    """

    def __init__(
        self,
        finisher: Finisher,
        endpoints: Endpoints,
        start: pb.Start,
        unpack: Callable[..., list[Step]],
        **options: Any,
    ) -> None:
        super().__init__(endpoints, start, self._enqueue, **options)
        self._finisher, self._unpack_finished = finisher, unpack
        self._work: queue.SimpleQueue[tuple[Packet, Future[Finished]] | None] = queue.SimpleQueue()
        self._threads = 0
        self.finishing_s = Seconds()
        """To add to `stage_s`, which is the server's."""

    def take(self) -> tuple[Delivered[Step], float]:
        delivered, wait_s = super().take()
        if not delivered.steps:
            return delivered, wait_s
        future, began = delivered.steps[0], time.perf_counter()
        ready = future.done()
        while not wait([future], POLL_S).done:
            if self._closed.is_set():
                raise RuntimeError(MOVED_ON)
        steps, chunk = future.result()
        self.finishing_s.add(chunk.stage_s)
        finished = Delivered(steps, delivered.last, delivered.bad_rows + chunk.bad_rows)
        self._finishing_wait_s = 0.0 if ready else time.perf_counter() - began
        return finished, wait_s + self._finishing_wait_s

    def close(self) -> None:
        super().close()
        self._work.put(None)
        self._unpack = lambda chunk, body, copy: []  # `_enqueue` refers back to this feed

    def _enqueue(self, chunk: pb.Chunk, body: np.ndarray, *, copy: bool) -> list[Future[Finished]]:
        """The same future for each of the chunk's steps, since the plain feed counts them."""
        if not chunk.batch_rows:
            return []
        future = Future[Finished]()
        self._work.put(((chunk, body), future))
        if self._threads <= min(self._prefetch, MOST_THREADS):
            self._threads += 1
            threading.Thread(target=self._serve, name="batchwire-finish", daemon=True).start()
        if self._threads == 1 and not self._resumable:
            # An iterable's first step must show the ops their types, before any other can.
            while not (wait([future], POLL_S).done or self._closed.is_set()):
                pass
        return [future] * -(-len(chunk.batch_rows) // self._start.batches_per_step)

    def _serve(self) -> None:
        links: list[FinisherLink] = []  # this thread's, while it works
        leases = Leases()
        while self._serve_one(links, leases):
            pass
        _close(links)
        self._work.put(None)  # for the next thread

    def _serve_one(self, links: list[FinisherLink], leases: Leases) -> bool:
        """A call of its own, so that an idle thread holds no buffer."""
        if (work := self._work.get()) is None:
            return False
        packet, future = work
        try:
            chunk, finished = self._finish(packet, links)
            body = leases.of_own(len(finished))
            body[:] = finished
            future.set_result((self._unpack_finished(chunk, body, copy=leases.held > SPARE_LEASES), chunk))
        except Exception as error:
            _close(links)
            future.set_exception(error.with_traceback(None))
        return True

    def _finish(self, packet: Packet, links: list[FinisherLink]) -> Packet:
        request = "finish", packet[0].SerializeToString(), self._start.rank, self._start.world_size
        for _ in range(ATTEMPTS):
            if self._closed.is_set():
                raise RuntimeError(MOVED_ON)
            try:
                links[:] = links or [self._finisher.link(self._closed.is_set)]
                (_, chunk), body = links[0].ask(request, packet[1])
                return pb.Chunk.FromString(chunk), body
            except (OSError, EOFError):
                _close(links)
                self._closed.wait(0.05)  # for a process that is dying to be seen as dead
        raise self._finisher.died()


def _close(links: list[FinisherLink]) -> None:
    while links:
        links.pop().close()


@contextlib.contextmanager
def first_rows(make_feed: Callable[[Callable[..., list[Packet]]], Feed[Packet]]) -> Iterator[FirstRow]:
    """Fetches first rows on a feed of their own, which starts only if one is wanted."""
    feeds: list[Feed[Packet]] = []

    def fetch(dataset: int, row: int) -> Packet:
        if not feeds:
            feeds.append(make_feed(lambda chunk, body, copy: [(chunk, body.copy())]))
            feeds[0].start()
        feeds[0].submit(first_row_span(dataset, row))
        return feeds[0].take()[0].steps[0]

    try:
        yield fetch
    finally:
        for feed in feeds:
            feed.close()
