"""Finds and reads files, on disk (`local`) or across a network (`remote`, and on it `s3`, `cloud` and `web`).

It knows no formats. Callers use one `Storage`, which picks a `Store` by the URI's scheme. Listing gives each
`File` pinned to the version seen, and every read checks that version. `Access` says which paths a caller may
touch.
"""

from batchwire_server.storage.access import Access
from batchwire_server.storage.files import Entry, File
from batchwire_server.storage.local.maps import FileMaps
from batchwire_server.storage.storage import Storage
from batchwire_server.storage.stores import check_writable, is_remote, is_uri, without_secrets

__all__ = [
    "Access",
    "Entry",
    "File",
    "FileMaps",
    "Storage",
    "check_writable",
    "is_remote",
    "is_uri",
    "without_secrets",
]
