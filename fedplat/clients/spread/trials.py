"""Short tasks that show whether the user's code gives on several workers what it gives in one process."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property

import numpy as np

from fedplat.clients.algorithms.stage import AlgorithmStage
from fedplat.clients.engines.base import LocalTraining
from fedplat.clients.engines.sequential import SequentialEngine
from fedplat.clients.spread.packing import Packer, Unpicklable
from fedplat.compression.base import Codec
from fedplat.core.errors import RunError
from fedplat.core.work import Work
from fedplat.data.lazy import LazySamples

#: How far a loss may differ between two machines' arithmetic, and between two trials on one machine.
_BETWEEN_MACHINES, _WITHIN_ONE = 1e-3, 1e-6
REMEMBERS = (
    "engine.ray: the model, the loss, the data or a part remembers something from one task to the next, such as a "
    "counter, a list or a random generator of its own. Each worker would change only its own copy. Change such "
    "variables in a callback, draw from the global generators, or run without Ray."
)
DRAWS = (
    "engine.ray: the model or the loss draws random numbers other than dropout's. On the batched engine those depend "
    "on which clients share a worker. Set engine.kind = 'sequential', or run without Ray."
)


def are_close(one: float, other: float, tolerance: float = _BETWEEN_MACHINES) -> bool:
    return math.isclose(one, other, rel_tol=tolerance, abs_tol=1e-6) or (math.isnan(one) and math.isnan(other))


class Trials:
    def __init__(self, local: LocalTraining, variants: Sequence[LocalTraining], codec: Codec) -> None:
        """`local` is the variant of the model that is tried. It is on the CPU."""
        self._local, self._codec, self._packer = local, codec, Packer()
        code = local.evaluator.criterion.own_loss, local.augmentation.functions, local.algorithm, codec
        self._code = [own.module for own in variants], code

    @cached_property
    def _clients(self) -> tuple[int, int]:
        """The largest, and another if there is one."""
        sizes = self._local.data.sizes
        first = int(sizes.argmax())
        return first, next((int(client) for client in np.flatnonzero(sizes)[:2] if client != first), first)

    def loss(self, is_other: bool = False) -> float:
        """Of one batch of one client, on the module as it was built."""
        local, client = self._local, self._clients[is_other]
        samples, weights = int(local.data.sizes[client]), local.layout.first(local.module, local.device)
        work = Work(1 + is_other, client, samples, min(local.settings.batch_size, samples), 1, local.settings.lr)
        start = AlgorithmStage(local.algorithm, local.settings).start(weights, {})
        return float(SequentialEngine(local).train_one(work, weights, start).losses[0])

    def code_fingerprint(self) -> bytes:
        return self._packer.fingerprint(self._code)

    def data_fingerprint(self) -> bytes:
        """Of the user's data sets, if they are read as they are needed. Any other data is the run's own copy."""
        pool = self._local.data.shards([self._clients[0]])[0] if self._local.data.is_lazy else None
        return self._packer.digest(pool.reader.sources) if isinstance(pool, LazySamples) else b""

    def remembers(self) -> bool:
        """Whether tasks leave more behind each time, or what one leaves changes another's loss.

        So a cache passes, and so does a variable that each step writes before it reads it.
        """
        states, losses = [self._state()], []
        for is_other in (False, True, False, True):
            losses.append(self.task(is_other))
            states.append(self._state())
        repeats = all(are_close(*pair, _WITHIN_ONE) for pair in zip(losses[:2], losses[2:], strict=True))
        return states[2] != states[4] or (len(set(states)) > 1 and not repeats)

    def adds_up(self) -> bool:
        """Whether the task that has just been tried leaves more behind when it is tried again. The data is left out."""
        before = self._packer.digest(self._code)
        self.task()
        return self._packer.digest(self._code) != before

    def task(self, is_other: bool = False) -> float:
        """As `loss`, and the codec encodes something too."""
        # It may need what its decoder sends with a task.
        with suppress(Exception):
            self._codec.expected_bytes(self._local.layout.size)
        return self.loss(is_other)

    def _state(self) -> bytes:
        return self._packer.digest(self._code) + self.data_fingerprint()


class Watch:
    """On a worker, for code that begins to remember only once the run is under way."""

    def __init__(self, trials: Trials, loss: float | None) -> None:
        """`loss` is what the trial gave on the driver, unless it gives another each time."""
        self._trials, self._loss = trials, loss
        self._fingerprint = self._take_fingerprint()

    def check(self) -> None:
        """After each job."""
        if self._take_fingerprint() == self._fingerprint:
            return
        loss = self._trials.task()
        if self._loss is not None and not are_close(loss, self._loss):
            raise RunError(REMEMBERS)
        if self._take_fingerprint() is not None and self._trials.adds_up():
            raise RunError(REMEMBERS)
        self._fingerprint = self._take_fingerprint()

    def _take_fingerprint(self) -> bytes | None:
        """None once the code holds what cannot be pickled, such as a file that it has opened."""
        with suppress(Unpicklable):
            return self._trials.code_fingerprint()
        return None
