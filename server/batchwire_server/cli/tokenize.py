"""`batchwire tokenize`. Each shard is done alone, so that many machines can share the work."""

import argparse
import datetime as dt
import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain, takewhile
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from batchwire import Dataset, Error, NotFound, ops
from batchwire._shared import checks as check
from batchwire._shared.data.tokenizer import saved_json
from batchwire._shared.data.tokenizer_chat import ChatSettings
from batchwire._shared.position import short_hash
from batchwire_server.base.progress import Progress
from batchwire_server.cli.dataset_options import add_accept_option, add_filter_option, add_split_options
from batchwire_server.cli.terminal import counted, say, showing_progress
from batchwire_server.cli.token_rows import ShardTokenizer, made_by, output_schema
from batchwire_server.cli.token_shards import among_all, each_alone
from batchwire_server.discovery.describing import take_inventory
from batchwire_server.discovery.listing import Listing
from batchwire_server.engine.datasets.files import context_for, find_files
from batchwire_server.formats import FORMATS, OpenContext
from batchwire_server.formats.tokenized import VERSION, Record
from batchwire_server.ops.tokenize import behaviour_hash, special_ids
from batchwire_server.storage import Access, Entry, Storage, check_writable, is_uri
from batchwire_server.storage.stores import HUB_URI, is_web
from batchwire_server.storage.streams import COMPRESSED_EXTENSIONS, StoredFile

_CHAT_FLAGS = ("tools", "template", "train_on", "max_length", "overlong", "date")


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
    parser.add_argument("--column", help="the column to tokenize (default: text, or messages with --chat)")
    parser.add_argument(
        "--keep", action="extend", nargs="+", default=[], metavar="COLUMN", help="copy these too"
    )
    parser.add_argument(
        "--format",
        choices=[name for name, f in FORMATS.items() if f.has_headers and f.detection.detected],
        metavar="FORMAT",
    )
    add_split_options(parser)
    add_filter_option(parser)
    parser.add_argument(
        "--on-error", choices=("raise", "skip"), default="raise", help="stop at a bad row, or leave it out"
    )
    add_accept_option(parser)
    parser.add_argument("--rank", type=int, help="this machine's number, from 0")
    parser.add_argument("--world-size", type=int, help="how many machines share the work")
    chat = parser.add_argument_group("chats, as for ops.Chat")
    chat.add_argument("--chat", action="store_true", help="apply the chat template, and write labels too")
    tools = chat.add_mutually_exclusive_group()
    tools.add_argument("--tools", metavar="COLUMN", help="the column of each chat's tools")
    tools.add_argument(
        "--no-tools", action="store_true", help="leave a column named tools out of the prompts"
    )
    chat.add_argument("--template", metavar="FILE", help="a Jinja template, in place of the tokenizer's")
    chat.add_argument("--train-on", choices=("assistant", "last", "all"), help="the turns that get labels")
    chat.add_argument("--max-length", type=int, help="the most tokens in a chat")
    chat.add_argument("--overlong", choices=("error", "truncate"), help="what a longer chat is")
    chat.add_argument("--date", help="the day that a template may print (default: the folder's, or today)")


