"""A loader's state in `Trainer`'s checkpoints, and what is left of a run that resumes from one."""

from __future__ import annotations

import json
import math
from pathlib import Path
from typing import Any, NamedTuple

from batchwire._loader.outputs.accelerate import PreparedLoader
from batchwire._shared.errors import StateMismatch

STATE_FILE = "batchwire_state.json"


class Resumed(NamedTuple):
    epoch: int
    updates_done: int
    """The updates done in that epoch, at the present batch size, ranks and accumulation, rounded down."""
    global_step: int

    def run_length(self, args: Any, updates_per_epoch: int, epochs: int, max_steps: int) -> tuple[int, int]:
        """The epochs and the updates of the whole run, given those of one that starts afresh.

        They differ if an epoch had another number of updates before. `Trainer` stops at whichever of the two
        comes first, and sizes its schedule by the updates.
        """
        surplus = self.global_step - (self.epoch * updates_per_epoch + self.updates_done)
        if args.max_steps <= 0:
            return epochs, max_steps + surplus
        # The spare epoch makes up for the rounding.
        return max(epochs, math.ceil((max_steps - surplus) / updates_per_epoch) + bool(surplus)), max_steps


def save(prepared: PreparedLoader, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / STATE_FILE).write_text(json.dumps({"loader": prepared.state_dict()}))


def resume(prepared: PreparedLoader, folder: Path, accumulation: int) -> Resumed:
    if not (folder / STATE_FILE).exists():
        raise StateMismatch(
            f"{str(folder)!r} holds no loader's state: another trainer wrote it, or the source is an "
            "iterable. To resume the model and start its epoch afresh, set ignore_data_skip=True."
        )
    prepared.load_state_dict(json.loads((folder / STATE_FILE).read_text())["loader"])
    trainer_state = folder / "trainer_state.json"
    global_step = json.loads(trainer_state.read_text())["global_step"] if trainer_state.exists() else 0
    return Resumed(prepared.epoch, prepared.steps_done // accumulation, global_step)
