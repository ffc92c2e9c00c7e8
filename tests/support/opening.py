"""The format layer in this process, for tests with too many cases to send each to a server."""

import dataclasses
import json
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import xxhash

from batchwire import Dataset, Mix
from batchwire._shared.columns.to_arrow import to_arrow
from batchwire._shared.data_messages import data_to_message
from batchwire_server.base.progress import Progress
from batchwire_server.cli import index
from batchwire_server.cli.inspect.problems import Problems
from batchwire_server.cli.inspect.report import open_despite_problems
from batchwire_server.discovery.describing import take_inventory
from batchwire_server.engine.datasets import identity
from batchwire_server.engine.datasets.catalog import Catalog, Grant
from batchwire_server.engine.datasets.files import context_for, find_files, open_files
from batchwire_server.engine.engine import Engine, Resources
from batchwire_server.storage import Access, Storage


def _context(dataset, allow=None, **fields):
    access = Access(allow and tuple(map(str, allow)))
    return dataclasses.replace(context_for(dataset, Storage(), access, Progress()), **fields)


def opened(source, *, ragged=frozenset(), allow=None, memos=None, **options):
    dataset = source if isinstance(source, Dataset) else Dataset(source, **options)
    context = _context(dataset, allow, ragged=ragged, **({"memos": memos} if memos else {}))
    inventory = take_inventory(dataset, find_files(dataset, context), context)
    files = open_files(dataset, inventory, context)
    return SimpleNamespace(
        **vars(files), reader=files.reader, digest=identity._versions_hash(inventory), files=inventory.files()
    )


def source_of(source, *, memory_bytes=1 << 30, **options):
    """As a server with this budget composes it."""
    data = source if isinstance(source, Dataset | Mix) else Dataset(source, **options)
    engine = Engine(Catalog(), Resources(memory_bytes))
    snapshot = engine.snapshots.open(data_to_message(data, str), Grant(Access()), Progress())
    (dataset,) = snapshot.groups.datasets
    return dataset.source


def hold_all(source):
    """The page cache must have the rows already, or they would be read into it in the background."""
    starts = source.layout.section_starts
    source.hold(starts[:-1], starts[1:], owner=source, first=starts[:1])
    return source


def manifest_of(source, **options):
    return index.manifest_of(Dataset(source, **options), Progress())


def signed(manifest):
    """An edited manifest's bytes, with the checksum that its documentation describes."""
    body = {key: value for key, value in manifest.items() if key not in ("batchwire_manifest", "checksum")}
    text = json.dumps(body, sort_keys=True, separators=(",", ":"))
    return json.dumps({**manifest, "checksum": xxhash.xxh3_64_hexdigest(text.encode())}).encode()


def problems_of(source, **options):
    dataset, problems = Dataset(source, **options), Problems()
    open_despite_problems(dataset, _context(dataset), problems)
    return list(problems.kept.values())


def parts_of(reader, part_bytes=1 << 20):
    sections = enumerate(reader.layout.section_rows.tolist())
    return [part for section, rows in sections for part in reader.read(section, 0, rows, part_bytes)]


def columns_of(reader, part_bytes=1 << 20):
    """Every column, whole."""
    parts = parts_of(reader, part_bytes)
    return {name: np.concatenate([part[name] for part in parts]) for name in (parts[0] if parts else ())}


def rows_of(reader, part_bytes=1 << 20):
    """Every row, as a dict of Python values."""
    columns = {column.name: column for column in reader.columns}
    parts = (
        {name: to_arrow(columns[name], cells) for name, cells in part.items()}
        for part in parts_of(reader, part_bytes)
    )
    return [row for part in parts for row in pa.table(part).to_pylist()]
