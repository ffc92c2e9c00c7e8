"""However a loader or a process ends, nothing is left and nothing is printed."""

import gc
import os
import signal
import socket
import threading
from pathlib import Path

import pytest

from batchwire import Loader
from tests.safety.processes import Trainer, alive, children, descriptors, on, run, segments
from tests.safety.shards import check, read, write
from tests.support.servers import eventually
from tests.support.transports import every_transport, slowly_on_direct

MID_EPOCH = """
loader = Loader(images, 32, shuffle=True, server=server)
batches = loader.repeat()
check(next(batches))
print(loader.stats()["transport"], flush=True)
"""


def socket_names(pid):
    """Of the Unix sockets that this process has open."""
    own = set(descriptors(pid))
    return {name for inode, name in named_sockets() if f"socket:[{inode}]" in own}


def named_sockets():
    lines = (line.split() for line in Path("/proc/net/unix").read_text().splitlines()[1:])
    return [(fields[6], fields[7]) for fields in lines if len(fields) > 7]


@every_transport
def test_break_ends_its_own_stream_only(serve, images, transport):
    server = on(serve("--allow", images, "--max-streams", 2).address, transport)
    with Loader(images, 32, server=server) as loader, Loader(images, 32, server=server) as other:
        others, rows = iter(other), []
        for epoch in range(8):
            for batch in loader:
                assert (batch.epoch, check(batch)[0]) == (epoch, 32 * batch.step)
                if batch.step:
                    break
            rows += check(next(others))
        assert rows + read(others) == read(loader) == list(range(512))
        assert (other.stats()["transport"], other.stats()["reconnects"]) == (transport, 0)


@pytest.mark.parametrize("ending", ["close", "collection", "collection of a cycle"])
def test_ending_a_loader_ends_its_threads_and_its_server(images, transport, ending, capfd):
    processes, threads = children(os.getpid()), set(threading.enumerate())
    loader = Loader(images, 32, server=on(None, transport))
    batches = iter(loader)
    batch = next(batches)
    assert loader.stats()["transport"] == transport
    assert len(children(os.getpid()) - processes) == 1
    if ending == "close":
        loader.close()
        with pytest.raises(RuntimeError, match="closed"):
            next(batches)
    else:
        cycle = [loader, batches]
        if "cycle" in ending:
            cycle.append(cycle)
        del loader, batches, cycle
        gc.collect(2 if "cycle" in ending else 0)
    assert children(os.getpid()) == processes
    eventually(lambda: set(threading.enumerate()) <= threads)
    assert check(batch) == list(range(32))
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("opened", [False, True])
@slowly_on_direct
def test_closing_ends_a_wait_on_a_frozen_server(serve, images, transport, opened):
    server, threads = serve("--allow", images), set(threading.enumerate())
    loader = Loader(images, 32, server=on(server.address, transport))
    if opened:
        len(loader)
    server.freeze()
    closer = threading.Timer(0.3, loader.close)
    closer.start()
    with pytest.raises(RuntimeError, match="closed"):
        next(iter(loader))
    closer.join()
    eventually(lambda: set(threading.enumerate()) <= threads, 2)  # sooner than the connection gives up


@pytest.mark.parametrize("ending", ["exit", "ctrl-c", "kill", "kill, with a child alive"])
def test_ending_a_trainer_leaves_nothing(images, tmp_path, transport, ending):
    code = f"""{MID_EPOCH}
if ending.endswith("alive") and not os.fork():
    sys.stdin.read()
    os._exit(0)
try:
    print(flush=True)
    input() if ending == "exit" else read(batches)
except KeyboardInterrupt:
    pass
"""
    names = {"images": images, "ending": ending, "env": {"TMPDIR": str(tmp_path)}}
    with Trainer(code, on(None, transport), **names) as trainer:
        assert trainer.hear() == transport
        trainer.hear()
        (embedded,) = [pid for pid in children(trainer.pid) if os.getsid(pid) == pid]
        sockets = socket_names(embedded)
        assert sockets
        assert all(name.startswith("@") for name in sockets)
        if ending == "exit":
            trainer.tell()
        elif ending == "ctrl-c":
            os.killpg(trainer.pid, signal.SIGINT)
        else:
            trainer.process.kill()
        eventually(lambda: not alive(embedded))
        assert trainer.process.wait(20) == (-signal.SIGKILL if "kill" in ending else 0)
        eventually(lambda: not sockets & {name for _, name in named_sockets()})
        assert trainer.errors() == ""
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("state", ["dead", "mute", "frozen", "embedded and frozen"])
def test_ctrl_c_ends_a_wait(serve, images, state):
    code = """
        import signal, threading
        loader = Loader(images, 32, server=server)
        if "frozen" in state:
            batches = loader.repeat()
            next(batches)
        print(flush=True)
        input()
        threading.Timer(0.3, os.killpg, (0, signal.SIGINT)).start()
        try:
            read(batches if "frozen" in state else loader)
        except KeyboardInterrupt:
            print("interrupted")
    """
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        if state == "mute":
            held.listen()
        address, frozen = None if "embedded" in state else f"127.0.0.1:{held.getsockname()[1]}", []
        if state == "frozen":
            server = serve("--allow", images)
            address, frozen = server.address, [server.pid]
        with Trainer(code, on(address, "shared_memory", 600), images=images, state=state) as trainer:
            trainer.hear()
            embedded = children(trainer.pid)
            for pid in *frozen, *embedded:
                os.kill(pid, signal.SIGSTOP)
            trainer.tell()
            assert trainer.finish() == "interrupted"
            assert not any(map(alive, embedded))


@slowly_on_direct
def test_a_killed_trainer_frees_its_stream_and_a_killed_server_leaves_no_file(
    serve, images, tmp_path, transport
):
    (temporary := tmp_path / "tmp").mkdir()
    server = serve("--allow", images, "--memory", "1K", "--max-streams", 1, env={"TMPDIR": str(temporary)})
    code = f"{MID_EPOCH}\nif not os.fork():\n    print(flush=True)\nsys.stdin.read()\nos._exit(0)"
    with Trainer(code, on(server.address, transport), images=images) as trainer:
        assert trainer.hear() == transport
        trainer.hear()
        trainer.process.kill()  # and not its child, which must not keep the connection open
        trainer.process.wait()
        eventually(lambda: not any("memfd:batchwire" in name for name in descriptors(server.pid)))
        assert not segments(server.pid)
    with Loader(write(tmp_path, "parquet"), 1, shuffle=True, server=on(server.address, transport)) as loader:
        batches = iter(loader)
        check(next(batches))
        assert any(name.startswith(str(temporary)) for name in descriptors(server.pid))  # its spilled window
        sockets = socket_names(server.pid)
        server.kill()
    assert not list(temporary.iterdir())
    assert not sockets & {name for _, name in named_sockets()}


def test_the_client_is_light_and_honours_batchwire_server(images, shared_server):
    code = """
        import subprocess
        from tests.safety.processes import children
        probe = "import batchwire, sys; batchwire.Loader('x'); print(*sys.modules)"
        loaded = subprocess.check_output([sys.executable, "-c", probe], text=True).split()
        assert not {"batchwire_server", "boto3", "torch", "pyarrow", "grpc"} & set(loaded)
        loader = Loader(images, 32)
        assert read(loader) == list(range(512))
        assert not {"batchwire_server", "boto3", "torch"} & set(sys.modules)
        print(len(children(os.getpid())))
    """
    assert run(code, images=images, env={"BATCHWIRE_SERVER": shared_server.address}) == "0"
