"""The loader's methods that do not move its position: `schema`, `take`, `locate` and `repr`."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

import numpy as np

from batchwire._loader.driver import Driver
from batchwire._loader.saving.remixing import sources_at
from batchwire._shared import checks as check
from batchwire._shared.data.dataset import ColumnSources, Dataset, Mix, PythonSource, choices_of, source_names
from batchwire._shared.urls import redacted

if TYPE_CHECKING:
    import pyarrow as pa

    from batchwire._loader.session import Session


def schema_of(driver: Driver) -> pa.Schema:
    import pyarrow as pa

    from batchwire._loader.unpack import form_of
    from batchwire._shared.columns import VALID
    from batchwire._shared.columns.to_arrow import arrow_field

    session = driver.current()
    if session.is_iterable:
        raise TypeError(
            "An iterable source's columns are known only from a batch: use batch.to_arrow().schema."
        )
    form = form_of(session.options, session.plan, marks=session.marks_fillers(driver.cursor.position))
    return pa.schema(map(arrow_field, [*form.columns.values(), *[VALID] * form.marks_fillers]))


def take(session: Session, rows: Any, epoch: int) -> Any:
    if session.is_iterable or isinstance(session.options.data, Mix):
        raise TypeError(
            "A Mix and an iterable source have no row numbers of their own. For a row of a mix, make a "
            "loader of its source, and take it from that."
        )
    numbers = np.asarray(rows)
    if numbers.ndim != 1 or not len(numbers) or numbers.dtype.kind not in "iu":
        raise (ValueError if numbers.size == 0 else TypeError)(
            f"take needs a list of row numbers, not {rows!r:.80}."
        )
    for row in numbers[(numbers < 0) | (numbers >= session.plan.rows)][:1]:
        raise ValueError(
            f"There is no row {row}: rows run from 0 to {session.plan.rows - 1:,}, and -1 marks a filler."
        )
    return session.take(numbers.tolist(), epoch)


def locate(session: Session, index: Any, source: Any) -> list[dict[str, Any]]:
    data, names = session.options.data, source_names(session.options.data)
    if session.is_iterable:
        raise TypeError("An iterable source has no stored rows to locate.")
    if source is None and isinstance(data, Mix):
        raise ValueError("In a mix, a row number counts within its source. Pass that too, from batch.source.")
    if isinstance(source, str) and names:
        source = names.index(check.choice("source", source, names))
    source = check.integer(
        "source", 0 if source is None else source, most=len(data.sources) - 1 if isinstance(data, Mix) else 0
    )
    if (index := check.integer("index", index, least=-1)) < 0:
        raise ValueError("Row number -1 marks a filler, which is stored nowhere.")
    return [
        {"shard": os.fsdecode(origin.shard) or None, "row": origin.row}
        | ({"start": origin.start, "stop": origin.stop} if origin.HasField("start") else {})
        for origin in session.origins(source, index)
    ]


def source_counts(driver: Driver) -> dict[str, dict[str, Any]]:
    """For a named mix: what the whole run has drawn from each source, on all ranks."""
    unit = "batches" if driver.options.batching else "rows"
    if not (session := driver.session):
        return {name: {unit: 0, "passes": 0.0} for name in source_names(driver.options.data)}
    sources = sources_at(session.schedule.fix(driver.cursor.position), session.plan.rows)
    return {
        source.name: {unit: source.rows, "passes": source.rows / max(source.size, 1)} for source in sources
    }


def describe(driver: Driver) -> str:
    """The loader's repr. It opens nothing, and shows no credentials."""
    options, position, session = driver.options, driver.cursor.position, driver.session
    shown: dict[str, object] = {"batch_size": options.batching or options.batch_size}
    if options.batch_sampler is not None:
        shown = {"batch_sampler": type(options.batch_sampler).__name__}
    if options.shuffle:
        shown |= {"shuffle": True, "seed": options.seed}
    if session and session.plan.HasField("rows"):
        shown["rows"] = session.plan.rows
    rank, world_size = session.ranks if session else (options.rank, options.world_size)
    if world_size:
        shown |= {"rank": rank, "world_size": world_size}
    addresses = options.server.address or ("embedded",)
    shown |= {"epoch": position.epoch, "step": position.step}
    shown["server"] = addresses[0] if len(addresses) == 1 else list(addresses)
    return (
        f"Loader({_brief(options.data)}, {', '.join(f'{name}={value!r}' for name, value in shown.items())})"
    )


def _brief(data: Dataset | Mix) -> str:
    if isinstance(data, Mix):
        return f"<mix of {_some(source_names(data)) or len(data.sources)}>"
    if isinstance(source := data.source, PythonSource):
        text = f"<{type(source.obj).__name__}>"
    else:
        text = _some(
            [paths[0] for _, paths in source.columns] if isinstance(source, ColumnSources) else source
        )
    steps = ["filter"] * bool(data.filter) + [type(choice).__name__.lower() for choice in choices_of(data)]
    steps += ["pack"] * bool(data.pack) + ["context"] * bool(data.context)
    steps += [type(op).__name__ for op in data.ops[:8]]
    return " | ".join([text, *steps])


def _some(texts: Any) -> str:
    return ", ".join(repr(redacted(text)) for text in texts[:3]) + (
        f" and {len(texts) - 3:,} more" if len(texts) > 3 else ""
    )
