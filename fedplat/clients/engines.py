"""The settings that choose an engine and its hardware."""

from __future__ import annotations

import logging
import re
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal

from pydantic import Field, field_validator

from fedplat.core.errors import InputError
from fedplat.core.settings import Settings, bad_key

if TYPE_CHECKING:
    import torch

    from fedplat.clients.batched.native import Kernels
    from fedplat.clients.local import Engine, LocalTraining
    from fedplat.models.cost import ModelCost

log = logging.getLogger("fedplat")
_DEVICES = r"auto|cpu|cuda(:(0|[1-9]\d?))?"


def find_device(name: str, key: str) -> torch.device:
    """The hardware that the setting `key` names. Only a client's option may name mps."""
    import torch

    if name == "mps":
        if not torch.backends.mps.is_available():
            raise InputError(f"{key}: found 'mps', but PyTorch sees no Apple GPU. Use cpu or auto.")
        return torch.device(name)
    if not re.fullmatch(_DEVICES, name):
        raise InputError(f"{key}: found {name!r}, but it should be auto, cpu, cuda, cuda:N or mps.")
    gpus = torch.cuda.device_count() if name != "cpu" else 0
    device = torch.device(("cuda" if gpus else "cpu") if name == "auto" else name)
    if device.type == "cuda" and (device.index or 0) >= gpus:
        raise InputError(f"{key}: found {name!r}, but PyTorch sees {gpus} GPUs. Use cpu or auto.")
    return device


class EngineSettings(Settings):
    """How the simulator does the training. None of it changes the simulated clock."""

    kind: Literal["auto", "batched", "sequential"] = Field(
        "auto", description="auto is batched where the model allows, else sequential"
    )
    threads: int | None = Field(None, ge=1, le=1024, description="CPU threads; none: as many as PyTorch chooses")
    device: str = Field("auto", description="auto, cpu, cuda or cuda:N")
    kernels: Literal["auto", "native", "portable"] = Field(
        "auto", description="the batched engine's convolutions; auto is native where there is a C compiler"
    )
    feedback_mb: float = Field(1000.0, ge=0, le=1e12, description="memory for error feedback; the rest goes to disk")

    @field_validator("device")
    @classmethod
    def _known_device(cls, device: str) -> str:
        if not re.fullmatch(_DEVICES, device):
            raise bad_key("", f"found {device!r}, but it should be auto, cpu, cuda or cuda:N.")
        return device

    def torch_device(self) -> torch.device:
        return find_device(self.device, "engine.device")

    def choose(self, local: LocalTraining, cost: ModelCost, earlier: Choice | None = None) -> Choice:
        """Which engine to use. A resumed run keeps its `earlier` one, unless the other is asked for."""
        from fedplat.clients.batched.trial import obstacle

        if earlier is not None and self.kind in ("auto", earlier.engine):
            return replace(earlier, tuning=self._tuning(local, earlier.tuning)) if earlier.tuning else earlier
        if self.kind == "sequential":
            return Choice("sequential")
        choice = Choice("batched", tuning=self._tuning(local, {}))
        reason = obstacle(local, cost, choice.kernels())
        if reason is None:
            return choice
        if self.kind == "batched":
            raise InputError(f"engine.kind: found 'batched', but {reason}. Use auto or sequential.")
        log.warning("Using the sequential engine, since %s.", reason)
        return Choice("sequential", reason)

    def _tuning(self, local: LocalTraining, earlier: dict[str, Any]) -> dict[str, Any]:
        from fedplat.clients.batched import native

        wanted = earlier.get("kernels", "native") if self.kernels == "auto" else self.kernels
        if local.device.type != "cpu" or all(parameter.ndim < 3 for parameter in local.module.parameters()):
            wanted = "portable"
        if wanted == "native":
            try:
                native.kernels()
            except native.Unavailable as error:
                if self.kernels == "native" or earlier:
                    raise InputError(
                        f"engine.kernels: this run takes the native kernels, but {error}. Install gcc or clang, "
                        "or set it to portable."
                    ) from None
                log.info("Convolutions take the slower, portable path, since %s.", error)
                wanted = "portable"
        return earlier | {"kernels": wanted}


@dataclass(frozen=True)
class Choice:
    """An engine, and why it is the sequential one if that was not asked for."""

    engine: str
    fallback: str | None = None
    #: What was chosen for this machine. It can change the last bits of the weights, so a resume keeps it.
    tuning: dict[str, Any] = field(default_factory=dict)

    def kernels(self) -> Kernels | None:
        from fedplat.clients.batched import native

        return native.kernels() if self.tuning.get("kernels") == "native" else None

    def build(self, local: LocalTraining, cost: ModelCost) -> Engine:
        from fedplat.clients.batched.chunks import keep_freed_memory
        from fedplat.clients.batched.engine import BatchedEngine
        from fedplat.clients.sequential import SequentialEngine

        if self.engine == "sequential":
            return SequentialEngine(local)
        keep_freed_memory()
        return BatchedEngine(local, cost, self.kernels())
