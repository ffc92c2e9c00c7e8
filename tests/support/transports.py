"""Tests run on shared memory and gRPC, unless they ask for the direct transport too."""

import pytest

TRANSPORTS = ("shared_memory", "grpc", "direct")
DIRECT = ("--direct-listen", "127.0.0.1:0")

every_transport = pytest.mark.parametrize("transport", TRANSPORTS)
"""For "direct", the fixtures `serve`, `either_server` and `transport_server` give servers that offer it."""
slowly_on_direct = pytest.mark.parametrize(
    "transport", [*TRANSPORTS[:2], pytest.param("direct", marks=pytest.mark.slow)]
)
"""The same, but only `make test-slow` runs the third."""
