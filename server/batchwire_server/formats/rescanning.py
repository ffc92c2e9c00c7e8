"""Describes shards again when a header that an earlier release stored lacks something that is needed."""

import json
from collections.abc import Callable, Sequence
from dataclasses import replace

from batchwire_server.formats.reader import OpenContext, Shard
from batchwire_server.storage import Entry


def rescanned(
    shards: Sequence[Shard],
    context: OpenContext,
    *,
    outdated: Callable[[Shard], bool],
    describe: Callable[[Entry, OpenContext], Shard],
) -> Sequence[Shard]:
    """The same shards, with a fresh header for each that is `outdated`. Fresh headers are cached."""
    storage, places = context.storage, [place for place, shard in enumerate(shards) if outdated(shard)]
    if not places:
        return shards
    result = list(shards)

    def rescan(place: int) -> None:
        shard = shards[place]
        key = repr(("rescanned", shard.content_hash, storage.pin_text(shard.entry.file)))
        if (text := context.memos.get(key) or storage.cache_get(key)) is None:
            storage.cache_put(key, text := json.dumps(describe(shard.entry, context).header).encode())
        context.memos.put(key, text, len(text))
        result[place] = replace(shard, header=json.loads(text))

    context.progress.begin("reading headers", len(places))
    storage.parallel_map(
        rescan, places, context.progress, remote=any(shards[n].entry.file.remote for n in places)
    )
    return result
