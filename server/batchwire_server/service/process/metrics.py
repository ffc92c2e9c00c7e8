"""Prometheus metrics. Each scrape reads the running totals, so serving pays nothing for them."""

import itertools
import socket
import socketserver
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer

import batchwire
from batchwire._shared.errors import require
from batchwire._shared.stages import STAGES
from batchwire_server.base import counters
from batchwire_server.service.auth.tokens import Tokens
from batchwire_server.service.process.listening import bind_tcp
from batchwire_server.service.replica.activity import MIX, PATHS
from batchwire_server.service.rpc.calls import Calls
from batchwire_server.service.rpc.failures import NO_GRANT, REFUSALS

COUNTERS = {
    "rows": "Rows put into batches, fillers included.",
    "bytes": "Bytes put into batches.",
    "fillers": "Rows that were fillers.",
    "bad_rows": "Undecodable rows that fillers stood in for.",
    "client_wait_seconds": "Time that trainers report having waited for batches.",
    "cache_hits": "Blocks that were found in memory.",
    "cache_misses": "Blocks that had to be read and decoded.",
    "spilled_bytes": "Bytes of blocks written to disk for want of memory.",
    "disk_cache_hits": "Remote ranges that were found in the disk cache.",
    "disk_cache_misses": "Remote ranges that were not in the disk cache.",
    "disk_cache_damaged": "Entries of the disk cache that failed their checksum.",
    "local_bytes": "Bytes read from local files.",
    "s3_bytes": "Bytes read from S3 and other stores.",
    "s3_requests": "Requests made to S3 and other stores.",
    "s3_retries": "Requests to stores that were made again.",
    "worker_deaths": "Python worker processes that died.",
    "reloads": "Configs that were reloaded.",
    "reload_failures": "Changed config, token or TLS files that could not be used.",
    "moves": "Running streams that moved to this replica, to even out the load.",
}
FAILURES = ("invalid", "ranks", "not_found", "data", "unavailable", "internal")
LABELLED = {
    "stage_seconds": ("Time spent on batches, summed over threads.", "stage", STAGES, "{}_seconds"),
    "refusals": ("Calls that were refused.", "reason", REFUSALS, "failed_{}"),
    "failures": ("Calls that ended in any other error.", "reason", FAILURES, "failed_{}"),
}
"""Each counter's help, its label, that label's values, and the name of the running total for a value."""

BY_DATASET = {
    "dataset_rows": "Rows sent, fillers included.",
    "dataset_bytes": "Bytes of batches sent.",
    "dataset_wait_seconds": "Time that trainers report having waited for batches.",
}
"""Counters by dataset and grant. Their labels' values come from the config, and never from a caller."""
GAUGES: dict[str, tuple[str, Callable[[Calls], int]]] = {
    "streams": ("Open streams.", lambda c: c.engine.streams),
    "max_streams": ("The most streams that it takes.", lambda c: c.engine.max_streams),
    "threads": (
        "Threads for batching; there are twice as many for loading.",
        lambda c: c.engine.gathering_pool.threads,
    ),
    "memory_budget_bytes": ("Memory that blocks and buffers may use.", lambda c: c.engine.budget.total_bytes),
    "cache_bytes": ("Memory that decoded blocks hold.", lambda c: c.engine.cache.memory_bytes),
    "buffer_bytes": ("Memory that outgoing buffers hold.", lambda c: c.engine.budget.buffer_bytes),
    "spill_bytes": ("Disk that spill files hold.", lambda c: c.engine.spill.used_bytes),
}

Labels = tuple[str, ...]
Figures = Mapping[counters.Key, float]
"""One process's running totals and gauges."""


def read(calls: Calls) -> Figures:
    figures = counters.totals()
    figures.update((name, level(calls)) for name, (_, level) in GAUGES.items())
    figures.update(Counter(("dataset_streams", *each.labels) for each in calls.registry.activities.copy()))
    return figures


