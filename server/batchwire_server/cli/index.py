"""`batchwire index`."""

import argparse
import json
import os
import secrets
import sys
from pathlib import Path

from batchwire_server.base.sizes import format_size
from batchwire_server.cli.dataset_options import add_dataset_options, dataset_of
from batchwire_server.cli.terminal import counted, say, showing_progress
from batchwire_server.discovery.detection import _EXTENSIONS, _HEAD_BYTES
from batchwire_server.discovery.discoverer import Discoverer
from batchwire_server.discovery.manifest import is_manifest
from batchwire_server.storage import Access, Storage, is_uri


def configure(parser: argparse.ArgumentParser) -> None:
    add_dataset_options(parser)
    parser.add_argument("-o", "--output", required=True, metavar="FILE", help="the manifest to write")


def run(arguments: argparse.Namespace) -> None:
    dataset, name = dataset_of(arguments), arguments.output
    path = _destination(name)  # before the scan, which may be long
    with showing_progress() as progress:
        data = Discoverer(Storage()).manifest(dataset, Access(), progress)
    partial = path.with_name(f".batchwire-{secrets.token_hex(8)}")  # listings skip a name with a dot
    try:
        with partial.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(_destination(name))
    except OSError as error:
        raise OSError(f"Cannot write {name!r}: {error.strerror}.") from error
    finally:
        partial.unlink(missing_ok=True)

    written = json.loads(data)
    sizes = [shard["file"][1] for group in written["groups"] for shard in group["shards"]]
    shards = counted(len(sizes), f"{written['format']} shard")
    say(f"Wrote {name!r}: {shards}, {format_size(sum(sizes))}.")
    if dataset.filter or dataset.pack or dataset.ops:
        say("A manifest lists files only: give the filter, pack and ops again when you read it.", sys.stderr)


def _destination(name: str) -> Path:
    """Only a manifest is ever replaced, so no slip of the hand can cost a shard."""
    if is_uri(name):
        raise ValueError(f"{name!r} is not a local path. Write the manifest here, then copy it there.")
    path = Path(os.path.realpath(os.path.expanduser(name)))
    if path.exists():
        if not (path.is_file() and is_manifest(_head(path))):
            raise ValueError(
                f"{name!r} exists and is not a manifest, so it is left alone. Choose another name."
            )
    elif not path.parent.is_dir():
        raise ValueError(f"Cannot write {name!r}: there is no folder {str(path.parent)!r}.")
    if path.suffix[1:].lower() in (*_EXTENSIONS, "idx"):
        raise ValueError(f"{name!r} would be taken for part of a dataset. Choose a name that ends in .json.")
    return path


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_HEAD_BYTES)
