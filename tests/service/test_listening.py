import pytest

from tests.support.operating import batchwire, numbers, unshared
from tests.support.reading import read_all

slow = pytest.mark.slow


@pytest.fixture(scope="module")
def no_network():
    """Nothing can reach a server in a network namespace of its own, whatever it binds."""
    return unshared("--net")


@pytest.mark.parametrize("address", ["0.0.0.0:0", pytest.param("[::]:0", marks=slow)])
def test_listening_beyond_loopback_with_no_credentials_is_refused(no_network, address):
    result = batchwire("serve", "--listen", address, prefix=no_network)
    assert (result.returncode, result.stdout) == (1, "")
    assert "beyond loopback" in result.stderr and "--allow-unauthenticated" in result.stderr


def test_plaintext_beyond_loopback_is_refused_until_it_is_allowed(no_network, serve, tmp_path):
    (token := tmp_path / "token").write_text("secret")
    for listen, flags in (
        ("0.0.0.0:0", ["--token-file", token]),
        ("127.0.0.1:0", ["--direct-listen", "0.0.0.0:0"]),
    ):
        result = batchwire("serve", "--listen", listen, *flags, prefix=no_network)
        assert (result.returncode, "--allow-plaintext" in result.stderr) == (1, True)
    assert serve("--token-file", token, "--allow-plaintext", listen="0.0.0.0:0", prefix=no_network).address


@slow
def test_the_flag_permits_it_with_a_warning(no_network, serve):
    assert "Anyone who" in serve("--allow-unauthenticated", listen="0.0.0.0:0", prefix=no_network).log()


@pytest.mark.parametrize(
    "flag",
    ["--listen", *(pytest.param(f"--{port}-listen", marks=slow) for port in ("health", "metrics", "direct"))],
)
def test_a_port_in_use_is_not_shared(shared_server, flag):
    result = batchwire("serve", "--listen", "127.0.0.1:0", flag, shared_server.address)
    assert (result.returncode, result.stdout) == (1, "")
    assert f"Choose another with {flag}." in result.stderr


@slow
def test_a_live_socket_is_kept_and_a_dead_one_is_replaced(serve, tmp_path_factory, tmp_path):
    data, folder = numbers(tmp_path / "a.npy"), tmp_path_factory.mktemp("unix")
    first = serve(listen=(address := f"unix:{folder}/s"))
    assert "another server is using it" in batchwire("serve", "--listen", address).stderr
    assert len(read_all(data, server=address)["data"]) == 100
    first.kill()
    second = serve(listen=address)
    assert len(read_all(data, server=address)["data"]) == 100
    assert (second.terminate(), list(folder.iterdir())) == (0, [])
