"""A client and a server of different protocol numbers give one error, with both versions."""

import pytest

import batchwire
from batchwire import Error, Loader, Server
from tests.support.internals import PROTOCOL
from tests.support.numbered import checked, flat, numbered
from tests.support.operating import batchwire as command
from tests.support.servers import LATER_BATCHWIRE

BOTH = f"Batchwire 9.9 (protocol 99), and the client is {batchwire.__version__} (protocol {PROTOCOL})."


def test_a_loader_or_a_command_names_both_versions(serve, tmp_path):
    later, data = serve(command=LATER_BATCHWIRE), numbered(tmp_path / "data", [10])
    with pytest.raises(Error) as error:
        len(Loader(data, server=later.address))
    assert (error.type, BOTH in str(error.value)) == (Error, True)
    assert BOTH in command("warm", data, "--server", later.address).stderr
    assert "Traceback" not in later.log()


def test_during_an_upgrade_a_loader_uses_the_replicas_that_suit_it(serve, tmp_path):
    replicas, data = (
        [serve(command=LATER_BATCHWIRE).address, serve().address],
        numbered(tmp_path / "data", [10]),
    )
    per_rank = [checked(Loader(data, 5, rank=n, world_size=2, server=Server(replicas))) for n in range(2)]
    assert sorted(flat(flat(per_rank))) == list(range(10))
