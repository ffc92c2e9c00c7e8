"""Joins the datasets of a mix that are alike, so that a chunk takes and transforms all their rows at once."""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple, NoReturn

import numpy as np

from batchwire_server.engine.datasets.identity import rows_key
from batchwire_server.engine.datasets.open_dataset import OpenDataset
from batchwire_server.engine.sources.cached import Cached, LoadingResources
from batchwire_server.engine.sources.composing import source_for
from batchwire_server.engine.sources.concat import Concat
from batchwire_server.engine.sources.mapped import Mapped
from batchwire_server.ops import Pipeline


class MixGroups(NamedTuple):
    """What a snapshot's streams read from. A dataset that is like no other is a group by itself."""

    datasets: list[OpenDataset]
    """One for each group, whose rows are its members' end to end."""
    group_of: np.ndarray
    """For each dataset of the mix, its group's place in `datasets`."""
    firsts: np.ndarray
    """For each dataset of the mix, the number that its row 0 has in its group."""


def group_alike(datasets: Sequence[OpenDataset], loading: LoadingResources) -> MixGroups:
    alike: dict[object, list[int]] = {}
    for number, dataset in enumerate(datasets):
        alike.setdefault(_likeness(dataset), []).append(number)
    groups = MixGroups([], np.zeros(len(datasets), np.int16), np.zeros(len(datasets), np.int64))
    for numbers in alike.values():
        joined = _joined([datasets[number] for number in numbers], loading) if len(numbers) > 1 else None
        for members in [numbers] if joined else [[number] for number in numbers]:
            groups.group_of[members] = len(groups.datasets)
            groups.firsts[members[1:]] = np.cumsum([datasets[n].source.layout.rows for n in members[:-1]])
            groups.datasets.append(joined or datasets[members[0]])
    return groups


def _likeness(dataset: OpenDataset) -> object:
    """Fillers, workers, the root of a Read and what ops keep between epochs are each dataset's own."""
    source, layout = dataset.source, dataset.source.layout
    if (
        dataset.fill
        or dataset.waits_for
        or dataset.pipeline.read_bytes
        or not isinstance(source, Cached | Mapped)
    ):
        return dataset
    reading = type(source), layout.sequential, layout.remote, layout.random_access, layout.file_per_row
    return reading, source.columns, repr(dataset.spec.ops), dataset.spec.accept, dataset.pipeline.private


class _NeedsRows(Exception):
    pass


def _joined(members: Sequence[OpenDataset], loading: LoadingResources) -> OpenDataset | None:
    """None if their ops learn from a first row, since each member's may show something else."""

    def refuse() -> NoReturn:
        raise _NeedsRows

    spec, columns, private = members[0].spec, members[0].source.columns, members[0].pipeline.private
    try:
        pipeline = Pipeline(spec.ops, columns, refuse, accept=spec.accept, private=private)
    except _NeedsRows:
        return None
    opened = [member.files for member in members if member.files]
    files = [file for own in opened for file in own.inventory.files()]
    key = hashlib.sha256(
        b"".join(rows_key(m.spec, own) for m, own in zip(members, opened, strict=True))
    ).digest()
    return OpenDataset(
        spec, source_for(Concat([own.reader for own in opened]), files, key, loading), pipeline
    )
