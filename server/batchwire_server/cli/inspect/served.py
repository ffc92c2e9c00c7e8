"""`inspect --server`: the same report, as far as a plan and a loader's batches can fill it in."""

import contextlib
import dataclasses
import itertools
import warnings
from typing import Any

import numpy as np

from batchwire import Batch, DataError, Dataset, Denied, Error, Loader, Server, Unavailable
from batchwire._shared.columns import VALID, jagged_names
from batchwire._shared.data_messages import data_to_message
from batchwire._shared.wire import columns_of
from batchwire._transport.channels import Endpoint
from batchwire.v1 import batchwire_pb2 as pb
from batchwire_server.base.progress import Progress
from batchwire_server.cli import remote
from batchwire_server.cli.inspect.problems import Problems
from batchwire_server.cli.inspect.reading import VARYING_ROWS, VERIFY_BYTES
from batchwire_server.cli.inspect.report import SHOWN_CHARACTERS, SHOWN_ROWS, described, report_of, spelt
from batchwire_server.cli.terminal import clipped

MOST_ROWS = 1 << 16
"""The most rows in one batch of `--verify`."""


def examine_served(dataset: Dataset, address: str, progress: Progress, *, verify: bool) -> dict[str, Any]:
    """A server that cannot be used is an error. Whatever it says of the data is a problem."""
    server, problems = remote.server_at(address), Problems()
    try:
        plan = _plan(dataset, server, progress)
    except (Denied, Unavailable):
        raise
    except (Error, ValueError) as error:
        problems.add(error)
        return report_of({}, [], problems, opens=False)
    dataset = dataclasses.replace(dataset, _batching=None)  # which the plan has checked
    columns = columns_of(plan) if plan.columns else ()
    found: dict[str, Any] = {
        "rows": plan.rows if plan.HasField("rows") else None,
        "shards": {"count": plan.shards, "bytes": None, "smallest": None, "largest": None},
        "columns": list(map(described, columns)),
        "classes": list(plan.classes) or None,
    }
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        with problems.noting():
            found["sample"] = _sample(dataset, server)
        if verify:
            fixed = bool(columns) and all(column.fixed for column in columns)
            each = VERIFY_BYTES // max(1, sum(c.row_bytes for c in columns if c.fixed))
            progress.begin("verifying rows", plan.rows)
            batch_size = max(1, min(each, MOST_ROWS if fixed else VARYING_ROWS))
            found["verified_rows"] = _verify(dataset, server, batch_size, progress, problems)
    said = dict.fromkeys([*plan.warnings, *(str(warning.message) for warning in caught)])
    return report_of(found, list(said), problems, opens=True)


def _plan(dataset: Dataset, server: Server, progress: Progress) -> pb.Plan:
    """The plan from the first replica that answers."""

    def show(report: pb.Progress) -> None:
        progress.task, progress.done, progress.total = report.task, report.done, report.total

    endpoints, unresolved = Endpoint.resolve(server)
    request, failures = pb.OpenRequest(data=data_to_message(dataset, str)), list(unresolved)
    for endpoint in endpoints:
        try:
            return remote.follow(endpoint, "Open", request, "plan", show, server.timeout_s)
        except (Unavailable, OSError) as error:
            failures.append(f"{endpoint.target}: {error}")
    raise Unavailable("\n".join(failures))


def _sample(dataset: Dataset, server: Server) -> list[dict[str, Any]]:
    with Loader(dataset, 1, rank=0, world_size=1, server=server) as loader:
        good = (batch for batch in loader if batch.valid.all())
        try:
            return [_shown(batch.index[0], _by_row(batch)) for batch in itertools.islice(good, SHOWN_ROWS)]
        except DataError as error:
            unconverted = error
    # Nulls among integers have no numpy form, and yet are no fault of the data.
    with Loader(dataset, 1, rank=0, world_size=1, server=server, output="arrow") as loader:
        rows = [batch.to_pydict() for batch in itertools.islice(loader, SHOWN_ROWS)]
    warnings.warn(str(unconverted), stacklevel=1)
    return [_shown(index, row) for index, row in enumerate(rows)]


def _by_row(batch: Batch) -> dict[str, Any]:
    """A batch of one row, with each Jagged column as a list again."""
    names = [name for name in batch.to_arrow().schema.names if name != VALID.name]
    return {name: batch[name] if name in batch else [batch[jagged_names(name)[0]]] for name in names}


def _shown(index: int, batch: Any) -> dict[str, Any]:
    values = {name: clipped(spelt(column[0]), SHOWN_CHARACTERS) for name, column in batch.items()}
    return {"index": int(index), "values": values}


def _verify(dataset: Dataset, server: Server, batch_size: int, progress: Progress, problems: Problems) -> int:
    """Reads in the stored order, so a filler's place is the number of the row that it stands for."""
    filling, read, good = dataclasses.replace(dataset, on_error="fill", max_bad=1), 0, 0
    loader = Loader(filling, batch_size, rank=0, world_size=1, server=server, output="arrow")
    with problems.noting(), contextlib.closing(loader):
        for batch in loader:
            bad = np.flatnonzero(~batch["_valid"].to_numpy(zero_copy_only=False))
            for row in (read + bad).tolist():
                problems.add(
                    DataError(
                        f"Cannot use row {row:,}. The server's log names its shard, and a Loader that does "
                        "not fill says why."
                    )
                )
            read, good = read + batch.num_rows, good + batch.num_rows - len(bad)
            progress.advance(batch.num_rows)
    return good
