"""Web servers and the Hub: what is pinned, which redirects are followed, and where secrets may go."""

import base64
import copy
import io
import json
import pickle
import ssl
import subprocess
import sys
import time
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import numpy as np
import pytest

from batchwire import DataError, Dataset, Denied, Loader, Mix, NotFound, Unavailable, ops
from tests.support.certificates import CertificateAuthority
from tests.support.internals import Access, Progress, Storage, cli, retries
from tests.support.proxy import Proxy
from tests.support.reading import read_all, read_table
from tests.support.servers import ServerProcess
from tests.support.web import TOKEN, Site

SECRET = "n0t0f0r0sh0w"


def npy(*values):
    file = io.BytesIO()
    np.save(file, np.array(values))
    return file.getvalue()


def values(source, server):
    return read_all(source, server=server)["data"].tolist()


def contents(uri, storage=None):
    storage = storage or Storage()
    return [storage.read_head(entry.file, 999) for entry in storage.find(uri, Access(), Progress())]


@pytest.fixture(scope="module")
def fenced(tmp_path_factory, stores):
    """Two sites, and a server that may read only /open on each, and two places on the Hub."""
    with Site() as first, Site() as second:
        allowed = [f"{first.endpoint}/open", f"{second.endpoint}/open", tmp_path_factory.getbasetemp()]
        allowed += ["hf://datasets/team/open", "hf://datasets/team/half/open"]
        arguments = [word for prefix in allowed for word in ("--allow", prefix)]
        with ServerProcess(*arguments, "--log-level", "debug", env=stores.hub.environment()) as process:
            yield first, second, process


@pytest.fixture
def site(fenced):
    for each in fenced[:2]:
        each.reset()
        each.files = {"/open/a.npy": npy(1, 2), "/closed/a.npy": npy(3)}
        each.redirects = {}
    return fenced[0]


@pytest.fixture
def other(fenced, site):
    return fenced[1]


@pytest.fixture
def process(fenced):
    return fenced[2]


@pytest.mark.parametrize("tail", ["../closed", "%2e%2e/closed", "%252E./closed", "..%5cclosed", "..;/closed"])
def test_no_spelling_of_a_url_leaves_the_grant(site, process, tail):
    for source in f"{site.endpoint}/open/{tail}/a.npy", f"{site.endpoint}/closed/a.npy?/open/":
        with pytest.raises(Denied, match="--allow"):
            values(source, process.address)
    assert not site.seen


def test_a_redirect_is_followed_only_within_the_grant(tmp_path, site, other, process):
    url, manifest = f"{site.endpoint}/open/link.npy", tmp_path / "manifest.json"
    site.redirects["/open/link.npy"] = f"{other.endpoint}/open/a.npy"
    assert values(url, process.address) == [1, 2]
    site.redirects["/open/away.npy"] = f"{other.endpoint}/closed/a.npy?sig={SECRET}"
    cli.main(["index", f"{site.endpoint}/open/away.npy", "-o", str(manifest)])  # which no grant limits
    assert SECRET not in manifest.read_text()
    other.seen.clear()
    for source in f"{site.endpoint}/open/away.npy", manifest:
        with pytest.raises(Denied, match="redirected") as refusal:
            values(source, process.address)
        assert SECRET not in str(refusal.value) and "closed" not in str(refusal.value)
    assert not other.seen
    site.redirects["/open/link.npy"] = "/open/link.npy"
    with pytest.raises(NotFound, match="more than 10 times"):
        contents(url)


