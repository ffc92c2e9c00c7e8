"""Bytes, wherever they lie. It knows nothing of formats, and nothing outside it knows a URI's scheme.

Callers use one `Storage`, which picks a `Store` by the scheme. Listing gives each `File` pinned to the
version seen, and every read checks that version. `Access` says which paths a caller may touch.
"""

from batchwire_server.storage.access import Access
from batchwire_server.storage.files import Entry, File
from batchwire_server.storage.local.maps import FileMaps
from batchwire_server.storage.storage import Storage
from batchwire_server.storage.stores import is_remote, is_uri

__all__ = ["Access", "Entry", "File", "FileMaps", "Storage", "is_remote", "is_uri"]
