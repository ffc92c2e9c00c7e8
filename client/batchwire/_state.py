"""A position as JSON, with what it is a position in. Every release must go on reading every version.

Version 2 only adds keys. A state that needs none of them is still written as version 1, which every release
can load. Pickles name `Identity` by this module, so it must stay importable from here.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from batchwire import _checks as check
from batchwire._errors import StateMismatch
from batchwire._identity import HASHED_PARTS, Identity, Sampling
from batchwire._position import ORDER_VERSION, Grain, Lanes, Position

STATE_VERSION = 2
MAX_EPOCH = 1 << 48
NO_STATE = "An iterable source has no position to save or load. For exact resumes, use from_indexable."


def encode_state(identity: Identity, position: Position) -> dict[str, Any]:
    lanes, grain = position.lanes or Lanes(0, 0, 0), position.grain or Grain(0, 0, False)
    state = {
        "version": 1,
        "order_version": ORDER_VERSION,
        "fingerprint": {name: identity.fingerprint[name] for name in HASHED_PARTS},
        "rows": identity.rows,
        "seed": identity.seed,
        "shuffle": identity.shuffle,
        "batch_sampler": identity.batch_sampler,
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
    sampling = identity.sampling
    if not (sampling or identity.columns or identity.given):
        return state
    return state | {
        "version": 2,
        "shards": identity.shards,
        "columns": identity.columns,
        "given_fingerprint": identity.given or None,
        "world_size": sampling and sampling.world_size,
        "sampler_replicas": sampling and sampling.replicas,
        "sampler_batches": sampling and sampling.batches,
    }


def decode_state(state: Any) -> tuple[Identity, Position]:
    if not isinstance(state, Mapping):
        raise TypeError(f"A state is the dict that state_dict() gave, not {type(state).__name__}.")
    try:
        for key, known in ("version", STATE_VERSION), ("order_version", ORDER_VERSION):
            if check.integer(key, state[key], least=1) > known:
                raise StateMismatch(
                    f"The state has {key} {state[key]}, and this release knows up to {known}. "
                    "Upgrade Batchwire."
                )
        return _decode(state)
    except (KeyError, TypeError, ValueError) as error:
        problem = f"it lacks {error}." if isinstance(error, KeyError) else str(error)
        raise ValueError(f"This is not a whole state from Loader.state_dict(): {problem}") from None


def _decode(state: Mapping[str, Any]) -> tuple[Identity, Position]:
    def number(key: str, **bounds: int) -> int:
        return check.integer(key, state[key], **bounds)

    def flag(key: str) -> bool:
        return check.flag(key, state[key])

    fingerprint = {name: check.text("fingerprint", state["fingerprint"][name]) for name in HASHED_PARTS}
    identity = Identity(
        fingerprint, number("rows"), number("seed", most=2**64 - 1), flag("shuffle"), flag("batch_sampler")
    )
    if state["version"] >= 2:
        identity = _with_version_2(identity, state)
    lanes = grain = None
    if not identity.batch_sampler:
        count = number("lanes", least=1)
        number("position", most=identity.rows)
        lanes = Lanes(count, number("lane_rows", most=identity.rows // count), number("global_batch"))
    if identity.shuffle:
        grain = Grain(number("block_rows"), number("window_rows"), flag("coarse"))
    position = Position(
        number("epoch", most=MAX_EPOCH), number("position"), number("step"), flag("finished"), lanes, grain
    )
    return identity, position


def _with_version_2(identity: Identity, state: Mapping[str, Any]) -> Identity:
    def number(key: str) -> int | None:
        return check.optional_integer(key, state[key])

    def text(key: str) -> str | None:
        return None if state[key] is None else check.text(key, state[key])

    sampling = None
    if identity.batch_sampler:
        world_size = check.integer("world_size", state["world_size"], least=1)
        sampling = Sampling(world_size, number("sampler_replicas"), number("sampler_batches"))
    given = text("given_fingerprint") or ""
    return replace(identity, shards=number("shards"), columns=text("columns"), given=given, sampling=sampling)
