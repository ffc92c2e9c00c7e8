"""From a config file and flags to one checked `Config`."""

import os
import re
import sys
import tomllib
import unicodedata
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from batchwire import Dataset, ops
from batchwire._shared import checks as check
from batchwire._shared.addresses import is_unix
from batchwire._shared.data.dataset import MAX_WORKERS, ColumnSources, PythonSource
from batchwire_server.base import limits
from batchwire_server.config import datasets
from batchwire_server.config.options import OPTIONS, absolute, location, prefixes
from batchwire_server.config.tables import ConfigTable, at, decode, suggest
from batchwire_server.engine.datasets.catalog import Grant
from batchwire_server.python.process import Code
from batchwire_server.storage import Access, is_remote

_NAME = re.compile(r"\w[\w.-]*")
_TARGET = re.compile(r"\w+(\.\w+)*:\w+(\.\w+)*")
_PASTED = re.compile("[\u00a0\u2000-\u200b\u202f\u2018\u2019\u201c\u201d\ufeff]")
_PYTHON_KEYS = ("arguments", "workers", "worker_init", "columns", "ops", "on_error", "max_bad", "accept")
_DATASET_KEYS = {
    "source": ("source", *datasets.OPTIONS, "filterable"),
    "indexable": ("indexable", *_PYTHON_KEYS),
    "iterable": ("iterable", *_PYTHON_KEYS, "sharded"),
}


DEFAULT_GRANT = "(default)"
"""The grant of --token-file, and everyone's where no token is needed. No table can have this name."""


class Arguments(NamedTuple):
    """The command line, from which the config can be loaded again."""

    path: str | None = None
    flags: Mapping[str, Any] = {}
    named: Sequence[str] = ()


@dataclass
class Config:
    """A server's settings, with absolute paths. `OPTIONS` describes the plain fields."""

    allow: list[str] = field(default_factory=list)
    listen: str = "127.0.0.1:7420"
    memory: int | None = None
    cache_dir: str | None = None
    cache_size: int | None = None
    spill_size: int | None = None
    token_file: str | None = None
    tls_cert: str | None = None
    tls_key: str | None = None
    tls_client_ca: str | None = None
    allow_unauthenticated: bool = False
    allow_plaintext: bool = False
    health_listen: str | None = None
    metrics_listen: str | None = None
    direct_listen: str | None = None
    log_format: str = "text"
    log_level: str = "info"
    processes: int = 1
    threads: int | None = None
    max_streams: int = limits.STREAMS

    file: str | None = None
    folder: str | None = None
    """The config file, and its folder."""
    datasets: dict[str, Dataset] = field(default_factory=dict)
    filterable: dict[str, frozenset[str]] = field(default_factory=dict)
    """For each dataset that has a Map, the stored columns that callers may choose rows by."""
    code: dict[str, Code] = field(default_factory=dict)
    tokens: list[tuple[str, Grant]] = field(default_factory=list)
    """Each [tokens.NAME] table's file and grant."""

    arguments: Arguments = field(default_factory=Arguments)
    file_bytes: bytes = field(default=b"", repr=False, compare=False)
    """The config file, as it was read."""

    @property
    def default_grant(self) -> Grant:
        return Grant(Access(tuple(self.allow)), names=frozenset([DEFAULT_GRANT]))

    @property
    def token_files(self) -> list[tuple[str, Grant]]:
        return [*self.tokens, *([(self.token_file, self.default_grant)] if self.token_file else [])]

    @property
    def own_user_only(self) -> bool:
        return not (self.token_files or self.tls_client_ca or self.allow_unauthenticated)

    def private_paths(self) -> list[str]:
        """The server's own secrets, which it never serves."""
        files = self.file, self.tls_key, *(path for path, _ in self.token_files)
        return [path for path in files if path]

    def paths(self) -> Iterator[tuple[str, str]]:
        """Each named dataset's name, with each of its files, folders, globs and URIs."""
        for name, dataset in self.datasets.items():
            source = dataset.source
            if isinstance(source, ColumnSources):
                source = [path for _, paths in source.columns for path in paths]
            if not isinstance(source, PythonSource):
                yield from ((name, Access().absolute(path)) for path in source)


