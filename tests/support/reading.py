"""Ways to drain a loader."""

import warnings

import numpy as np

from batchwire import Loader


def read_all(data, batch_size=7, **options):
    """One epoch as a dict of whole columns, put back into the dataset's order."""
    with Loader(data, batch_size, **options) as loader:
        batches = list(loader)
    if not batches:
        return {}
    index = np.concatenate([batch.index for batch in batches])
    assert sorted(index) == list(range(len(index))), "each row must come exactly once"
    return {name: np.concatenate([batch[name] for batch in batches])[index.argsort()] for name in batches[0]}


def row_numbers(batches):
    """Each batch's row numbers, as lists."""
    return [batch.index.tolist() for batch in batches]


def read_table(data, batch_size=7, **options):
    """One epoch as a list of rows, each a dict of Python values, in the dataset's order."""
    with Loader(data, batch_size, **options) as loader:
        found = [
            pair for b in loader for pair in zip(b.index.tolist(), b.to_arrow().to_pylist(), strict=True)
        ]
    assert sorted(index for index, _ in found) == list(range(len(found))), "each row must come exactly once"
    return [row for _, row in sorted(found, key=lambda pair: pair[0])]


def warnings_of(data, **options):
    """What opening it says."""
    with warnings.catch_warnings(record=True, action="always") as caught, Loader(data, **options) as loader:
        len(loader)
    return [str(warning.message) for warning in caught if warning.category is UserWarning]
