"""How much of this machine the server may use. A container's limits count, not the host's size."""

import contextlib
import math
import os
import resource
from collections.abc import Iterator
from pathlib import Path

CGROUP_ROOT = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")
OPEN_FILES = 1 << 20, 10_240  # macOS may refuse the first, whatever its hard limit says


def cpus() -> int:
    found = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = [_numbers(folder / "cpu.max") for folder in _groups("")] + [
        _numbers(folder / "cpu.cfs_quota_us") + _numbers(folder / "cpu.cfs_period_us")
        for folder in _groups("cpu")
    ]
    return min([found, *(math.ceil(quota[0] / quota[1]) for quota in quotas if len(quota) == 2)])


def memory_bytes() -> int:
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for controller, name in ("", "memory.max"), ("memory", "memory.limit_in_bytes"):
        for folder in _groups(controller):
            limits += _numbers(folder / name)
    return min(limits)


def allow_open_files() -> None:
    """Raise the soft limit to the hard one: a local stream holds about a dozen descriptors.

    Workers inherit the limit. Their own descriptors still count up from 0, so `select()` works in them as
    before. Some programs close every possible descriptor, so a hard limit of billions is not taken whole.
    """
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for most in OPEN_FILES:
        wanted = most if hard == resource.RLIM_INFINITY else min(hard, most)
        if soft == resource.RLIM_INFINITY or soft >= wanted:
            return
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
            return


def _groups(controller: str) -> Iterator[Path]:
    """This process's cgroup and its ancestors, any of which may set a limit. "" means cgroup v2."""
    own = Path("/")
    for line in _text(MEMBERSHIP).splitlines():
        _, controllers, path = line.split(":", 2)
        if controller in controllers.split(","):
            own = Path(path)
    for group in own, *own.parents:
        yield CGROUP_ROOT / controller / group.relative_to("/")


def _numbers(path: Path) -> list[int]:
    """The positive integers in a file. "max" and -1 mean no limit, and are left out."""
    return [int(word) for word in _text(path).split() if word.isdigit() and int(word) > 0]


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
