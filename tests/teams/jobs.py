"""Loaders that are kept in mid-epoch while something happens to their servers."""

import socket

from batchwire import Loader, Server
from tests.support.numbered import checked


class Job:
    """Its ranks step together, and it keeps the row numbers that each has had."""

    def __init__(self, data, server, world_size=1, *, batch_size=4, token=None, **options):
        server = server if isinstance(server, Server) else Server(server, token=token, timeout_s=30)
        options = {"shuffle": True, "world_size": world_size, "server": server, **options}
        self.loaders = [Loader(data, batch_size, rank=rank, **options) for rank in range(world_size)]
        self._iterators = [loader.repeat() for loader in self.loaders]
        self.steps = []

    def take(self, steps=1):
        for _ in range(steps):
            self.steps.append(checked(map(next, self._iterators)))
        return self

    def values(self):
        """Of the next batch on rank 0, which need not be its row numbers."""
        batch = next(self._iterators[0])
        return batch.index, batch["data"]

    @property
    def reconnects(self):
        return sum(loader.stats()["reconnects"] for loader in self.loaders)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for loader in self.loaders:
            loader.close()


def resolve_as(monkeypatch, name, ips):
    """In this process, `name` stands for whichever loopback addresses `ips` holds at the time."""
    real = socket.getaddrinfo

    def getaddrinfo(host, *arguments, **options):
        hosts = list(ips) if host == name else [host]
        return [found for ip in hosts for found in real(ip, *arguments, **options)]

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
