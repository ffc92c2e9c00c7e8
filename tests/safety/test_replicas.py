"""Losing a server changes no batch."""

import contextlib
import os
import random
import signal
import socket
import threading
from collections import Counter
from itertools import islice

import pytest

from batchwire import DataError, Loader, Server, Unavailable
from tests.safety.processes import Trainer, alive, children, on, segments
from tests.safety.shards import check, read, write
from tests.support.servers import eventually, free_port
from tests.support.transports import every_transport, slowly_on_direct

slow = pytest.mark.slow


def rows_of(images, server, epochs=2, batch_size=32, **options):
    with Loader(images, batch_size, shuffle=True, server=server, **options) as loader:
        return read(loader.repeat(until=epochs))


def resolve_as(monkeypatch, name, ips):
    """`ips` may change later."""
    real = socket.getaddrinfo

    def getaddrinfo(host, *arguments, **options):
        if host == name and not ips:
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return [
            found for ip in (ips if host == name else [host]) for found in real(ip, *arguments, **options)
        ]

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)


def test_ranks_spread_evenly_over_a_list_a_name_and_the_survivors(serve, images, monkeypatch):
    ips, port = ["127.0.0.2", "127.0.0.3", "127.0.0.4"], free_port()
    resolve_as(monkeypatch, "replicas.test", ips)
    servers = [serve("--allow", images, listen=f"{ip}:{port}") for ip in ips]

    def spread(address):
        counts = Counter()
        for rank in range(6):
            with Loader(images, 8, rank=rank, world_size=6, server=address) as loader:
                batches = iter(loader)
                check(next(batches))
                counts.update(server.pid for server in servers if segments(server.pid))
            eventually(lambda: not any(segments(server.pid) for server in servers))
        return sorted(counts.values())

    assert spread([server.address for server in servers]) == [2, 2, 2]
    assert spread(f"replicas.test:{port}") == [2, 2, 2]
    servers.pop().kill()
    assert spread(f"replicas.test:{port}") == [3, 3]


@pytest.mark.parametrize("harm", ["kill", "terminate", pytest.param("freeze", marks=slow)])
@every_transport
def test_a_stream_moves_to_another_replica(serve, transport_server, images, transport, harm):
    survivor, victim = transport_server, serve("--allow", images)
    expected = rows_of(images, survivor.address)
    for addresses in [victim.address, survivor.address], [survivor.address, victim.address]:
        with Loader(images, 32, server=addresses) as probe:
            batches = iter(probe)
            next(batches)
            if segments(victim.pid):
                break
    with Loader(images, 32, shuffle=True, server=on(addresses, transport)) as loader:
        batches = loader.repeat(until=2)
        held = list(islice(batches, 3))
        getattr(victim, harm)()
        rest = read(batches)
        assert read(held) + rest == expected
        assert loader.stats()["transport"] == transport
        assert loader.stats()["reconnects"] >= 1


def test_a_stream_follows_a_name_to_a_new_address(serve, images, monkeypatch, server):
    ips, port = ["127.0.0.2"], free_port()
    resolve_as(monkeypatch, "replicas.test", ips)
    old, _ = (serve("--allow", images, listen=f"127.0.0.{last}:{port}") for last in (2, 3))
    with Loader(images, 32, shuffle=True, server=f"replicas.test:{port}") as loader:
        batches = loader.repeat(until=2)
        rows = check(next(batches))
        ips.clear()
        old.kill()
        eventually(lambda: loader.stats()["reconnects"] >= 2)
        ips.append("127.0.0.3")
        assert rows + read(batches) == rows_of(images, server)


@slowly_on_direct
def test_with_no_server_left_it_is_unavailable_until_one_returns(serve, images, transport, server):
    only = serve("--allow", images)
    with Loader(images, 32, shuffle=True, server=on(only.address, transport, timeout_s=1.5)) as loader:
        batches = loader.repeat(until=2)
        rows = check(next(batches))
        only.kill()
        with pytest.raises(Unavailable, match=only.address):
            for batch in batches:
                rows += check(batch)
        serve("--allow", images, listen=only.address)
        assert rows + read(batches) == rows_of(images, server)
        assert loader.stats()["transport"] == transport


