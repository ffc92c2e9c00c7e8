"""How an epoch's rows are cut into batches and steps. The client and the server both count by it.

Every count here is of all the ranks together. `left` is the rows from a position to its epoch's end. Under a
`Batching` each "row" here is one of its batches, and `batch_size` is 1.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from batchwire._shared.data.rules import LATEST_RULES, Rules

if TYPE_CHECKING:
    from batchwire.v1 import batchwire_pb2 as pb


def steps_in(total: int, each: int, *, drop_last: bool) -> int:
    return total // each if drop_last else -(-total // each)


@dataclass(frozen=True)
class Stepping:
    """The sizes of one stream's batches and steps, and what becomes of the last step."""

    batch_size: int
    batches_per_step: int = 1
    rank: int = 0
    world_size: int = 1
    drop_last: bool = False
    pad_last: bool = False
    rules: Rules = LATEST_RULES
    ending: "pb.Ending | None" = None
    """Under a `Batching`, how the server has said that these steps end."""

    @property
    def step_rows(self) -> int:
        """The rows in a whole step on one rank."""
        return self.batch_size * self.batches_per_step

    @property
    def global_batch(self) -> int:
        return self.batch_size * self.world_size

    @property
    def global_step(self) -> int:
        return self.step_rows * self.world_size

    def split(self, rows: int) -> list[int]:
        """The sizes of the batches that these rows make on one rank."""
        whole, rest = divmod(rows, self.batch_size)
        return [self.batch_size] * whole + [rest] * bool(rest)

    def steps(self, left: int) -> int:
        return steps_in(left, self.global_step, drop_last=self.drop_last)

    def short_batches(self, left: int) -> list[int]:
        """The sizes of the global batches that end the epoch, after the whole ones.

        A last batch with fewer rows than there are ranks would leave some rank with none. So, where there
        are rows enough, it and the one before it share their rows.
        """
        rest = left % self.global_batch
        if not rest or self.drop_last:
            return []
        if self.ending:
            return list(self.ending.batches)
        can_share = self.batch_size > 1 and left > rest and not self.pad_last and self.rules > Rules.V1
        if rest >= self.world_size or not can_share:
            return [rest]
        both = self.global_batch + rest
        return [both - both // 2, both // 2]

    def rows_in(self, steps: int, left: int) -> int:
        """The rows that so many steps take."""
        short = self.short_batches(left)
        whole, batches = (left - sum(short)) // self.global_batch, steps * self.batches_per_step
        return min(batches, whole) * self.global_batch + sum(short[: max(batches - whole, 0)])

    def rows_after(self, steps: range, left: int) -> list[int]:
        """The rows that have been taken once each of these steps has. Only the last few can be short."""
        whole, each = self.steps(left) - len(self.short_batches(left)) - 1, self.global_step
        return [(step + 1) * each if step < whole else self.rows_in(step + 1, left) for step in steps]

    def needs_filler(self, left: int) -> bool:
        """Whether the last batch leaves some rank with no row."""
        if self.ending:
            return self.ending.fillers
        return any(rows < self.world_size for rows in self.short_batches(left))

    def end_of_mix(self, rows: int, position: int) -> int:
        """A mix's draws never run out, so its epoch of `rows` goes on until the last step is whole."""
        return position + -(-max(rows - position, 0) // self.global_step) * self.global_step
