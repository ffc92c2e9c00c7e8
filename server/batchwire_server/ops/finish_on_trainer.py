"""FinishOnTrainer: where a shared server's ops end. See `batchwire._shared.children.finishing`."""

from batchwire._shared.children.finishing import FinishOnTrainer
from batchwire._shared.columns import Rows
from batchwire_server.base.rows import Destinations, RowContext
from batchwire_server.ops.map import check_inputs
from batchwire_server.ops.stage import Binder, OpInput, Stage, unmarked


class UnfinishedStage(Stage):
    """It has no columns, since the datasets of a mix need agree only after their Maps.

    The rows pass through it, and `engine.streaming.unfinished` sends them with their own description.
    """

    columns = ()
    per_step = True  # as for any Map, users' code runs no further ahead than `prefetch` steps

    def __init__(self, op: FinishOnTrainer, given: OpInput) -> None:
        if op.mapped:
            check_inputs(given)
        self.dataset, self.place, self.inputs = op.dataset, given.place, unmarked(given.columns)
        self.history = given.history

    def apply(self, rows: Rows, context: RowContext, out: Destinations) -> Rows:
        return rows


BINDER = Binder(UnfinishedStage, varying=lambda op, after: None if op.mapped else after)
