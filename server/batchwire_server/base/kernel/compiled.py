"""Finds the optional compiled modules. BATCHWIRE_NO_KERNEL=1 ignores them."""

import importlib
import os
from types import ModuleType


def load(name: str) -> ModuleType | None:
    if os.environ.get("BATCHWIRE_NO_KERNEL") == "1":
        return None
    try:
        return importlib.import_module(f"batchwire_server.{name}")
    except ImportError:
        return None


native = load("base.kernel._native")
