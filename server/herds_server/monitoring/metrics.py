"""Serves a node's counters to Prometheus. The port has no credentials, so it names no key."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, ProcessCollector, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from herds_proto.errors import ConfigError
from herds_proto.monitoring import Sample

# By the field of a `Sample`: the metric's name after `herds_`, and its help.
_GAUGES = {
    "epoch": ("epoch", "Grows with each start of this rank."),
    "keys": ("keys", "Keys held. A block of keys counts once."),
    "queued": ("kernels_queued", "Kernels that have their inputs, with the running one."),
    "waiting": ("kernels_waiting", "Kernels that are needed and lack an input."),
    "memory_bytes": ("memory_bytes", "Resident memory that no file backs."),
    "journal_bytes": ("journal_bytes", "Size of the journal."),
}
_COUNTERS = {
    "kernels_run": ("kernels", "Kernels run. A chunk of a map counts once."),
    "busy_s": ("kernel_seconds", "Time spent running kernels."),
    "sent_bytes": ("link_sent_bytes", "Bytes sent to clients and peers."),
    "received_bytes": ("link_received_bytes", "Bytes received from clients and peers."),
    "batches": ("batches", "Batches of definitions received."),
    "definitions": ("definitions", "Definitions in those batches."),
    "credit_wait_s": ("credit_wait_seconds", "Time that programs waited for credit to send."),
    "retries": ("retries", "Attempts that were repeated."),
    "rejections": ("rejections", "Results that validate refused."),
    "dropped_lines": ("dropped_lines", "Lines of output that were over the rate limit."),
}


def serve_metrics(host: str, port: int, rank: int, sample: Callable[[], Sample | None]) -> None:
    """`sample` is called on other threads, and gives `None` while the node recovers."""
    registry = CollectorRegistry()
    registry.register(_NodeCollector(str(rank), sample))
    ProcessCollector(registry=registry)
    try:
        start_http_server(port, host, registry)
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"rank {rank} cannot serve metrics on {host}:{port}: {error}") from None


class _NodeCollector(Collector):
    def __init__(self, rank: str, sample: Callable[[], Sample | None]) -> None:
        self._rank, self._sample = rank, sample

    def collect(self) -> Iterator[Metric]:
        sample = self._sample()
        serving = GaugeMetricFamily("herds_serving", "0 while it recovers.", labels=["rank"])
        serving.add_metric([self._rank], int(sample is not None))
        yield serving
        if sample is None:
            return
        for kind, table in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS)):
            for field, (name, meaning) in table.items():
                family = kind(f"herds_{name}", meaning, labels=["rank"])
                family.add_metric([self._rank], getattr(sample, field))
                yield family
        meaning = "Outvoted replicas of this rank's keys, by the PE that they ran on."
        mismatches = CounterMetricFamily("herds_mismatches", meaning, labels=["rank", "ran_on"])
        for pe, count in sorted(sample.mismatches.items()):
            mismatches.add_metric([self._rank, str(pe)], count)
        yield mismatches
