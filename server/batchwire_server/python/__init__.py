"""Users' Python, run in long-lived worker processes. The server itself never loads it.

The `registry` gives each name a `pool` of workers, each of which is a `process`. `indexable`, `iterable` and
`map` put them to work, and `columns` turns their answers into rows. `worker` is what runs in those processes.
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from batchwire_server.python.iterable import IterableEpoch, IterableSource
    from batchwire_server.python.process import Code
    from batchwire_server.python.registry import CodeRegistry

__all__ = ["Code", "CodeRegistry", "IterableEpoch", "IterableSource"]


def __getattr__(name: str) -> Any:
    """Every worker imports this package, and must not pay for the server's half of it."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from batchwire_server.python import registry

    return getattr(registry, name)
