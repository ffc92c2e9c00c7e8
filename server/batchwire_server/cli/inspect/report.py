"""All that `inspect` finds, as the JSON object that docs/cli.md describes. Its keys are public."""

import contextlib
import dataclasses
from typing import Any

import numpy as np

from batchwire import DataError, Dataset, Error
from batchwire._shared.columns import Column, Kind
from batchwire._shared.columns.to_numpy import to_numpy
from batchwire._shared.errors import InvalidRequest
from batchwire_server.base.progress import Progress
from batchwire_server.base.source import Source
from batchwire_server.cli.inspect.encoded import encoding_of, suggested_op
from batchwire_server.cli.inspect.preview import draw_preview
from batchwire_server.cli.inspect.problems import Problems
from batchwire_server.cli.inspect.reading import Inspector
from batchwire_server.cli.inspect.shuffle import rate_shuffle
from batchwire_server.cli.terminal import clipped
from batchwire_server.discovery.describing import take_inventory, without_incompatible_shards
from batchwire_server.engine.datasets.classes import common_classes, served_classes
from batchwire_server.engine.datasets.files import context_for, find_files, open_files, why_empty
from batchwire_server.engine.datasets.open_dataset import OpenFiles
from batchwire_server.engine.datasets.sortedness import sorted_runs
from batchwire_server.formats import ChecksFiles, OpenContext
from batchwire_server.ops import FileScope
from batchwire_server.storage import Access, Storage

SHOWN_ROWS, SHOWN_ITEMS, SHOWN_CHARACTERS = 3, 12, 80
_KEYS = (
    "format",
    "rows",
    "row_bytes",
    "shards",
    "columns",
    "classes",
    "sample",
    "suggested_ops",
    "shuffle",
    "verified_rows",
    "preview",
    "overlong_documents",
)


def examine(
    dataset: Dataset, progress: Progress, *, batch_size: int, verify: bool, preview: str | None
) -> dict[str, Any]:
    storage, problems = Storage(), Problems()
    found: dict[str, Any] = {}
    warnings: list[str] = []
    context = context_for(dataset, storage, Access(), progress)
    opened, opens = open_despite_problems(dataset, context, problems, verify=verify)
    if opened:
        reader, layout = opened.reader, opened.reader.layout
        warnings += reader.warnings
        found.update(
            format=reader.format, rows=layout.rows, row_bytes=layout.row_bytes, shards=_shards(opened)
        )
        found["overlong_documents"] = (
            packed.overlong_documents if (packed := opened.selection.packed) else None
        )
        found["accepted"] = sorted(opened.inventory.accepting(context).accept)
        # A bad row is counted once: by `verify`, by the check of every sample's header, or on the way by.
        passed = Problems() if verify or (reader.layout.file_per_row and problems.count) else problems
        scope = FileScope(storage, Access(), opened.inventory.folders)
        source: Source = reader
        if dataset.context:
            from batchwire_server.cli.inspect.contexts import ContextRows  # which loads the engine

            with problems.noting():
                source = ContextRows(dataset, opened, progress)
        inspector = Inspector(source, (), progress, passed)
        with problems.noting():  # if the ops do not suit, the columns as stored show why
            inspector = Inspector(source, dataset.ops, progress, passed, dataset.accept, scope)
        found["columns"] = list(map(described, inspector.columns))
        found["classes"] = common_classes([dataset], [served_classes(dataset, opened)], [""]) or None
        warnings += [_untyped(column) for column in inspector.columns if _is_raw(column)]
        with problems.noting():
            found |= _sample(inspector, warnings)
        if not layout.rows:
            with problems.noting():
                opened.selection.context.refuse("empty", why_empty(dataset, opened))
        else:
            with problems.noting():
                runs = sorted_runs(opened, progress)
                found["shuffle"] = rate_shuffle(source.layout, opened.inventory.format, runs, batch_size)
        if preview:
            with problems.noting():
                found["preview"] = draw_preview(inspector, preview)
        if verify:
            whole = Inspector(source, inspector.ops, progress, problems, dataset.accept, scope)
            found["verified_rows"] = whole.verify(storage)
    return report_of(found, warnings, problems, opens=opens)


def report_of(
    found: dict[str, Any], warnings: list[str], problems: Problems, *, opens: bool
) -> dict[str, Any]:
    return {
        "ok": not problems.count,
        "opens": opens,
        **dict.fromkeys(_KEYS),
        "accepted": [],
        **found,
        "warnings": warnings,
        "problem_count": problems.count,
        "problems": [{"error": _class(error), "message": text} for text, error in problems.kept.items()],
    }