def load(path: str | None, flags: Mapping[str, Any], named: Sequence[str]) -> Config:
    """`flags` has None for those not given, and `named` has the NAME=PATH arguments."""
    config, here = Config(arguments=Arguments(path, flags, named)), os.getcwd()
    for argument in named:
        _add_argument(config, argument, here)
    if path is not None:
        with at(f"Config file {path!r}"):
            _add_file(config, absolute(path, here))
    for key, option in OPTIONS.items():
        if flags.get(key) is not None:
            with at(f"--{key.replace('_', '-')}"):
                value = option.check(flags[key], here)
            setattr(config, key, config.allow + value if key == "allow" else value)
    _check_together(config)
    return config


def _add_argument(config: Config, argument: str, folder: str) -> None:
    name, _, path = argument.partition("=")
    if not (path and _NAME.fullmatch(name)):
        raise ValueError(
            f"{argument!r} is not NAME=PATH. Name the dataset with letters, digits, '_', '.' and '-', as in "
            "train=/data/train, or let clients open paths with --allow."
        )
    if name in config.datasets:
        raise ValueError(f"The name {name!r} is given twice. For several paths, use a glob or --config.")
    config.datasets[name] = Dataset(location(path, folder))


def _add_file(config: Config, path: str) -> None:
    try:
        with open(path, "rb") as file:
            data = file.read(limits.REQUEST_BYTES + 1)
        limits.enforce(len(data), limits.REQUEST_BYTES, f"Bytes in {path!r}", "Is it the config file?")
    except OSError as error:
        raise ValueError(f"{error.strerror}.") from None
    config.file, config.file_bytes = path, data
    top = ConfigTable(_parse(decode(data)), "", [*OPTIONS, "datasets", "maps", "tokens"])
    folder = config.folder = os.path.dirname(path)
    for key, option in OPTIONS.items():
        if (value := top.strings(key) if list in option.kinds else top.get(key, *option.kinds)) is not None:
            with at(key):
                setattr(config, key, option.check(value, folder))
    for name, table in _tables(top, "maps", ("function", "arguments", "workers")):
        config.code[name] = _code(table, "map", "function")
    maps = list(config.code)
    for name, table in _tables(top, "datasets", dict.fromkeys(sum(_DATASET_KEYS.values(), ()))):
        _add_dataset(config, name, table, folder, maps)
    for name, table in _tables(top, "tokens", ("file", "datasets", "allow", "maps", "admin", "max_streams")):
        config.tokens.append(_token(name, table, folder, config.datasets, maps))


def _parse(text: str) -> dict[str, Any]:
    """A complaint never quotes the line, which might hold a misplaced secret."""
    try:
        return tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        place, hint = re.search(r"at line (\d+),", str(error)), ""
        if place and (odd := _PASTED.search(text.split("\n")[int(place[1]) - 1])):
            hint = f" That line has a {unicodedata.name(odd[0]).lower()}. Use plain spaces and quotes."
        raise ValueError(f"It is not valid TOML: {error}.{hint}") from None


def _tables(top: ConfigTable, key: str, keys: Collection[str]) -> Iterator[tuple[str, ConfigTable]]:
    for name, values in top.get(key, dict, default={}).items():
        if not _NAME.fullmatch(name):
            raise ValueError(f"{name!r} in {key} is not a name. Use letters, digits, '_', '.' and '-'.")
        if isinstance(values, dict) and (misplaced := values.keys() & OPTIONS.keys() - set(keys)):
            raise ValueError(f"{min(misplaced)!r} is in {key}.{name}. Move it above the first [table].")
        yield name, ConfigTable(values, f"{key}.{name}", keys)


