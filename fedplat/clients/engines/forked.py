"""Puts the sequential engine on every core. Each round's clients are shared among copies of this process.

Threads would take turns on the interpreter's lock, and share the generators that a module draws from. A forked copy
has its own, and sees the data and the user's code as they are now, with nothing to send but the updates.
"""

from __future__ import annotations

import io
import os
import signal
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any

import torch

from fedplat.clients.algorithms.base import Start
from fedplat.clients.engines.base import LocalTraining, OwnValues, Starts, no_starts
from fedplat.clients.engines.outside_state import keeps_outside_state
from fedplat.clients.engines.sequential import SequentialEngine
from fedplat.core import seeding
from fedplat.core.updates import DenseDeltas, Updates
from fedplat.core.weights import Weights, extras_in
from fedplat.core.work import Work
from fedplat.data.federated import example, single_client_data
from fedplat.models.cost import ModelCost

#: A step's time in Python, as the FLOPs that a core does meanwhile.
_STEP_FLOPS = 25e6
#: Less work than this, which is about a quarter of a second's, does not pay for starting processes.
_LEAST_FLOPS = 15e9


def is_worth_forking(cost: ModelCost, work: Sequence[Work]) -> bool:
    return len(work) > 1 and sum(cost.sample_flops * one.seen + _STEP_FLOPS * one.steps for one in work) >= _LEAST_FLOPS


def _can_fork(local: LocalTraining) -> bool:
    return sys.platform == "linux" and local.device.type == "cpu"


def may_fork(local: LocalTraining) -> bool:
    """Copies would share the places in the files that lazy data has open, and lose what code keeps outside a task."""
    if not _can_fork(local) or local.runs_data_code:
        return False
    data = single_client_data(example(local.data, 4), 0, local.data.preprocessing)
    engine, weights = SequentialEngine(replace(local, data=data)), local.layout.first(local.module, local.device)

    def task() -> None:
        start = Start(weights.vector, extras_in(weights.buffers), {}, local.settings)
        engine.train_one(Work(1, 0, 4, 4, 1, local.settings.lr), weights, start)

    try:
        return not keeps_outside_state(task)
    except Exception:
        return False


class ForkedEngine:
    def __init__(self, local: LocalTraining, cost: ModelCost, workers: int) -> None:
        self._engine, self._cost, self._workers = SequentialEngine(local), cost, workers
        self._has_own_steps = local.algorithm.defines("train")
        # A run may be resumed on another machine than the one that chose this engine.
        self._can_fork = _can_fork(local)

    def train(
        self, work: Sequence[Work], weights: Weights, starts: Starts = no_starts, own: OwnValues | None = None
    ) -> Iterator[Updates]:
        if not (self._can_fork and is_worth_forking(self._cost, work)):
            yield from self._engine.train(work, weights, starts, own)
            return

        def trained(one: Work) -> list[Any]:
            updates = self._engine.train_one(one, weights, start := starts(one.client), own)
            kept = dict(start.kept) if start and self._has_own_steps else None
            return [updates.work[0].steps, updates.losses, updates.buffers, updates.deltas(), updates.own, kept]

        # Neighbours are of like size, so no process waits long for another's update to be read.
        ordered, count = sorted(work, key=lambda one: -one.seen), min(self._workers, len(work))
        with ExitStack() as stack:
            pipes: list[Connection] = []
            for first in range(count):
                pipes.append(stack.enter_context(_copy(partial(map, trained, ordered[first::count]), pipes)))
            for place, one in enumerate(ordered):
                if (received := _next_result(pipes[place % count])) is None:
                    # If the fault is the module's own, it is met here too, and raised.
                    yield self._engine.train_one(one, weights, starts(one.client), own)
                    continue
                steps, losses, buffers, deltas, ends, kept = received
                if kept is not None and (start := starts(one.client)):
                    start.kept.clear()
                    start.kept.update(kept)
                yield Updates([replace(one, steps=steps)], losses, buffers, DenseDeltas(deltas), ends)


@contextmanager
def _copy(results: Callable[[], Iterator[Any]], others: Sequence[Connection]) -> Iterator[Connection]:
    """A process that sends each of the results, and ends at its first fault."""
    reader, writer = Pipe(duplex=False)
    sys.stdout.flush()
    # The copy must not find the turn held by a thread that it lacks. It uses no other thread's locks.
    with seeding.TURN, warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        try:
            process = os.fork()
        except OSError:
            process = None
    if process == 0:
        try:
            for pipe in (reader, *others):
                pipe.close()
            torch.set_num_threads(1)
            for result in results():
                torch.save(result, buffer := io.BytesIO())
                sys.stdout.flush()
                writer.send_bytes(buffer.getbuffer())
        finally:
            os._exit(0)
    writer.close()
    try:
        yield reader
    finally:
        reader.close()
        if process is not None:
            with suppress(ProcessLookupError, ChildProcessError):
                os.kill(process, signal.SIGKILL)
                os.waitpid(process, 0)


def _next_result(pipe: Connection) -> Any:
    """None if the process has ended, or has sent more than tensors and plain values."""
    try:
        return torch.load(io.BytesIO(pipe.recv_bytes()), weights_only=True)
    except Exception:
        return None