def run(arguments: argparse.Namespace) -> None:
    if (arguments.rank is None) != (arguments.world_size is None):
        raise ValueError("Give both --rank and --world-size, or neither.")
    world_size = check.integer(
        "--world-size", 1 if arguments.world_size is None else arguments.world_size, least=1
    )
    rank = check.integer("--rank", arguments.rank or 0, most=world_size - 1)
    op, keep = _op(arguments), list(dict.fromkeys(arguments.keep))
    for name in set(made_by(op)).intersection(keep):
        raise ValueError(f"The tokens are written as {name!r}, so a column of that name cannot be kept.")
    dataset = Dataset(
        arguments.paths,
        subset=arguments.subset,
        split_name=arguments.split_name,
        format=arguments.format,
        columns=list(dict.fromkeys(filter(None, [op.column, arguments.tools, *keep]))),
        filter=arguments.filter,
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
        if isinstance(op, ops.Chat):
            op = _dated(op, earlier)
        elif begun_bare and not op.special_tokens:  # release 0.1 read no file beside the tokenizer.json
            op = replace(op, tokenizer=saved)
        # One shard shows the type of a text or a chat, unless it is CSV. A card describes the whole split.
        needs_all = (
            keep or arguments.tools or dataset.filter or listing.picked or listing.format.name == "csv"
        )
        whole = take_inventory(dataset, listing, context) if needs_all else None
        schema = output_schema(op, whole.open(context).columns if whole else (), keep)
        added = special_ids(op) if isinstance(op, ops.Tokenize) else []
        settings = Record([], op.column, str(schema), saved_hash, behaviour_hash(op.tokenizer), added)
        settings = settings._replace(flags=_flags(dataset, op))
        shards = ShardTokenizer(op, schema, skip=arguments.on_error == "skip", no_tools=arguments.no_tools)
        _require_same_settings(
            earlier, settings, schema.names, behaviour_hash(saved) if saved and begun_bare else None
        )
        ours, quiet = range(rank, len(entries), world_size), replace(context, progress=progress.unmeasured())
        records = {number: settings._replace(source=list(entries[number].file[:3])) for number in ours}
        due = [number for number in ours if not _is_done(earlier.get(targets[number]), records[number])]
        opened = among_all(dataset, whole, due, quiet) if whole else each_alone(dataset, listing, due, quiet)
        progress.begin("tokenizing shards", len(due))
        written, tokens = len(due), 0
        for number in due:
            tokens += _write(shards.groups(next(opened), quiet), targets[number], records[number], context)
            progress.advance()
    done = f" {counted(len(ours) - written, 'shard')} had been done before." if written < len(ours) else ""
    say(f"Wrote {counted(tokens, 'token')} of {counted(written, 'shard')} to {arguments.output!r}.{done}")
    if shards.skipped:
        say(f"Left out {counted(shards.skipped.total(), 'bad row')}, such as {shards.commonest_cause}")


def _is_done(found: _Earlier | None, record: Record) -> bool:
    return bool(found and (found.record.source, found.record.schema) == (record.source, record.schema))


def _op(arguments: argparse.Namespace) -> ops.Tokenize | ops.Chat:
    given = {name: value for name in _CHAT_FLAGS if (value := getattr(arguments, name)) is not None}
    if arguments.chat:
        if arguments.no_special_tokens:
            raise ValueError("A chat's special tokens are its template's, so leave --no-special-tokens out.")
        return ops.Chat(arguments.column or "messages", arguments.tokenizer, **given)
    for name in [*given, *["no_tools"] * arguments.no_tools]:
        raise ValueError(f"--{name.replace('_', '-')} needs --chat.")
    column = arguments.column or "text"
    return ops.Tokenize(column, arguments.tokenizer, special_tokens=not arguments.no_special_tokens)


def _dated(op: ops.Chat, earlier: Mapping[str, _Earlier]) -> ops.Chat:
    """A folder goes on with the day on which it was begun."""
    if op.date or not ChatSettings.of(op.tokenizer).prints_date(op.template):
        return op
    days = (file.record.flags["--date"] for file in earlier.values() if "--date" in file.record.flags)
    return replace(op, date=next(days, dt.date.today()))


def _flags(dataset: Dataset, op: ops.Tokenize | ops.Chat) -> dict[str, str]:
    """The other settings that decide a file's rows. Long ones are hashed."""
    flags = {"--filter": short_hash(repr(dataset.filter))} if dataset.filter else {}
    if isinstance(op, ops.Chat):
        own = ChatSettings.of(op.tokenizer)
        templates = [own.template(op.template, tools=tools) for tools in (False, bool(op.tools))]
        named = {name: token for name, token in own.named_tokens.items() if name in "".join(templates)}
        given = {f"--{name.replace('_', '-')}": getattr(op, name) for name in _CHAT_FLAGS}
        given |= {"--template": short_hash([templates, sorted(named.items())])}
        flags |= {"--chat": "", **{flag: str(value) for flag, value in given.items() if value is not None}}
    return flags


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
    uris, found, as_now = set(sources.values()), {}, _renaming(entries)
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
                record = record._replace(source=as_now(record.source))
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


def _renaming(entries: Sequence[Entry]) -> Callable[[list[Any]], list[Any]]:
    """Spells a record's source as this run would: with the Hub's present commit, or a URL's present query."""
    files = [entry.file for entry in entries]
    commits = {hub[1]: hub[2] for file in files if (hub := HUB_URI.fullmatch(file.uri))}
    urls = {(f.uri.partition("#")[0], f.size, f.version): f.uri for f in files if is_web(f.uri)}

    def as_now(source: list[Any]) -> list[Any]:
        uri, *pin = source
        if (hub := HUB_URI.fullmatch(uri)) and hub[1] in commits:
            return [f"hf://datasets/{hub[1]}@{commits[hub[1]]}{hub[3]}", *pin]
        return [urls.get((uri.partition("#")[0], *pin), uri), *pin]

    return as_now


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
        elif unequal := [
            f for f in (*settings.flags, *record.flags) if record.flags.get(f) != settings.flags.get(f)
        ]:
            flag = unequal[0]
            other = f"another {flag}" if flag in settings.flags else flag
            other = other if flag in record.flags else f"no {flag}"
        elif tokenizer != settings.tokenizer or (settings.special_tokens and not record.special_tokens):
            other = "no special tokens, as by --no-special-tokens"
        elif list(record.special_tokens) != settings.special_tokens:
            other = f"the special tokens {record.special_tokens}"
        elif record.column != settings.column:
            other = f"--column {record.column}"
        elif set(own_columns) != set(columns):
            kept = own_columns[2 if "--chat" in record.flags else 1 :]
            other = f"--keep {' '.join(kept)}" if kept else "no --keep"
        else:
            continue
        raise ValueError(
            f"{str(path)!r} was written with {other}. Go on with the tokenizer and settings that began this "
            "folder, or write to another."
        )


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
