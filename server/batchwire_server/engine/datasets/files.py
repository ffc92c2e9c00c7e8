"""From a dataset's description to a reader of its rows. The opener and the commands both come this way."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from batchwire import Batching, DataError, Dataset, Error, LimitExceeded, ops
from batchwire._shared import checks as check
from batchwire._shared.data.batching import grouping_columns
from batchwire._shared.data.dataset import batching_of, choices_of, may_prune, rules_of, weighing_of
from batchwire._shared.data.filters import meaning_of
from batchwire._shared.errors import InvalidRequest
from batchwire_server.base import limits
from batchwire_server.base.progress import Progress
from batchwire_server.discovery.describing import take_inventory
from batchwire_server.discovery.inventory import WHOLE, Inventory
from batchwire_server.discovery.listing import Listing, list_files
from batchwire_server.engine.datasets import identity
from batchwire_server.engine.datasets.classes import require_classes
from batchwire_server.engine.datasets.open_dataset import OpenFiles
from batchwire_server.formats import OpenContext, Reader
from batchwire_server.ops import cropped_columns, ragged_columns
from batchwire_server.order.v3.row_shares import RowShares
from batchwire_server.order.v6.pools import BatchKeys
from batchwire_server.selection import Selection
from batchwire_server.storage import Access, Storage


def context_for(spec: Dataset, storage: Storage, access: Access, progress: Progress) -> OpenContext:
    return OpenContext(
        storage,
        access,
        progress,
        None if spec.columns is None else tuple(spec.columns),
        ragged_columns(spec.ops),
        cropped_columns(spec.ops),
        cast=frozenset(
            name for op in spec.ops if isinstance(op, ops.Cast) for name in check.names("", op.column)
        ),
        null_missing=spec.missing_columns == "null",
        classes=None if spec.classes is None else tuple(spec.classes),
        accept=frozenset(spec.accept),
        rules=rules_of(spec),
    )


def find_files(spec: Dataset, context: OpenContext, until_ns: int | None = None) -> Listing:
    if until_ns is not None:
        # What is wrong with a file is passed over: it is either a later one, or will be found missing.
        context = replace(context, report=lambda error: None)
    listing = list_files(spec, context, until_ns)
    return _pruned(spec, listing) if spec.prune else listing


def open_files(
    spec: Dataset,
    inventory: Inventory,
    context: OpenContext,
    open_reader: Callable[[OpenContext], Reader] | None = None,
) -> OpenFiles:
    """`open_reader` stands in for the inventory's own `open`."""
    context = replace(inventory.accepting(context), manifest_scans=inventory.scans)
    selection = Selection(open_reader or inventory.open, context, inventory.groups)
    selection.make(spec)
    stored, reader = selection.stored, selection.reader
    require_classes(spec, stored.classes)
    limits.enforce(stored.layout.rows, limits.DATASET_ROWS, "Rows in the dataset", "Use fewer shards.")
    limits.enforce(len(reader.columns), limits.COLUMNS, "Columns in the dataset", "Select fewer `columns`.")
    files = OpenFiles(inventory, selection, identity.files_fingerprint(inventory, stored))
    if batching := batching_of(spec):
        return replace(files, batch_keys=_batch_keys(batching, selection))
    if not (weighing := weighing_of(spec)):
        return files
    if spec.pack:
        raise InvalidRequest(
            "This dataset is packed, so its rows have no column to weigh or balance them by."
        )
    from batchwire_server.selection.weighing import row_weights

    probe = selection.probe([weighing.column], "weights")
    weights, groups, weights_hash = row_weights(probe, weighing, selection.context, selection.pairing)
    with context.progress.computing("weighing rows"):
        shares = RowShares(weights, groups) if len(weights) else None
    return replace(files, row_shares=shares, weights_hash=weights_hash)


def _batch_keys(batching: Batching, selection: Selection) -> BatchKeys:
    from batchwire_server.selection.batch_keys import row_groups, row_lengths

    context, pairing, lengths, groups = selection.context, selection.pairing, None, None
    advice = "Read a part of the dataset at a time, with select or a filter."
    limits.enforce(selection.reader.layout.rows, limits.BATCHED_ROWS, "Rows under Batching", advice)
    if names := grouping_columns(batching):
        grouping = selection.probe(names, "Batching")  # A mistake must not wait for the other scan.
    if batching.length and batching.budget:
        probe = selection.probe([batching.length], "Batching", ragged=True)
        lengths = row_lengths(probe, batching.length, batching.budget, context, pairing)
    if names:
        groups = row_groups(grouping, names, context, pairing)
    with context.progress.computing("measuring rows"):
        return BatchKeys(batching, lengths, groups)


def why_empty(spec: Dataset, files: OpenFiles | None) -> str:
    """For a dataset that has no rows. `files` is None for a Python source."""
    stored = files.selection.stored.layout.rows if files else None
    advice = []
    if spec.filter:
        advice.append("the filter's values, their spelling and case")
    if choices_of(spec):
        advice.append("the split or selection")
    if spec.context and spec.context.edges == "drop":
        advice.append("that the Context's offsets fit within a run of one value of its `by`")
    if spec.pack:
        advice.append("that the pack's length is within the tokens that there are")
    if stored == 0 or not advice:
        return "The dataset has no rows, so every epoch would be empty. Check that it has been written."
    among = f"its {stored:,} rows" if stored else "its rows"
    return f"The dataset keeps none of {among}, so it has no rows. Check {', and '.join(advice)}."


@contextmanager
def advising_to_prune(spec: Dataset, listing: Listing, context: OpenContext) -> Iterator[None]:
    """Add to an error in opening that prune=True avoids it, if a trial shows that it does."""
    try:
        yield
    except (DataError, LimitExceeded) as error:
        try:
            rest = _pruned(spec, listing) if may_prune(spec) else listing
            if avoided := rest.sources != listing.sources:
                open_files(spec, take_inventory(spec, rest, context), context)
        except (Error, InvalidRequest):
            avoided = False
        if not avoided:
            raise
        advice = "The filter rules that partition out: with prune=True it is not opened."
        raise type(error)(f"{error} {advice}") from error


def _pruned(spec: Dataset, listing: Listing) -> Listing:
    entries = [entry for _, entry in listing.places()]
    if not (spec.filter and WHOLE in listing.sources and listing.format.partitioned and entries):
        return listing
    from batchwire_server.selection.pruning import may_match

    return listing.only(iter(may_match(entries, meaning_of(spec.filter, rules_of(spec)))))
