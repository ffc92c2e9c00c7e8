import socket

import pytest

from batchwire import Dataset, Denied, Error, Loader, Mix, Server, ops
from tests.support.opening import manifest_of
from tests.support.operating import batchwire, channel_to, do_get, numbers, statuses, swap, unary
from tests.support.reading import read_all
from tests.support.servers import ServerProcess, eventually

ADMIN, RED, BLUE = "admin-5f1c9e", "red-77ab02", "blue-c3d481"
CONFIG = """
token_file = "admin.token"
allow = ["red", "blue"]
log_level = "debug"

[datasets.reds]
source = "red/a.npy"
[datasets.blues]
source = "blue/a.npy"
[maps.private]
function = "builtins:dict"

[tokens.red]
file = "red.token"
datasets = ["reds"]
allow = ["red"]
maps = []
[tokens.blue]
file = "blue.token"
datasets = ["blues"]
"""


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("grants")
    numbers(root / "red/a.npy")
    numbers(root / "blue/a.npy", first=1000)
    for name, token in ("admin", ADMIN), ("red", RED), ("blue", BLUE):
        (root / f"{name}.token").write_text(f"{token}\n")
    (root / "server.toml").write_text(CONFIG)
    return root


@pytest.fixture(scope="module")
def guarded(root):
    with ServerProcess("--config", root / "server.toml") as server:
        yield server


def read(server, data, token, **options):
    return read_all(data, 50, server=Server(server.address, token=token, timeout_s=30, **options))[
        "data"
    ].tolist()


def accepts(server, token):
    return statuses(server.address, "train", f"Bearer {token}")["ListDatasets"] == "OK"


@pytest.mark.parametrize(
    "header", [None, "Bearer", "Bearer wrong", RED, f"Basic {RED}", f"Bearer {RED[:-1]}", f"Bearer {RED}0"]
)
def test_every_call_refuses_a_missing_or_wrong_token(guarded, header):
    assert set(statuses(guarded.address, "reds", header).values()) == {"UNAUTHENTICATED"}


@pytest.mark.parametrize(("token", "words"), [(None, "needs a token"), ("wrong", "is wrong")])
def test_a_loader_with_a_missing_or_wrong_token_is_denied(guarded, token, words):
    with pytest.raises(Denied, match=words):
        read(guarded, "reds", token)


def test_each_token_lists_and_reads_its_own_datasets(guarded, root, transport):
    memory = transport == "shared_memory"
    assert read(guarded, "reds", RED, shared_memory=memory) == list(range(100))
    assert read(guarded, root / "red", RED, shared_memory=memory) == list(range(100))
    assert read(guarded, "blues", BLUE, shared_memory=memory) == list(range(1000, 1100))
    assert len(do_get(guarded.address, {"dataset": "blues", "batch_size": 50}, BLUE)[1]) == 2
    with channel_to(guarded.address) as channel:
        listed = [list(unary(channel, "ListDatasets", f"bearer {t}").names) for t in (RED, BLUE, ADMIN)]
    assert listed == [["reds"], ["blues"], ["blues", "reds"]]


def test_the_token_may_come_from_the_environment(guarded, monkeypatch):
    monkeypatch.setenv("BATCHWIRE_SERVER", guarded.address)
    monkeypatch.setenv("BATCHWIRE_TOKEN", BLUE)
    assert read_all("blues")["data"][0] == 1000


def test_what_one_grant_has_cached_is_refused_to_another(guarded, root):
    for source in "blues", root / "blue/a.npy":
        read(guarded, source, ADMIN)
        digest = do_get(guarded.address, {"source": source}, ADMIN)[0].metadata[b"batchwire.digest"].decode()
        assert set(statuses(guarded.address, source, f"Bearer {ADMIN}", digest=digest).values()) == {"OK"}
        found = statuses(guarded.address, source, f"Bearer {RED}", digest=digest)
        assert [found[call] for call in ("Open", "Read", "DoGet")] == ["PERMISSION_DENIED"] * 3


def test_no_spelling_reaches_the_files_of_another_grant(guarded, root):
    (root / "red/_link.npy").symlink_to(root / "blue/a.npy")
    for data in (
        f"{root}/red/../blue/a.npy",
        root / "red/_link.npy",
        f"{root}/*/a.npy",
        f"file://{root}/blue",
        {"x": root / "red/a.npy", "y": root / "blue/a.npy"},
        Mix([("reds", 1), ("blues", 1)]),
        Dataset("reds", ops=[ops.Map("private")]),
    ):
        with pytest.raises(Denied):
            read(guarded, data, RED)
    with pytest.raises(Denied):
        read(guarded, root / "blue/a.npy", BLUE)  # a name grants no path


