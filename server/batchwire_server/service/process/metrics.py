"""Prometheus metrics. Each scrape reads the running totals, so serving pays nothing for them."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import batchwire
from batchwire import Unavailable
from batchwire._shared.addresses import split_address
from batchwire._shared.errors import require
from batchwire_server.base import counters
from batchwire_server.service.rpc.calls import Calls

COUNTERS = {
    "rows": "Rows put into batches, fillers included.",
    "bytes": "Bytes put into batches.",
    "fillers": "Rows that were fillers.",
    "bad_rows": "Undecodable rows that fillers stood in for.",
    "client_wait_seconds": "Time that trainers report having waited for batches.",
    "cache_hits": "Blocks that were found in memory.",
    "cache_misses": "Blocks that had to be read and decoded.",
    "spilled_bytes": "Bytes of blocks written to disk for want of memory.",
    "disk_cache_hits": "S3 ranges that were found in the disk cache.",
    "disk_cache_misses": "S3 ranges that were not in the disk cache.",
    "disk_cache_damaged": "Entries of the disk cache that failed their checksum.",
    "local_bytes": "Bytes read from local files.",
    "s3_bytes": "Bytes read from S3.",
    "s3_requests": "Requests made to S3.",
    "s3_retries": "Requests to S3 that were made again.",
    "worker_deaths": "Python worker processes that died.",
    "reload_failures": "Changed token or TLS files that could not be used.",
}
LABELLED = {
    "stage_seconds": (
        "Time spent on batches, summed over threads.",
        "stage",
        {stage: f"{stage}_seconds" for stage in ("storage", "decode", "ops", "network")},
    ),
    "refusals": (
        "Calls that were refused.",
        "reason",
        {reason: f"failed_{reason}" for reason in ("denied", "full", "limit")},
    ),
    "failures": (
        "Calls that ended in any other error.",
        "reason",
        {
            reason: f"failed_{reason}"
            for reason in ("invalid", "not_found", "data", "unavailable", "internal")
        },
    ),
}
"""Each one's help and label, and the running total behind each value of that label."""
GAUGES: dict[str, tuple[str, Callable[[Calls], int]]] = {
    "streams": ("Open streams.", lambda c: c.engine.streams),
    "max_streams": ("The most streams that it takes.", lambda c: c.engine.max_streams),
    "threads": (
        "Threads for decoding; there are as many for batching.",
        lambda c: c.engine.gathering_pool.threads,
    ),
    "memory_budget_bytes": ("Memory that blocks and buffers may use.", lambda c: c.engine.budget.total_bytes),
    "cache_bytes": ("Memory that decoded blocks hold.", lambda c: c.engine.cache.memory_bytes),
    "buffer_bytes": ("Memory that outgoing buffers hold.", lambda c: c.engine.budget.buffer_bytes),
    "spill_bytes": ("Disk that spill files hold.", lambda c: c.engine.spill.used_bytes),
}

Figures = Mapping[str, float]
"""One process's running totals and gauges."""


def read(calls: Calls) -> Figures:
    return counters.totals() | {name: level(calls) for name, (_, level) in GAUGES.items()}


class Collector:
    def __init__(self, calls: Calls, others: Callable[[], Iterable[Figures]]) -> None:
        self._calls, self._others = calls, others

    def collect(self) -> Iterator[Any]:
        from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

        readings = [read(self._calls), *self._others()]

        def total(name: str) -> float:
            return sum(reading.get(name, 0) for reading in readings)

        for name, help in COUNTERS.items():
            yield CounterMetricFamily(f"batchwire_{name}", help, total(name))
        for name, (help, label, sources) in LABELLED.items():
            family = CounterMetricFamily(f"batchwire_{name}", help, labels=[label])
            for value, source in sources.items():
                family.add_metric([value], total(source))
            yield family
        for name, (help, _) in GAUGES.items():
            yield GaugeMetricFamily(f"batchwire_{name}", help, total(name))
        yield GaugeMetricFamily("batchwire_draining", "1 once it is shutting down.", self._calls.draining)
        build = GaugeMetricFamily("batchwire_build_info", "Always 1.", labels=["version"])
        build.add_metric([batchwire.__version__], 1)
        yield build


def export(calls: Calls, others: Callable[[], Iterable[Figures]], address: str) -> str:
    """Serves our figures summed with the `others`', on daemon threads. Returns the bound address."""
    prometheus = require("prometheus_client", extra="server", purpose="--metrics-listen")
    registry = prometheus.CollectorRegistry()
    registry.register(Collector(calls, others))
    prometheus.ProcessCollector(registry=registry)
    host, port = split_address(address)
    try:
        server, _ = prometheus.start_http_server(port, host, registry)
    except OSError as error:
        raise Unavailable(
            f"Cannot listen on {address!r}: {error.strerror}. Choose another with --metrics-listen."
        ) from None
    return f"{address.rpartition(':')[0]}:{server.server_port}"