def test_a_query_or_password_is_sent_but_never_shown(tmp_path, site, other, process, capsys):
    site.signature, signed = SECRET, f"{site.endpoint}/open/a.npy?sig={SECRET}"
    with Loader(signed, 2, server=process.address) as loader:
        assert next(iter(loader))["data"].tolist() == [1, 2]
        shown = [json.dumps(loader.state_dict()), repr(loader.locate(0)), repr(loader.stats())]
        cli.main(["status", process.address])
    site.files["/open/cut.npy"], site.files["/open/what"] = npy(1, 2)[:-1], b"unknown"
    wrong = [
        signed.replace("a.npy", name) for name in ("cut.npy", "what", "none.npy", "", "*.npy", "../a.npy")
    ]
    wrong += [signed + "x", signed.replace("http", "ftp"), f"az://data/a.npy?sv=1&sig={SECRET}"]
    for source in wrong:
        with pytest.raises((DataError, Denied, NotFound)) as failure:
            values(source, process.address)
        shown.append(str(failure.value))
    cli.main(["inspect", signed])
    cli.main(["inspect", signed, "--json"])
    assert cli.main(["index", signed, "-o", str(tmp_path / "manifest.json")]) == 1
    assert "never holds" in (printed := "".join(capsys.readouterr()))

    site.reset()
    site.redirects["/open/link.npy"] = f"{other.endpoint}/open/a.npy"
    assert values(f"{site.endpoint}/open/link.npy".replace("//", f"//me:{SECRET}@"), process.address) == [
        1,
        2,
    ]
    assert {seen.authorization for seen in site.seen} == {
        "Basic " + base64.b64encode(f"me:{SECRET}".encode()).decode()
    }
    assert {seen.authorization for seen in other.seen} == {None}
    assert SECRET not in "".join([*shown, printed, process.log()])


def test_a_loader_neither_shows_nor_pickles_a_urls_secret(site, process):
    site.signature, plain = SECRET, f"{site.endpoint}/open/a.npy"
    signed = f"{plain}?sig={SECRET}"
    read = Dataset(plain, ops=[ops.Read("data", root=signed)])
    for data in signed, plain.replace("//", f"//me:{SECRET}@"), {"x": signed}, Mix([(read, 1)]):
        loader = Loader(data, 2, server=process.address)
        with pytest.raises(TypeError, match="state_dict") as caught:
            pickle.dumps(loader)
        assert SECRET not in f"{loader!r} {caught.value}"
    with Loader(signed, 2, server=process.address) as loader:
        for same in copy.copy(loader), pickle.loads(ForkingPickler.dumps(loader)):
            with same:
                assert next(iter(same))["data"].tolist() == [1, 2]
    for mistake in (
        lambda: Mix([signed]),
        lambda: Dataset(plain, ops=read.ops[0]),
        lambda: Dataset(Path(signed)),
    ):
        with pytest.raises(TypeError) as caught:
            mistake()
        assert SECRET not in str(caught.value)


def test_read_signs_as_its_root_does_and_is_redirected_within_the_grant(tmp_path, site, other, process):
    site.files["/open/d/a"], other.files["/open/b"], site.signature = b"a", b"b", SECRET
    site.redirects |= {"/open/d/b": f"{other.endpoint}/open/b", "/open/d/c": f"{other.endpoint}/shut"}
    top = site.endpoint.replace("//", f"//me:{SECRET}@")

    def read(*names, folder="open/d"):
        (tmp_path / "t.jsonl").write_text("\n".join(json.dumps({"p": name}) for name in names))
        data = Dataset(tmp_path / "t.jsonl", ops=[ops.Read("p", root=f"{top}/{folder}?sig={SECRET}")])
        return [row["p"] for row in read_table(data, server=process.address)]

    assert read("a", "b") == [b"a", b"b"]
    for name, folder in ("gone", "open/d"), ("../a", "open/d"), ("c", "open/d"), ("a", "shut"):
        with pytest.raises((DataError, Denied)) as caught:
            read(name, folder=folder)
        assert SECRET not in str(caught.value)
    with pytest.raises(DataError, match="cannot be listed") as caught:
        read_table(Dataset(f"{top}/open/d/a?sig={SECRET}", split_name="train"), server=process.address)
    assert SECRET not in str(caught.value)


def test_urls_that_differ_only_in_their_query_are_different_files(site, process):
    site.files |= {f"/open/get?id={number}": npy(number) for number in range(3)}
    site.validators = lambda body: {"Last-Modified": "Mon, 01 Jan 2024 00:00:00 GMT"}
    assert values(f"{site.endpoint}/open/get?id={{0..2}}", process.address) == [0, 1, 2]


