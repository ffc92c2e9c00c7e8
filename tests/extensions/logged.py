"""A source wrapper: it appends the row numbers of each take to the file that ROW_LOG names."""

import os

from batchwire_server.base.source import Wrapper
from batchwire_server.engine.sources.composing import WRAPPERS


class Logged(Wrapper):
    def take(self, rows, out, context=None):
        with open(os.environ["ROW_LOG"], "a") as log:
            log.write("".join(f"{row}\n" for row in rows))
        return self.inner.take(rows, out, context)


WRAPPERS.append(Logged)
