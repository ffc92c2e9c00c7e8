"""A state as JSON. Every release must go on reading every version; docs/states.md lists the keys.

The latest has the same keys for every loader, each with a number, a bool or a string. That suits
torch.distributed.checkpoint, which flattens a dict and then restores only the keys that it finds in the
loading job's own state.
"""

import json
from collections.abc import Mapping
from typing import Any

from batchwire._loader.saving.state import HASHED_PARTS, MAX_EPOCH, Sampling, StateBasis
from batchwire._shared import checks as check
from batchwire._shared.data.rules import LATEST_RULES, Rules
from batchwire._shared.errors import StateMismatch
from batchwire._shared.position import Lanes, PlanGrain, Position, Remix, SourcePosition

STATE_VERSION = 4
_PARTS = (*HASHED_PARTS, "contents")
_UNKNOWN = -1
_BOUNDS = {
    "order_version": (1, check.MAX_INTEGER),
    "rules": (1, LATEST_RULES),
    "seed": (0, 2**64 - 1),
    "epoch": (0, MAX_EPOCH),
    "remix_epoch": (0, MAX_EPOCH + 1),
    "first_draw": (-check.MAX_INTEGER, check.MAX_INTEGER),
    "sampler_batches": (_UNKNOWN, check.MAX_INTEGER),
    "sampler_epoch": (-check.MAX_INTEGER, check.MAX_INTEGER),
}


def encode_state(basis: StateBasis, position: Position) -> dict[str, Any]:
    lanes, grain = position.lanes or Lanes(0, 0, 0), position.grain or PlanGrain(0, 0, False)
    sampling, remix = basis.sampling or Sampling(0, None), position.remix or Remix(())
    sources = {source.name: source[1:] for source in sorted(remix.sources)}
    return {
        "version": STATE_VERSION,
        "order_version": position.order_version,
        "rules": basis.rules,
        **{f"{part}_fingerprint": basis.fingerprint[part] for part in _PARTS},
        "given_fingerprint": basis.given or "",
        "columns": basis.columns or "",
        "rows": basis.rows,
        "shards": basis.shards or 0,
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
        "endless": position.first_draw is not None,
        "first_draw": position.first_draw or 0,
        "remix_epoch": remix.epoch,
        "remix_position": remix.consumed,
        "sources": json.dumps(sources, separators=(",", ":")),
        "world_size": sampling.world_size,
        "sampler_replicas": sampling.replicas or 0,
        "sampler_batches": _UNKNOWN if sampling.batches is None else sampling.batches,
        "sampler_epoch": position.epoch if sampling.epoch is None else sampling.epoch,
        "sampler_start": sampling.start,
    }


def decode_state(state: Any) -> tuple[StateBasis, Position]:
    if not isinstance(state, Mapping):
        raise TypeError(f"A state is the dict that state_dict() gave, not {type(state).__name__}.")
    try:
        version = check.integer("version", state["version"], least=1)
        if version > STATE_VERSION or (version == STATE_VERSION and state["rules"] > LATEST_RULES):
            raise StateMismatch(f"The state, of version {version}, is a later release's. Upgrade Batchwire.")
        return _decode(state if version == STATE_VERSION else _upgraded(state, version))
    except (KeyError, TypeError, ValueError, RecursionError) as error:
        problem = f"it lacks {error}." if isinstance(error, KeyError) else str(error)
        raise ValueError(
            f"This is not a whole state from Loader.state_dict(): {problem} For one that version 0.1 saved "
            "through torch.distributed.checkpoint, see the upgrade step in CHANGELOG.md."
        ) from None


