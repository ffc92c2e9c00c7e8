"""Rename: a column under another name."""

import dataclasses

from batchwire import ops
from batchwire._shared.columns import Rows
from batchwire_server.base.rows import Destinations, RowContext
from batchwire_server.ops.stage import Binder, OpInput, Stage


class RenameStage(Stage):
    def __init__(self, op: ops.Rename, given: OpInput) -> None:
        column = given.column(op.old)
        self.renames = {op.old: op.new}
        if op.new != op.old:
            given.require_unused(op.new)
        renamed = (dataclasses.replace(c, name=op.new) if c is column else c for c in given.columns)
        self.columns = tuple(
            dataclasses.replace(c, lengths=op.new) if c.lengths == op.old else c for c in renamed
        )

    def apply(self, rows: Rows, context: RowContext, out: Destinations) -> Rows:
        return {self.renames.get(name, name): values for name, values in rows.items()}


BINDER = Binder(
    RenameStage, varying=lambda op, after: after - {op.old, op.new} | ({op.old} if op.new in after else set())
)