@pytest.mark.parametrize("header", ["ETag", "Last-Modified"])
def test_a_weak_etag_or_else_the_date_is_pinned(site, header):
    site.validators, storage = lambda body: {header: f'W/"{body[-8]}"'}, Storage()
    file = storage.stat(f"{site.endpoint}/open/a.npy", Access())
    assert storage.read_head(file, 999) == npy(1, 2)
    site.files["/open/a.npy"] = npy(1, 3)
    with pytest.raises(DataError, match="has changed"):
        storage.read_head(file, 999)


def test_a_server_that_cannot_be_read_in_place_is_refused_on_opening(site):
    url, site.files["/empty"] = f"{site.endpoint}/open/a.npy", b""
    assert contents(f"{site.endpoint}/empty") == [b""]
    site.validators = lambda body: {}
    with pytest.raises(DataError, match="neither an ETag nor a date"):
        contents(url)
    site.honours_ranges = False
    with pytest.raises(DataError, match="does not send ranges"):
        contents(url)
    site.validators = lambda body: {"Content-Type": "text/html"}
    with pytest.raises(DataError, match="web page"):
        contents(url)


def test_tls_trusts_the_configured_authority_and_is_never_left(tmp_path, site, monkeypatch):
    authority, tls = CertificateAuthority(tmp_path / "ca"), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(*authority.issue("site"))
    monkeypatch.delenv("REQUESTS_CA_BUNDLE", raising=False)
    with Site(tls) as safe:
        safe.files["/a"], safe.redirects["/down"] = b"safe", f"{site.endpoint}/open/a.npy"
        with pytest.raises(Denied, match="SSL_CERT_FILE"):
            contents(f"{safe.endpoint}/a")
        monkeypatch.setenv("SSL_CERT_FILE", str(authority.path))
        assert contents(f"{safe.endpoint}/a") == [b"safe"]
        with pytest.raises(Denied, match="less safe"):
            contents(f"{safe.endpoint}/down")


def test_a_configured_proxy_carries_every_request_on_one_connection(site, monkeypatch):
    with Proxy(site.endpoint) as proxy:
        monkeypatch.setenv("http_proxy", proxy.endpoint)
        monkeypatch.setenv("no_proxy", "")
        assert contents(f"{site.endpoint}/open/a.npy") == [npy(1, 2)]
        assert (proxy.stats()["requests"], proxy.stats()["connections"]) == (2, 1)


@pytest.mark.parametrize(
    "headers", [{"RateLimit": '"api";r=0;t=7', "Retry-After": "1"}, {"Retry-After": "7"}]
)
def test_a_server_that_throttles_is_left_alone_for_as_long_as_it_asks(hub, monkeypatch, headers):
    hub.commit("team/busy", {"a": b"1"})
    pauses, hub.next_answers = [], [(429, headers, b"")]
    monkeypatch.setattr(
        retries, "time", type("Clock", (), {"monotonic": time.monotonic, "sleep": pauses.append})
    )
    assert contents("hf://datasets/team/busy") == [b"1"]
    assert [int(pause) for pause in pauses] == [7]
    hub.next_answers = [(429, headers, b"")] * retries.ATTEMPTS
    with pytest.raises(Unavailable, match="pause of 7 s"):
        contents("hf://datasets/team/busy")