@slowly_on_direct
def test_a_server_is_waited_for_while_it_starts_and_restarts(serve, images, transport, server):
    address = f"127.0.0.1:{free_port()}"
    started, rows = [], []
    with Loader(images, 32, shuffle=True, server=on(address, transport)) as loader:
        batches = loader.repeat(until=2)
        for count in 3, None:
            starter = threading.Timer(0.1, lambda: started.append(serve("--allow", images, listen=address)))
            starter.start()
            rows += read(islice(batches, count))
            starter.join()
            started.pop().kill()
        assert loader.stats()["transport"] == transport
    assert rows == rows_of(images, server)


@pytest.mark.parametrize("harm", [signal.SIGKILL, pytest.param(signal.SIGSTOP, marks=slow)])
def test_the_embedded_server_is_replaced(images, transport, server, harm):
    others = children(os.getpid())
    with Loader(images, 32, shuffle=True, server=on(None, transport)) as loader:
        batches = loader.repeat(until=2)
        held = list(islice(batches, 3))
        (embedded,) = children(os.getpid()) - others
        os.kill(embedded, harm)
        rest = read(batches)
        assert read(held) + rest == rows_of(images, server)
        assert loader.stats()["transport"] == transport
        assert not alive(embedded)
    assert children(os.getpid()) == others


@pytest.mark.parametrize("kind", ["closed", "mute", "unix"])
def test_a_dead_address_is_named(images, tmp_path, kind):
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        if kind == "mute":
            held.listen()
        address = f"unix:{tmp_path}/none" if kind == "unix" else f"127.0.0.1:{held.getsockname()[1]}"
        with pytest.raises(Unavailable, match=address):
            next(iter(Loader(images, 32, server=Server(address, timeout_s=0.3))))


@slowly_on_direct
def test_files_that_changed_between_replicas_are_a_data_error(serve, tmp_path, transport):
    paths, first = write(tmp_path, rows=256, width=8192), serve()
    with Loader(paths, 8, prefetch=1, server=on(first.address, transport)) as loader:
        batches = iter(loader)
        check(next(batches))
        first.kill()
        paths[1].write_bytes(paths[0].read_bytes())
        serve(listen=first.address)
        with pytest.raises(DataError, match="changed"):
            read(batches)


@slow
@every_transport
def test_four_ranks_in_step_are_undisturbed_by_kills_and_freezes(serve, images, transport, server):
    code = """
        loader = Loader(images, 8, shuffle=True, rank=rank, world_size=4, prefetch=2, server=server)
        for batch in loader.repeat(until=3):
            print(*check(batch), flush=True)
            input()
        print(loader.stats()["transport"], loader.stats()["reconnects"])
    """
    dice, replicas = random.Random(transport), [serve("--allow", images) for _ in range(3)]
    shared = on([replica.address for replica in replicas], transport)
    harms = dict(zip(dice.sample(range(2, 40), 5), ["freeze", "freeze", "kill", "kill", "kill"], strict=True))
    rows, victim = [[] for _ in range(4)], None
    with contextlib.ExitStack() as stack:
        ranks = [stack.enter_context(Trainer(code, shared, images=images, rank=rank)) for rank in range(4)]
        for step in range(48):
            for seen, trainer in zip(rows, ranks, strict=True):
                seen += map(int, trainer.hear().split())
            if step in harms:
                if victim is not None and alive(replicas[victim].pid):
                    replicas[victim].thaw()
                elif victim is not None:
                    replicas[victim] = serve("--allow", images, listen=replicas[victim].address)
                victim = dice.randrange(3)
                getattr(replicas[victim], harms[step])()
            for trainer in ranks:
                trainer.tell()
        transports, reconnects = zip(*(trainer.finish().split() for trainer in ranks), strict=True)
    assert rows == [rows_of(images, server, 3, 8, rank=rank, world_size=4) for rank in range(4)]
    assert set(transports) == {transport}
    assert sum(map(int, reconnects)) > 0
