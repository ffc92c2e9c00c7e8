"""A Flight ticket: JSON that says what a `Loader`'s arguments would. The loader's own code checks it."""

import json
from dataclasses import dataclass, replace
from typing import Any

from batchwire import Batching, Dataset, Mix, Shuffle
from batchwire._shared import checks as check
from batchwire._shared.errors import checking_request
from batchwire._shared.position import Lanes, Position
from batchwire._shared.spec import ReadSpec, as_shuffle, sizing
from batchwire._shared.stepping import Stepping
from batchwire._shared.wire import epoch_size, first_remix, grain_of, walk_span
from batchwire.v1 import batchwire_pb2 as pb
from batchwire_server.base import limits
from batchwire_server.config import datasets
from batchwire_server.config.tables import ConfigTable, at, decode

_DATASET_KEYS = ("dataset", "source", *datasets.OPTIONS)
_DEFAULTS: dict[str, Any] = {
    "seed": 0,
    "drop_last": False,
    "pad_last": False,
    "rank": None,
    "world_size": None,
    "lanes": None,
    "meta_columns": False,
}
_KEYS = (*_DATASET_KEYS, "mix", "mix_rows", "batch_size", *_DEFAULTS, "shuffle", "epoch", "step", "digest")


@dataclass(frozen=True)
class Ticket:
    spec: ReadSpec
    epoch: int
    step: int
    digest: str | None

    def epoch_size(self, plan: pb.Plan) -> int:
        """What its positions count up to."""
        return self.spec.epoch_rows(epoch_size(plan), self.spec.world_size or 1)

    def stepping(self, plan: pb.Plan) -> Stepping:
        return replace(self.spec.stepping(), ending=plan.ending if plan.HasField("ending") else None)

    def span(self, plan: pb.Plan, step: int) -> pb.Span:
        """The rest of its epoch, from this step."""
        spec, ranks, size = self.spec, self.spec.world_size or 1, self.epoch_size(plan)
        lanes = Lanes.cut(epoch_size(plan), count=spec.lanes or ranks, global_batch=spec.step_rows * ranks)
        first_draw = self.epoch * size if spec.endless else None
        limits.enforce(first_draw or 0, check.MAX_INTEGER, "Rows drawn from a mix", "Lower the epoch.")
        consumed, remix = self.stepping(plan).rows_in(step, size), first_remix(spec.data, plan)
        return walk_span(
            Position(
                self.epoch,
                consumed,
                step,
                lanes=lanes,
                grain=grain_of(plan),
                remix=remix,
                first_draw=first_draw,
            )
        )


def parse_ticket(data: bytes) -> Ticket:
    with checking_request(), at("The ticket"):
        try:
            top = ConfigTable(json.loads(decode(data), object_pairs_hook=_without_repeats), "", _KEYS)
        except (json.JSONDecodeError, RecursionError) as error:
            example = '{"dataset": "train", "batch_size": 256}'
            raise ValueError(f"It must be JSON, such as {example}: {error}.") from None
        size = top.get("batch_size", int, dict, default=1)
        spec = ReadSpec(
            data=_data(top),
            **sizing(datasets.built(Batching, size, "batch_size") if isinstance(size, dict) else size),
            shuffle=as_shuffle(_shuffle(top)),
            **{
                key: top.get(key, bool if value is False else int, default=value)
                for key, value in _DEFAULTS.items()
            },
        )
        epoch, step = (check.integer(key, top.get(key, int, default=0)) for key in ("epoch", "step"))
        return Ticket(spec, epoch, step, top.get("digest", str))


def _data(top: ConfigTable) -> Dataset | Mix:
    if top.one_of("dataset", "source", "mix") != "mix":
        if "mix_rows" in top.values:
            raise ValueError("mix_rows needs mix.")
        return _dataset(top)
    if misplaced := top.values.keys() & set(datasets.OPTIONS):
        raise ValueError(f"{min(misplaced)} belongs in each entry of mix.")
    entries = top.need("mix", list)
    limits.enforce(len(entries), limits.MIX_SOURCES, "Datasets in a mix", "Join some of them.")
    members = [
        ConfigTable(entry, f"mix[{n}]", (*_DATASET_KEYS, "weight", "name")) for n, entry in enumerate(entries)
    ]
    pairs, rows = [(_dataset(m), m.need("weight", int, float)) for m in members], top.get("mix_rows", int)
    if not any("name" in member.values for member in members):
        return Mix(pairs, rows=rows)
    return Mix(
        _without_repeats([(m.need("name", str), pair) for m, pair in zip(members, pairs, strict=True)]),
        rows=rows,
    )


def _dataset(table: ConfigTable) -> Dataset:
    named = table.one_of("dataset", "source") == "dataset"
    source = table.need("dataset", str) if named else datasets.source_of(table)
    return datasets.dataset_of(table, source, folder=None)


def _shuffle(top: ConfigTable) -> Shuffle | bool:
    given = top.get("shuffle", bool, dict, default=False)
    if isinstance(given, bool):
        return given
    return Shuffle(
        **ConfigTable(given, "shuffle", ("window_rows", "block_rows", "weights", "balance")).values
    )


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"The key {key!r} is given twice.")
        found[key] = value
    return found
