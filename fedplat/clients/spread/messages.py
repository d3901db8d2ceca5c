"""What the driver and a worker tell each other. Values travel as NumPy arrays, which Ray passes without pickling."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedplat.core.errors import FedplatError
from fedplat.core.messages import Task, Upload
from fedplat.core.weights import Weights
from fedplat.core.work import Work
from fedplat.pipeline.base import State


class RawTensor(NamedTuple):
    """A tensor of any type as its bytes, which may be read-only once they have travelled."""

    content: NDArray[np.uint8]
    dtype: torch.dtype
    shape: tuple[int, ...]

    @classmethod
    def of(cls, tensor: Tensor) -> RawTensor:
        flat = tensor.detach().cpu().resolve_conj().contiguous().view(-1)
        # A tensor with one value or none counts as contiguous, whatever its stride.
        content = flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy()
        return cls(content, tensor.dtype, tuple(tensor.shape))

    def view(self) -> Tensor:
        """In the same memory, so it is not to be changed."""
        if not len(self.content):
            return torch.empty(self.shape, dtype=self.dtype)
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            return torch.from_numpy(self.content).view(self.dtype).view(self.shape)

    def copy(self, device: torch.device) -> Tensor:
        return self.view().to(device, copy=True)


def raw_tensors(tensors: Mapping[str, Tensor]) -> dict[str, RawTensor]:
    return {name: RawTensor.of(tensor) for name, tensor in tensors.items()}


class RawWeights(NamedTuple):
    vector: RawTensor
    buffers: dict[str, RawTensor]
    version: int

    @classmethod
    def of(cls, weights: Weights) -> RawWeights:
        return cls(RawTensor.of(weights.vector), raw_tensors(weights.buffers), weights.version)

    def copy(self, device: torch.device) -> Weights:
        buffers = {name: buffer.copy(device) for name, buffer in self.buffers.items()}
        return Weights(self.vector.copy(device), buffers, self.version)


def as_arrays(state: State) -> State:
    """A client's state in the form that it has on the disk, which suits every device."""
    return {name: one.detach().cpu().numpy() if isinstance(one, Tensor) else one for name, one in state.items()}


def copied(state: State) -> State:
    """A state that has travelled, in memory of this process's own."""
    return {name: np.array(array) for name, array in state.items()}


@dataclass(frozen=True)
class Job:
    """Some clients for a worker to train. It holds their updates under `number` until they are released."""

    number: int
    variant: str
    width: float
    tasks: list[Task]
    work: list[Work]
    #: For each client whose last pending state the worker holds, whether that update was used.
    outcomes: dict[int, bool]
    #: What any other client has kept.
    states: dict[int, State]
    #: Earlier jobs whose updates will not be asked for again.
    released: list[int]


@dataclass(frozen=True)
class Trained:
    """All of a job's result but the deltas. The rows are in the order of `work`."""

    work: list[Work]
    losses: RawTensor
    buffers: dict[str, RawTensor]
    finite: list[bool]
    are_norms_cheap: bool
    #: Empty unless a stage encodes the updates.
    uploads: list[Upload]
    pending: dict[int, State]
    #: The clients whose states the worker no longer has room for.
    forgotten: list[int]
    busy_s: float


@dataclass(frozen=True)
class Outcome:
    """What a call to a worker gave or raised, with the notices that it logged as levels and texts."""

    value: Any = None
    error: FedplatError | None = None
    notices: list[tuple[int, str]] = field(default_factory=list)
