"""Workers as Ray's actors."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from fedplat.clients.engines.settings import EngineSettings
from fedplat.clients.spread.links import Answer, Link, Parcel, WorkerLost
from fedplat.clients.spread.messages import Outcome
from fedplat.clients.spread.worker import Worker
from fedplat.core import provenance, ray_cluster
from fedplat.core.errors import InputError, RunError, describe, printable

_KEY = "engine.ray"
#: A Ray that this process starts has a home folder of its own, which its workers must not keep.
_HOMES = ("HOME", "USERPROFILE")


@dataclass(frozen=True)
class Cluster:
    #: Starts one more worker.
    start: Callable[[], Link]
    workers: int
    #: Whether each worker has a GPU.
    has_gpus: bool


@contextmanager
def ray_cluster_for(settings: EngineSettings, most_workers: int) -> Iterator[Cluster]:
    """Unless the settings name a number of workers, it has as many as fit, up to `most_workers`."""
    assert settings.ray is not None
    threads, may_use_gpus, variables = settings.worker_threads, settings.device != "cpu", {}
    if settings.ray == ray_cluster.LOCAL:
        gpus = torch.cuda.device_count() if may_use_gpus else 0
        count = settings.ray_workers or min(gpus or max(provenance.cores() // threads, 1), most_workers)
        connection = ray_cluster.started(_KEY, count * threads, gpus)
        variables = {name: os.environ[name] for name in _HOMES if name in os.environ}
    else:
        connection = ray_cluster.joined(settings.ray, _KEY)
    with connection as ray:
        workers, has_gpus = workers_among(ray_cluster.node_resources(ray), settings, most_workers)
        actors = ray.remote(_Actor).options(num_cpus=threads, num_gpus=int(has_gpus))

        def start() -> Link:
            return _RayLink(ray, actors.remote(settings.feedback_mb * 1e6, threads, variables))

        yield Cluster(start, workers, has_gpus)


def workers_among(nodes: list[tuple[float, float]], settings: EngineSettings, most: int) -> tuple[int, bool]:
    """Given each node's CPUs and GPUs, the number of workers and whether each has a GPU.

    Ray would wait for ever with a request that no node can meet.
    """
    threads, has_gpus = settings.worker_threads, settings.device != "cpu" and any(gpus >= 1 for _, gpus in nodes)
    if settings.device.startswith("cuda") and not has_gpus:
        raise InputError(f"engine.device: found {settings.device!r}, but the Ray cluster has no GPU. Use cpu or auto.")
    room = int(sum(min(cpus // threads, gpus // 1) if has_gpus else cpus // threads for cpus, gpus in nodes))
    needs = f"{threads} CPU{'s' * (threads > 1)}{' and a GPU' * has_gpus}"
    if not room:
        raise InputError(f"{_KEY}: no node has {needs}, as a worker needs. Add a node, or lower engine.threads.")
    if (settings.ray_workers or 0) > room:
        raise InputError(
            f"engine.ray_workers: found {settings.ray_workers}, but the cluster has room for {room}, with {needs} each."
        )
    return settings.ray_workers or min(room, most), has_gpus


class _Actor:
    def __init__(self, budget_bytes: float, threads: int, variables: Mapping[str, str]) -> None:
        os.environ.update(variables)
        torch.set_num_threads(threads)
        self._worker = Worker(budget_bytes)

    def call(self, method: str, *arguments: Any) -> Outcome:
        return self._worker.call(method, *arguments)


@dataclass(frozen=True)
class _RayLink:
    ray: Any
    actor: Any

    def ask(self, method: str, *arguments: Any) -> Answer:
        return _RayAnswer(self.ray, self.actor.call.remote(method, *map(self._sent, arguments)))

    def _sent(self, argument: Any) -> Any:
        if not isinstance(argument, Parcel):
            return argument
        if argument.handle is None:
            try:
                argument.handle = self.ray.put(argument.value)
            except self.ray.exceptions.RayError as error:
                raise RunError(f"{_KEY}: Ray could not store the data or the model: {describe(error)}") from error
        return argument.handle

    def close(self) -> None:
        self.ray.kill(self.actor)


@dataclass(frozen=True)
class _RayAnswer:
    ray: Any
    reference: Any

    def has_come(self, within_s: float = 0.0) -> bool:
        return bool(self.ray.wait([self.reference], timeout=within_s)[0])

    def get(self) -> Outcome:
        try:
            outcome: Outcome = self.ray.get(self.reference)
        except self.ray.exceptions.RayError as error:
            last_line = (str(error).strip().splitlines() or [""])[-1]
            raise WorkerLost(f"{type(error).__name__}: {printable(last_line, 160)}") from error
        return outcome
