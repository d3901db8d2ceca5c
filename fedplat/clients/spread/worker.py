"""A worker: it runs the client runtime on its share of a cohort, and holds the updates for the driver's questions."""

from __future__ import annotations

import functools
import itertools
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from fedplat.clients.engines.batched.engine import BatchedEngine
from fedplat.clients.runtime import ClientRuntime
from fedplat.clients.spread.messages import Job, Outcome, RawTensor, RawWeights, Trained, as_arrays, copied, raw_tensors
from fedplat.clients.spread.packing import Packed, unpack
from fedplat.clients.spread.trials import DRAWS, Watch
from fedplat.clients.state.base import StateStore
from fedplat.clients.state.ledger import Ledger
from fedplat.core import logs
from fedplat.core.errors import FedplatError, InputError, RunError, describe
from fedplat.core.updates import Updates
from fedplat.core.version import __version__
from fedplat.pipeline.base import State


class Blueprint(Protocol):
    """What a worker makes its runtimes from."""

    def runtimes(self, store: StateStore) -> Callable[[str, float], ClientRuntime]:
        """Gives a function of a variant's name and a width. It raises an InputError if this machine does not suit."""

    def watch(self) -> Watch | None:
        """None within the driver's process, which has the user's variables themselves."""


class HeldStates:
    """A worker's store. A client's pending state stays, as far as there is room, until its next task commits it."""

    def __init__(self, budget_bytes: float) -> None:
        self._budget_bytes, self._bytes = budget_bytes, 0
        self._kept: dict[int, State] = {}
        #: The oldest first.
        self.pending: dict[int, State] = {}

    @property
    def ledger(self) -> Ledger:
        raise RunError("engine.ray: a worker does not have the clients' privacy accounts.")

    def kept(self, client: int) -> State:
        return self._kept.get(client, {})

    def keep(self, client: int, round: int, state: State) -> None:
        self._kept[client] = state

    def put_pending(self, client: int, state: State) -> None:
        self.take_pending(client)
        self.pending[client] = state
        self._bytes += sum(array.nbytes for array in state.values())

    def take_pending(self, client: int) -> State | None:
        if (state := self.pending.pop(client, None)) is not None:
            self._bytes -= sum(array.nbytes for array in state.values())
        return state

    def end_job(self) -> list[int]:
        """Gives the clients that it has had to forget."""
        self._kept, forgotten = {}, []
        while self._bytes > self._budget_bytes:
            forgotten.append(client := next(iter(self.pending)))
            self.take_pending(client)
        return forgotten


@dataclass(frozen=True)
class _Chunk:
    #: Where its rows begin among the job's.
    first: int
    updates: Updates


class Worker:
    def __init__(self, budget_bytes: float) -> None:
        self._store = HeldStates(budget_bytes)
        self._jobs: dict[int, list[_Chunk]] = {}

    def call(self, method: str, *arguments: Any) -> Outcome:
        """An error comes back as one of fedplat's, since the driver may not be able to unpickle any other."""
        with logs.collected(logging.WARNING, alone=True) as records:
            try:
                value, error = getattr(self, method)(*arguments), None
            except FedplatError as raised:
                value, error = None, type(raised)(str(raised))
            except Exception as raised:
                value, error = None, RunError(f"a Ray worker raised {describe(raised)}")
        return Outcome(value, error, [(record.levelno, record.getMessage()) for record in records])

    def greet(self, version: str) -> None:
        if version != __version__:
            raise InputError(f"engine.ray: a node has fedplat {__version__}, and this machine {version}.")

    def open(self, code: bytes, bulk: list[Any]) -> None:
        try:
            blueprint = unpack(Packed(code, bulk))
        except Exception as error:
            raise InputError(
                f"engine.ray: a worker could not load the model, the data or a part: {describe(error)}. Install the "
                "same packages on every node."
            ) from error
        self.adopt(blueprint)

    def adopt(self, blueprint: Blueprint) -> None:
        self._runtime_of = functools.cache(blueprint.runtimes(self._store))
        self._watch = blueprint.watch()

    def train(self, job: Job, weights: RawWeights) -> Trained:
        for number in job.released:
            self._jobs.pop(number, None)
        runtime, store = self._runtime_of(job.variant, job.width), self._store
        began = time.perf_counter()
        for task in job.tasks:
            if task.client in job.outcomes:
                runtime.commit(task.client, task.round, job.outcomes[task.client])
            else:
                runtime.discard(task.client)
                store.keep(task.client, task.round, copied(job.states.get(task.client, {})))
        sent = list(runtime.run(job.tasks, job.work, weights.copy(runtime.local.device)))
        if isinstance(runtime.engine, BatchedEngine) and runtime.engine.has_shared_draws:
            raise RunError(DRAWS)
        if self._watch is not None:
            self._watch.check()
        chunks = [chunk.updates for chunk in sent]
        firsts = itertools.accumulate((len(chunk.work) for chunk in chunks), initial=0)
        self._jobs[job.number] = list(map(_Chunk, firsts, chunks))
        buffers = {name: torch.cat([chunk.buffers[name] for chunk in chunks]) for name in chunks[0].buffers}
        clients = (task.client for task in job.tasks)
        return Trained(
            work=[one for chunk in chunks for one in chunk.work],
            losses=RawTensor.of(torch.cat([chunk.losses for chunk in chunks])),
            buffers=raw_tensors(buffers),
            finite=torch.cat([chunk.finite() for chunk in chunks]).tolist(),
            are_norms_cheap=all(chunk.are_norms_cheap for chunk in chunks),
            uploads=[upload for chunk in sent for upload in chunk.uploads],
            pending={client: as_arrays(store.pending[client]) for client in clients if client in store.pending},
            forgotten=store.end_job(),
            busy_s=time.perf_counter() - began,
        )

    def weighted_sum(self, job: int, weights: Sequence[float]) -> RawTensor:
        sums = (own.updates.weighted_sum(weights[own.first :][: len(own.updates.work)]) for own in self._jobs[job])
        return RawTensor.of(functools.reduce(torch.Tensor.add_, sums))

    def deltas(self, job: int) -> RawTensor:
        return RawTensor.of(torch.cat([own.updates.deltas() for own in self._jobs[job]]))

    def norms(self, job: int, rows: Sequence[int], factors: RawTensor | None) -> list[float] | None:
        found: list[float] = []
        for updates, own in self._among(job, rows):
            if (norms := updates.norms(own, factors and factors.copy(updates.losses.device))) is None:
                return None
            found += norms.tolist()
        return found

    def _among(self, job: int, rows: Sequence[int]) -> Iterator[tuple[Updates, list[int]]]:
        for chunk in self._jobs[job]:
            if own := [row - chunk.first for row in rows if 0 <= row - chunk.first < len(chunk.updates.work)]:
                yield chunk.updates, own
