"""Rows to rows: the ops that a dataset lists, with a file for each.

An op is a description in `batchwire.ops`. On opening, its `Binder` makes it a `Stage`, which knows its
input's columns, and a `Pipeline` runs a dataset's stages in order. Random numbers come only from the rows'
keys (`draws`), so no result depends on how a step was split between threads.

`stage` has those types. `column_values`, `numbers` and `ids` have what several ops share, and `history` lets
an op notice a mistake that spans several.
"""

from batchwire_server.ops.pipeline import (
    OPS,
    Pipeline,
    cropped_columns,
    ragged_columns,
    redacting,
    require_one_rate,
)
from batchwire_server.ops.stage import FileScope

__all__ = [
    "OPS",
    "FileScope",
    "Pipeline",
    "cropped_columns",
    "ragged_columns",
    "redacting",
    "require_one_rate",
]
