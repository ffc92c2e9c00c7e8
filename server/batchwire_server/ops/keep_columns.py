"""KeepColumns: the server's own op, by which a caller's `columns` narrow what an operator's Map has made."""

from dataclasses import dataclass

from batchwire import ops
from batchwire._shared.columns import Rows, unknown_column
from batchwire_server.base.rows import Destinations, RowContext
from batchwire_server.ops.stage import Binder, OpInput, Stage


@dataclass(frozen=True)
class KeepColumns(ops.Op):
    columns: tuple[str, ...]


class KeepColumnsStage(Stage):
    def __init__(self, op: KeepColumns, given: OpInput) -> None:
        known = {column.name: column for column in given.columns}
        for name in op.columns:
            if name not in known:
                raise unknown_column(name, known, "the dataset")
        self.columns = tuple(known[name] for name in op.columns)

    def apply(self, rows: Rows, context: RowContext, out: Destinations) -> Rows:
        return {column.name: rows[column.name] for column in self.columns}


BINDER = Binder(KeepColumnsStage)