class Collector:
    """Sums this process's figures with the `others`'. The threads that answer scrapes call it."""

    def __init__(self, calls: Calls, tokens: Tokens, others: Callable[[], Iterable[Figures]]) -> None:
        self._calls, self._tokens, self._others = calls, tokens, others

    def collect(self) -> Iterator[Any]:
        from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

        readings = [read(self._calls), *self._others()]

        def total(name: counters.Key) -> float:
            return sum(reading.get(name, 0) for reading in readings)

        def labelled(kind: Any, name: str, help: str, labels: Sequence[str], known: Iterable[Labels]) -> Any:
            """Series that the config allows begin at 0, so that a rate sees their first rise."""
            seen = (key[1:] for each in readings for key in each if isinstance(key, tuple) and key[0] == name)
            family = kind(f"batchwire_{name}", help, labels=labels)
            for values in sorted({*known, *seen}):
                family.add_metric(values, total((name, *values)))
            return family

        pairs, pair = self._configured(), ("dataset", "grant")
        for name, help in BY_DATASET.items():
            yield labelled(CounterMetricFamily, name, help, pair, pairs)
        staged = [(*values, stage) for values in pairs for stage in STAGES]
        help = LABELLED["stage_seconds"][0]
        yield labelled(CounterMetricFamily, "dataset_stage_seconds", help, (*pair, "stage"), staged)
        yield labelled(GaugeMetricFamily, "dataset_streams", "Open streams.", pair, pairs)
        refusals = itertools.product({NO_GRANT, *(grant for _, grant in pairs)}, REFUSALS)
        help = LABELLED["refusals"][0]
        yield labelled(CounterMetricFamily, "grant_refusals", help, ("grant", "reason"), refusals)

        for name, help in COUNTERS.items():
            yield CounterMetricFamily(f"batchwire_{name}", help, total(name))
        for name, (help, label, values, source) in LABELLED.items():
            family = CounterMetricFamily(f"batchwire_{name}", help, labels=[label])
            for value in values:
                family.add_metric([value], total(source.format(value)))
            yield family
        for name, (help, _) in GAUGES.items():
            yield GaugeMetricFamily(f"batchwire_{name}", help, total(name))
        yield GaugeMetricFamily("batchwire_draining", "1 once it is shutting down.", self._calls.draining)
        build = GaugeMetricFamily("batchwire_build_info", "Always 1.", labels=["version"])
        build.add_metric([batchwire.__version__], 1)
        yield build

    def _configured(self) -> set[Labels]:
        """Each dataset with each grant that may open it."""
        catalog = self._calls.engine.catalog
        return {
            (dataset, grant.name)
            for grant in set(self._tokens.grants)
            for dataset in (*catalog.names(grant), PATHS, MIX)
        }


class _QuietHandler(WSGIRequestHandler):
    def log_message(self, format: str, *arguments: Any) -> None:
        pass


class _HttpServer(socketserver.ThreadingMixIn, WSGIServer):
    """Takes a socket that is already bound, since prometheus_client cannot make one for both kinds of IP."""

    daemon_threads = True

    def __init__(self, listener: socket.socket, application: Any) -> None:
        super().__init__(listener.getsockname()[:2], _QuietHandler, bind_and_activate=False)
        self.socket.close()
        self.socket = listener
        self.server_name, self.server_port = listener.getsockname()[:2]
        self.setup_environ()
        self.set_app(application)


def export(collector: Collector, address: str) -> str:
    """Serves the metrics on daemon threads. Returns the bound address."""
    prometheus = require("prometheus_client", extra="server", purpose="--metrics-listen")
    registry = prometheus.CollectorRegistry()
    registry.register(collector)
    prometheus.ProcessCollector(registry=registry)
    server = _HttpServer(bind_tcp(address, "--metrics-listen"), prometheus.make_wsgi_app(registry))
    threading.Thread(target=server.serve_forever, name="metrics", daemon=True).start()
    return f"{address.rpartition(':')[0]}:{server.server_port}"
