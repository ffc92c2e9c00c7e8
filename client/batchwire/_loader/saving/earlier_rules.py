"""Makes a loader read as the job that saved a state or a pickle did, whatever the defaults have become."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from batchwire import ops
from batchwire._loader.options import Options
from batchwire._loader.saving.state import StateBasis
from batchwire._shared.data.accept import OF_FILES, REFUSALS
from batchwire._shared.data.dataset import (
    Dataset,
    Mix,
    Pack,
    PythonSource,
    Raw,
    datasets_of,
    source_names,
    weights_of,
)
from batchwire._shared.data.pack import is_labels
from batchwire._shared.data.rules import Rules
from batchwire._shared.position import Position

_EARLIER_DEFAULTS: dict[type, dict[str, Any]] = {
    Dataset: {"max_bad": 1.0, "accept": tuple(sorted(REFUSALS)), "_rules": Rules.V1},
    PythonSource: {"sharded": True},
    Raw: {"header_bytes": 0},
    Pack: {"pad": 0, "remainder": "drop"},
    ops.Crop: {"value": 0},
    ops.Image: {"orient": False, "normalized": False},
    ops.Normalize: {"scale": 1.0},
    ops.Pad: {"overlong": "truncate"},
    ops.Tokenize: {"special_tokens": False},
}
"""For each argument that a pickle of format 1 or 2 may lack, the value that gives what those loaders gave."""


def under_rules(options: Options, basis: StateBasis, position: Position) -> Options:
    """The options with a state's rules, or the same object if it has them. A new source keeps its own."""
    data, names = options.data, source_names(options.data)
    saved = {source.name: source.rules for source in position.remix.sources} if position.remix else {}
    datasets = datasets_of(data)
    rules = [saved.get(name, each._rules) for name, each in zip(names, datasets, strict=False)]
    rules = rules or [basis.rules] * len(datasets)
    if basis.rules == options.rules and rules == [dataset._rules for dataset in datasets]:
        return options
    datasets = list(map(_under, datasets, map(Rules, rules)))
    if isinstance(data, Dataset):
        return replace(options, data=datasets[0], rules=Rules(basis.rules))
    pairs = list(zip(datasets, weights_of(data), strict=True))
    mix = Mix(dict(zip(names, pairs, strict=True)) if names else pairs, rows=data.rows)
    return replace(options, data=mix, rules=Rules(basis.rules))


def _under(dataset: Dataset, rules: Rules) -> Dataset:
    """Version 1 refused no folder. The state's fingerprint shows that the files are those that it read."""
    return replace(dataset, _rules=rules, accept=[*dataset.accept, *(OF_FILES if rules is Rules.V1 else ())])


def spell_out_earlier_defaults(options: Options) -> None:
    """For options that have just been unpickled from format 1 or 2, and so are nobody else's."""
    vars(options)["rules"] = Rules.V1
    for dataset in datasets_of(options.data):
        for part in dataset, dataset.source, dataset.format, dataset.pack, *dataset.ops:
            for name, value in _EARLIER_DEFAULTS.get(type(part), {}).items():
                vars(part).setdefault(name, value)
        _pad_labels_as_other_columns(dataset)


def _pad_labels_as_other_columns(dataset: Dataset) -> None:
    """One value used to pad every column, `labels` included. That now takes values by column."""

    def shares_with_labels(columns: str | Sequence[str], later: Sequence[object]) -> bool:
        return not isinstance(columns, str) and any(is_labels(name, later) for name in columns)

    if pack := dataset.pack:
        if isinstance(pack.pad, dict):  # a column that it left out had 0
            vars(pack)["pad"] = dict.fromkeys(pack.columns, 0) | pack.pad
        elif shares_with_labels(pack.column, dataset.ops):
            vars(pack)["pad"] = dict.fromkeys(pack.columns, pack.pad)
    for place, op in enumerate(dataset.ops):
        if isinstance(op, ops.Pad | ops.Crop) and not isinstance(op.value, tuple):
            columns = op.column if isinstance(op, ops.Pad) else op.columns
            if shares_with_labels(columns, dataset.ops[place + 1 :]):
                vars(op)["value"] = tuple((name, op.value) for name in columns)
