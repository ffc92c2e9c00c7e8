"""Bytes to rows."""

from batchwire_server.formats.reader import Reader

__all__ = ["Reader"]
