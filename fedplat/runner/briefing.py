"""A prepared run on its way to the workers, and what a worker makes of it."""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from fedplat.clients.engines.batched.self_check import shares_draws
from fedplat.clients.engines.batched.tuning import Tuning
from fedplat.clients.engines.settings import Choice
from fedplat.clients.runtime import ClientRuntime
from fedplat.clients.spread.packing import Packed, Packer, Unpicklable
from fedplat.clients.spread.trials import DRAWS, REMEMBERS, Trials, Watch, are_close
from fedplat.clients.state.base import StateStore
from fedplat.core.errors import InputError, describe
from fedplat.runner.prepare import Prepared
from fedplat.runner.runtimes import engine_for, runtime_of
from fedplat.runner.variants import Variant

_CPU = torch.device("cpu")


@dataclass(frozen=True)
class _AsItIs:
    prepared: Prepared
    choice: Choice

    def runtimes(self, store: StateStore) -> Callable[[str, float], ClientRuntime]:
        experiment, variants = self.prepared.experiment, self.prepared.variants
        return lambda variant, width: runtime_of(experiment, self.choice, variants[variant], store, width)

    def watch(self) -> None:
        return None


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

    def watch(self) -> Watch:
        return Watch(_trials_of(self.prepared), self.trial_loss)

    def _check(self) -> None:
        try:
            loss = _trials_of(self.prepared).loss()
        except Exception as error:
            raise InputError(
                f"engine.ray: on a worker, a trial step raised {describe(error)}. Each node needs the packages that "
                "your code imports, and any files that it reads, at the same paths."
            ) from error
        if self.trial_loss is not None and not are_close(loss, self.trial_loss):
            raise InputError(
                f"engine.ray: a trial step has a loss of {loss:.6g} on a worker, and {self.trial_loss:.6g} here. The "
                "model, the loss or the data depends on something that differs there, such as a file, a package's "
                "version or an object's id."
            )


class RunBriefing:
    def __init__(self, prepared: Prepared, choice: Choice, has_gpus: bool) -> None:
        self._prepared, self._choice, self._has_gpus = prepared, choice, has_gpus
        self._on_cpu, self._packer = _moved(prepared, _CPU), Packer()
        self._trials, self._code, self._data = _trials_of(self._on_cpu), b"", b""

    def packed(self) -> Packed:
        prepared, trials, is_first = self._on_cpu, self._trials, not self._code
        if is_first and self._shares_draws():
            raise InputError(DRAWS)
        try:
            if is_first and trials.remembers():
                raise InputError(REMEMBERS)
            first, second, device = trials.loss(), trials.loss(), self._prepared.local.device
            loss = first if are_close(first, second) else None
            blueprint = _ForAWorker(prepared, self._workers_choice(), device.type, self._has_gpus, loss, list(sys.path))
            packed = self._packer.pack(blueprint, without=[prepared.local.data.test])
            self._code, self._data = trials.code_fingerprint(), trials.data_fingerprint()
        except Unpicklable as error:
            raise InputError(
                f"engine.ray: the model, the data, the loss or a part cannot be sent to a worker: {error}. Have your "
                "code open files and make locks when it first needs them, and leave those out of its __getstate__."
            ) from error
        return packed

    def has_changed(self, with_data: bool) -> bool:
        trials = self._trials
        try:
            return trials.code_fingerprint() != self._code or (with_data and trials.data_fingerprint() != self._data)
        except Unpicklable:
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

    def _shares_draws(self) -> bool:
        locals_ = (variant.local.all_shared() for variant in self._on_cpu.variants.values())
        tuning = self._choice.tuning
        return self._choice.engine == "batched" and any(shares_draws(own, Tuning(**tuning)) for own in locals_)


def _trials_of(prepared: Prepared) -> Trials:
    variants = [variant.local for variant in prepared.variants.values()]
    return Trials(prepared.local, variants, prepared.experiment.strategy_at_work.codec)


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
