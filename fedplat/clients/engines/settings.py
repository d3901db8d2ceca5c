"""The settings that choose an engine and its hardware."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from pydantic import Field, field_validator

from fedplat.core import ray_cluster
from fedplat.core.errors import InputError
from fedplat.core.settings import Settings, bad_key

if TYPE_CHECKING:
    import torch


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
        "auto", description="auto is batched where the model allows and gains by it"
    )
    threads: int | None = Field(None, ge=1, le=1024, description="CPU threads; none: as many as PyTorch chooses")
    device: str = Field("auto", description="auto, cpu, cuda or cuda:N")
    tune: bool = Field(True, description="choose what is left open below by a short measurement, which is cached")
    kernels: Literal["auto", "native", "portable"] = Field("auto", description="native ones are written in C")
    layout: Literal["auto", "channels-last", "channels-first"] = Field("auto", description="for PyTorch's convolutions")
    chunk_mb: float | None = Field(None, gt=0, le=1e9, description="memory for one chunk of clients")
    workers: int | None = Field(
        None, ge=1, le=1024, description="threads or processes that each take their own clients"
    )
    memory_mb: float | None = Field(
        None, gt=0, le=1e9, description="for all chunks; none: 1,000, or a quarter of a GPU's"
    )
    precision: Literal["float32", "mixed"] = Field("float32", description="mixed takes bfloat16 or TF32, when batched")
    feedback_mb: float = Field(1000.0, ge=0, le=1e12, description="memory for clients' state; the rest goes to disk")
    ray: str | None = Field(None, description="train on Ray's workers: local, auto, HOST:PORT or ray://HOST:PORT")
    ray_workers: int | None = Field(
        None, ge=1, le=10**4, description="none: one for each GPU, or else as many as the cluster's CPUs allow"
    )
    full_masks: bool = Field(
        False, description="under secure aggregation, run the cryptography too; results are the same"
    )

    @field_validator("ray")
    @classmethod
    def _known_address(cls, address: str | None) -> str | None:
        if address not in (None, ray_cluster.LOCAL, ray_cluster.AUTO) and not ray_cluster.host_and_port(address or ""):
            raise bad_key("", f"found {address!r}, but it should be local, auto, HOST:PORT or ray://HOST:PORT.")
        return address

    @property
    def worker_threads(self) -> int:
        """Of each of Ray's workers."""
        return self.threads or 1

    @field_validator("device")
    @classmethod
    def _known_device(cls, device: str) -> str:
        if not re.fullmatch(_DEVICES, device):
            raise bad_key("", f"found {device!r}, but it should be auto, cpu, cuda or cuda:N.")
        return device

    def torch_device(self) -> torch.device:
        return find_device(self.device, "engine.device")

    def pinned(self, choice: Choice) -> EngineSettings:
        """With nothing left to measure. What needs no timing, such as the self-check, is still done."""
        measured = {key: value for key, value in choice.tuning.items() if (key, value) != ("kernels", "native")}
        kind = "sequential" if choice.is_measured else self.kind
        return self.model_copy(update=measured | {"kind": kind, "tune": False})


@dataclass(frozen=True)
class Choice:
    """An engine, and why it is the sequential one if that was not asked for."""

    engine: str
    fallback: str | None = None
    #: What was chosen for this machine. It can change the last bits of the weights, so a resume keeps it.
    tuning: dict[str, Any] = field(default_factory=dict)
    #: Whether the sequential engine won by being timed, where otherwise the batched one cannot take the model.
    is_measured: bool = field(default=False, compare=False)
