"""A callable Map, or a Chat with its template, on a shared server, which must never receive code.

The loader then reads from a *finisher*: an embedded server whose rows come from the shared one. The finisher
cuts each dataset's ops at the first such op, and puts `FinishOnTrainer` in place of the rest. The shared
server sends those rows *unfinished*, with their keys, and the finisher runs the rest of the ops.
"""

from dataclasses import dataclass

from batchwire._shared import checks as check
from batchwire.ops import Op
from batchwire.v1 import batchwire_pb2 as pb


@dataclass(frozen=True)
class FinishOnTrainer(Op):
    """Only a finisher writes it, as the last op of every dataset of its data."""

    mapped: bool
    """Whether such an op comes next. In a mix, some datasets may have no ops left."""

    def __post_init__(self) -> None:
        check.flag("mapped", self.mapped)


def has_chat(data: pb.Data) -> bool:
    return any(op.name == "Chat" for dataset in datasets_in(data) for op in dataset.ops)


def datasets_in(data: pb.Data) -> list[pb.Dataset]:
    return list(data.mix.datasets) if data.HasField("mix") else [data.dataset]