@pytest.mark.slow
def test_the_hubs_own_client_reads_from_the_mock_what_we_do(tmp_path, hub, monkeypatch):
    files = {f"d/{n % 2}/{n} é.{'npy' if n % 3 else 'txt'}": npy(n) for n in range(12)}
    hub.commit("team/both", {})
    hub.commit("team/both", files, "refs/convert/parquet")
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    script = (
        "import huggingface_hub as hf, json\n"
        "fs, top = hf.HfFileSystem(), 'datasets/team/both@refs/convert/parquet'\n"
        "hf.snapshot_download('team/both', repo_type='dataset', revision='refs/convert/parquet')\n"
        "print(json.dumps({name[len(top) + 1:]: fs.cat_file(name, 3, 136).hex() for name in fs.find(top)}))"
    )
    theirs = json.loads(
        subprocess.run([sys.executable, "-c", script], stdout=subprocess.PIPE, check=True).stdout
    )
    storage = Storage()
    found = storage.find("hf://datasets/team/both@refs/convert/parquet", Access(), Progress())
    ours = {entry.name: storage.read(entry.file, 3, 133).tobytes().hex() for entry in found}
    assert ours == theirs == {name: body[3:].hex() for name, body in files.items()}


def test_a_revision_is_pinned_on_opening_and_by_a_manifest(tmp_path, hub, process):
    uri, manifest = "hf://datasets/team/open", str(tmp_path / "manifest.json")
    first = hub.commit("team/open", {"0.npy": npy(0), "1.npy": npy(1)})
    hub.commit("team/open", {"0.npy": npy(5)}, "side/branch")
    cli.main(["index", uri, "-o", manifest])
    hub.seen.clear()
    with Loader(f"{uri}/{{0,1}}.npy", 2, server=process.address) as loader:
        assert len(loader) == 1
        hub.commit("team/open", {"0.npy": npy(7), "1.npy": None})
        assert next(iter(loader))["data"].tolist() == [0, 1]
    assert sum("/revision/" in seen.path for seen in hub.seen) <= 2  # one is for the name with its braces
    expected = {uri: [7], f"{uri}@{first}": [0, 1], manifest: [0, 1], f"{uri}@side%2Fbranch/0.npy": [5]}
    assert {source: values(source, process.address) for source in expected} == expected


def test_the_token_goes_only_to_the_hub_and_a_signed_url_is_kept_until_it_expires(tmp_path, hub, monkeypatch):
    monkeypatch.delenv("HF_TOKEN")
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    (tmp_path / "token").write_text(f"{TOKEN}\n")
    hub.commit("team/signed", {"a.npy": npy(1)})
    storage = Storage()
    for signature in "one", "one", "two", "two":
        hub.cdn.signature = signature
        assert contents("hf://datasets/team/signed", storage) == [npy(1)]
    assert sum("/resolve/" in seen.path for seen in hub.seen) == 2
    assert {seen.authorization for seen in hub.cdn.seen} == {None}
    with pytest.raises(Denied, match="own secrets"):
        contents(str(tmp_path / "token"))


def test_the_hubs_refusals_say_what_to_do(hub, monkeypatch):
    hub.commit("team/gated", {"a.npy": npy(1)})
    hub.gated.add("team/gated")
    for token, name, kind, words in [
        (TOKEN, "gated", Denied, "Accept its terms"),
        (TOKEN, "gated@v9", NotFound, "revision"),
        (TOKEN, "missing", NotFound, "or is private"),
        (SECRET, "gated", Denied, "refused the server's token"),
    ]:
        monkeypatch.setenv("HF_TOKEN", token)
        with pytest.raises(kind, match=words) as failure:
            contents(f"hf://datasets/team/{name}")
        assert token not in str(failure.value)


def test_a_grant_on_the_hub_covers_every_revision_and_follows_no_rename_out_of_it(hub, process, monkeypatch):
    sha = hub.commit("team/half", {"open/a.npy": npy(1), "closed/a.npy": npy(2)})
    assert values(f"hf://datasets/team/half@{sha}/open", process.address) == [1]
    monkeypatch.setitem(hub.renamed, "team/open", "team/half")
    for name in "half", "half@main/closed", "half@open", "half/open/../closed", "open2", "open/closed":
        with pytest.raises(Denied, match="--allow"):
            values(f"hf://datasets/team/{name}", process.address)
    assert contents("hf://datasets/team/open/closed") == [npy(2)]
    assert cli.main(["serve", "--check", "--allow", "hf://datasets/team/half@main"]) == 1
