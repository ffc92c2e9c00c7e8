"""The local disk, and network file systems mounted on it. Links are resolved before access is checked.

`listing` finds files, and `reading` reads them. `maps` copies rows from memory maps, helped by `page_cache`.
"""

from batchwire_server.storage.local import listing, reading
from batchwire_server.storage.stores import Store


class LocalStore(Store):
    find = staticmethod(listing.find)
    folders = staticmethod(listing.folders)
    folder_changed_ns = staticmethod(listing.folder_changed_ns)
    stat = staticmethod(reading.stat)
    read_ranges = staticmethod(reading.read_ranges)
