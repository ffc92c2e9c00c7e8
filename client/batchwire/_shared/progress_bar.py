"""A progress bar for long scans, shown only on a terminal."""

import contextlib
import os
import sys
import time
from typing import Any, Protocol

QUIET_S = 1.0


class Report(Protocol):
    task: str
    done: int
    total: int


class ProgressBar:
    def __init__(self) -> None:
        self._show_from = time.monotonic() + QUIET_S
        self._bar: Any = None

    def show(self, report: Report) -> None:
        if not report.task or time.monotonic() < self._show_from or not (sys.stderr and sys.stderr.isatty()):
            return
        if self._bar is None or self._bar.desc != f"Batchwire: {report.task}":
            from tqdm import tqdm

            self.close()
            tqdm.monitor_interval = 0  # its thread would outlive the loader
            self._bar = tqdm(
                desc=f"Batchwire: {report.task}",
                total=report.total or None,
                initial=report.done,
                leave=False,
                unit="",
                **_stand_in_size(),
            )
        self._bar.total = report.total or None
        self._bar.update(report.done - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


def _stand_in_size() -> dict[str, Any]:
    """Some terminals, as in containers, give their size as zero, and tqdm then draws nothing."""
    with contextlib.suppress(OSError, ValueError, AttributeError):
        if not all(os.get_terminal_size(sys.stderr.fileno())):
            return {"ncols": 79, "nrows": 24}
    return {}
