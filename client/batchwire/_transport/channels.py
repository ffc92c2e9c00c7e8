"""gRPC channels to one replica, which give way to a fork and notice a frozen server."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import grpc

from batchwire._shared.addresses import is_unix
from batchwire._shared.dialling import Contact
from batchwire._transport.forks import guarded
from batchwire._transport.watch import SILENCE_S, Watch


class Endpoint(Contact):
    """A replica, as a loader's calls reach it."""

    @contextmanager
    def channel(self, watch: Watch) -> Iterator[grpc.Channel]:
        """Within it, gRPC's errors become ours. Where `watch` cannot work, pings notice a frozen server."""
        watched = sys.platform == "linux" and not is_unix(self.target)
        ping_timeout_ms = watch.mark_ms if watched else int(SILENCE_S * 1000) - 1000
        with (
            guarded(lambda: self.connect(ping_timeout_ms)) as channel,
            watch.running(channel.close) if watched else nullcontext(),
        ):
            try:
                yield channel
            except grpc.RpcError as error:
                # The error is the call itself, so its traceback is a cycle that would hold buffers.
                error.with_traceback(None)
                if watch.silent:
                    raise TimeoutError(f"it does not answer (nothing came for {SILENCE_S:g} s)") from None
                raise self.translate(error) from None
