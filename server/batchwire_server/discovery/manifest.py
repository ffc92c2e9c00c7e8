"""Manifests: inventories written down, so that opening needs no listing and no header reads.

A manifest is untrusted input. docs/storage.md describes its JSON, which is public.
"""

import base64
import codecs
import dataclasses
import json
import os
from collections.abc import Callable
from typing import Any

import xxhash

from batchwire import DataError
from batchwire_server.base import limits
from batchwire_server.discovery.inventory import WHOLE, Inventory, wrap_manifest_errors
from batchwire_server.formats import FORMATS, Pairs
from batchwire_server.formats.reader import OpenContext, Shard
from batchwire_server.storage import Entry, File, is_remote

VERSION = 2
"""Version 1 has no `accept` or `changed_ns`, and its shards were written down without `discovery.checks`."""
_KEY = "batchwire_manifest"
_AGAIN = "Run `batchwire index` again."


def is_manifest(head: bytes) -> bool:
    """Whether a file that starts with these bytes is a manifest."""
    return head.removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"{") and f'"{_KEY}"'.encode() in head


def write(inventory: Inventory) -> bytes:
    values: list[Any] = []
    numbers: dict[str, int] = {}

    def shared(value: Any) -> int:
        number = numbers.setdefault(json.dumps(value), len(values))
        if number == len(values):
            values.append(value)
        return number

    def item(shard: Shard) -> dict[str, Any]:
        file, path = shard.entry.file, shard.entry.path
        optional = {
            "path": path != file.uri and path,
            "listed": shard.entry.explicit and "=" in path,
            "digest": shard.content_hash,
            "header": {key: shared(value) for key, value in shard.header.items()},
            "companions": [companion[:3] for companion in shard.companions],
        }
        return {"name": shard.entry.name, "file": file[:3], **{k: v for k, v in optional.items() if v}}

    groups = [
        {"column": name or None, "shards": list(map(item, shards))}
        for name, shards in inventory.groups.items()
    ]
    body = json.loads(json.dumps({"format": inventory.format.name, "groups": groups, "values": values}))
    body["accept"] = sorted(inventory.accept)
    body["changed_ns"] = max(file.ctime_ns for file in inventory.files())
    if inventory.scans:
        body["scans"] = {
            key: base64.b64encode(data).decode() for key, data in sorted(inventory.scans.items())
        }
    data = (
        json.dumps({_KEY: VERSION, "checksum": _checksum(body), **body}, separators=(",", ":")).encode()
        + b"\n"
    )
    limits.enforce(len(data), limits.MANIFEST_BYTES, "Bytes in the manifest", "Index fewer files at a time.")
    return data


def _checksum(body: dict[str, Any]) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(body, sort_keys=True, separators=(",", ":")).encode())


def read(entry: Entry, context: OpenContext) -> Inventory:
    """The inventory as written. Its paths are not yet checked: see `verified`."""
    limits.enforce(
        entry.file.size, limits.MANIFEST_BYTES, f"Bytes in manifest {entry.path!r}", "Is it damaged?"
    )
    data = context.storage.read(entry.file, 0, entry.file.size).tobytes()
    with wrap_manifest_errors(entry.path):
        body = json.loads(data)
        if not 1 <= (version := _typed(body.pop(_KEY), int)) <= VERSION:
            raise DataError(
                f"Manifest {entry.path!r} has version {version}, but this Batchwire reads only "
                f"versions 1 to {VERSION}. Upgrade the server, or run `batchwire index` with this release."
            )
        if (checksum := body.pop("checksum")) != _checksum(body):
            raise DataError(
                f"Manifest {entry.path!r} is damaged or was edited: its checksum is wrong. {_AGAIN}"
            )
        format, values = FORMATS[body["format"]], _typed(body["values"], list)
        total = sum(len(group["shards"]) for group in body["groups"])
        limits.enforce(
            total, limits.SHARDS, f"Shards in manifest {entry.path!r}", "Use fewer, larger shards."
        )
        groups = {
            _typed(group["column"] or WHOLE, str): [_shard(item, values) for item in group["shards"]]
            for group in body["groups"]
        }
        "".join(groups).encode()  # a lone surrogate could not be sent
        lengths = set(map(len, groups.values()))
        fits = list(groups) == [WHOLE] or (WHOLE not in groups and isinstance(format, Pairs))
        if not fits or len(lengths) != 1 or 0 in lengths or len(groups) != len(body["groups"]):
            raise ValueError("its format and shards do not make a dataset")
        scans = {key: base64.b64decode(text) for key, text in body.get("scans", {}).items()}
        accept = frozenset(_typed(name, str) for name in _typed(body["accept"] if version > 1 else [], list))
        changed_ns = _typed(body["changed_ns"], int) if version > 1 else entry.file.modified_ns
    return Inventory(
        format,
        groups,
        manifest=entry.path,
        scans=scans,
        checksum=checksum,
        accept=accept,
        checked=version > 1,
        changed_ns=changed_ns,
    )


def _shard(item: dict[str, Any], values: list[Any]) -> Shard:
    file = _file(item["file"])
    path, listed = _location(item.get("path", file.uri)), _typed(item.get("listed", False), bool)
    entry = Entry(file, path, _typed(item["name"], str), explicit=listed)
    header = {key: values[_typed(number, int)] for key, number in item.get("header", {}).items()}
    companions = tuple(map(_file, item.get("companions", ())))
    return Shard(entry, header, _typed(item.get("digest", ""), str), companions, from_manifest=True)


def _file(value: list[Any]) -> File:
    uri, size, version = value
    if (
        not 0 <= _typed(size, int) < 1 << 62
        or not _typed(version, str).isprintable()
        or not version.isascii()
    ):
        raise ValueError(f"{uri!r} has no valid size and version")
    uri = _location(uri)
    if not version.strip('"* '):  # S3 would take these for any version
        raise ValueError(f"{uri!r} has no version")
    modified_ns = int(version) if not is_remote(uri) and version.isdigit() else 0
    return File(uri, size, version, modified_ns)


def _location(value: Any) -> str:
    if not (os.path.isabs(_typed(value, str)) or is_remote(value)) or "\0" in value:
        raise ValueError(f"{value!r} is not an absolute path or the URI of a store")
    value.encode(errors="strict" if is_remote(value) else "surrogateescape")
    return str(value)


def _typed(value: Any, kind: type) -> Any:
    if type(value) is not kind:
        raise TypeError(f"{value!r:.60} is not of type {kind.__name__}")
    return value


def changed(file: File, how: str, manifest: str) -> DataError:
    return DataError(f"File {file.uri!r} {how} since manifest {manifest!r} was written. {_AGAIN}")


def verified(shard: Shard, find: Callable[[File, str], File | None], manifest: str) -> Shard:
    """The shard with its files pinned, if the caller may read them and they are as they were."""

    def pinned(file: File, path: str) -> File:
        now = find(file, path)
        if now is None or (now.size, now.version) != (file.size, file.version):
            raise changed(file, "has changed" if now else "has been removed", manifest)
        return now

    entry = shard.entry._replace(file=pinned(shard.entry.file, shard.entry.path))
    companions = tuple(pinned(file, file.uri) for file in shard.companions)
    return dataclasses.replace(shard, entry=entry, companions=companions)
