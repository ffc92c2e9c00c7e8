"""Users' Python, run in spawned and persistent processes. The server itself never loads it.

In the server, `registry` gives each name a `pool` of `process`es, which `indexable`, `iterable` and
`mapping` put to work. In a worker, `main` starts `worker`, which answers them with `schema`, `values` and
`surroundings`. Both sides use `channel`, `parcel` and `nested`.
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
