"""A dataset or mix as it stood when it was opened, and the plan that describes it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from batchwire import DataError, Dataset, Mix
from batchwire._shared.columns import Column, Kind
from batchwire._shared.columns.to_arrow import arrow_field
from batchwire._shared.wire import describe_columns
from batchwire.v1 import batchwire_pb2 as pb
from batchwire_server.base import limits
from batchwire_server.base.progress import Progress
from batchwire_server.base.source import RowSource
from batchwire_server.engine.datasets.census import Census
from batchwire_server.engine.datasets.families import Families
from batchwire_server.engine.datasets.identity import Identity, fingerprint, identify
from batchwire_server.engine.datasets.open_dataset import OpenDataset
from batchwire_server.order import ORDERS, Order, version_for
from batchwire_server.python import IterableSource


@dataclass(frozen=True)
class IterableSnapshot:
    """An iterable source has no rows to pin, so this only says how to read it."""

    source: IterableSource
    spec: Dataset
    bind: Callable[[RowSource, Progress], OpenDataset]
    """Fixes the ops' types, once there are rows to look at."""
    identity: Identity

    def plan(self, shuffle: pb.Shuffle | None, columns: Sequence[Column] = ()) -> pb.Plan:
        plan = pb.Plan(
            kind=pb.PLAN_KIND_ITERABLE,
            rows=self.source.length,
            digest=self.identity.digest,
            fill_on_error=self.spec.on_error == "fill",
        )
        return describe_columns(plan, columns)


class Snapshot:
    """A dataset or mix as it stood when it was opened. It never changes.

    The streams that read it share it, and `SnapshotCache` keeps it between them.
    """

    def __init__(
        self, datasets: Sequence[OpenDataset], mix: Mix | None, code: Sequence[str], census: Census
    ) -> None:
        self.datasets, self.mix = datasets, mix
        self.layouts = [dataset.source.layout for dataset in datasets]
        self.weights = [weight for _, weight in mix.sources] if mix else None
        self.rows = (mix and mix.rows) or sum(layout.rows for layout in self.layouts)
        limits.enforce(self.rows, limits.DATASET_ROWS, "Rows in an epoch", "Use fewer, and more epochs.")
        self.columns = self._common_columns()
        self.fingerprint = fingerprint(datasets, self.weights, self.rows)
        self.identity = identify(datasets, self.fingerprint, code, census)
        self._readers = [dataset.files.reader for dataset in datasets if dataset.files]
        self.shards = sum(len(reader.shards) for reader in self._readers)

    @cached_property
    def families(self) -> Families:
        return Families(self.datasets)

    def order(self, version: int) -> Order:
        return ORDERS[version](self.layouts, self.weights, self.rows)

    def plan(self, shuffle: pb.Shuffle | None) -> pb.Plan:
        kind = pb.PLAN_KIND_FILES if self._readers else pb.PLAN_KIND_INDEXABLE
        plan = pb.Plan(
            kind=pb.PLAN_KIND_MIX if self.mix else kind,
            rows=self.rows,
            order_version=version_for(self.mix or self.datasets[0].spec),
            order_versions=ORDERS,
            shards=self.shards,
            fingerprint=self.fingerprint,
            digest=self.identity.digest,
            remote=any(layout.remote for layout in self.layouts),
            fill_on_error=any(dataset.fill for dataset in self.datasets),
            warnings=[warning for reader in self._readers for warning in reader.warnings],
        )
        plan.warnings.extend(
            dict.fromkeys(text for dataset in self.datasets for text in dataset.pipeline.warnings)
        )
        if shuffle is not None:
            resolved, warnings = self.order(plan.order_version).resolve(shuffle)
            plan.shuffle.CopyFrom(resolved)
            plan.warnings.extend(warnings)
        return describe_columns(plan, self.columns)

    def _common_columns(self) -> tuple[Column, ...]:
        columns = {column.name: column for column in self.datasets[0].columns}
        for number, (dataset, layout) in enumerate(zip(self.datasets, self.layouts, strict=True)):
            if self.mix and not layout.rows:
                raise DataError(f"Dataset {number} of the mix has no rows to draw. Leave it out.")
            theirs = {column.name: column for column in dataset.columns}
            for name in {**columns, **theirs}:
                ours, other = columns.get(name), theirs.get(name)
                if ours is None or other is None or (common := common_column(ours, other)) is None:
                    raise DataError(
                        f"Column {name!r} is {ours.describe() if ours else 'missing'} in dataset 0 of the "
                        f"mix, but {other.describe() if other else 'missing'} in dataset {number}. "
                        "Make them agree with `columns`, or with ops such as Cast and Rename."
                    )
                columns[name] = common
        return tuple(columns.values())


def common_column(a: Column, b: Column) -> Column | None:
    """One description that suits the values of both, if there is one."""
    if a == b:
        return a
    if a.masked != b.masked:
        return None
    if a.kind == b.kind != Kind.ARROW:
        same = a.dtype == b.dtype and (
            a.kind is Kind.RAGGED or (a.shape, str(a.padding)) == (b.shape, str(b.padding))
        )
        return a if same and (None in (a.arrow_type, b.arrow_type) or a.arrow_type == b.arrow_type) else None
    # Only one of them may be known to have no nulls. The other's form can hold both.
    if Kind.RAGGED not in (a.kind, b.kind) and arrow_field(a).type == arrow_field(b).type:
        return replace(a if a.kind is Kind.ARROW else b, has_nulls=a.has_nulls or b.has_nulls)
    return None
