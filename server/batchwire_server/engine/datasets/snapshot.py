"""A dataset or mix as it stood when it was opened, and the plan that describes it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from batchwire import DataError, Dataset, Mix
from batchwire._shared.columns import Column, Kind
from batchwire._shared.columns.to_arrow import arrow_field
from batchwire._shared.wire import describe_columns
from batchwire.v1 import batchwire_pb2 as pb
from batchwire_server.base import limits
from batchwire_server.base.progress import Progress
from batchwire_server.base.source import RowSource
from batchwire_server.engine.datasets.census import Census
from batchwire_server.engine.datasets.identity import Identity, columns_hash, fingerprint, short_hash
from batchwire_server.engine.datasets.open_dataset import OpenDataset
from batchwire_server.order import ORDERS, Order, version_for
from batchwire_server.order.v1.mixing import whole_weights
from batchwire_server.python import IterableSource


@dataclass(frozen=True)
class Member:
    """One opened dataset."""

    dataset: Dataset
    table: OpenDataset
    fingerprint: str
    digest: str
    definition: str
    shards: int = 0
    warnings: Sequence[str] = ()


@dataclass(frozen=True)
class IterableSnapshot:
    stream: IterableSource
    dataset: Dataset
    bind: Callable[[RowSource, Progress], OpenDataset]
    """Fixes the ops' types, once there are rows to look at."""
    identity: Identity

    def plan(self, shuffle: pb.Shuffle | None, columns: Sequence[Column] = ()) -> pb.Plan:
        plan = pb.Plan(
            kind=pb.PLAN_KIND_ITERABLE,
            rows=self.stream.length,
            digest=self.identity.digest,
            fill_on_error=self.dataset.on_error == "fill",
        )
        return describe_columns(plan, columns)


class Snapshot:
    def __init__(self, members: Sequence[Member], census: Census, mix: Mix | None = None) -> None:
        self.members, self.mix = members, mix
        self.tables = [member.table for member in members]
        self.layouts = [table.source.layout for table in self.tables]
        self.weights = [weight for _, weight in mix.sources] if mix else None
        self.rows = (mix and mix.rows) or sum(layout.rows for layout in self.layouts)
        self.columns = self._common_columns()
        self.fingerprint = self._fingerprint()
        definition = [self.fingerprint, self.rows, [member.definition for member in members]]
        versions = [member.digest for member in members]
        self.identity = Identity(short_hash(versions), short_hash(definition), census)
        self.shards = sum(member.shards for member in members)
        limits.enforce(self.rows, limits.DATASET_ROWS, "Rows in an epoch", "Use fewer, and more epochs.")

    def order(self, version: int) -> Order:
        return ORDERS[version](self.layouts, self.weights, self.rows)

    def plan(self, shuffle: pb.Shuffle | None) -> pb.Plan:
        kind = pb.PLAN_KIND_INDEXABLE if self.tables[0].source.waits else pb.PLAN_KIND_FILES
        plan = pb.Plan(
            kind=pb.PLAN_KIND_MIX if self.mix else kind,
            rows=self.rows,
            order_version=version_for(self.mix or self.members[0].dataset),
            order_versions=ORDERS,
            shards=self.shards,
            fingerprint=self.fingerprint,
            digest=self.identity.digest,
            remote=any(layout.remote for layout in self.layouts),
            fill_on_error=any(table.fill for table in self.tables),
            warnings=[warning for member in self.members for warning in member.warnings],
        )
        plan.warnings.extend(dict.fromkeys(text for table in self.tables for text in table.pipeline.warnings))
        if shuffle is not None:
            resolved, warnings = self.order(plan.order_version).resolve(shuffle)
            plan.shuffle.CopyFrom(resolved)
            plan.warnings.extend(warnings)
        return describe_columns(plan, self.columns)

    def _fingerprint(self) -> dict[str, str]:
        found = fingerprint(
            [member.dataset for member in self.members],
            [member.fingerprint for member in self.members],
            [whole_weights(self.weights), self.rows] if self.weights else None,
        )
        # All that a state can know of a Python object, besides its length.
        if objects := [table.source for table in self.tables if table.source.waits]:
            found["columns"] = short_hash([columns_hash(source.columns) for source in objects])
        return found

    def _common_columns(self) -> tuple[Column, ...]:
        columns = {column.name: column for column in self.tables[0].columns}
        for number, (table, layout) in enumerate(zip(self.tables, self.layouts, strict=True)):
            if self.mix and not layout.rows:
                raise DataError(f"Dataset {number} of the mix has no rows to draw. Leave it out.")
            theirs = {column.name: column for column in table.columns}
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
