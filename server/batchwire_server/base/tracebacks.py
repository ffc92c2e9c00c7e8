"""Lets an error pass from one thread to another without keeping its job's memory."""

import traceback

from batchwire import Error
from batchwire_server.base.progress import Cancelled


def detached(error: Exception) -> Exception:
    """`error`, with its traceback and its causes turned into a note.

    A traceback keeps every frame's variables, and so windows, buffers and spill files. Stored in an object
    that one of those frames refers to, it is a cycle, which only the garbage collector would free.
    """
    if not isinstance(error, Error | Cancelled):  # the log shows where any other came from
        error.__notes__ = ["It began on another thread:\n" + "".join(traceback.format_exception(error))]
    chain: list[BaseException | None] = [error]
    while chain:
        if (link := chain.pop()) is not None:
            chain += link.__cause__, link.__context__
            link.__traceback__ = link.__cause__ = link.__context__ = None
    return error
