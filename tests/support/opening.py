"""The format layer in this process, for tests with too many cases to send each to a server."""

import json

import numpy as np
import xxhash

from batchwire import Dataset
from batchwire_server.base.progress import Progress
from batchwire_server.discovery.discoverer import Discoverer
from batchwire_server.storage import Access, Storage


def _arguments(source, allow, options):
    return Dataset(source, **options), Access(allow and tuple(map(str, allow))), Progress()


def opened(source, *, ragged=frozenset(), allow=None, **options):
    return Discoverer(Storage()).open(*_arguments(source, allow, options), ragged)


def manifest_of(source, **options):
    return Discoverer(Storage()).manifest(*_arguments(source, None, options))


def signed(manifest):
    """An edited manifest's bytes, with the checksum that its documentation describes."""
    body = {key: value for key, value in manifest.items() if key not in ("batchwire_manifest", "checksum")}
    text = json.dumps(body, sort_keys=True, separators=(",", ":"))
    return json.dumps({**manifest, "checksum": xxhash.xxh3_64_hexdigest(text.encode())}).encode()


def problems_of(source, **options):
    return Discoverer(Storage()).problems(*_arguments(source, None, options))


def parts_of(reader, part_bytes=1 << 20):
    sections = enumerate(reader.layout.section_rows.tolist())
    return [part for section, rows in sections for part in reader.read(section, 0, rows, part_bytes)]


def columns_of(reader, part_bytes=1 << 20):
    """Every column, whole."""
    parts = parts_of(reader, part_bytes)
    return {name: np.concatenate([part[name] for part in parts]) for name in (parts[0] if parts else ())}
