"""Files from real writers, with expected values.

They lie beside the checkout. Without them tests skip, except where CI=true, which must have them.
"""

import decimal
import hashlib
import json
import os
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(os.environ.get("BATCHWIRE_CORPUS") or Path(__file__).parents[3] / "shared" / "corpus").resolve()


def entries(kind):
    """(path, expected) parameters for one folder of the corpus."""
    listing = ROOT / kind / "expected.json"
    if not listing.exists():
        if os.environ.get("CI") == "true":
            pytest.fail(f"{listing} is absent. CI needs the corpus: set BATCHWIRE_CORPUS.", pytrace=False)
        return [pytest.param(None, None, marks=pytest.mark.skip(reason="the corpus is absent"))]
    return [
        pytest.param(ROOT / kind / key, entry, id=key)
        for key, entry in json.loads(listing.read_text()).items()
    ]


def digest(column):
    """The corpus's hash of a column: SHA-256 of its values as compact JSON."""

    def encode(value):
        match value:
            case np.ndarray() | np.void() if value.dtype.names:
                return list(value) if value.ndim else {name: value[name] for name in value.dtype.names}
            case np.ndarray() | np.generic():
                return (value.astype(np.int64) if value.dtype.kind in "Mm" else value).tolist()
            case bytes():
                return value.hex()
            case complex():
                return [value.real, value.imag]
            case decimal.Decimal():
                return f"{value:f}"
        raise TypeError(type(value))

    text = json.dumps(column, default=encode, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()