def _add_dataset(config: Config, name: str, table: ConfigTable, folder: str, maps: Collection[str]) -> None:
    if name in config.datasets:
        raise ValueError(f"The name {name!r} is given twice: in {table.where}, and as NAME=PATH.")
    kind: Any = table.one_of(*_DATASET_KEYS)
    if unsuited := table.values.keys() - set(_DATASET_KEYS[kind]):
        raise ValueError(f"{table.name(min(unsuited))} does not apply to a dataset that has `{kind}`.")
    if kind == "source":
        source = datasets.source_of(table, lambda path: location(path, folder))
    elif name in maps:
        raise ValueError(f"{table.where} and maps.{name} both name Python code. Rename one.")
    else:
        code = config.code[name] = _code(table, kind, kind)
        source = PythonSource(name, kind, code.workers)
    dataset = config.datasets[name] = datasets.dataset_of(table, source, folder=folder)
    used = [str(op.f) for op in dataset.ops if isinstance(op, ops.Map)]
    _check_known(used, maps, table.name("ops"), "map")
    if used:
        config.filterable[name] = frozenset(table.strings("filterable"))
    elif "filterable" in table.values:
        raise ValueError(f"{table.name('filterable')} applies only to a dataset whose ops include a Map.")


def _code(table: ConfigTable, kind: Literal["indexable", "iterable", "map"], key: str) -> Code:
    target, worker_init = table.need(key, str), table.get("worker_init", str)
    for name, value in (key, target), ("worker_init", worker_init):
        if value is not None and not _TARGET.fullmatch(value):
            raise ValueError(f'{table.name(name)} must be like "package.module:name", not {value!r}.')
    workers = table.get("workers", int, default=1 if kind == "iterable" else None)
    return Code(
        kind,
        target=target,
        arguments=table.get("arguments", dict, default={}),
        worker_init=worker_init,
        workers=check.optional_integer(table.name("workers"), workers, least=1, most=MAX_WORKERS),
        sharded=table.get("sharded", bool),
    )


def _token(
    name: str, table: ConfigTable, folder: str, names: Collection[str], maps: Collection[str]
) -> tuple[str, Grant]:
    file = table.need("file", str)
    granted, allow, may_map = map(table.strings, ("datasets", "allow", "maps"))
    _check_known(granted, names, table.name("datasets"), "dataset")
    _check_known(may_map, maps, table.name("maps"), "map")
    admin = table.get("admin", bool, default=False)
    max_streams = check.optional_integer(table.name("max_streams"), table.get("max_streams", int), least=1)
    if not (granted or allow or admin):
        raise ValueError(f"{table.where} grants nothing. Give it `datasets`, `allow` or both.")
    with at(table.where):
        grant = Grant(
            Access(tuple(prefixes(allow, folder))),
            frozenset(granted),
            frozenset(may_map),
            names=frozenset([name]),
            admin=admin,
            max_streams=max_streams,
        )
        return absolute(file, folder), grant


def _check_known(names: Sequence[str], known: Collection[str], where: str, what: str) -> None:
    for name in names:
        if name not in known:
            raise ValueError(f"{where}: There is no {what} named {name!r}. {suggest(name, known)}")


def _check_together(config: Config) -> None:
    if config.cache_size and not config.cache_dir:
        raise ValueError(
            "--cache-size bounds the disk cache, which needs --cache-dir. For RAM, use --memory."
        )
    if config.processes > 1 and (is_unix(config.listen) or sys.platform != "linux"):
        raise ValueError("--processes needs Linux, and a TCP port to share, as in --listen 127.0.0.1:7420.")
    if bool(config.tls_cert) != bool(config.tls_key):
        raise ValueError("Give both --tls-cert and --tls-key, or neither.")
    if config.tls_cert and config.direct_listen:
        raise ValueError(
            "--direct-listen sends data unencrypted, so it cannot be used with TLS. Leave one of them out."
        )
    if config.tls_client_ca and not config.tls_cert:
        raise ValueError("--tls-client-ca needs the server's own --tls-cert and --tls-key.")
    cache_dir = config.cache_dir and Path(config.cache_dir).resolve()
    for name, path in config.paths():
        if cache_dir and not is_remote(path) and cache_dir.is_relative_to(os.path.realpath(path)):
            raise ValueError(
                f"--cache-dir {config.cache_dir!r} is inside dataset {name!r}, and Batchwire never writes "
                "to a dataset. Choose another folder."
            )
