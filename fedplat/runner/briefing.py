"""A prepared run on its way to the workers, and what a worker makes of it."""

from __future__ import annotations

import logging
import math
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

import torch

from fedplat.clients.algorithms.base import Plain
from fedplat.clients.engines.sequential import SequentialEngine
from fedplat.clients.engines.settings import Choice
from fedplat.clients.runtime import ClientRuntime
from fedplat.clients.spread.packing import Packed, Packer
from fedplat.clients.state.base import StateStore
from fedplat.core.errors import InputError, describe
from fedplat.core.work import Work
from fedplat.runner.prepare import Prepared
from fedplat.runner.runtimes import engine_for, runtime_of
from fedplat.runner.variants import Variant

log = logging.getLogger("fedplat")
_CPU = torch.device("cpu")
#: How far a loss may differ between two machines' arithmetic.
_TOLERANCE = 1e-3


@dataclass(frozen=True)
class _AsItIs:
    prepared: Prepared
    choice: Choice

    def runtimes(self, store: StateStore) -> Callable[[str, float], ClientRuntime]:
        experiment, variants = self.prepared.experiment, self.prepared.variants
        return lambda variant, width: runtime_of(experiment, self.choice, variants[variant], store, width)


@dataclass(frozen=True)
class _ForAWorker:
    #: With all of its tensors on the CPU.
    prepared: Prepared
    #: The driver's choice of engine, and the type of device that it is for.
    choice: Choice
    chosen_for: str
    has_gpu: bool
    #: What the trial gave on the driver; None if it gives another loss each time.
    trial_loss: float | None
    #: Where the driver looks for modules, for any that the user's code imports only when it is called.
    import_paths: list[str]

    def runtimes(self, store: StateStore) -> Callable[[str, float], ClientRuntime]:
        sys.path += [path for path in self.import_paths if path not in sys.path]
        self._check()
        device = torch.device("cuda" if self.has_gpu else "cpu")
        if self.has_gpu and not torch.cuda.is_available():
            raise InputError("engine.ray: a node has a GPU that its PyTorch does not see. Set engine.device to cpu.")
        prepared = _moved(self.prepared, device)
        choice = engine_for(prepared, self.choice if device.type == self.chosen_for else None)
        return _AsItIs(prepared, choice).runtimes(store)

    def _check(self) -> None:
        try:
            loss = _trial_loss(self.prepared)
        except Exception as error:
            raise InputError(
                f"engine.ray: on a worker, a trial step raised {describe(error)}. Each node needs the packages that "
                "your code imports, and any files that it reads, at the same paths."
            ) from error
        if self.trial_loss is not None and not _are_close(loss, self.trial_loss):
            raise InputError(
                f"engine.ray: a trial step has a loss of {loss:.6g} on a worker, and {self.trial_loss:.6g} here. The "
                "model, the loss or the data depends on something that differs there, such as a file, a package's "
                "version or an object's id."
            )


class RunBriefing:
    def __init__(self, prepared: Prepared, choice: Choice, has_gpus: bool) -> None:
        self._prepared, self._choice, self._has_gpus = prepared, choice, has_gpus
        self._on_cpu, self._packer, self._fingerprint = _moved(prepared, _CPU), Packer(), b""

    def packed(self) -> Packed:
        prepared, first, second = self._on_cpu, _trial_loss(self._on_cpu), _trial_loss(self._on_cpu)
        loss, device = first if _are_close(first, second) else None, self._prepared.local.device
        blueprint = _ForAWorker(prepared, self._workers_choice(), device.type, self._has_gpus, loss, list(sys.path))
        is_first = not self._fingerprint
        try:
            packed = self._packer.pack(blueprint, without=[prepared.local.data.test])
            self._fingerprint = self._take_fingerprint()
        except Exception as error:
            raise InputError(
                f"engine.ray: the model, the data, the loss or a part cannot be sent to a worker: {describe(error)}. "
                "Have your code open files and make locks when it first needs them, and leave those out of its "
                "__getstate__."
            ) from error
        if is_first:
            self._warn_of_outside_state()
        return packed

    def has_changed(self) -> bool:
        try:
            return self._take_fingerprint() != self._fingerprint
        except Exception:
            # Packing it again fails too, and says why.
            return True

    def for_the_driver(self) -> _AsItIs:
        return _AsItIs(self._prepared, self._choice)

    def _workers_choice(self) -> Choice:
        """A run that began without Ray was tuned for all of the driver's cores, and a worker has only its own."""
        settings, tuning = self._prepared.experiment.engine, self._choice.tuning
        most = settings.workers or settings.worker_threads
        return (
            replace(self._choice, tuning=tuning | {"workers": most})
            if tuning.get("workers", 1) > most
            else self._choice
        )

    def _warn_of_outside_state(self) -> None:
        _trial_loss(self._on_cpu)
        if self.has_changed():
            log.warning(
                "engine.ray: the model, the loss or an augmentation changes a variable, such as a counter, a list or a "
                "random generator of its own. Each worker changes only its own copy, so results can differ from a run "
                "without Ray."
            )
            with suppress(Exception):
                self._fingerprint = self._take_fingerprint()

    def _take_fingerprint(self) -> bytes:
        local, modules = self._prepared.local, [own.local.module for own in self._prepared.variants.values()]
        codec = self._prepared.experiment.strategy_at_work.codec
        code = local.evaluator.criterion.own_loss, local.augmentation.functions, type(local.algorithm), type(codec)
        return self._packer.fingerprint((modules, code))


def _are_close(one: float, other: float) -> bool:
    return math.isclose(one, other, rel_tol=_TOLERANCE, abs_tol=1e-6)


def _trial_loss(prepared: Prepared) -> float:
    """Of one batch of one client, on the module as it was built."""
    local = replace(prepared.local.all_shared(), algorithm=Plain())
    samples = int(local.data.sizes[client := int(local.data.sizes.argmax())])
    work = Work(1, client, samples, min(local.settings.batch_size, samples), 1, 0.0)
    return float(SequentialEngine(local).train_one(work, local.layout.first(local.module, _CPU)).losses[0])


def _moved(prepared: Prepared, device: torch.device) -> Prepared:
    if device == prepared.local.device:
        return prepared
    data = prepared.local.data.to(device)

    def moved(variant: Variant) -> Variant:
        return replace(
            variant,
            local=replace(variant.local, data=data, device=device),
            narrower={width: moved(own) for width, own in variant.narrower.items()},
            windows=variant.windows and variant.windows.to(device),
        )

    return replace(prepared, variants={name: moved(variant) for name, variant in prepared.variants.items()})
