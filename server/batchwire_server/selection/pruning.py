"""Which shards lie in partitions that a filter rules out, going by their paths alone."""

from collections.abc import Sequence

import pyarrow as pa

from batchwire._shared.columns import Column, Kind
from batchwire._shared.data.filters import Filter
from batchwire_server.formats.row_groups.header import schema_from_text
from batchwire_server.formats.row_groups.partitions import Partitions, logged_values
from batchwire_server.formats.row_groups.reading import bounds_of
from batchwire_server.selection.conditions import Predicate
from batchwire_server.storage import Entry


def may_match(entries: Sequence[Entry], filter: Filter) -> list[bool]:
    """Whether each shard may match. If none may, the first is kept, to give the dataset its columns."""
    names = {name for clause in filter for name, _, _ in clause}
    partitions = Partitions(entries)
    values: list[dict[str, pa.Scalar]] = [{} for _ in entries]
    for key in names.intersection(partitions.keys):
        for shard, value in partitions.values(key).items():
            values[shard][key] = value
    schemas: dict[str, pa.Schema] = {}
    for shard, facts in enumerate(dict(entry.facts) for entry in entries):
        if table := facts.get("table"):
            schema = schemas[table] = schemas.get(table) or schema_from_text(table)
            values[shard] = {k: v for k, v in logged_values(facts["partition"], schema).items() if k in names}

    predicates: dict[tuple[Column, ...], Predicate] = {}

    def is_possible(known: dict[str, pa.Scalar]) -> bool:
        columns = tuple(Column(name, Kind.ARROW, arrow_type=value.type) for name, value in known.items())
        if columns not in predicates:  # a condition on any other column may hold
            decidable = tuple(tuple(each for each in clause if each[0] in known) for clause in filter)
            predicates[columns] = Predicate(decidable, columns, partitions.dates)
        bounds = {column.name: bounds_of(known[column.name], column) for column in columns}
        return predicates[columns].verdict(bounds) is not False

    kept = list(map(is_possible, values))
    return kept if any(kept) else [not number for number in range(len(kept))]
