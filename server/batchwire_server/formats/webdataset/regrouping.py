"""Tars whose samples are not runs of files, because a key's members lie apart, or some are links.

Plain `tar -c` writes both. Such a sample's record is made of *pieces*: each member with its headers, and
after a link the file that it leads to. Offsets in the header count as if the records lay end to end.
"""

import itertools
import posixpath
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from batchwire_server.base.progress import Progress
from batchwire_server.formats.indexed import pack_offsets, unpack_offsets
from batchwire_server.formats.webdataset.tar import BLOCK, KEY, BadTar, Member
from batchwire_server.storage.streams import ByteStream

_MOST_HOPS = 40  # from link to link, as on Linux


def regroup(members: Iterable[Member], progress: Progress) -> dict[str, Any]:
    """Group members by key in any order. Returns the header items that this changes. Raises `BadTar`."""
    by_path: dict[bytes, Member] = {}
    targets: dict[Member, Member | None] = {}
    named = []
    for number, member in enumerate(members):
        if member.link is not None and not member.symbolic:  # it means the file that had that path until now
            targets[member] = by_path.get(posixpath.normpath(member.link))
        by_path[posixpath.normpath(member.path)] = member
        if member.extension:
            named.append(member)
        if number % 256 == 0:
            progress.advance(0)
    for member in by_path.values():
        if member.link is not None and member.symbolic:
            path = posixpath.join(posixpath.dirname(member.path), member.link)
            targets[member] = by_path.get(posixpath.normpath(path))
    records = [
        [piece for member in sample.values() for piece in _with_file(member, targets)]
        for sample in _samples(named)
    ]
    pieces = np.array([(p.first, p.stop - p.first) for record in records for p in record], np.int64)
    edges = np.append(0, pieces[:, 1].cumsum())
    return {
        "rows": len(records),
        "offsets": pack_offsets(edges[np.cumsum([0, *map(len, records[:-1])])]),
        "end": int(edges[-1]),
        "members": Counter(member.extension for member in named),
        "pieces": len(pieces),
        "edges": pack_offsets(edges),
        "starts": pack_offsets((pieces[:, 0] // BLOCK).cumsum()),  # summed, since offsets must ascend
    }


def _samples(members: Iterable[Member]) -> list[dict[str, Member]]:
    """The samples, in order. A key that comes again with the same extensions starts another."""
    samples: list[dict[str, Member]] = []
    latest: dict[bytes, dict[str, Member]] = {}
    reused: set[bytes] = set()
    for key, neighbours in itertools.groupby(members, lambda member: member.key):
        run = list(neighbours)
        earlier = latest.get(key)
        is_new = earlier is None or earlier.keys() == {member.extension for member in run}
        if is_new:
            samples.append({})
            latest[key] = samples[-1]
            reused.update([key] if earlier else [])
        for member in run:
            if member.extension in latest[key] or member.extension == KEY or (key in reused and not is_new):
                raise BadTar(
                    f"repeats names, so it is not clear to which sample its member {member.name!r} belongs. "
                    "Write it again with each name once"
                )
            latest[key][member.extension] = member
    return samples


def _with_file(member: Member, targets: dict[Member, Member | None]) -> list[Member]:
    found: Member | None = member
    for _ in range(_MOST_HOPS):
        if found is None:
            break
        if found.link is None:
            return [member] if found is member else [member, found]
        found = targets.get(found)
    raise BadTar(
        f"has the link {member.name!r}, which leads to no file in it. Write it again with tar's --dereference"
    )


def gather(stream: ByteStream, starts: np.ndarray, lengths: np.ndarray) -> memoryview:
    """These pieces of a compressed tar, end to end, from one pass through it."""
    result, targets = bytearray(int(lengths.sum())), lengths.cumsum() - lengths
    data, previous = b"", None
    for start, length, target in sorted(np.stack([starts, lengths, targets], 1).tolist()):
        if start != previous:  # several links may lead to one file
            stream.skip(start - stream.position)
            data, previous = stream.read(length), start
        result[target : target + len(data)] = data
    return memoryview(result)


class Pieces(NamedTuple):
    """Where the pieces of one regrouped tar lie."""

    edges: np.ndarray
    """Each piece's offset as if the records lay end to end, and then the last one's end."""
    starts: np.ndarray
    """Each piece's offset in the tar."""

    @staticmethod
    def of(header: dict[str, Any]) -> "Pieces":
        edges = unpack_offsets(header["edges"], header["pieces"] + 1)
        if edges[0] or edges[-1] != header["end"]:
            raise ValueError("its pieces do not fit its records")
        return Pieces(edges, np.diff(unpack_offsets(header["starts"], header["pieces"]), prepend=0) * BLOCK)

    def within(self, offset: int, length: int) -> Iterator[tuple[int, int]]:
        """The start and length in the tar of each piece of these records."""
        first, last = self.edges.searchsorted([offset, offset + length])
        return zip(
            self.starts[first:last].tolist(), np.diff(self.edges[first : last + 1]).tolist(), strict=True
        )
