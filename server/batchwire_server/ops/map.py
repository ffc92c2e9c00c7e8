"""Map: a user's function of each row. Its stage is in `python.map`, since it runs in worker processes."""

from dataclasses import replace

from batchwire import ops
from batchwire._shared.errors import InvalidRequest
from batchwire_server.ops import column_values
from batchwire_server.ops.stage import Binder, OpInput, Stage, unmarked


def map_rows(op: ops.Map, given: OpInput) -> Stage:
    if given.bind_map is None:
        raise InvalidRequest(f"Map({op.f!r}) names a server's code, and inspect runs none. Leave it out.")
    for column in given.columns:
        column_values.require_unpadded(given, column)  # or its width would depend on how the step was split
        if column.jagged:
            raise given.refuse(column, "Jagged has taken it, and must come after every Map.")
    return given.bind_map(op, replace(given, columns=unmarked(given.columns)))


BINDER = Binder(map_rows, varying=lambda op, after: None)
