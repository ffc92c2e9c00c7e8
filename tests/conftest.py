"""Real parts for every test: a server process, an S3 server and, where present, the corpus."""

import os
import signal
import uuid

import pytest
from hypothesis import HealthCheck, settings

from batchwire import Server
from tests.support.s3 import CREDENTIALS, S3
from tests.support.servers import ServerProcess
from tests.support.stores import Stores
from tests.support.transports import DIRECT

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

for name in list(os.environ):
    of_a_cloud = name.startswith(("AWS_", "AZURE_", "GOOGLE_"))
    if of_a_cloud or name in ("BATCHWIRE_SERVER", "BATCHWIRE_TOKEN", "RANK", "WORLD_SIZE"):
        del os.environ[name]
os.environ.update(CREDENTIALS)
# A shell's background job ignores Ctrl-C, and so would the processes that tests send it to.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def s3(tmp_path_factory):
    """The S3 server. Every process that a test starts is pointed at it; it starts with the first bucket."""
    server = S3(tmp_path_factory.mktemp("s3"))
    os.environ["AWS_ENDPOINT_URL"] = server.endpoint
    yield server
    server.stop()


@pytest.fixture(scope="session", autouse=True)
def stores(s3):
    """The other stores. Every process is pointed at GCS's stand-in and Azurite, which start when needed."""
    with Stores(s3) as running:
        os.environ.update(running.cloud_environment())
        yield running


@pytest.fixture
def hub(stores, monkeypatch):
    """The mock of the Hub. `server` always reads it, and with this fixture so does any other process."""
    for name, value in stores.hub.environment().items():
        monkeypatch.setenv(name, value)
    yield stores.hub
    stores.hub.reset()


@pytest.fixture
def bucket(s3):
    """A new, empty prefix that `server` may read: `bucket.put(path)` and `bucket.uri`."""
    return s3.prefix(uuid.uuid4().hex)


@pytest.fixture(scope="session")
def allow_everything(stores, tmp_path_factory):
    """The arguments that let a server read any tmp_path, the stores and the corpus."""
    from tests.support.corpus import ROOT

    allowed = [tmp_path_factory.getbasetemp(), *stores.prefixes, *([ROOT] if ROOT.exists() else [])]
    return [word for prefix in allowed for word in ("--allow", prefix)]


@pytest.fixture(scope="session")
def shared_server(allow_everything, stores):
    """One server process for all the tests that do it no harm."""
    with ServerProcess(*allow_everything, env=stores.hub.environment()) as process:
        yield process


@pytest.fixture(scope="session")
def direct_server(allow_everything):
    """Another, which offers the direct transport at its `direct_address`."""
    with ServerProcess(*allow_everything, *DIRECT) as process:
        process.direct_address = process.process.stdout.readline().split()[-1]
        yield process


@pytest.fixture(params=["shared_memory", "grpc"])
def transport(request):
    """See tests/support/transports.py for the third."""
    return request.param


@pytest.fixture
def transport_server(request, transport):
    """The shared server process that has this transport."""
    return request.getfixturevalue("direct_server" if transport == "direct" else "shared_server")


@pytest.fixture
def server(shared_server):
    """The shared server, for a loader's `server=`."""
    return Server(shared_server.address, timeout_s=30)


@pytest.fixture
def either_server(transport_server, transport):
    """The same, once on each transport."""
    return Server(transport_server.address, timeout_s=30, shared_memory=transport == "shared_memory")


@pytest.fixture
def serve(request, tmp_path, stores):
    """Starts servers of the test's own, for its tmp_path and the stores: `serve("--memory", "1M")`."""
    started = []
    direct = "transport" in request.fixturenames and request.getfixturevalue("transport") == "direct"

    def start(*arguments, **options):
        allowed = [word for prefix in (tmp_path, *stores.prefixes) for word in ("--allow", prefix)]
        started.append(ServerProcess(*allowed, *(DIRECT if direct else ()), *arguments, **options))
        return started[-1]

    yield start
    for process in started:
        process.kill()
