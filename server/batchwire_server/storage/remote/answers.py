"""What the stores that speak HTTP have in common: reading an answer's status and headers, and its body."""

from collections.abc import Mapping
from typing import Any

from batchwire import Unavailable
from batchwire_server.storage.files import File, changed

FIRST_STALL_S, LONGEST_STALL_S = 2.0, 10.0


def stall_s(attempt: int) -> float:
    """A stalled request is best sent again soon, but a store that is merely slow must get through."""
    return min(FIRST_STALL_S * 2**attempt, LONGEST_STALL_S)


def is_transient(status: int) -> bool:
    return status in (408, 429) or (status >= 500 and status not in (501, 505))


def bare(etag: str | None) -> str:
    return (etag or "").removeprefix("W/").strip('"')


def range_header(offset: int, length: int) -> dict[str, str]:
    return {"Range": f"bytes={offset}-{offset + length - 1}"}


def object_size(status: int, headers: Mapping[str, str]) -> str:
    """The object's size as a GET's response gives it. It is not digits if the response does not say."""
    if status == 206:
        return headers.get("content-range", "").rpartition("/")[2]
    return headers.get("content-length", "")


def check_answer(
    file: File, offset: int, length: int, status: int, headers: Mapping[str, str], version: str
) -> None:
    """Some servers ignore If-Match or Range, so the answer itself must say that it is the one wanted.

    `version` is the one that the answer gives, if any.
    """
    size = object_size(status, headers)
    if (version and file.version and version != file.version) or (size.isdigit() and int(size) != file.size):
        raise changed(file, "changed")
    if status == 206:
        right = headers.get("content-range", "").startswith(f"bytes {offset}-{offset + length - 1}/")
    else:
        right = status == 200 and length == file.size
    if not right or headers.get("content-length", str(length)) != str(length):
        raise other_bytes(file.uri)


def other_bytes(uri: str) -> Unavailable:
    return Unavailable(f"The store answered with other bytes of {uri!r} than the range that was asked for.")


def fill(out: memoryview, body: Any) -> None:
    while out:
        if not (got := body.readinto(out) if hasattr(body, "readinto") else _read_into(body, out)):
            raise ConnectionResetError
        out = out[got:]


def _read_into(body: Any, out: memoryview) -> int:
    data = body.read(len(out))
    out[: len(data)] = data
    return len(data)
