"""`batchwire index`: writes a dataset's manifest."""

import argparse
import json
import os
import sys
from dataclasses import replace
from pathlib import Path

from batchwire import Dataset
from batchwire._shared.data.dataset import batching_of, choices_of
from batchwire_server.base.progress import Progress
from batchwire_server.base.sizes import format_size
from batchwire_server.cli.dataset_options import add_dataset_options, dataset_of
from batchwire_server.cli.terminal import counted, say, showing_progress
from batchwire_server.discovery import manifest
from batchwire_server.discovery.describing import take_inventory
from batchwire_server.discovery.detection import HEAD_BYTES
from batchwire_server.discovery.manifest import is_manifest
from batchwire_server.engine.datasets.files import context_for, find_files, open_files
from batchwire_server.engine.datasets.identity import contents_sample
from batchwire_server.formats import FORMATS, MayBeSamples
from batchwire_server.storage import Access, Storage, check_writable, is_uri


def configure(parser: argparse.ArgumentParser) -> None:
    add_dataset_options(parser)
    parser.add_argument("-o", "--output", required=True, metavar="FILE", help="the manifest to write")


def run(arguments: argparse.Namespace) -> None:
    dataset, name = dataset_of(arguments), arguments.output
    storage = Storage()
    _destination(name, storage)  # before the scan, which may be long
    with showing_progress() as progress:
        data = manifest_of(dataset, progress)
    try:
        with storage.writing(_destination(name, storage)) as file:
            file.write(data)
    except OSError as error:
        raise OSError(f"Cannot write {name!r}: {error.strerror}.") from error

    written = json.loads(data)
    sizes = [shard["file"][1] for group in written["groups"] for shard in group["shards"]]
    shards = counted(len(sizes), f"{written['format']} shard")
    say(f"Wrote {name!r}: {shards}, {format_size(sum(sizes))}.")
    if written["accept"]:
        say(f"Its readers will accept {', '.join(written['accept'])} without being asked.", sys.stderr)
    if dataset.filter or dataset.pack or dataset.ops or dataset.classes:
        say(
            "A manifest holds no filter, pack or ops, and no classes: give them again when you read it.",
            sys.stderr,
        )


def manifest_of(dataset: Dataset, progress: Progress) -> bytes:
    """A manifest for any columns, filter or pack. It stores the scans for those that `dataset` has."""
    context = replace(context_for(dataset, Storage(), Access(), progress), ragged=None)
    inventory = take_inventory(dataset, find_files(dataset, context), context)
    if signed := next((file for file in inventory.files() if file.route and "#" in file.uri), None):
        raise ValueError(
            f"{signed.uri!r} was given with a query or a password, which a manifest never holds. Give the "
            "URLs without them, or read them without a manifest."
        )
    if dataset.filter or dataset.pack or dataset.context or choices_of(dataset) or batching_of(dataset):
        open_files(
            dataset,
            inventory,
            replace(context_for(dataset, context.storage, Access(), progress), indexing=True),
        )
    elif dataset.columns or not isinstance(inventory.format, MayBeSamples) or inventory.format.columns_align:
        inventory.open(context)  # shards that disagree must not be written down
    if not all(file.on_disk for file in inventory.files()):  # each opening samples local files for itself
        contents_sample(inventory, replace(context, indexing=True))
    return manifest.write(replace(inventory, accept=inventory.accept | context.accept))


def _destination(name: str, storage: Storage) -> str:
    """Only a manifest is ever replaced, so no slip of the hand can cost a shard."""
    check_writable(name)
    target = name if is_uri(name) else os.path.realpath(os.path.expanduser(name))
    path, file = Path(target), storage.stat(target, Access())
    if file or os.path.exists(target) or target.endswith("/"):
        if not (file and is_manifest(storage.read_head(file, HEAD_BYTES))):
            raise ValueError(
                f"{name!r} exists and is not a manifest, so it is left alone. Choose another name."
            )
    elif not (is_uri(name) or path.parent.is_dir()):
        raise ValueError(f"Cannot write {name!r}: there is no folder {str(path.parent)!r}.")
    if path.suffix[1:].lower() in {
        e for f in FORMATS.values() for e in (*f.detection.extensions, *f.detection.companion_extensions)
    }:
        raise ValueError(f"{name!r} would be taken for part of a dataset. Choose a name that ends in .json.")
    return target