def open_despite_problems(
    dataset: Dataset, context: OpenContext, problems: Problems, *, verify: bool = False
) -> tuple[OpenFiles | None, bool]:
    """The dataset and True; or else its good shards, if it has any, and False."""
    with problems.noting():
        context = dataclasses.replace(context, report=problems.add)
        inventory, files = take_inventory(dataset, find_files(dataset, context), context), None
        if not all(inventory.groups.values()):
            return None, False
        failure = None
        try:
            files = open_files(dataset, inventory, context)
        except (Error, InvalidRequest) as error:
            failure = error
        opens, earlier = not (failure or problems.count), problems.count
        context = dataclasses.replace(context, report=lambda error: None)  # each refusal has been listed
        # Verifying reads each header anyway.
        if isinstance(inventory.format, ChecksFiles) and (failure or not verify):
            for problem in inventory.format.header_problems(inventory.groups, context):
                problems.add(problem)
        if failure:
            report = problems.add if inventory.format.has_headers else lambda error: None
            inventory = without_incompatible_shards(inventory, context, report)
            if problems.count == earlier:
                raise failure
            with contextlib.suppress(Error, ValueError):
                files = open_files(dataset, inventory, context) if all(inventory.groups.values()) else None
        return files, opens
    return None, False


def _class(error: Exception) -> str:
    """The public class that a loader would raise."""
    return next(kind.__name__ for kind in type(error).__mro__ if kind.__module__ in ("batchwire", "builtins"))


def _shards(opened: OpenFiles) -> dict[str, Any]:
    shards = opened.reader.shards
    smallest, largest = (pick(shards, key=lambda shard: shard.entry.file.size).entry for pick in (min, max))
    return {
        "count": len(shards),
        "bytes": sum(file.size for file in opened.inventory.files()),
        "smallest": {"path": smallest.path, "bytes": smallest.file.size},
        "largest": {"path": largest.path, "bytes": largest.file.size},
    }


def described(column: Column) -> dict[str, Any]:
    return {
        "name": column.name,
        "type": column.describe(),
        "ragged": column.kind is Kind.RAGGED,
        "has_nulls": column.has_nulls,
    }


def _is_raw(column: Column) -> bool:
    return column.dtype in (np.dtype("V1"), np.dtype("V2"))


def _untyped(column: Column) -> str:
    return (
        f"Column {column.name!r} holds raw bytes, which is how numpy saves bfloat16 and float8. "
        f"Name their type, as in ops.Reinterpret({column.name!r}, 'bfloat16')."
    )


def _sample(inspector: Inspector, warnings: list[str]) -> dict[str, Any]:
    """The report's `sample`, and its `suggested_ops` for the files there that no op has decoded."""
    sample, suggested = [], {}
    decoded = {getattr(op, "column", None) for op in inspector.ops if getattr(op, "into", None)}
    for run in inspector.first(SHOWN_ROWS):
        values = {}
        for column in inspector.columns:
            stored = run.rows[column.name]
            try:
                cell = to_numpy(column, stored)[0]
            except DataError as error:  # such as nulls among integers, which Arrow output still gives
                if str(error) not in warnings:
                    warnings.append(str(error))
                cell = _as_python(column, stored)
            values[column.name] = clipped(spelt(cell), SHOWN_CHARACTERS)
            if column.name not in decoded and (op := suggested_op(column.name, cell)):
                suggested[column.name] = op
        sample.append({"index": int(run.numbers[0]), "values": values})
    return {"sample": sample, "suggested_ops": list(suggested.values())}


def _as_python(column: Column, stored: Any) -> Any:
    try:
        return stored[0].as_py() if column.kind is Kind.ARROW else stored[0]
    except (ValueError, ArithmeticError, LookupError):
        return ...


def spelt(cell: Any) -> str:
    """The start of a value, however large it is."""
    match cell:
        case None:
            return "null"
        case bytes() if len(cell) > SHOWN_ITEMS:
            kind = encoding_of(cell)
            return f"{len(cell):,} bytes" + (f" of {kind.title}" if kind else f": {cell[:SHOWN_ITEMS]!r}...")
        case str():
            return repr(str(cell[:SHOWN_CHARACTERS]))
        case dict():
            return "{" + ", ".join(f"{k}: {spelt(v)}" for k, v in list(cell.items())[:SHOWN_ITEMS]) + "}"
        case np.ndarray() if cell.ndim != 1:
            return f"{'x'.join(map(str, cell.shape))} {spelt(cell.flat[: SHOWN_ITEMS + 1])}"
        case np.ndarray() | list() | tuple():
            return (
                "[" + ", ".join([*map(spelt, cell[:SHOWN_ITEMS]), *["..."] * (len(cell) > SHOWN_ITEMS)]) + "]"
            )
        case float() | np.floating():
            return str(float(f"{cell:.6g}"))
    return "..." if cell is ... else str(cell)
