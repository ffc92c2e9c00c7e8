"""Finds the optional compiled modules, and says what to do about any that an install lacks.

pip goes on without a module that fails to build. Slower code then gives the same batches, so nothing but
`slow_path` would tell the user. BATCHWIRE_NO_KERNEL=1 ignores them all.
"""

import functools
import importlib
import os
import sys
from collections.abc import Iterable
from types import ModuleType

_JPEG = "ops.image._jpeg_box"
MODULES = {
    "base.kernel._native": "gathering rows",
    "base.kernel._varying": "gathering rows",
    "base.kernel._mapped": "mapping files",
    "base.kernel._bit_runs": "reading parquet",
    "formats.parquet._thrift": "reading parquet",
    "ops.image._resample": "resizing images",
    _JPEG: "cropping JPEGs",
    "ops.media._flac": "decoding FLAC",
}
"""Each of pyproject.toml's ext-modules, and the work that it speeds up."""
_LINUX_ONLY = ("base.kernel._mapped",)


def load(name: str) -> ModuleType | None:
    assert name in MODULES
    if _switched_off():
        return None
    try:
        return importlib.import_module(f"batchwire_server.{name}")
    except ImportError:
        return None


@functools.cache
def slow_path() -> str:
    """Why this install is slower than it could be, and the cure, to follow a colon. Empty if it is not."""
    if _switched_off():
        return "BATCHWIRE_NO_KERNEL=1 turns its compiled code off. Unset that variable."
    possible = (name for name in MODULES if sys.platform == "linux" or name not in _LINUX_ONLY)
    if not (missing := [name for name in possible if not load(name)]):
        return ""
    needs = [] if missing == [_JPEG] else ["a C compiler", "Python's headers"]
    if _JPEG in missing:
        needs.append("the headers of libjpeg-turbo 2.1.2 or later (libjpeg-dev on Debian)")
    return (
        f"it lacks the compiled code for {_listed(MODULES[name] for name in missing)}. Install the wheel "
        f"that `make wheels` builds. Or get {_listed(needs)}, and install Batchwire again with pip's "
        "--force-reinstall --no-deps --no-cache-dir."
    )


def _listed(phrases: Iterable[str]) -> str:
    *others, last = dict.fromkeys(phrases)
    return f"{', '.join(others)} and {last}" if others else last


def _switched_off() -> bool:
    return os.environ.get("BATCHWIRE_NO_KERNEL") == "1"


native = load("base.kernel._native")
