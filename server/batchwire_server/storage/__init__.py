"""Finds and reads files, on disk (`local`) or in object stores (`remote`, `s3`). It knows no formats.

Callers use one `Storage`, which picks a `Store` by the URI's scheme. Listing gives each `File` pinned to the
version seen, and every read checks that version. `Access` says which paths a caller may touch.
"""

from batchwire_server.storage.access import Access
from batchwire_server.storage.files import Entry, File
from batchwire_server.storage.local.maps import FileMaps
from batchwire_server.storage.storage import Storage
from batchwire_server.storage.stores import is_remote, is_uri

__all__ = ["Access", "Entry", "File", "FileMaps", "Storage", "is_remote", "is_uri"]
