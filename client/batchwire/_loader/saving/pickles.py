"""Pickled loaders, and the old names that stored pickles need. Every release must go on loading them all.

A pickle names classes by their modules. So formats 2 and 3 hold only public classes and plain values, and
code is free to move. They differ in the defaults that they imply. Format 1 held private objects whole;
`_STORED_NAMES` says where those are now, and their attributes can be added to, with defaults on the class.
"""

import sys
import types
from dataclasses import asdict, replace
from typing import Any

from batchwire import ops
from batchwire._loader.batch import Batch, BatchForm, as_tuple
from batchwire._loader.cursor import Cursor
from batchwire._loader.driver import Driver
from batchwire._loader.options import Options
from batchwire._loader.sampler import SamplerEpoch
from batchwire._loader.saving.earlier_rules import spell_out_earlier_defaults
from batchwire._loader.saving.state import Sampling, StateBasis
from batchwire._shared.columns import Column, Kind
from batchwire._shared.data.choices import Listed, Slice, Split, Weighing
from batchwire._shared.data.dataset import ColumnSources, Dataset, Mix, Pack, PythonSource, datasets_of
from batchwire._shared.data.rules import Rules
from batchwire._shared.errors import Error
from batchwire._shared.position import Lanes, PlanGrain, Position, Remix, SourcePosition
from batchwire._shared.server import TLS, Server, choose_server
from batchwire._shared.spec import Shuffle
from batchwire._shared.urls import redacted
from batchwire._shared.user_code import WorkerInfo, worker_info

VERSION = 3


class _StoredCursor:
    """Takes the attributes that format 1 stored of a cursor."""

    position: Position
    loaded: Position | None


def _stored_loader(options: Options, cwd: str, cursor: _StoredCursor, loaded: Any) -> Driver:
    """What format 1 calls to make its loader."""
    spell_out_earlier_defaults(options)
    return Driver(options, cwd, _cursor(cursor.loaded, cursor.position.epoch), loaded)


_HELD_BY_DATASETS = (ColumnSources, PythonSource, Rules, Listed, Slice, Split, Weighing)

_STORED_NAMES: dict[str, dict[str, Any]] = {
    "_batch": {"Batch": Batch, "Form": BatchForm, "as_tuple": as_tuple},
    "_columns": {"Column": Column, "Kind": Kind},
    "_core": {"Core": _stored_loader},
    "_dataset": {cls.__name__: cls for cls in (*_HELD_BY_DATASETS, Dataset, Mix, Pack)},
    "_options": {"Options": Options, "Shuffle": Shuffle},
    "_position": {"Cursor": _StoredCursor, "Grain": PlanGrain, "Lanes": Lanes, "Position": Position},
    "_server": {"Server": Server, "TLS": TLS},
    "_state": {"Identity": StateBasis},
    "_worker_info": {"WorkerInfo": WorkerInfo, "worker_info": worker_info},
}
for _name, _members in _STORED_NAMES.items():
    _module = sys.modules[f"batchwire.{_name}"] = types.ModuleType(f"batchwire.{_name}")
    vars(_module).update(_members)
for _held in _HELD_BY_DATASETS:  # these private classes go on being stored under their first names
    _held.__module__ = "batchwire._dataset"


def signed_url(data: Dataset | Mix) -> str | None:
    """The first source, or root of Read, whose URL holds a password or a query, with those cut out."""
    urls: list[str] = []
    for dataset in datasets_of(data):
        if isinstance(source := dataset.source, ColumnSources):
            urls += [path for _, paths in source.columns for path in paths]
        elif not isinstance(source, PythonSource):
            urls += source
        urls += [str(op.root) for op in dataset.ops if isinstance(op, ops.Read)]
    return next((redacted(url) for url in urls if "://" in url and redacted(url) != url), None)


def dumps(driver: Driver, *, with_token: bool) -> bytes:
    """A pickle may end up in a checkpoint, so by default it holds no token, but only a token's path."""
    import cloudpickle  # which takes lambdas, and classes from a notebook

    options, (cursor, pinned) = driver.options, driver.for_copy()
    if not with_token and (url := signed_url(options.data)):
        raise TypeError(
            f"{url!r} was given with a query or a password, which a pickled loader never holds. Save the "
            "loader's state_dict() instead, and make the loader again where it is needed."
        )
    if isinstance(options.server.token, str) and not with_token:
        options = replace(options, server=replace(options.server, token=None))
    plain = {
        "version": VERSION,
        "options": vars(options) | {"rules": int(options.rules)},
        "cwd": driver.cwd,
        "cursor": {
            "position": _plain(cursor.position),
            "saved": cursor.saved and _plain(cursor.saved),
            "_picked_since_load": cursor.picked_epoch,
        },
        "pinned": pinned and [_plain(part) for part in pinned],
        "sampler_epoch": asdict(driver.sampler.epoch) if driver.sampler else {},
    }
    return cloudpickle.dumps(plain)


def loader_from_plain(plain: dict[str, Any] | Driver) -> Driver:
    if isinstance(plain, Driver):  # format 1
        return plain
    if plain["version"] > VERSION:
        raise Error(
            f"This loader was pickled in format {plain['version']}, by a newer Batchwire. Upgrade it here."
        )
    stored, pinned = plain["cursor"], None
    if saved := stored.get("saved"):  # Format 2 leaves out the keys that were never set.
        cursor = _cursor(_position(saved), stored.get("_picked_since_load"))
    else:
        loaded = stored.get("loaded")
        cursor = _cursor(loaded and _position(loaded), stored["position"]["epoch"])
    if plain["pinned"]:
        basis, position = plain["pinned"]
        sampling = basis["sampling"] and Sampling(**basis["sampling"])
        pinned = StateBasis(**basis | {"sampling": sampling}), _position(position)
    options = Options(**plain["options"] | {"rules": Rules(plain["options"].get("rules", Rules.V1))})
    if plain["version"] < 3:
        spell_out_earlier_defaults(options)
    named = choose_server(None) if options.server.address and not options.server.token else None
    if named and named.address == options.server.address:  # the environment's token is for that server alone
        options = replace(options, server=replace(options.server, token=named.token))
    return Driver(options, plain["cwd"], cursor, pinned, SamplerEpoch(**plain["sampler_epoch"]))


def _cursor(saved: Position | None, picked_epoch: int | None) -> Cursor:
    """A stored cursor is unread: it has loaded a state, or stands at the start of an epoch."""
    cursor = Cursor()
    if saved:
        cursor.load(saved)
    if picked_epoch is not None:
        cursor.set_epoch(picked_epoch)
    return cursor


def _position(fields: dict[str, Any]) -> Position:
    lanes, grain = fields["lanes"], fields["grain"]
    if remix := fields.get("remix"):
        remix = Remix(**remix | {"sources": tuple(SourcePosition(*source) for source in remix["sources"])})
    return replace(
        Position(**fields), lanes=lanes and Lanes(**lanes), grain=grain and PlanGrain(**grain), remix=remix
    )


def _plain(value: Any) -> dict[str, Any]:
    fields = asdict(value)
    if remix := fields.get("remix"):
        remix["sources"] = list(map(tuple, remix["sources"]))
    return fields
