"""Prometheus metrics, read from `stats()`, so that sending pays nothing for them."""

import os
from weakref import WeakKeyDictionary

from prometheus_client import REGISTRY, CollectorRegistry

from .collector import SenderCollector
from .metrics import Source

__all__ = ["Source", "register", "unregister"]

_collectors: WeakKeyDictionary[CollectorRegistry, SenderCollector] = WeakKeyDictionary()


def register(sender: Source, registry: CollectorRegistry = REGISTRY) -> None:
    """Add a sender's or a worker's metrics to the registry.

    The metrics of senders that share a name are combined. With `PROMETHEUS_MULTIPROC_DIR` set, the
    metrics are also written where a `MultiProcessCollector` finds them.
    """
    publisher = None
    if folder := os.environ.get("PROMETHEUS_MULTIPROC_DIR"):
        from .publisher import publisher_for  # which needs POSIX

        publisher = publisher_for(folder)
    if registry not in _collectors:
        collector = SenderCollector(registry, publisher)
        registry.register(collector)
        _collectors[registry] = collector
    _collectors[registry].add(sender)
    if publisher is None:  # A publisher soon asks for them itself.
        sender.stats()  # A worker then reads its backlog, so that the first scrape has it.


def unregister(sender: Source, registry: CollectorRegistry = REGISTRY) -> None:
    """Remove the sender's metrics. A registry keeps its senders alive until then."""
    if registry in _collectors:
        _collectors[registry].remove(sender)
