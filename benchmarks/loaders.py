"""Every loader that can be timed: Batchwire's, which are defined here, and those of `peers.py`.

A loader is a generator function of a workload. It sets up, untimed, and yields; then it yields an endless
iterator of batches, each a sequence of columns.
"""

import contextlib
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from benchmarks import by_hand, peers
from benchmarks.harness import DATA, serve
from tests.support.s3 import S3


@dataclass(frozen=True)
class Batchwire:
    """A loader with default settings but for these. The check of the batches opens it in the same way."""

    transport: str = "shared_memory"
    output: str = "numpy"
    s3: bool = False
    python: str | None = None
    """A kind of `Workload.python_dataset`. Only the embedded server runs those."""

    def __call__(self, w):
        with self.server(w) as server:
            yield
            with self.open(w, server) as loader:
                yield (self.columns(batch) for _ in itertools.count() for batch in loader)
                self.confirm_transport(loader)

    @contextlib.contextmanager
    def server(self, w):
        """A standing server that has not seen the data, or None for the embedded one."""
        from batchwire import Loader, NotFound, Server

        if self.python:
            yield None
            return
        arguments = ["--memory", w.memory] if w.memory else []
        if direct := self.transport == "direct":
            arguments += ["--direct-listen", "127.0.0.1:0"]
        with serve(*arguments) as process:
            server = Server(process.address, shared_memory=self.transport == "shared_memory", direct=direct)
            # So that the client and boto3 are imported before the clock starts, as the peers are.
            absent = f"s3://{S3.BUCKET}/none" if self.s3 else DATA / "none"
            with contextlib.suppress(NotFound), Loader(absent, server=server) as loader:
                len(loader)
            yield server

    def open(self, w, server, shuffle=True, **options):
        from batchwire import Loader

        if self.python:
            data = w.python_dataset(self.python)
        else:
            data = w.dataset(f"s3://{S3.BUCKET}/{w.data}" if self.s3 else None)
        return Loader(data, w.batch, shuffle=shuffle, server=server, output=self.output, **options)

    def columns(self, batch):
        return by_hand.jagged(batch) if self.output == "arrow" else list(batch.values())

    def confirm_transport(self, loader):
        """A loader falls back to gRPC when it must, and a figure for the wrong transport would mislead."""
        if (used := loader.stats()["transport"]) != self.transport:
            raise RuntimeError(f"The batches came by {used}, not by {self.transport}.")


class Entry(NamedTuple):
    label: str
    start: Callable
    needs: str | None = None
    """A module that may not be installed."""


LOADERS = {
    "batchwire": Entry("Batchwire", Batchwire()),
    "batchwire_grpc": Entry("Batchwire, gRPC", Batchwire(transport="grpc")),
    "batchwire_direct": Entry("Batchwire, direct", Batchwire(transport="direct")),
    "batchwire_arrow": Entry("Batchwire, Arrow", Batchwire(output="arrow"), "torch"),
    "batchwire_torch": Entry("Batchwire, torch", Batchwire(output="torch"), "torch"),
    "batchwire_s3": Entry("Batchwire, S3", Batchwire(s3=True)),
    "batchwire_indexable": Entry("Batchwire, `from_indexable`", Batchwire(python="indexable")),
    "batchwire_map": Entry("Batchwire, `Map`", Batchwire(python="map")),
    "floor": Entry("floor", peers.floor),
    "torch_batched": Entry("torch", peers.torch_batched, "torch"),
    "torch_workers": Entry("torch with workers", peers.torch_workers, "torch"),
    "torch_rows": Entry("`DataLoader`, 2 workers", peers.torch_rows, "torch"),
    "hand_numpy": Entry("pyarrow to numpy", peers.hand_numpy),
    "hand_jagged": Entry("pyarrow to values and offsets", peers.hand_jagged, "torch"),
    "spdl": Entry("SPDL", peers.spdl, "spdl"),
    "turboloader": Entry("turboloader", peers.turboloader, "turboloader"),
    "dali": Entry("DALI", peers.dali, "nvidia.dali"),
    "tfdata": Entry("tf.data service", peers.tfdata, "tensorflow"),
    "webdataset": Entry("`webdataset`, 2 workers", peers.webdataset, "webdataset"),
    "hf_streaming": Entry("Hugging Face streaming", peers.hf_streaming, "datasets"),
    "download": Entry("a plain download", peers.download),
}


def is_ours(loader):
    return isinstance(LOADERS[loader].start, Batchwire)
