"""Holds a long line against the limits before any more of it is kept or parsed.

`json.loads` makes an object of each value and holds the GIL until the line's end. So a line's cost in memory,
and to other jobs, follows the number of its values as much as its bytes.
"""

from batchwire_server.base import limits
from batchwire_server.storage.streams import ByteStream

LONG_BYTES = 4 * limits.MIB
"""A line that goes on for less than this, beyond the end of a piece, cannot pass a limit."""


def bytes_left(stream: ByteStream, head: bytes, path: str) -> int:
    """Of the line that starts with `head`, which has just been read. The stream does not move."""
    scout, counter, nbytes, data = stream.scout(), _ValueCounter(), 0, head
    while data:
        nbytes += len(data)
        advice = "Is it JSON Lines, with one object on each line?"
        limits.enforce(nbytes, limits.LINE_BYTES, f"Bytes in a line of {path!r}", advice)
        advice += " Store arrays so large as parquet or npy."
        limits.enforce(counter.add(data), limits.LINE_VALUES, f"Values in a line of {path!r}", advice)
        data = b"" if data.endswith(b"\n") else scout.readline(limits.MIB)
    return nbytes - len(head)


class _ValueCounter:
    """Counts the commas and the opening brackets that lie outside strings, of which each value has one."""

    def __init__(self) -> None:
        self._count, self._in_string, self._escape = 0, False, b""

    def add(self, data: bytes) -> int:
        """Takes the next bytes of the line, and returns the count so far."""
        if b"\\" in (data := self._escape + data):
            data = data.replace(b"\\\\", b"").replace(b'\\"', b"")
        self._escape = b"\\" if data.endswith(b"\\") else b""
        stretches = data.split(b'"')
        outside = b"".join(stretches[self._in_string :: 2])
        self._in_string ^= len(stretches) % 2 == 0
        self._count += sum(map(outside.count, b",[{"))
        return self._count
