"""Bytes to rows. `Opener` finds a dataset's shards and gives a `Reader` of them."""

from batchwire_server.formats.opening import Listing, Opened, Opener
from batchwire_server.formats.reader import Reader

__all__ = ["Listing", "Opened", "Opener", "Reader"]
