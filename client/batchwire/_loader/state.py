"""A position as JSON, with what it is a position in. Every release must go on reading every version.

Version 2 only adds keys. A state that needs none of them is still written as version 1, which every release
can load.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from batchwire._loader.basis import HASHED_PARTS, Sampling, StateBasis
from batchwire._shared import checks as check
from batchwire._shared.errors import StateMismatch
from batchwire._shared.position import Grain, Lanes, Position

STATE_VERSION = 2
MAX_EPOCH = 1 << 48
NO_STATE = "An iterable source has no position to save or load. For exact resumes, use from_indexable."


def encode_state(basis: StateBasis, position: Position) -> dict[str, Any]:
    lanes, grain = position.lanes or Lanes(0, 0, 0), position.grain or Grain(0, 0, False)
    state = {
        "version": 1,
        "order_version": position.order_version,
        "fingerprint": {name: basis.fingerprint[name] for name in HASHED_PARTS},
        "rows": basis.rows,
        "seed": basis.seed,
        "shuffle": basis.shuffle,
        "batch_sampler": basis.batch_sampler,
        "epoch": position.epoch,
        "position": position.consumed,
        "step": position.step,
        "finished": position.finished,
        "lanes": lanes.count,
        "lane_rows": lanes.rows,
        "global_batch": lanes.global_batch,
        "block_rows": grain.block_rows,
        "window_rows": grain.window_rows,
        "coarse": grain.coarse,
    }
    sampling = basis.sampling
    if not (sampling or basis.columns or basis.given):
        return state
    return state | {
        "version": 2,
        "shards": basis.shards,
        "columns": basis.columns,
        "given_fingerprint": basis.given or None,
        "world_size": sampling and sampling.world_size,
        "sampler_replicas": sampling and sampling.replicas,
        "sampler_batches": sampling and sampling.batches,
    }


def decode_state(state: Any) -> tuple[StateBasis, Position]:
    if not isinstance(state, Mapping):
        raise TypeError(f"A state is the dict that state_dict() gave, not {type(state).__name__}.")
    try:
        if (version := check.integer("version", state["version"], least=1)) > STATE_VERSION:
            raise StateMismatch(
                f"The state has version {version}, and this release knows up to {STATE_VERSION}. Upgrade "
                "Batchwire."
            )
        return _decode(state)
    except (KeyError, TypeError, ValueError) as error:
        problem = f"it lacks {error}." if isinstance(error, KeyError) else str(error)
        raise ValueError(f"This is not a whole state from Loader.state_dict(): {problem}") from None


def _decode(state: Mapping[str, Any]) -> tuple[StateBasis, Position]:
    def number(key: str, **bounds: int) -> int:
        return check.integer(key, state[key], **bounds)

    def flag(key: str) -> bool:
        return check.flag(key, state[key])

    fingerprint = {name: check.text("fingerprint", state["fingerprint"][name]) for name in HASHED_PARTS}
    basis = StateBasis(
        fingerprint, number("rows"), number("seed", most=2**64 - 1), flag("shuffle"), flag("batch_sampler")
    )
    if state["version"] >= 2:
        basis = _with_version_2(basis, state)
    lanes = grain = None
    if not basis.batch_sampler:
        count = number("lanes", least=1)
        number("position", most=basis.rows)
        lanes = Lanes(count, number("lane_rows", most=basis.rows // count), number("global_batch"))
    if basis.shuffle:
        grain = Grain(number("block_rows"), number("window_rows"), flag("coarse"))
    position = Position(
        number("epoch", most=MAX_EPOCH),
        number("position"),
        number("step"),
        flag("finished"),
        lanes,
        grain,
        number("order_version", least=1),
    )
    return basis, position


def _with_version_2(basis: StateBasis, state: Mapping[str, Any]) -> StateBasis:
    def number(key: str) -> int | None:
        return check.optional_integer(key, state[key])

    def text(key: str) -> str | None:
        return None if state[key] is None else check.text(key, state[key])

    sampling = None
    if basis.batch_sampler:
        world_size = check.integer("world_size", state["world_size"], least=1)
        sampling = Sampling(world_size, number("sampler_replicas"), number("sampler_batches"))
    given = text("given_fingerprint") or ""
    return replace(basis, shards=number("shards"), columns=text("columns"), given=given, sampling=sampling)
