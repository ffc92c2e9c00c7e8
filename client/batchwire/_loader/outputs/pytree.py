"""Makes `Batch` a JAX pytree, whether JAX is imported before the first batch or after it.

Batchwire never imports JAX for this. While JAX is absent, an import hook waits for it.
JAX narrows 64-bit arrays without looking at them, so a batch is checked as it is handed over.
"""

import functools
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import numpy as np

from batchwire._shared.errors import DataError

_NARROWED = {"int64": np.int32, "uint64": np.uint32, "float64": np.float32, "complex128": np.complex64}


def refuse_narrowing(name: str, values: np.ndarray) -> None:
    """Raises if JAX, without its 64-bit types, would wrap one of these values or make it infinite."""
    if not (dtype := _NARROWED.get(values.dtype.name)):
        return
    with np.errstate(over="ignore"):
        narrow: np.ndarray = values.astype(dtype)
    if values.dtype.kind in "iu":
        lost, op = narrow != values, "Hash"
    else:
        lost, op = np.isfinite(values) & ~np.isfinite(narrow), "Normalize"
    if lost.any():
        raise DataError(
            f"Column {name!r} holds {values[lost].flat[0]}, which JAX's {narrow.dtype} cannot. Call "
            'jax.config.update("jax_enable_x64", True) first, bring it into range with an op such as '
            f"{op}, or leave it out of `columns`."
        )


@functools.cache
def register_with_jax(batch_class: type) -> None:
    if jax := sys.modules.get("jax"):
        _register(jax, batch_class)
    else:
        sys.meta_path.insert(0, _AfterJax(batch_class))


def _register(jax: Any, batch_class: type) -> None:
    def flatten(batch: Any) -> tuple[list[Any], tuple[str, ...]]:
        arrays = batch._marked()
        names = tuple(sorted(arrays))  # as JAX orders a dict's
        for name in () if jax.config.jax_enable_x64 else names:
            for leaf in jax.tree_util.tree_leaves(arrays[name]):  # A single row's struct is a dict.
                if isinstance(leaf, np.ndarray):
                    refuse_narrowing(name, leaf)
        return [(jax.tree_util.DictKey(name), arrays[name]) for name in names], names

    def unflatten(names: tuple[str, ...], leaves: Sequence[Any]) -> dict[str, Any]:
        return dict(zip(names, leaves, strict=True))

    jax.tree_util.register_pytree_with_keys(batch_class, flatten, unflatten)


class _AfterJax:
    """A finder that lets the others find JAX, and registers the class once that has loaded."""

    def __init__(self, batch_class: type) -> None:
        self._batch_class = batch_class

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != "jax":
            return None
        others = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (finder.find_spec(name, path) for finder in others if hasattr(finder, "find_spec"))
        spec = next(filter(None, specs), None)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_register(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == "jax" and self in sys.meta_path:
                    sys.meta_path.remove(self)
                    _register(module, self._batch_class)

            spec.loader.exec_module = execute_and_register  # type: ignore[method-assign]
        return spec
