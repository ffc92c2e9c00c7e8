"""A store: box://bucket/key is the file bucket/key under the folder that BOX_ROOT names."""

import os
from pathlib import Path

from batchwire_server.storage.files import File, changed
from batchwire_server.storage.remote.store import RemoteStore
from batchwire_server.storage.stores import STORES


def path_of(uri):
    return Path(os.environ["BOX_ROOT"], uri.removeprefix("box://"))


class BoxStore(RemoteStore):
    def head(self, uri):
        if not path_of(uri).is_file():
            return None
        status = path_of(uri).stat()
        return File(uri, status.st_size, version=str(status.st_mtime_ns))

    def pages(self, prefix, *, deep, size=1000):
        folder = prefix.rpartition("/")[0]
        paths = path_of(folder).glob("**/*" if deep else "*")
        uris = [f"{folder}/{path.relative_to(path_of(folder))}" for path in paths]
        found = {uri: self.head(uri) for uri in uris if uri.startswith(prefix)}
        folders = [] if deep else [f"{uri}/" for uri, file in found.items() if not file]
        yield [file for file in found.values() if file], folders

    def read_into(self, file, offset, out):
        with path_of(file.uri).open("rb") as stream:
            stream.seek(offset)
            count = stream.readinto(out)
        if count != len(out) or self.head(file.uri).version != file.version:
            raise changed(file, "changed")


STORES.register("box", BoxStore)
