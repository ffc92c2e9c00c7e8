"""What a state must match to mean the same rows. `state_format` writes and reads it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from batchwire._loader.options import Options
from batchwire._loader.sampler import replicas_of
from batchwire._shared.data.dataset import (
    Dataset,
    Mix,
    PythonSource,
    batching_of,
    datasets_of,
    may_prune,
    source_names,
)
from batchwire._shared.data.rules import Rules
from batchwire._shared.errors import StateMismatch
from batchwire._shared.position import Position, short_hash

if TYPE_CHECKING:
    from batchwire.v1 import batchwire_pb2 as pb

HASHED_PARTS = ("data", "filter", "pack", "weights")
_AFRESH = "leave the state out and call set_epoch to begin an epoch afresh."
_NAME_THEM = (
    'To change a mix at a checkpoint, name its sources, as in Mix({"web": (web, 0.7), "code": (code, 0.3)}), '
    "save a state from a loader of that, and load it with remix=True. "
)
OF_EXACT_SPLITS = (
    " A split that was saved with version 0.1 drew its sides by another rule: to keep them, pass "
    "exact=True to split, or set it where the server's config splits the dataset."
)
MAX_EPOCH = 1 << 48
NO_STATE = "An iterable source has no position to save or load. For exact resumes, use from_indexable."


@dataclass(frozen=True)
class Sampling:
    """How a batch_sampler's rows were shared out. A position counts one rank's batches, and needs this."""

    world_size: int
    replicas: int | None
    """The sampler's own `num_replicas`, by which it may share the rows while the loader sees one rank."""
    batches: int | None = None
    """Its length, which only a state records, since some samplers are slow to count."""
    epoch: int | None = None
    """Its `.epoch` when the position's epoch began, if that was another number than the position's."""
    start: str = ""
    """In mid-epoch, the rank that saved it and a hash of its epoch's first batch, with a colon between."""


@dataclass(frozen=True)
class StateBasis:
    """All that must be the same for a position to mean the same rows.

    None means unknown, and is not compared. Earlier states and pickles lack the fields that may be None, and
    their fingerprint has no "contents".
    """

    fingerprint: Mapping[str, str]
    rows: int
    """In an epoch. Under a `Batching` it counts batches, as a position does."""
    seed: int
    shuffle: bool
    batch_sampler: bool
    shards: int | None = None
    columns: str | None = None
    """A hash of the indexable sources' own columns."""
    given: str | None = None
    """A hash of what was given as `fingerprint=`, and empty if nothing was."""
    sampling: Sampling | None = None
    rules: int = Rules.V1
    """The rules of the job's steps and, outside a named mix, of its datasets."""


def basis_of(options: Options, plan: pb.Plan, world_size: int) -> StateBasis:
    sampler = options.batch_sampler
    given = [getattr(dataset.source, "fingerprint", None) for dataset in datasets_of(options.data)]
    if names := source_names(options.data):
        given = [fingerprint for _, fingerprint in sorted(zip(names, given, strict=True))]
    return StateBasis(
        {part: plan.fingerprint[part] for part in (*HASHED_PARTS, "contents")},
        plan.batches or plan.rows,
        options.seed,
        bool(options.shuffle),
        sampler is not None,
        shards=plan.shards,
        columns=plan.fingerprint.get("columns"),
        given=short_hash(given) if any(given) else "",
        sampling=None if sampler is None else Sampling(world_size, replicas_of(sampler)),
        rules=int(options.rules),
    )


def check_basis(saved: StateBasis, now: StateBasis, data: Dataset | Mix) -> None:
    """Raises a StateMismatch that names every change. `data` is what the loader reads now."""
    changes = _content_changes(saved, now, data) + _object_changes(saved, now, data)
    for name in "seed", "shuffle", "batch_sampler":
        if getattr(saved, name) != getattr(now, name):
            changes.append(f"{name}={getattr(saved, name)}, not {getattr(now, name)}")
    if changes:
        advice = ""
        if isinstance(data, Mix) and saved.fingerprint["weights"] != now.fingerprint["weights"]:
            advice = (
                "To go on with other weights or sources, pass remix=True. "
                if source_names(data)
                else _NAME_THEM
            )
        if saved.rules == Rules.V1 and saved.fingerprint["filter"] != now.fingerprint["filter"]:
            advice += f"{OF_EXACT_SPLITS.strip()} "
        raise StateMismatch(
            f"The state was saved with {'; and with '.join(changes)}. {advice}"
            f"Resume with the same data and options, or {_AFRESH}"
        )


def check_remixable(saved: StateBasis, position: Position, now: StateBasis, data: Dataset | Mix) -> None:
    """Raises unless the state and the loader are both of named mixes, with the same seed and shuffle."""
    if not position.remix:
        raise StateMismatch(
            "The state does not hold each source's own position, so it cannot be remixed: only a named mix "
            f"saves those. {_NAME_THEM}Resume this one with the data that saved it, or {_AFRESH}"
        )
    if not source_names(data):
        raise StateMismatch(
            f"The state is a named mix's, and this loader's data is not. {_NAME_THEM.strip()}"
        )
    # Each source's own fingerprint stands for the rest.
    check_basis(replace(now, seed=saved.seed, shuffle=saved.shuffle), now, data)


def check_sampling(saved: Sampling | None, now: Sampling | None) -> None:
    if not (saved and now):
        return
    if saved.replicas and now.replicas and saved.replicas != now.replicas:
        change = f"by a batch_sampler with num_replicas={saved.replicas}, and this one has {now.replicas}"
    elif saved.world_size != now.world_size:
        change = f"under a batch_sampler on world size {saved.world_size}, and this is {now.world_size}"
    else:
        return
    raise StateMismatch(
        f"The state was saved {change}. It counts one rank's batches, so rows would be lost or repeated. "
        f"Load it on as many ranks as saved it, once they have joined, or {_AFRESH}"
    )


