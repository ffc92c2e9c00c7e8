"""Arrow IPC files and streams, on the `row_groups` base, and Hugging Face's `save_to_disk` folders.

`messages` finds a file's batches without reading their bodies. `reading` has pyarrow decode runs of them.
"""

import json
from collections.abc import Sequence
from contextlib import suppress

from batchwire import DataError, Denied, NotFound
from batchwire_server.base.limits import MIB
from batchwire_server.formats import Detection, Format, OpenContext, Reader, Shard, SourceFiles
from batchwire_server.formats.sidecars import is_datasets_cache
from batchwire_server.storage import Entry

_CONTINUATION = b"\xff\xff\xff\xff"
_STATE_BYTES = 64 * MIB


class ArrowFormat(Format):
    name, title, detection = "arrow", "Arrow", Detection(("arrow", "arrows", "feather", "ipc"))
    scans = partitioned = True
    smaller_blocks = "write smaller record batches"

    def recognises(self, head: bytes) -> bool:
        # A stream starts with its schema, whose length is a multiple of 8 and whose root table comes early.
        length, root = (int.from_bytes(head[at : at + 4], "little") for at in (4, 8))
        is_stream = head.startswith(_CONTINUATION) and length % 8 == 0 and 0 < root < min(length, 64)
        return is_stream or head.startswith((b"ARROW1", b"FEA1"))

    def shards_among(self, candidates: list[Entry], found: SourceFiles, context: OpenContext) -> list[Entry]:
        """Hugging Face leaves the results of `map` and `shuffle` beside a dataset, as further Arrow files."""
        if found.entries[0].explicit:
            return candidates
        by_folder: dict[str, dict[str, Entry]] = {}
        for entry in candidates:
            by_folder.setdefault(entry.path.removesuffix(entry.base_name), {})[entry.base_name] = entry
        shards = []
        for folder, entries in by_folder.items():
            if (names := _saved_names(folder, entries, context)) is None:
                names = [name for name in entries if not name.startswith("cache-")] or list(entries)
                for name in entries.keys() - set(names):
                    if not is_datasets_cache(name):
                        context.refuse(
                            "skipped_files",
                            f"{folder + name!r} would be skipped, as it is named like Hugging Face's caches. "
                            "To read it, rename it or list it. To leave it out, use a glob.",
                        )
            elif found.is_folder and (missing := [name for name in names if name not in entries]):
                raise DataError(
                    f"{folder + 'state.json'!r} lists {missing[0]!r}, which is missing. Finish the copy or "
                    f"download."
                )
            shards += [entries[name] for name in names if name in entries]
        return shards or candidates

    def describe(self, entry: Entry, context: OpenContext) -> Shard:
        from batchwire_server.formats.arrow.messages import describe

        return describe(entry, context)

    def open(self, shards: Sequence[Shard], context: OpenContext) -> Reader:
        from batchwire_server.formats.arrow.reading import ArrowReader

        return ArrowReader(shards, context)


ARROW = ArrowFormat()


def _saved_names(folder: str, entries: dict[str, Entry], context: OpenContext) -> list[str] | None:
    """The data files that a folder's state.json lists, in order. None unless `save_to_disk` wrote it."""
    file = None
    if len(entries) < 3 or any(name.startswith(("data", "cache-")) for name in entries):
        with suppress(Denied, NotFound):
            file = context.storage.stat(folder + "state.json", context.access)
    if file is None or file.size > _STATE_BYTES:
        return None
    try:
        state = json.loads(context.storage.read(file, 0, file.size).tobytes())
        if not isinstance(state, dict) or "_data_files" not in state:
            return None
        if state.get("_indices_data_files"):
            raise ValueError("it selects rows by an index file")
        return [str(item["filename"]) for item in state["_data_files"]]
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise DataError(
            f"{folder + 'state.json'!r} cannot be used ({error}). Save the dataset again with save_to_disk."
        ) from error