def test_a_manifest_grants_nothing_that_it_lists(guarded, root):

    manifest = root / "red/_manifest.json"
    manifest.write_bytes(manifest_of(root / "blue"))
    assert read(guarded, manifest, ADMIN)[0] == 1000
    with pytest.raises(Denied):
        read(guarded, manifest, RED)


def test_a_refusal_does_not_tell_what_exists(guarded, root):
    def refusal(data, word):
        with pytest.raises(Denied) as caught:
            read(guarded, data, RED)
        return str(caught.value).replace(word, "X")

    assert refusal("blues", "blues") == refusal("greens", "greens")
    assert refusal(root / "blue/a.npy", "blue/") == refusal(root / "green/a.npy", "green/")
    assert refusal(Dataset("reds", ops=[ops.Map("private")]), "private") == refusal(
        Dataset("reds", ops=[ops.Map("absent")]), "absent"
    )


def test_tokens_reach_no_log_and_no_error(guarded, root):
    said = []
    for data, token in ("reds", f"{RED}-typo"), ("blues", RED), (root / "red.token", ADMIN):
        with pytest.raises(Error) as caught:
            read(guarded, data, token)
        said.append(str(caught.value))
    assert "Denied" in guarded.log()
    assert not any(token in text for token in (ADMIN, RED, BLUE) for text in (*said, guarded.log()))


def test_a_shared_memory_key_works_once_only(guarded):
    def answer_to(key):
        with socket.socket(socket.AF_UNIX) as sock:
            sock.settimeout(30)
            sock.connect(f"\0{offer.socket}")
            sock.sendall(key)
            return sock.recv(len(key), socket.MSG_WAITALL)

    with channel_to(guarded.address) as channel:
        offer = unary(channel, "Attach", f"Bearer {RED}")
    assert answer_to(bytes(len(offer.key))) == b""
    assert answer_to(offer.key) == offer.proof
    assert answer_to(offer.key) == b""


@pytest.mark.slow
def test_tokens_rotate_under_running_streams(serve, tmp_path, transport):
    for name, text in ("old", "old\n"), ("both", "\ufeff# in turn\r\nold\r\n\r\n new \r\n"), ("new", "new"):
        (tmp_path / name).write_text(text)
    swap(token_file := tmp_path / "server.token", "old")
    swap(client_file := tmp_path / "client.token", "old")
    data = numbers(tmp_path / "a.npy", 200_000)
    server = serve(f"train={data}", "--token-file", token_file)

    def started(token):
        options = Server(server.address, token=token, shared_memory=transport == "shared_memory")
        batches = iter(Loader("train", 100, prefetch=1, server=options))
        return next(batches), batches

    (_, stale), (first, fresh) = started("old"), started(client_file)
    assert not accepts(server, "new")
    swap(token_file, "both")
    eventually(lambda: accepts(server, "new"))
    assert accepts(server, "old")
    swap(client_file, "new")
    swap(token_file, "new")
    eventually(lambda: not accepts(server, "old"))
    with pytest.raises(Denied):
        list(stale)
    assert [n for batch in (first, *fresh) for n in batch["data"].tolist()] == list(range(200_000))


@pytest.mark.slow
def test_a_spoilt_token_file_shuts_the_server_until_it_is_mended(serve, tmp_path):
    (file := tmp_path / "token").write_text(RED)
    server = serve(f"train={numbers(tmp_path / 'a.npy')}", "--token-file", file)
    for spoil in file.unlink, lambda: file.write_text("\n"), lambda: file.write_text(f"{RED} {BLUE}"):
        spoil()
        eventually(lambda: not accepts(server, RED))
        for header in None, "Bearer ":
            assert set(statuses(server.address, "train", header).values()) == {"UNAUTHENTICATED"}
        file.write_text(RED, "utf-8-sig")
        eventually(lambda: accepts(server, RED))
    assert server.log().count("it grants nothing") == 3
    assert RED not in server.log()


@pytest.mark.parametrize("text", [None, "# only a comment\n", f"Bearer {RED}\n"])
def test_a_server_does_not_start_on_an_unusable_token_file(tmp_path, text):
    if text:
        (tmp_path / "token").write_text(text)
    result = batchwire("serve", "--listen", "127.0.0.1:0", "--token-file", tmp_path / "token")
    assert (result.returncode, result.stdout) == (1, "")
    assert f"Token file '{tmp_path}/token'" in result.stderr
    assert RED not in result.stderr
