"""What the commands put on a screen. Names and values come from files, so none is trusted."""

import contextlib
import shutil
import sys
import textwrap
import threading
from collections.abc import Iterator, Sequence
from typing import TextIO

from batchwire._shared.progress_bar import ProgressBar
from batchwire_server.base.progress import Progress

_REDRAW_S = 0.1
AS_FLAGS = (
    "On the command line, `format` is --format NAME; `columns` is --columns A,B; "
    "`accept` is --accept NAME; an op is --op 'Name(\"column\")'."
)
"""Errors give their advice in Python, and this translates it."""


def printable(text: str) -> str:
    """One line, with every control character spelt out."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def say(text: str, file: TextIO | None = None) -> None:
    file = file or sys.stdout
    text, encoding = "\n".join(map(printable, text.split("\n"))), file.encoding or "ascii"
    print(text.encode(encoding, "backslashreplace").decode(encoding), file=file, flush=True)


def clipped(text: str, width: int) -> str:
    return text if len(text) <= width else text[: width - 3] + "..."


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def table(rows: Sequence[Sequence[str]], indent: str = "  ") -> list[str]:
    rows = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, cells)) for cells in zip(*rows, strict=True)]
    return [indent + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def wrapped(text: str, lead: str = "") -> list[str]:
    """A path is never broken at a hyphen or cut, so that it can be copied."""
    return textwrap.wrap(
        printable(text.replace("\n", " ")),
        screen_width(),
        initial_indent=lead,
        subsequent_indent=" " * len(lead),
        break_long_words=False,
        break_on_hyphens=False,
    )


def screen_width() -> int:
    return max(60, min(shutil.get_terminal_size((120, 0)).columns, 160))


@contextlib.contextmanager
def showing_progress() -> Iterator[Progress]:
    """A `Progress` that is drawn, if the work is long and stderr is a terminal."""
    progress, finished = Progress(), threading.Event()

    def draw() -> None:
        with contextlib.closing(ProgressBar()) as bar:
            while not finished.wait(_REDRAW_S):
                bar.show(progress)

    thread = threading.Thread(target=draw, name="progress", daemon=True)
    thread.start()
    try:
        yield progress
    finally:
        progress.cancelled = True  # so that after Ctrl-C the other threads stop too
        finished.set()
        thread.join()
