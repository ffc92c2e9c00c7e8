"""Every store under faults: the right bytes or an error, and never a secret in it."""

import sys

import numpy as np
import pytest

from batchwire import DataError, Error, Loader, Shuffle, Unavailable
from tests.support.internals import Access, Progress, Storage, answers, retries
from tests.support.proxy import FAULTS, Proxy
from tests.support.stores import KINDS
from tests.support.web import TOKEN

pytestmark = pytest.mark.filterwarnings("ignore:.*look like one sample")

BODY = bytes(range(256)) * 4


@pytest.fixture(params=KINDS)
def kind(request):
    return request.param


@pytest.fixture
def proxy(stores, kind, monkeypatch):
    """What this process, and any that it starts, reads the store through."""
    with Proxy(stores.endpoints[kind], stall_s=0.02) as proxy:
        for name, value in stores.environment(kind, proxy.endpoint).items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr(retries, "FIRST_PAUSE_S", 0.0001)
        yield proxy


@pytest.fixture
def place(stores, kind, proxy):
    place = stores.prefix(kind)
    place.uri = place.uri.replace(stores.endpoints[kind], proxy.endpoint)
    return place


@pytest.fixture
def cdn(stores, monkeypatch):
    """A second proxy, to which the Hub redirects."""
    with Proxy(stores.hub.cdn.endpoint, stall_s=0.02) as proxy:
        monkeypatch.setattr(stores.hub.cdn, "endpoint", proxy.endpoint)
        yield proxy


@pytest.mark.slow
def test_with_a_tenth_of_requests_failing_the_bytes_and_order_are_the_same(
    tmp_path, kind, place, proxy, cdn, serve
):
    rows = np.random.default_rng(0).integers(0, 256, (1600, 500), np.uint8)
    for number, shard in enumerate(np.split(rows, 40)):
        np.save(tmp_path / f"{number}.npy", shard)
    uri = place.put(tmp_path) + "/{0..39}.npy" * (kind == "http")
    proxy.faults, shuffle = dict.fromkeys(FAULTS, 0.025), Shuffle(window_rows=400, block_rows=25)
    cdn.faults = proxy.faults
    address = serve("--allow", place.uri).address
    with Loader(uri, 64, shuffle=shuffle, server=address) as loader:
        shaken = list(loader)
    with Loader(tmp_path, 64, shuffle=shuffle, server=address) as loader:
        assert [batch.index.tolist() for batch in shaken] == [batch.index.tolist() for batch in loader]
    assert all((batch["data"] == rows[batch.index]).all() for batch in shaken)
    assert sum(proxy.stats()[fault] + cdn.stats()[fault] for fault in FAULTS) >= 5


@pytest.mark.parametrize("fault", FAULTS)
def test_each_fault_is_retried_and_in_the_end_is_unavailable(kind, place, proxy, fault):
    uri, storage = place.write("d/a", BODY), Storage()
    proxy.faults = {fault: 0.35}
    for _ in range(4):
        [entry] = storage.find(uri if kind == "http" else f"{place.uri}/d", Access(), Progress())
        assert storage.read(entry.file, 1, 1000).tobytes() == BODY[1:1001]
    proxy.faults, proxy.stall_s = {fault: 1}, 0
    proxy.reset()
    with pytest.raises(Unavailable, match=entry.file.uri) as failure:
        storage.read(entry.file, 0, 100)
    assert proxy.stats()["requests"] == retries.ATTEMPTS
    assert not any(secret in str(failure.value) for secret in ("testkey", "testsecret", "Signature", TOKEN))


def test_a_stalled_request_is_given_up(place, proxy, monkeypatch):
    file = Storage().stat(place.write("a", BODY), Access())
    monkeypatch.setattr(answers, "LONGEST_STALL_S", 0.02)
    proxy.faults, proxy.stall_s = {"stall": 1}, 600
    with pytest.raises(Unavailable, match="Timeout"):
        Storage().read(file, 0, 100)


def test_a_server_that_ignores_range_is_not_believed(place, proxy):
    storage = Storage()
    file = storage.stat(place.write("a", BODY), Access())
    proxy.drop_headers = ["range"]
    with pytest.raises(Error, match=r"other bytes|does not send ranges|refused"):  # Azure signs that header
        storage.read(file, 10, 100)


@pytest.mark.parametrize("harm", ["overwritten", "overwritten unchecked", "shortened", "deleted"])
def test_a_harmed_object_is_an_error_unless_its_commit_is_pinned(kind, place, proxy, harm):
    if (kind, harm) == ("az", "overwritten unchecked"):
        pytest.skip("Azure signs If-Match, so a proxy cannot drop it")
    storage = Storage()
    file = storage.stat(place.write("a", BODY), Access())
    proxy.drop_headers = ["if-match"] * (harm == "overwritten unchecked")
    place.write("a", {"deleted": None, "shortened": BODY[:5]}.get(harm, BODY[::-1]))
    if kind == "hf":
        assert storage.read(file, 10, 100).tobytes() == BODY[10:110]
        return
    seen_as_deleted = harm == "deleted" and kind != "az"  # which checks If-Match first
    with pytest.raises(DataError, match="has been deleted" if seen_as_deleted else "has changed"):
        storage.read(file, 10, 100)


def test_the_disk_cache_spares_every_store_a_second_request(tmp_path, place, proxy):
    file = Storage().stat(place.write("a", BODY), Access())
    proxy.reset()
    for _ in range(2):
        assert Storage(cache_dir=tmp_path, cache_bytes=1 << 20).read(file, 5, 50).tobytes() == BODY[5:55]
    assert proxy.stats()["ranges"] == 1


def test_without_its_library_the_error_names_the_extra(kind, place, monkeypatch):
    library, extra = {"s3": ("boto3", "s3"), "gs": ("obstore", "gcs"), "az": ("obstore", "azure")}.get(
        kind, ("urllib3", "http")
    )
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(Error, match=rf"batchwire\[{extra}\]"):
        Storage().find(f"{place.uri}/a", Access(), Progress())
