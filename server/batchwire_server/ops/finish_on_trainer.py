"""FinishOnTrainer: where a shared server's ops end. See `batchwire._shared.finishing`."""

from batchwire._shared.columns import Rows
from batchwire._shared.finishing import FinishOnTrainer
from batchwire_server.base.rows import Destinations, RowContext
from batchwire_server.ops.stage import Binder, OpInput, Stage


class UnfinishedStage(Stage):
    """Changes nothing, but asks for one step at a time, as the finisher's Map would."""

    per_step = True

    def __init__(self, op: FinishOnTrainer, given: OpInput) -> None:
        self.columns = given.columns

    def apply(self, rows: Rows, context: RowContext, out: Destinations) -> Rows:
        return rows


BINDER = Binder(UnfinishedStage, varying=lambda op, after: None if op.mapped else after)
