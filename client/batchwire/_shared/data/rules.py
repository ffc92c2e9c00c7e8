"""The versions of the default rules that decide which rows a dataset has, and how steps share them.

A new job gets the latest. A state records its job's, and a loader that loads the state takes them on, so that
the job goes on with exactly the rows that it would have had. docs/states.md lists the differences.
"""

from enum import IntEnum


class Rules(IntEnum):
    V1 = 1
    """The rules of states up to version 3, and of pickles up to version 2."""
    V2 = 2


LATEST_RULES = max(Rules)
