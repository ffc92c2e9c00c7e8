"""`batchwire tokenize`. Each shard is done alone, so that many machines can share the work."""

import argparse
import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain, pairwise, takewhile
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from batchwire import DataError, Dataset, Error, NotFound, ops
from batchwire._shared import checks as check
from batchwire._shared.columns.to_arrow import arrow_field, to_arrow
from batchwire._shared.data.tokenizer import saved_json
from batchwire._shared.position import short_hash
from batchwire_server.base.limits import MIB
from batchwire_server.base.progress import Progress
from batchwire_server.base.rows import BadRows
from batchwire_server.base.source import read_counted
from batchwire_server.cli.dataset_options import add_accept_option
from batchwire_server.cli.terminal import counted, say, showing_progress
from batchwire_server.discovery.describing import take_inventory
from batchwire_server.discovery.listing import Listing
from batchwire_server.engine.datasets.files import context_for, find_files
from batchwire_server.formats import FORMATS, OpenContext, Reader
from batchwire_server.formats.tokenized import VERSION, Record
from batchwire_server.ops.stage import OpInput
from batchwire_server.ops.tokenize import IDS, TokenizeStage, behaviour_hash, special_ids
from batchwire_server.storage import Access, Entry, Storage, check_writable, is_uri
from batchwire_server.storage.streams import COMPRESSED_EXTENSIONS, StoredFile

GROUP_TOKENS = 1 << 20
_PART_BYTES = 8 * MIB


class _Earlier(NamedTuple):
    """A file that this command has written."""

    record: Record
    columns: list[str]


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", nargs="+", metavar="SOURCE", help="a file, folder, glob, URI or manifest")
    parser.add_argument(
        "--tokenizer", required=True, help="a tokenizer.json or its folder, or a name on the Hugging Face Hub"
    )
    parser.add_argument(
        "--no-special-tokens", action="store_true", help="add none of the tokenizer's, such as BOS and EOS"
    )
    parser.add_argument("-o", "--output", required=True, metavar="FOLDER", help="where the parquet files go")
    parser.add_argument("--column", default="text", help="the column of text (default: text)")
    parser.add_argument(
        "--keep", action="extend", nargs="+", default=[], metavar="COLUMN", help="copy these too"
    )
    parser.add_argument(
        "--format",
        choices=[name for name, f in FORMATS.items() if f.has_headers and f.detection.detected],
        metavar="FORMAT",
    )
    add_accept_option(parser)
    parser.add_argument("--rank", type=int, help="this machine's number, from 0")
    parser.add_argument("--world-size", type=int, help="how many machines share the work")


def run(arguments: argparse.Namespace) -> None:
    if (arguments.rank is None) != (arguments.world_size is None):
        raise ValueError("Give both --rank and --world-size, or neither.")
    world_size = check.integer(
        "--world-size", 1 if arguments.world_size is None else arguments.world_size, least=1
    )
    rank = check.integer("--rank", arguments.rank or 0, most=world_size - 1)
    op = ops.Tokenize(arguments.column, arguments.tokenizer, special_tokens=not arguments.no_special_tokens)
    keep = list(dict.fromkeys(arguments.keep))
    if op.into in keep:
        raise ValueError(f"The tokens are written as {op.into!r}, so a column of that name cannot be kept.")
    dataset = Dataset(
        arguments.paths,
        format=arguments.format,
        columns=list(dict.fromkeys([op.column, *keep])),
        accept=arguments.accept,
    )
    with showing_progress() as progress:
        context = context_for(dataset, Storage(), Access(), progress)
        listing = find_files(dataset, context)
        entries = [entry for _, entry in listing.places()]
        targets = _targets(entries, folder := _folder(arguments.output, entries, listing))
        earlier, saved = _earlier_files(folder, targets, entries, context), saved_json(arguments.tokenizer)
        saved_hash = short_hash(saved or op.tokenizer)
        begun_bare = any(f.record.version == 1 and f.record.saved == saved_hash for f in earlier.values())
        if begun_bare and not op.special_tokens:  # release 0.1 read no file beside the tokenizer.json
            op = replace(op, tokenizer=saved)
        schema = _schema(dataset, listing, context, op, keep)
        settings = Record(
            [], op.column, str(schema), saved_hash, behaviour_hash(op.tokenizer), special_ids(op)
        )
        _require_same_settings(
            earlier, settings, schema.names, behaviour_hash(saved) if saved and begun_bare else None
        )
        ours, quiet = range(rank, len(entries), world_size), replace(context, progress=progress.unmeasured())
        progress.begin("tokenizing shards", len(ours))
        written = tokens = 0
        for number in ours:
            record, found = (
                settings._replace(source=list(entries[number].file[:3])),
                earlier.get(targets[number]),
            )
            if not found or (found.record.source, found.record.schema) != (record.source, record.schema):
                alone = listing.only(iter(place == number for place in range(len(entries))))
                tokens += _write(_groups(dataset, alone, quiet, op, schema), targets[number], record, context)
                written += 1
            progress.advance()
    done = f" {counted(len(ours) - written, 'shard')} had been done before." if written < len(ours) else ""
    say(f"Wrote {counted(tokens, 'token')} of {counted(written, 'shard')} to {arguments.output!r}.{done}")


