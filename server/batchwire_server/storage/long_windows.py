"""zstd streams with windows of over 128 MiB, as `zstd --long=31` writes them. pyarrow refuses those."""

import io
import sys
import threading
import time
import weakref
from typing import BinaryIO

from batchwire import LimitExceeded
from batchwire._shared.errors import require
from batchwire_server.base import limits
from batchwire_server.base.progress import Progress

TOO_LONG = "requires too much memory"
"""zstd's words for a window over the decoder's limit. It checks that before it allocates the window."""
_MOST_AT_ONCE, _IDLE_S, _POLL_S = 2, 10, 0.05
_MODULE = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"

_decoders: "weakref.WeakSet[Decoder]" = weakref.WeakSet()
_lock = threading.Lock()


class Decoder(io.RawIOBase):
    """The bytes inside such a stream. It raises `OSError` or `EOFError` if that is damaged.

    Each holds a window of up to 2 GiB, so a new one waits while other threads are reading too many. One that
    lies idle does not count, so that no reader that was left unfinished can hold up the rest for good.
    """

    def __init__(self, stored: BinaryIO, path: str, progress: Progress | None) -> None:
        purpose = f"{path!r} has a zstd window of over 128 MiB, as from --long=28 or more. Reading it"
        self._zstd, self._path = require(_MODULE, extra="zstd", purpose=purpose), path
        self._thread, self._read_at = threading.get_ident(), time.monotonic()
        while not self._admitted():
            time.sleep(_POLL_S)
            if progress:
                progress.advance(0)
        most = {self._zstd.DecompressionParameter.window_log_max: limits.ZSTD_WINDOW_BYTES.bit_length() - 1}
        self._file = self._zstd.ZstdFile(stored, options=most)

    def readable(self) -> bool:
        return True

    def readinto(self, out: memoryview) -> int:  # type: ignore[override]
        self._read_at = time.monotonic()
        try:
            return self._file.readinto(out)
        except self._zstd.ZstdError as error:
            if TOO_LONG in str(error):
                raise LimitExceeded(
                    f"Bytes in the zstd window of {self._path!r}: over the limit of "
                    f"{limits.ZSTD_WINDOW_BYTES:,}. Compress it again with --long=31 or less."
                ) from error
            raise OSError(str(error)) from error

    def _admitted(self) -> bool:
        with _lock:
            self._read_at = now = time.monotonic()
            busy = {other._thread for other in _decoders if now - other._read_at < _IDLE_S}
            if admitted := self._thread in busy or len(busy) < _MOST_AT_ONCE:
                _decoders.add(self)
            return admitted
