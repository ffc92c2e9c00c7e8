"""A dataset or mix as it stood when it was opened, and the plan that describes it."""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from batchwire import DataError, Dataset, Mix
from batchwire._shared.columns import Column, Kind
from batchwire._shared.columns.json_text import JSON, json_holds
from batchwire._shared.columns.to_arrow import arrow_field
from batchwire._shared.data.accept import how_to_accept
from batchwire._shared.data.dataset import batching_of, order_name, rules_of, source_names, weights_of
from batchwire._shared.data.rules import Rules
from batchwire._shared.errors import InvalidRequest
from batchwire._shared.version import PROTOCOL, VERSION
from batchwire._shared.wire import describe_columns
from batchwire.v1 import batchwire_pb2 as pb
from batchwire_server.base import limits
from batchwire_server.base.kernel.compiled import slow_path
from batchwire_server.base.progress import Progress
from batchwire_server.base.source import Source
from batchwire_server.engine.datasets.classes import common_classes
from batchwire_server.engine.datasets.file_set import FileSet
from batchwire_server.engine.datasets.identity import (
    Identity,
    block_key,
    fingerprint,
    identify,
    source_fingerprint,
)
from batchwire_server.engine.datasets.mix_groups import MixGroups
from batchwire_server.engine.datasets.open_dataset import OpenDataset
from batchwire_server.engine.datasets.sortedness import sorted_runs
from batchwire_server.formats import tokenized
from batchwire_server.formats.row_groups.types import has_json, has_struct
from batchwire_server.ops import require_one_rate
from batchwire_server.order import NEW_JOBS, ORDERS, Order, OrderInputs, SortedRuns, plain_order_name
from batchwire_server.order.spans import stepping_of, steps_of
from batchwire_server.order.v6.order import OrderV6
from batchwire_server.order.v6.pools import BatchKeys
from batchwire_server.order.v6.steps import BatchSteps
from batchwire_server.python.iterable import IterableSource

MOST_WARNINGS = 20  # of a mix's files, whose many sources may all be alike


@dataclass(frozen=True)
class IterableSnapshot:
    """An iterable source has no rows to pin, so this only says how to read it."""

    source: IterableSource
    spec: Dataset
    bind: Callable[[Source, Progress], OpenDataset]
    """Fixes the ops' types, once there are rows to look at."""
    identity: Identity
    private: bool
    """Whether its errors must give no cause."""

    def plan(self, bound: OpenDataset | None = None) -> pb.Plan:
        plan = pb.Plan(
            kind=pb.PLAN_KIND_ITERABLE,
            rows=self.source.length,
            order_version=NEW_JOBS[order_name(self.spec)],
            digest=self.identity.digest,
            release=VERSION,
            protocol=PROTOCOL,
            slow_path=slow_path(),
            fill_on_error=self.spec.on_error == "fill",
        )
        plan.unfinished.extend(map(_unfinished, [bound] if bound and bound.unfinished else []))
        return describe_columns(plan, bound.columns if bound and not bound.unfinished else ())

    def answer(self, request: pb.OpenRequest, progress: Progress) -> pb.Plan:
        return self.plan()