def _folder(name: str, entries: Sequence[Entry], listing: Listing) -> str:
    check_writable(name)
    if not listing.format.has_headers:
        raise ValueError(
            f"Each of these {listing.format.title} files is one row. Write the texts as JSON Lines first."
        )

    def real(path: str) -> str:
        return (path if is_uri(path) else os.path.realpath(os.path.expanduser(path))).rstrip("/") + "/"

    folder = real(name)
    for entry in entries:
        root = real(entry.root)
        in_source = folder == root or (folder.startswith(root) and not (entry.explicit or entry.wildcards))
        if in_source or folder == entry.file.uri.rpartition("/")[0] + "/":
            raise ValueError(
                f"{name!r} lies in the source, which is never written to. Choose another folder."
            )
    return folder


def _targets(entries: Sequence[Entry], folder: str) -> list[str]:
    """Each shard's output file. They keep the shards' folders, and so their partitions and their order."""
    roots = [Path(entry.path.removesuffix(entry.name)) for entry in entries]
    levels = zip(*(root.parts for root in set(roots)), strict=False)
    above = len(list(takewhile(lambda names: len(set(names)) == 1, levels)))
    paths = [Path(*root.parts[above:], entry.name) for root, entry in zip(roots, entries, strict=True)]
    if any(path.is_absolute() or ".." in path.parts for path in paths):
        raise ValueError(
            "A shard's name leads out of its folder, so its tokens cannot be written under that name."
        )
    paths = [path.with_suffix("") if path.suffix[1:] in COMPRESSED_EXTENSIONS else path for path in paths]
    known = {
        f".{e}"
        for format in FORMATS.values()
        for e in (*format.detection.extensions, *format.detection.fallback_extensions)
    }
    names = [str(path.with_suffix("") if path.suffix.lower() in known else path) for path in paths]
    if (repeated := Counter(names).most_common(1)[0])[1] > 1:
        twins = [entry.path for entry, name in zip(entries, names, strict=True) if name == repeated[0]]
        raise ValueError(f"{twins[0]!r} and {twins[1]!r} would be written to one file. Leave one out.")
    return [f"{folder}{name}.parquet" for name in names]


def _earlier_files(
    folder: str, targets: Sequence[str], entries: Sequence[Entry], context: OpenContext
) -> dict[str, _Earlier]:
    """Only our own output, of the same shard, is ever replaced. Whatever else is there is read with it."""
    sources = {target: entry.file.uri for target, entry in zip(targets, entries, strict=True)}
    uris, found = set(sources.values()), {}
    unlisted = [path for path in targets if not is_uri(path) or "/_" in path or "/." in path]
    files = {path: context.storage.stat(path, Access()) for path in unlisted}  # which a listing may pass over
    with suppress(NotFound):
        files |= {entry.path: entry.file for entry in context.storage.find(folder, Access(), Progress())}
    for path, file in files.items():
        if not (file and path.endswith(".parquet")):
            continue
        record = None
        with suppress(pa.ArrowException, OSError):
            schema = pq.read_schema(StoredFile(context.storage, file))
            if record := Record.among(schema.metadata):
                found[path] = _Earlier(record, schema.names)
        if path not in sources:
            if not record or record.source[0] in uris or not _is_there(record.source, context):
                problem = "is not made from these shards, and may repeat them or be out of date"
                context.refuse(
                    "stray_shards", f"{str(path)!r} {problem}, yet would be read with them. Remove it."
                )
        elif not record:
            raise ValueError(
                f"{str(path)!r} exists, and is not a whole file that this command wrote. Remove it."
            )
        elif record.source[0] != sources[path]:
            raise ValueError(
                f"{str(path)!r} holds the tokens of {record.source[0]!r}, not of {sources[path]!r}. Give "
                "each source a folder of its own."
            )
    return found


