"""Prometheus metrics of a hub, a site or a server. They are worked out from its status when they are asked for."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from prometheus_client import CollectorRegistry, ProcessCollector, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from fedplat.core.status import HubStatus, JobStatus, ServerStatus, SiteStatus
from fedplat.core.version import __version__
from fedplat.deployment.address import Address
from fedplat.deployment.listener import bind
from fedplat.services.traffic import KINDS, Direction, Traffic


@dataclass(eq=False)
class _Collector(Collector):
    metrics: Callable[[], Iterable[Metric]]

    def collect(self) -> Iterable[Metric]:
        yield _labelled("build_info", "Always 1. Its label is the version of fedplat.", "version", {__version__: 1})
        yield from self.metrics()


@contextmanager
def serving_metrics(
    address: Address | None, option: str, metrics: Callable[[], Iterable[Metric]]
) -> Iterator[str | None]:
    """Gives the address that it serves on, if it is given one."""
    if address is None:
        yield None
        return
    # This says why a port cannot be had.
    bind(address, option).close()
    registry = CollectorRegistry()
    registry.register(_Collector(metrics))
    ProcessCollector(registry=registry)
    server, thread = start_http_server(address.port, address.host, registry)
    try:
        yield str(Address(address.host, server.server_port))
    finally:
        server.shutdown()
        server.server_close()
        thread.join()


def _gauge(name: str, text: str, value: float | None) -> Iterator[Metric]:
    if value is not None:
        yield GaugeMetricFamily(f"fedplat_{name}", text, value)


def _labelled(name: str, text: str, label: str, values: Mapping[str, float | None]) -> Metric:
    family = GaugeMetricFamily(f"fedplat_{name}", text, labels=[label])
    for key, value in values.items():
        if value is not None:
            family.add_metric([key], value)
    return family


def _by_state(name: str, text: str, states: Sequence[str], found: Iterable[str]) -> Metric:
    counts = Counter(found)
    return _labelled(name, text, "state", {state: counts[state] for state in states})


def _counters(name: str, text: str, labels: Sequence[str], known: Iterable[Any], counts: Mapping[Any, int]) -> Metric:
    """Those that are `known` begin at 0, since Prometheus sees no increase in a counter's first value."""
    family = CounterMetricFamily(f"fedplat_{name}", text, labels=labels)
    for key, count in (dict.fromkeys(known, 0) | dict(counts)).items():
        family.add_metric([key] if isinstance(key, str) else key, count)
    return family


def _of_traffic(traffic: Traffic, asks: Direction, answers: Direction) -> Iterator[Metric]:
    known = [(answers, "error"), *(own for pair in KINDS.values() for own in zip((asks, answers), pair, strict=True))]
    labels = "direction", "kind"
    yield _counters("messages", "Messages between hub and site.", labels, known, traffic.messages)
    yield _counters("message_bytes", "The bytes of messages' headers and payloads.", labels, known, traffic.bytes)


def _of_progress(jobs: Sequence[JobStatus]) -> Iterator[Metric]:
    texts = {
        "round": "The rounds that a running job has done.",
        "rounds": "The rounds that a running job is to do.",
        "accuracy": "A running job's last accuracy, from 0 to 1.",
    }
    for field, text in texts.items():
        # Prometheus keeps the label `job` for itself.
        yield _labelled(f"job_{field}", text, "number", {str(job.job): getattr(job, field) for job in jobs})


def of_hub(status: HubStatus, traffic: Traffic, ended: Mapping[str, int]) -> Iterator[Metric]:
    states = (site.state for site in status.sites)
    yield _by_state("sites", "Sites, by state.", ("invited", "away", "idle", "working"), states)
    yield _by_state("jobs", "Jobs that have yet to end.", ("queued", "running"), (job.state for job in status.jobs))
    yield _counters("jobs_ended", "Jobs that have ended.", ["state"], ("finished", "failed", "cancelled"), ended)
    yield from _of_progress([job for job in status.jobs if job.state == "running"])
    yield from _of_traffic(traffic, asks="sent", answers="received")


def of_site(status: SiteStatus, traffic: Traffic) -> Iterator[Metric]:
    yield from _gauge("connected", "1 while the site is connected to its hub, or else 0.", status.is_connected)
    states = (job.state for job in status.jobs)
    yield _by_state("jobs", "Jobs that have yet to end.", ("waiting", "refused", "accepted", "running"), states)
    yield from _gauge("privacy_epsilon", "The epsilon that the site's jobs have cost together.", status.epsilon)
    yield from _gauge("privacy_budget", "The most epsilon that the site's jobs may cost together.", status.budget)
    yield from _of_traffic(traffic, asks="received", answers="sent")


def of_server(status: ServerStatus) -> Iterator[Metric]:
    states = (client.state for client in status.clients)
    yield _by_state("clients", "Clients that have joined, by state.", ("idle", "training", "gone"), states)
    yield from _gauge("round", "The rounds that the run has done.", status.round)
    yield from _gauge("rounds", "The rounds that the run is to do.", status.rounds)
    yield from _gauge("accuracy", "The run's last accuracy, from 0 to 1.", status.accuracy)
