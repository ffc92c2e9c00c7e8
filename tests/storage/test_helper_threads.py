"""All openings together have a bounded number of threads, and none waits for another's."""

import threading

from tests.support.internals import Progress, Storage
from tests.support.servers import eventually

HELPERS = 192  # as docs/limits.md states


def helpers():
    return sum(thread.name == "batchwire-open" for thread in threading.enumerate())


def test_stuck_openings_hold_a_bounded_number_of_threads_and_stop_no_other():
    storage, unstuck, waiting = Storage(), threading.Event(), []

    def stick(item):
        waiting.append(item)
        unstuck.wait()

    def nested(item):
        storage.parallel_map(stick, range(60), Progress(), remote=True)

    callers = [
        threading.Thread(
            target=storage.parallel_map, args=(nested, range(60), Progress()), kwargs={"remote": True}
        )
        for _ in range(3)
    ]
    try:
        for caller in callers:
            caller.start()
        eventually(lambda: len(waiting) >= HELPERS + len(callers))
        assert storage.parallel_map(abs, range(-100, 0), Progress(), remote=True) == list(range(100, 0, -1))
        assert helpers() == HELPERS
    finally:
        unstuck.set()
        for caller in callers:
            caller.join()
    assert len(waiting) == 3 * 60 * 60

    together = threading.Barrier(48, timeout=20)  # passed only if the helpers have been given back
    assert sorted(storage.parallel_map(lambda item: together.wait(), range(48), Progress(), remote=True)) == [
        *range(48)
    ]