def _is_there(source: list[object], context: OpenContext) -> bool:
    """Whether the shard that a record names is still as it was."""
    with suppress(Error, OSError, ValueError):
        return bool(
            (file := context.storage.stat(str(source[0]), context.access)) and list(file[:3]) == source
        )
    return False


def _require_same_settings(
    earlier: Mapping[str, _Earlier], settings: Record, columns: Sequence[str], bare: str | None
) -> None:
    """`bare` is the hash of the tokenizer.json alone, if a record of version 1 names that."""
    for path, (record, own_columns) in earlier.items():
        tokenizer = record.tokenizer or (bare if record.saved == settings.saved else None)
        if record.version > VERSION:
            other = "a later release of Batchwire"
        elif tokenizer != settings.tokenizer and (record.tokenizer or not tokenizer):
            other = "another tokenizer"
        elif tokenizer != settings.tokenizer or (settings.special_tokens and not record.special_tokens):
            other = "no special tokens, as by --no-special-tokens"
        elif list(record.special_tokens) != settings.special_tokens:
            other = f"the special tokens {record.special_tokens}"
        elif record.column != settings.column:
            other = f"--column {record.column}"
        elif set(own_columns) != set(columns):
            other = f"--keep {' '.join(own_columns[1:])}" if own_columns[1:] else "no --keep"
        else:
            continue
        raise ValueError(
            f"{str(path)!r} was written with {other}. Go on with the tokenizer and settings that began this "
            "folder, or write to another."
        )


def _schema(
    dataset: Dataset, listing: Listing, context: OpenContext, op: ops.Tokenize, keep: Sequence[str]
) -> pa.Schema:
    """A kept column has the type that it has in the whole dataset, so that the outputs open as one."""
    columns = take_inventory(dataset, listing, context).open(context).columns if keep else ()
    return pa.schema([(op.into, IDS), *(arrow_field(c) for name in keep for c in columns if c.name == name)])


def _groups(
    dataset: Dataset, listing: Listing, context: OpenContext, op: ops.Tokenize, schema: pa.Schema
) -> Iterator[pa.Table]:
    """One shard's row groups. There is always one, though it may be empty."""
    inventory = take_inventory(dataset, listing, context)
    if not any(entry.file.size for _, entry in listing.places()):  # so it has no columns either
        yield schema.empty_table()
        return
    present = {op.column: None}
    for name in schema.names[1:]:
        with suppress(NotFound):  # a key that no line of this shard has
            inventory.open(replace(context, columns=(name,)))
            present[name] = None
    reader: Reader = inventory.open(replace(context, columns=tuple(present)))
    stage = TokenizeStage(op, OpInput("tokenize", reader.columns, lambda: iter(()), None))
    columns = {column.name: column for column in reader.columns}
    held: list[pa.RecordBatch] = []
    edges = reader.layout.section_starts.tolist()
    for section, (start, stop) in enumerate(pairwise(edges)):
        for first, rows in read_counted(reader, section, start, stop, _PART_BYTES):
            try:
                ids = stage.ids(rows[op.column])
            except BadRows as error:
                place, cause = min(error.causes.items())
                raise DataError(f"Cannot use {reader.locate(first + place)}: {cause}") from None
            kept = (
                to_arrow(columns[name], rows[name]).cast(kind) if name in rows else pa.nulls(len(ids), kind)
                for name, kind in zip(schema.names[1:], schema.types[1:], strict=True)
            )
            held.append(pa.record_batch([ids, *kept], schema))
            context.progress.advance(0)
            if sum(len(batch[0].values) for batch in held) >= GROUP_TOKENS:
                yield pa.Table.from_batches(held)
                held = []
    if held or not edges[-1]:
        yield pa.Table.from_batches(held, schema)


def _write(groups: Iterator[pa.Table], target: str, record: Record, context: OpenContext) -> int:
    """Returns the number of tokens."""
    first, tokens = next(groups), 0
    schema = first.schema.with_metadata(record.metadata())
    with (
        context.storage.writing(target) as file,
        pq.ParquetWriter(file, schema, compression="zstd", write_page_checksum=True) as writer,
    ):
        for group in chain([first], groups):
            writer.write_table(group, max(len(group), 1))
            tokens += sum(len(chunk.values) for chunk in group.column(0).chunks)
    return tokens
