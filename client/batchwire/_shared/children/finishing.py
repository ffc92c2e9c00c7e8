"""A callable Map on a shared server, which must never receive code.

The client cuts each dataset's ops at the first such Map, and puts `FinishOnTrainer` in place of the rest. The
server then sends rows *unfinished*, with their keys. A *finisher*, which is a child of the trainer's process,
runs the rest with the server's own code, so the batches are those of the embedded server.
"""

from dataclasses import dataclass

from batchwire._shared import checks as check
from batchwire.ops import Op
from batchwire.v1 import batchwire_pb2 as pb


@dataclass(frozen=True)
class FinishOnTrainer(Op):
    """Only a loader writes it, as the last op of every dataset of its data."""

    dataset: int
    """The dataset's place in its mix, or 0."""
    mapped: bool
    """Whether a Map comes next. In a mix, some datasets may have no ops left."""

    def __post_init__(self) -> None:
        check.integer("dataset", self.dataset)
        check.flag("mapped", self.mapped)


def first_row_span(dataset: int, row: int) -> pb.Span:
    """Asks for one of a dataset's first rows, as ops see it on opening. It has no walk and no picks."""
    return pb.Span(epoch=dataset, step=row)


def datasets_in(data: pb.Data) -> list[pb.Dataset]:
    return list(data.mix.datasets) if data.HasField("mix") else [data.dataset]
