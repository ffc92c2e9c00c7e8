"""Batchwire's client: shuffled batches from shards on a disk or in an object store.

from batchwire import Loader

for batch in Loader("data/*.parquet", 256, shuffle=True):
    batch["label"]
"""

from batchwire import ops
from batchwire._loader.batch import Batch, as_tuple
from batchwire._loader.loader import Loader
from batchwire._shared.data.batching import Batching
from batchwire._shared.data.context import Context
from batchwire._shared.data.csv_format import Csv
from batchwire._shared.data.dataset import Dataset, Mix, Pack, Raw
from batchwire._shared.errors import (
    DataError,
    Denied,
    Error,
    LimitExceeded,
    NotFound,
    StateMismatch,
    Unavailable,
)
from batchwire._shared.server import TLS, Server
from batchwire._shared.spec import Shuffle
from batchwire._shared.user_code import WorkerInfo, worker_info
from batchwire._shared.version import VERSION

__version__ = VERSION

__all__ = [
    "TLS",
    "Batch",
    "Batching",
    "Context",
    "Csv",
    "DataError",
    "Dataset",
    "Denied",
    "Error",
    "LimitExceeded",
    "Loader",
    "Mix",
    "NotFound",
    "Pack",
    "Raw",
    "Server",
    "Shuffle",
    "StateMismatch",
    "Unavailable",
    "WorkerInfo",
    "as_tuple",
    "ops",
    "worker_info",
]

# Tracebacks and pickles then use the public names, wherever the code lies.
for _name in __all__:
    if _name != "ops":
        globals()[_name].__module__ = __name__