def check_sampler_epoch(saved: Sampling, position: Position, now: int | None) -> None:
    """Skipping the batches consumed is right only if the sampler gives them in the same order again."""
    then = position.epoch if saved.epoch is None else saved.epoch
    if now not in (None, then):
        raise StateMismatch(
            f"The state was saved in the middle of the batch_sampler's epoch {then}, and the sampler is now "
            f"in epoch {now}, so rows would be lost or repeated. Call its set_epoch({then}) before resuming, "
            f"or {_AFRESH} To keep the two in step, call the loader's set_epoch rather than the sampler's."
        )


def check_sampler_start(saved: Sampling, now: str) -> None:
    """Raises if the sampler begins its epoch with another batch. Only the rank that saved can tell."""
    if saved.start != now and saved.start.partition(":")[0] == now.partition(":")[0]:
        raise StateMismatch(
            "The state was saved in the middle of an epoch that the batch_sampler now begins with another "
            "batch. Resuming skips batches by their count, so rows would be lost or repeated. Seed the "
            "sampler by its epoch, as DistributedSampler is, or use shuffle=True in its place. For now, "
            f"{_AFRESH}"
        )


def check_sampler_length(saved: Sampling, now: int | None) -> None:
    """One rank's state serves all, and their samplers may differ by a batch."""
    if saved.batches is not None and now is not None and abs(saved.batches - now) > (saved.world_size > 1):
        raise StateMismatch(
            f"The state was saved with a batch_sampler of {saved.batches:,} batches, and this one has "
            f"{now:,}. Resuming skips batches by their count, so rows would be lost or repeated. Resume "
            "with the same sampler, on the rank that saved the state if the ranks' samplers differ, or "
            f"{_AFRESH}"
        )


def _content_changes(saved: StateBasis, now: StateBasis, data: Dataset | Mix) -> list[str]:
    changed = {part for part in HASHED_PARTS if saved.fingerprint[part] != now.fingerprint[part]}
    if not changed and saved.fingerprint.get("contents") not in (None, now.fingerprint["contents"]):
        changed = {"data"}
    rows = f"{saved.rows:,} {_unit(data)}, not {now.rows:,}" if saved.rows != now.rows else ""
    if len(changed) == len(HASHED_PARTS):  # each is hashed over a list with one entry for each dataset
        changes = ["another number of datasets, or other data, filter, pack and mix weights"]
    else:
        shaped = any(batching_of(dataset) or dataset.context for dataset in datasets_of(data))
        texts = {
            "filter": "another filter, split or selection" + ", or another Batching or Context" * shaped,
            "pack": "another pack",
            "weights": "other mix weights or rows" if isinstance(data, Mix) else "other weights for its rows",
        }
        changes = [text for part, text in texts.items() if part in changed]
        if "data" in changed or (rows and not changed):
            fixed_rows = isinstance(data, Mix) and data.rows is not None
            rows_tell = not (fixed_rows or changed & {"filter", "pack"})
            return [_other_data(saved, now, data, rows_tell=rows_tell), *changes]
    if rows:
        changes[-1] += f" ({rows})"
    return changes


def _unit(data: Dataset | Mix) -> str:
    return "batches" if batching_of(data) else "rows"


def _other_data(saved: StateBasis, now: StateBasis, data: Dataset | Mix, *, rows_tell: bool) -> str:
    """`rows_tell` is whether only the files can have changed the number of rows."""
    rows = f"{saved.rows:,} {_unit(data)}, " + ("as now" if saved.rows == now.rows else f"not {now.rows:,}")
    if not now.shards:
        return f"other data: {rows}"
    shards = f"there {'is 1 shard' if now.shards == 1 else f'are {now.shards:,} shards'} now"
    growth = now.rows - saved.rows if rows_tell else None
    if saved.shards is not None:
        shards += f", and there {'was' if saved.shards == 1 else 'were'} {saved.shards:,}"
        growth = now.shards - saved.shards
    if growth is None or any(isinstance(dataset.source, PythonSource) for dataset in datasets_of(data)):
        guess = "A source's shards or length may have changed"
    elif growth:
        guess = f"It looks as if shards were {'added' if growth > 0 else 'removed'}"
    else:
        guess = "It looks as if shards were renamed or rewritten"
    advice = "a manifest from `batchwire index` keeps one snapshot"
    if any(dataset.filter and not dataset.prune and may_prune(dataset) for dataset in datasets_of(data)):
        advice += ", and with prune=True the partitions that a filter rules out may come and go"
    return f"other data: {rows} ({shards}. {guess}; {advice})"


def _object_changes(saved: StateBasis, now: StateBasis, data: Dataset | Mix) -> list[str]:
    """What differs in the indexable sources, beyond their length."""
    changes = []
    if saved.given is not None and saved.given != now.given:
        if saved.given and now.given:
            changes.append("another fingerprint= in from_indexable")
        elif saved.given:
            changes.append("a fingerprint= in from_indexable, and this dataset has none")
        else:
            changes.append("no fingerprint= in from_indexable, and this dataset has one")
    objects = [dataset.source for dataset in datasets_of(data) if isinstance(dataset.source, PythonSource)]
    vouched_for = saved.given and saved.given == now.given and all(each.fingerprint for each in objects)
    if saved.columns and now.columns and saved.columns != now.columns and not vouched_for:
        changes.append("an indexable source whose columns had other names, dtypes or shapes")
    return changes