class Snapshot:
    """A dataset or mix as it stood when it was opened. It never changes.

    The streams that read it share it, and `SnapshotCache` keeps it between them.
    """

    def __init__(
        self,
        datasets: Sequence[OpenDataset],
        mix: Mix | None,
        code: Sequence[str],
        file_set: FileSet,
        group: Callable[[], MixGroups],
    ) -> None:
        self.datasets, self.mix, self._group = datasets, mix, group
        self.unfinished = datasets[0].unfinished
        if any(dataset.unfinished != self.unfinished for dataset in datasets):
            raise InvalidRequest("FinishOnTrainer must be the last op of every dataset, or of none.")
        self.layouts = [dataset.source.layout for dataset in datasets]
        self.weights = weights_of(mix) if mix else None
        self.names = source_names(mix) if mix else []
        self.rows = (mix and mix.rows) or sum(layout.rows for layout in self.layouts)
        limits.enforce(self.rows, limits.DATASET_ROWS, "Rows in an epoch", "Use fewer, and more epochs.")
        self.columns = self._common_columns()
        titles = [_title(number, self.names) for number in range(len(datasets))]
        self.classes = common_classes([d.spec for d in datasets], [d.classes for d in datasets], titles)
        self._require_one_tokenizer()
        require_one_rate(dataset.pipeline for dataset in datasets)
        self.fingerprint = fingerprint(datasets, self.weights, self.rows, self.names)
        self.identity = identify(datasets, self.fingerprint, code, file_set, self.names)
        self._readers = [dataset.files.reader for dataset in datasets if dataset.files]
        self.shards = sum(len(reader.shards) for reader in self._readers)
        batching = batching_of(datasets[0].spec)
        self._batch_keys = [
            (dataset.files and dataset.files.batch_keys) or BatchKeys(batching)
            for dataset in datasets
            if batching
        ]
        self._sampled: list[SortedRuns | None] = []
        """Empty until a shuffle has asked whether the rows are sorted."""

    @cached_property
    def groups(self) -> MixGroups:
        return self._group()

    @property
    def nbytes(self) -> int:
        """A rough count of what it keeps in memory."""
        return sum(dataset.files.nbytes for dataset in self.datasets if dataset.files)

    def stands_for(self, later: "Snapshot") -> bool:
        """Whether a later opening of the same request, which has the same digest, is in no way different.

        Python's workers may have been replaced in between, so a snapshot that has any stands for no other.
        """
        return (
            all(
                ours.files
                and theirs.files
                and not ours.pipeline.waits_for
                and ours.files.inventory == theirs.files.inventory
                for ours, theirs in zip(self.datasets, later.datasets, strict=True)
            )
            and self.plan() == later.plan()
        )

    def _sorted_runs(self, progress: Progress) -> SortedRuns | None:
        if not self._sampled:
            files = self.datasets[0].files
            self._sampled = [sorted_runs(files, progress) if files else None]
        return self._sampled[0]

    def order(self, version: int, progress: Progress) -> Order:
        if version in (NEW_JOBS["sorted"], NEW_JOBS["large"]) and self.mix:
            raise InvalidRequest(f"Order {version} is not for a mix.")
        runs = self._sorted_runs(progress) if version == NEW_JOBS["sorted"] else None
        block_keys, shares = list(map(block_key, self.names, self.datasets)), self.datasets[0].row_shares
        inputs = OrderInputs(self.names, block_keys, shares, runs, self._batch_keys, progress)
        return ORDERS[version](self.layouts, self.weights, self.rows, inputs)

    def answer(self, request: pb.OpenRequest, progress: Progress) -> pb.Plan:
        if request.HasField("span"):
            stepping, order = stepping_of(request.start), self.order(NEW_JOBS["batched"], progress)
            steps = steps_of(request.span, order, stepping, request.start.seed)
            ending = steps.ending if isinstance(steps, BatchSteps) else None
            return pb.Plan(release=VERSION, protocol=PROTOCOL, ending=ending)
        if not request.HasField("locate"):
            return self._planned(request.shuffle if request.HasField("shuffle") else None, progress)
        source, row = request.locate.source, request.locate.row
        if source >= len(self.datasets) or row >= self.layouts[source].rows:
            rows = self.layouts[source].rows if source < len(self.datasets) else 0
            raise InvalidRequest(f"There is no row {row:,} to locate: that dataset has {rows:,}.")
        plan = pb.Plan(release=VERSION, protocol=PROTOCOL)
        for shard, stored_row, tokens in self.datasets[source].origins(row):
            start, stop = tokens or (None, None)
            plan.origins.add(shard=os.fsencode(shard), row=stored_row, start=start, stop=stop)
        return plan

    def _planned(self, shuffle: pb.Shuffle | None, progress: Progress) -> pb.Plan:
        """The plan, with all that depends on the order."""
        plan, data = self.plan(), self.mix or self.datasets[0].spec
        name, sorting = order_name(data), "plain"
        if (
            shuffle is not None
            and name in ("plain", "batched")
            and not self.mix
            and rules_of(data) > Rules.V1
        ):
            sorting = plain_order_name(self.layouts[0], shuffle, lambda: self._sorted_runs(progress))
        plan.order_version = NEW_JOBS[sorting if name == "plain" else name]
        order = self.order(plan.order_version, progress)
        if shuffle is not None:
            if sorting == "sorted":
                order.inputs = replace(order.inputs, sorted_runs=self._sorted_runs(progress))
            shuffle, warnings = order.resolve(shuffle)
            plan.shuffle.CopyFrom(shuffle)
            plan.warnings.extend(warnings)
            for source, grain in zip(plan.sources, order.source_grains(shuffle), strict=True):
                source.grain.CopyFrom(grain)
        if isinstance(order, OrderV6):
            plan.batches, counts = order.batches(shuffle)
            for source, count in zip(plan.sources, counts, strict=False):
                source.batches = count
        return plan

    def plan(self) -> pb.Plan:
        kind = pb.PLAN_KIND_FILES if self._readers else pb.PLAN_KIND_INDEXABLE
        plan = pb.Plan(
            kind=pb.PLAN_KIND_MIX if self.mix else kind,
            rows=self.rows,
            order_versions=ORDERS,
            shards=self.shards,
            classes=self.classes,
            fingerprint=self.fingerprint,
            digest=self.identity.digest,
            file_keys=self.identity.file_set.file_keys,
            release=VERSION,
            protocol=PROTOCOL,
            slow_path=slow_path(),
            remote=any(layout.remote for layout in self.layouts),
            fill_on_error=any(dataset.fill for dataset in self.datasets),
            warnings=[*dict.fromkeys(text for reader in self._readers for text in reader.warnings)][
                :MOST_WARNINGS
            ],
        )
        for dataset, layout in zip(self.datasets if self.names else (), self.layouts, strict=False):
            plan.sources.add(
                rows=layout.rows, fingerprint=source_fingerprint(dataset), contents=dataset.contents
            )
        plan.unfinished.extend(map(_unfinished, self.datasets if self.unfinished else ()))
        return describe_columns(plan, self.columns)

    def _require_one_tokenizer(self) -> None:
        if not self.mix or any("mixed_tokenizers" in dataset.spec.accept for dataset in self.datasets):
            return
        places = (
            (made, f"dataset {_title(number, self.names)} of the mix")
            for number, dataset in enumerate(self.datasets)
            if dataset.files
            for made in tokenized.tokenizers_of(dataset.files.reader)
        )
        if problem := tokenized.clash(places):
            raise DataError(f"{problem} {how_to_accept('mixed_tokenizers')}")

    def _common_columns(self) -> tuple[Column, ...]:
        for number, layout in enumerate(self.layouts):
            if self.weights and self.weights[number] and not layout.rows:
                title = _title(number, self.names)
                raise DataError(f"Dataset {title} of the mix has no rows to draw. Leave it out.")
        # Unfinished datasets need agree only after their Maps.
        return () if self.unfinished else common_columns(dict(enumerate(self.datasets)), self.names)


