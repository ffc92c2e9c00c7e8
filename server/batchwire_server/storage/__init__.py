"""Bytes: local files, S3 and the disk cache. Knows nothing of formats."""

from batchwire_server.storage.access import Access
from batchwire_server.storage.files import Entry, File
from batchwire_server.storage.storage import Storage

__all__ = ["Access", "Entry", "File", "Storage"]
