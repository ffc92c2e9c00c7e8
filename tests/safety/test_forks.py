"""The process may fork at any moment. Every trainer here must also print nothing to stderr."""

import pytest

from tests.safety.processes import on, run
from tests.support.transports import every_transport, slowly_on_direct

on_any_server = pytest.mark.parametrize(
    ("embedded", "transport"),
    [
        *((embedded, transport) for embedded in (False, True) for transport in ("shared_memory", "grpc")),
        pytest.param(False, "direct", marks=pytest.mark.slow),
    ],
)


@pytest.fixture(autouse=True)
def forks_are_meant(monkeypatch):
    """From 3.12, Python warns of any fork beside a thread, which is what these tests are about."""
    monkeypatch.setenv("PYTHONWARNINGS", "ignore:This process:DeprecationWarning")


@pytest.fixture
def any_server(embedded, transport_server, transport):
    return on(None if embedded else transport_server.address, transport, timeout_s=20)


@pytest.mark.parametrize("forks", [20, pytest.param(120, marks=pytest.mark.slow)])
@every_transport
def test_forks_in_a_busy_stream_change_nothing(images, either_server, transport, forks):
    code = """
        from itertools import islice
        with Loader(images, 32, shuffle=True, server=server) as loader:
            expected = [batch.index.tolist() for batch in islice(loader.repeat(), forks)]
        loader, held = Loader(images, 32, shuffle=True, server=server), []
        for step, batch in enumerate(islice(loader.repeat(), forks)):
            if not (pid := os.fork()):
                os._exit(0)
            os.waitpid(pid, 0)
            assert check(batch) == expected[step]
            if step % 19 == 0:
                held.append(batch)
        assert list(map(check, held)) == expected[::19]
        print(loader.stats()["transport"], loader.stats()["reconnects"])
    """
    assert run(code, either_server, images=images, forks=forks) == f"{transport} 0"


@every_transport
def test_a_child_keeps_its_batch_while_the_parent_reads_on(images, either_server, transport):
    code = """
        loader = Loader(images, 32, shuffle=True, server=server)
        batches = loader.repeat(until=4)
        batch, (wait, go) = next(batches), os.pipe()
        if not (pid := os.fork()):
            os.read(wait, 1)
            check(batch)
            os._exit(0)
        del batch
        assert len(read(batches)) == 4 * 512 - 32
        os.write(go, b"!")
        print(os.waitpid(pid, 0)[1], loader.stats()["transport"])
    """
    assert run(code, either_server, images=images) == f"0 {transport}"


@on_any_server
def test_another_thread_may_fork_from_before_the_loader_opens(images, any_server, transport):
    code = """
        import threading, warnings
        warnings.filterwarnings("ignore", ".*multi-threaded")
        done, pids, (wait, go) = threading.Event(), [], os.pipe()

        def fork():
            while len(pids) < 40 and not done.wait(0.03):
                if not (pid := os.fork()):
                    os.close(go)
                    os.read(wait, 1)  # so whatever it inherited stays open
                    os._exit(0)
                pids.append(pid)

        thread = threading.Thread(target=fork)
        thread.start()
        with Loader(images, 32, shuffle=True, server=server) as loader:
            while len(pids) < 40:
                assert sorted(read(loader)) == list(range(512))
        thread.join()
        os.close(go)
        print({os.waitpid(pid, 0)[1] for pid in pids}, loader.stats()["transport"])
    """
    assert run(code, any_server, images=images) == f"{{0}} {transport}"


@slowly_on_direct
def test_subprocesses_and_pools_leave_a_stream_alone(images, either_server, transport):
    code = """
        import multiprocessing, subprocess
        loader, rows = Loader(images, 32, shuffle=True, server=server), []
        for batch in loader:
            if batch.step % 4 == 0:
                subprocess.run(["true"], check=True)
                subprocess.run(["true"], check=True, preexec_fn=os.getpid)
                assert os.system("true") == 0
                with multiprocessing.get_context("fork").Pool(2) as pool:
                    assert pool.map(check, [batch]) == [batch.index.tolist()]
            rows += check(batch)
        assert sorted(rows) == list(range(512))
        print(loader.stats()["transport"])
    """
    assert run(code, either_server, images=images) == transport


@pytest.mark.slow
def test_a_child_may_close_every_descriptor(images, server):
    """As `preexec_fn` makes it do. gRPC's threads in the child would abort about one in thirty."""
    code = """
        import subprocess
        batches = Loader(images, 32, server=server).repeat()
        for _ in range(150):
            check(next(batches))
            subprocess.run(["true"], check=True, preexec_fn=os.getpid)
        print("done")
    """
    assert run(code, server, images=images) == "done"


@on_any_server
def test_a_childs_loader_works_and_its_end_does_not_harm_the_parent(images, any_server, transport):
    code = """
        loader = Loader(images, 32, shuffle=True, server=server)
        expected = read(loader)
        loader.set_epoch(0)
        batches = iter(loader)
        assert check(next(batches)) == expected[:32]

        def go_on():
            assert read(batches) == expected[32:]

        def start_anew():
            assert read(Loader(images, 32, shuffle=True, server=server)) == expected

        for act in go_on, start_anew, loader.close, loader.stats:
            if not (pid := os.fork()):
                act()
                sys.exit()  # with finalizers and all
            assert os.waitpid(pid, 0)[1] == 0
        go_on()
        print(loader.stats()["transport"], loader.stats()["reconnects"])
    """
    assert run(code, any_server, images=images) == f"{transport} 0"