def _unfinished(dataset: OpenDataset) -> pb.Unfinished:
    spec, plan = dataset.spec, pb.Plan(rows=dataset.source.layout.rows, fill_on_error=dataset.fill)
    return pb.Unfinished(
        plan=describe_columns(plan, dataset.columns),
        ops=len(spec.ops) - 1,
        history=json.dumps(dataset.pipeline.history),
        max_bad=spec.max_bad,
        accept=spec.accept,
    )


def _title(number: int, names: Sequence[str]) -> str:
    return repr(names[number]) if names else str(number)


def common_columns(datasets: Mapping[int, OpenDataset], names: Sequence[str]) -> tuple[Column, ...]:
    """The columns of a mix. `datasets` are by their place in it, and `names` is empty if it has none."""
    first = min(datasets)
    columns = {column.name: column for column in datasets[first].columns}
    for number, dataset in datasets.items():
        theirs = {column.name: column for column in dataset.columns}
        for name in {**columns, **theirs}:
            ours, other = columns.get(name), theirs.get(name)
            if ours is None or other is None or (common := common_column(ours, other)) is None:
                raise DataError(
                    f"Column {name!r} is {ours.describe() if ours else 'missing'} in dataset "
                    f"{_title(first, names)} of the mix, but {other.describe() if other else 'missing'} in "
                    f"dataset {_title(number, names)}. Make them agree with `columns`, or with ops such as "
                    "Cast and Rename."
                )
            columns[name] = common
    return tuple(columns.values())


def common_column(a: Column, b: Column) -> Column | None:
    """One description that suits the values of both, if there is one."""
    if a == b:
        return a
    if (a.masked, a.jagged) != (b.masked, b.jagged):
        return None
    if a.kind == b.kind != Kind.ARROW:
        same = a.dtype == b.dtype and (
            a.kind is Kind.RAGGED
            or (a.shape, str(a.padding), a.pads_left) == (b.shape, str(b.padding), b.pads_left)
        )
        if not (same and (None in (a.arrow_type, b.arrow_type) or a.arrow_type == b.arrow_type)):
            return None
        lengths = "" if a.role and b.role and a.lengths != b.lengths else a.lengths or b.lengths
        role = "packed" if b.role == "packed" else a.role or b.role
        pad_token = a.pad_token if a.pad_token == b.pad_token else None
        return replace(a, role=role, lengths=lengths, pad_token=pad_token)
    # Only one of them may be known to have no nulls. The other's form can hold both.
    if Kind.RAGGED not in (a.kind, b.kind) and arrow_field(a).type == arrow_field(b).type:
        return replace(a if a.kind is Kind.ARROW else b, has_nulls=a.has_nulls or b.has_nulls)
    # Objects whose keys or types differ between the datasets, as they may between one dataset's lines.
    kinds = [column.arrow_type for column in (a, b)]
    if None not in kinds and all(map(json_holds, kinds)) and any(has_struct(k) or has_json(k) for k in kinds):
        return Column(a.name, Kind.ARROW, arrow_type=JSON, masked=a.masked)
    return None
