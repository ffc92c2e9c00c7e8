"""An order: version 99 reads each epoch from its last row to its first. New jobs on one dataset get it."""

import numpy as np

from batchwire_server.order import NEW_JOBS, ORDERS, DrawnRows
from batchwire_server.order.v1.order import OrderV1
from batchwire_server.order.v1.steps import WalkSteps


class Backwards(OrderV1):
    def walk(self, span, stepping, seed):
        return WalkSteps(self, stepping, rows=self.rows, position=span.walk.position)

    def deal(self, position, *, batches, width, share):
        """This rank's share of the places in each of the next global batches."""
        return (position + width * np.arange(batches)[:, None] + np.array(share)).ravel()

    def select(self, slots):
        rows = self.rows - 1 - slots
        return [DrawnRows(rows, occurrences=rows)]


ORDERS.register(99, Backwards)
NEW_JOBS["plain"] = 99
