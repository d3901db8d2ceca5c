"""Prometheus metrics of a hub, a site or a server. They are worked out from its status when they are asked for."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from prometheus_client import CollectorRegistry, ProcessCollector, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from fedplat.core.status import HubStatus, JobStatus, ServerStatus, SiteStatus
from fedplat.deployment.address import Address
from fedplat.deployment.listener import bind

if TYPE_CHECKING:
    from fedplat.services.traffic import Traffic


@dataclass(eq=False)
class _Collector(Collector):
    metrics: Callable[[], Iterable[Metric]]

    def collect(self) -> Iterable[Metric]:
        return self.metrics()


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


def _counters(name: str, text: str, labels: Sequence[str], counts: Mapping[Any, int]) -> Metric:
    family = CounterMetricFamily(f"fedplat_{name}", text, labels=labels)
    for key, count in dict(counts).items():
        family.add_metric(key, count)
    return family


def _of_traffic(traffic: Traffic) -> Iterator[Metric]:
    yield _counters("messages", "Messages, by direction and kind.", ("direction", "kind"), traffic.messages)
    yield _counters("message_bytes", "Their headers' and payloads' bytes.", ("direction", "kind"), traffic.bytes)


def _of_progress(jobs: Sequence[JobStatus]) -> Iterator[Metric]:
    for field, text in (("round", "Its last round."), ("rounds", "Its rounds."), ("accuracy", "Its last accuracy.")):
        yield _labelled(f"job_{field}", text, "number", {str(job.job): getattr(job, field) for job in jobs})


def of_hub(status: HubStatus, traffic: Traffic, ended: Mapping[str, int]) -> Iterator[Metric]:
    states = (site.state for site in status.sites)
    yield _by_state("sites", "Sites, by state.", ("invited", "away", "idle", "working"), states)
    yield _by_state("jobs", "Jobs that have yet to end.", ("queued", "running"), (job.state for job in status.jobs))
    yield _counters("jobs_ended", "Jobs that have ended.", ["state"], {(state,): n for state, n in dict(ended).items()})
    yield from _of_progress([job for job in status.jobs if job.state == "running"])
    yield from _of_traffic(traffic)


def of_site(status: SiteStatus, traffic: Traffic) -> Iterator[Metric]:
    yield from _gauge("connected", "Whether the site is connected to its hub.", status.is_connected)
    states = (job.state for job in status.jobs)
    yield _by_state("jobs", "Jobs that have yet to end.", ("waiting", "refused", "accepted", "running"), states)
    yield from _gauge("privacy_epsilon", "What its jobs have cost together.", status.epsilon)
    yield from _gauge("privacy_budget", "The most that they may cost.", status.budget)
    yield from _of_traffic(traffic)


def of_server(status: ServerStatus) -> Iterator[Metric]:
    states = (client.state for client in status.clients)
    yield _by_state("clients", "Clients that have joined, by state.", ("idle", "training", "gone"), states)
    yield from _gauge("round", "The rounds that are done.", status.round)
    yield from _gauge("rounds", "The rounds of the run.", status.rounds)
    yield from _gauge("accuracy", "The last accuracy.", status.accuracy)