def _decode(given: Mapping[str, Any]) -> tuple[StateBasis, Position]:
    """None stands for what an earlier version did not record."""
    state: dict[str, Any] = {
        key: None if given[key] is None and given["version"] < STATE_VERSION else _checked(key, given[key])
        for key in _BLANK
    }
    sampling = None
    if state["batch_sampler"] and state["world_size"] is not None:
        sampling = Sampling(
            check.integer("world_size", state["world_size"], least=1),
            state["sampler_replicas"] or None,
            None if state["sampler_batches"] == _UNKNOWN else state["sampler_batches"],
            None if state["sampler_epoch"] == state["epoch"] else state["sampler_epoch"],
            state["sampler_start"],
        )
    hashes = {part: state[f"{part}_fingerprint"] for part in _PARTS}
    basis = StateBasis(
        {part: found for part, found in hashes.items() if found is not None or part != "contents"},
        state["rows"],
        state["seed"],
        state["shuffle"],
        state["batch_sampler"],
        shards=state["shards"],
        columns=state["columns"] or None,
        given=state["given_fingerprint"],
        sampling=sampling,
        rules=state["rules"],
    )
    return basis, _position(state)


def _checked(key: str, value: Any) -> Any:
    if isinstance(_BLANK[key], bool):
        return check.flag(key, value)
    if isinstance(_BLANK[key], str):
        return value if value == "" else check.text(key, value)
    least, most = _BOUNDS.get(key, (0, check.MAX_INTEGER))
    return check.integer(key, value, least=least, most=most)


def _position(state: Mapping[str, Any]) -> Position:
    rows, lanes, grain, first_draw, remix = state["rows"], None, None, None, None
    if state["endless"]:
        first_draw = check.integer("first_draw", state["first_draw"], least=-state["position"])
    if not state["batch_sampler"]:
        count = check.integer("lanes", state["lanes"], least=1)
        check.integer("position", state["position"], most=check.MAX_INTEGER if state["endless"] else rows)
        lane_rows = check.integer("lane_rows", state["lane_rows"], most=rows // count)
        lanes = Lanes(count, lane_rows, state["global_batch"])
    if state["shuffle"]:
        grain = PlanGrain(state["block_rows"], state["window_rows"], state["coarse"])
    sources = tuple(_source(*item) for item in dict(json.loads(state["sources"])).items())
    if sources or state["order_version"] == 2:
        if not any(source.weight for source in sources):
            raise ValueError("none of its sources has a weight.")
        consumed = check.integer("remix_position", state["remix_position"], most=rows)
        remix = Remix(sources, state["remix_epoch"], consumed)
    place = state["epoch"], state["position"], state["step"], state["finished"]
    return Position(*place, lanes, grain, state["order_version"], remix, first_draw)


def _source(name: str, fields: Any) -> SourcePosition:
    source = SourcePosition(name, *fields)
    for field, value in source._asdict().items():
        if field not in ("name", "fingerprint", "contents"):
            check.integer(f"The {field} of source {name!r}", value)
    Rules(source.rules)
    return source


def _upgraded(flat: Mapping[str, Any], version: int) -> dict[str, Any]:
    """A state of versions 1 to 3, which nested two dicts and had only the keys that applied.

    Those dicts may come as torch.distributed.checkpoint stores them, as keys such as "fingerprint.data".
    """

    def nested(key: str) -> Mapping[str, Any]:
        items = {name.removeprefix(f"{key}."): flat[name] for name in flat if name.startswith(f"{key}.")}
        return items or dict(flat[key])

    state = dict(flat) | {f"{part}_fingerprint": nested("fingerprint")[part] for part in HASHED_PARTS}
    state |= {"rules": int(Rules.V1), "contents_fingerprint": None, "endless": False, "first_draw": 0}
    if version < 2:
        unknown = (
            "shards",
            "columns",
            "given_fingerprint",
            "world_size",
            "sampler_replicas",
            "sampler_batches",
        )
        state |= dict.fromkeys(unknown)
    else:
        state["given_fingerprint"] = flat["given_fingerprint"] or ""
    state["sampler_replicas"] = state["sampler_replicas"] or 0
    state["sampler_batches"] = _UNKNOWN if state["sampler_batches"] is None else state["sampler_batches"]
    state |= {"sampler_epoch": flat.get("sampler_epoch", flat["epoch"]), "sampler_start": ""}
    if version < 3:
        return state | {"remix_epoch": 0, "remix_position": 0, "sources": "{}"}
    return state | {"sources": json.dumps(nested("sources"))}


_BLANK = encode_state(StateBasis(dict.fromkeys(_PARTS, ""), 0, 0, False, False), Position())
"""Every key, with a value of its type."""
