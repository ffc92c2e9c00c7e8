"""Tells a running job whether a replica has the same Python as the one that it opened on."""

import hashlib
import inspect
import pkgutil
import sys
import sysconfig
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

_INSTALLED = {Path(sysconfig.get_path(name)) for name in ("stdlib", "platstdlib", "purelib", "platlib")}


def hash_of_code(targets: Sequence[str]) -> str:
    """A hash of the user's own modules that these "module:name" targets need.

    Those are the modules reached through each other's globals that lie in the same package as a target, or
    beside it. Libraries are left out, so that upgrading one ends no job.
    """
    pending = [sys.modules[target.partition(":")[0]] for target in targets]
    pending += filter(None, (inspect.getmodule(pkgutil.resolve_name(target)) for target in targets))
    packages = {_package(module) for module in pending}
    folders = {_folder_on_path(module) for module in pending} - _INSTALLED - {None}
    own: dict[str, ModuleType] = {}
    while pending:
        module = pending.pop()
        if module.__name__ not in own and (
            _package(module) in packages or _folder_on_path(module) in folders
        ):
            own[module.__name__] = module
            pending += _modules_used_by(module)
    found = hashlib.sha256()
    for name in sorted(own):
        if (path := getattr(own[name], "__file__", None) or "").endswith(".py") and Path(path).is_file():
            found.update(Path(path).read_bytes())
    return found.hexdigest()


def _modules_used_by(module: ModuleType) -> list[ModuleType]:
    """Imported names count too, since `from constants import SCALE` leaves no module among the globals."""
    used = [
        value if inspect.ismodule(value) else inspect.getmodule(value)
        for value in list(vars(module).values())
        if inspect.ismodule(value) or inspect.isfunction(value) or inspect.isclass(value)
    ]
    get_code = getattr(getattr(module, "__loader__", None), "get_code", None)
    if code := get_code and get_code(module.__name__):
        for name in code.co_names:
            used += sys.modules.get(name), sys.modules.get(f"{module.__package__}.{name}")
    return [module for module in used if module]


def _package(module: ModuleType) -> str:
    return module.__name__.partition(".")[0]


def _folder_on_path(module: ModuleType) -> Path | None:
    """The entry of `sys.path` under which it was found."""
    if not (file := getattr(module, "__file__", None)):
        return None
    depth = module.__name__.count(".") + hasattr(module, "__path__")
    parents = Path(file).parents
    return parents[depth] if depth < len(parents) else None
