"""Data as the engines see it: rows of a pool, and which rows each client owns.

It imports torch only once there are samples, since the settings of every source import it.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
from numpy.typing import NDArray

from fedplat.core.errors import InputError
from fedplat.data.preprocessing import Preprocessing

if TYPE_CHECKING:
    import torch
    from torch import Tensor


@dataclass(frozen=True)
class Samples:
    """Inputs and labels. With `full_scale`, inputs are stored as bytes and divided by it when taken.

    A label is a class's number, a row of tokens, or under regression a row of floats.
    """

    inputs: Tensor
    labels: Tensor
    full_scale: float | None = None
    #: Whether the inputs are mapped from a file. They then stay there, whatever the device.
    is_mapped: bool = False

    @classmethod
    def of(cls, inputs: NDArray[Any], labels: NDArray[Any], full_scale: float | None = None) -> Samples:
        import torch

        return cls(torch.from_numpy(inputs), torch.from_numpy(labels), full_scale, isinstance(inputs, np.memmap))

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, rows: Tensor | NDArray[np.int64]) -> tuple[Tensor, Tensor]:
        """A copy of some rows, as the model gets them."""
        if isinstance(rows, np.ndarray):
            import torch

            rows = torch.from_numpy(rows)
        inputs = self.inputs.index_select(0, rows.to(self.inputs.device)).to(self.labels.device)
        if self.full_scale is not None:
            inputs = inputs.float().div_(self.full_scale)
        return inputs, self.labels.index_select(0, rows.to(self.labels.device))

    def to(self, device: torch.device) -> Samples:
        return replace(
            self, inputs=self.inputs if self.is_mapped else self.inputs.to(device), labels=self.labels.to(device)
        )


class FederatedData(Protocol):
    @property
    def sizes(self) -> NDArray[np.int64]:
        """Each client's number of training samples."""

    @property
    def class_names(self) -> Sequence[str]: ...

    @property
    def names(self) -> Sequence[str]:
        """What the user's files call each client; empty if they are only numbered."""

    @property
    def preprocessing(self) -> Preprocessing: ...

    @property
    def test(self) -> Samples | None: ...

    def shards(self, clients: Sequence[int]) -> tuple[Samples, list[NDArray[np.int64]]]:
        """A pool that holds these clients' samples, and each one's rows in it."""

    def fingerprint(self) -> str:
        """A hash that differs if any client's data, or the test set, does."""

    def to(self, device: torch.device) -> FederatedData: ...


@dataclass(frozen=True)
class PartitionedData:
    """One pool in memory. Client i owns the rows `order[starts[i]:starts[i] + sizes[i]]`."""

    pool: Samples
    order: NDArray[np.int64]
    starts: NDArray[np.int64]
    sizes: NDArray[np.int64]
    preprocessing: Preprocessing
    test: Samples | None
    names: Sequence[str] = ()

    @classmethod
    def from_owners(
        cls,
        pool: Samples,
        owners: NDArray[np.int64],
        clients: int,
        known: Preprocessing,
        test: Samples | None = None,
        names: Sequence[str] = (),
    ) -> PartitionedData:
        """A sample whose owner is -1 is nobody's."""
        counts = np.bincount(owners + 1, minlength=clients + 1)
        order, sizes = np.argsort(owners, kind="stable")[counts[0] :], counts[1:]
        return cls(pool, order, np.cumsum(sizes) - sizes, sizes, known, test, names)

    @property
    def class_names(self) -> Sequence[str]:
        return self.preprocessing.classes

    def shards(self, clients: Sequence[int]) -> tuple[Samples, list[NDArray[np.int64]]]:
        spans = zip(self.starts[clients].tolist(), self.sizes[clients].tolist(), strict=True)
        return self.pool, [self.order[start : start + size] for start, size in spans]

    def fingerprint(self) -> str:
        known = self.preprocessing.with_names(None, None)
        digest = hashlib.sha256(self.order.tobytes() + self.sizes.tobytes() + known.digest().encode())
        for samples in (self.pool, self.test):
            if samples is not None:
                digest.update(samples.inputs.cpu().contiguous().numpy().reshape(-1).data)
                digest.update(samples.labels.cpu().contiguous().numpy().reshape(-1).data)
        return digest.hexdigest()

    def to(self, device: torch.device) -> PartitionedData:
        return replace(self, pool=self.pool.to(device), test=self.test and self.test.to(device))


def preprocessing_of(samples: Samples, class_names: Sequence[str]) -> Preprocessing:
    """The preprocessing of samples that were taken as they came."""
    labels, kind = samples.labels, "float32" if samples.full_scale else str(samples.inputs.dtype).removeprefix("torch.")
    if 0 in (shape := samples.inputs.shape[1:]) or len(shape) > 8:
        raise InputError(
            f"data: a sample has the shape {tuple(shape)}, but should have values, in at most 8 dimensions."
        )
    task = "regression" if labels.is_floating_point() else "next-token" if labels.ndim == 2 else "classification"
    return Preprocessing.model_validate(
        {"task": task, "input_shape": shape, "input_type": kind, "full_scale": samples.full_scale}
        | {"classes": list(class_names), "values": labels.shape[1] if task == "regression" else 1}
    )


def single_client_data(
    samples: Samples, client: int, known: Preprocessing, test: Samples | None = None
) -> PartitionedData:
    """Data of which one client has all. Its number decides the order of its samples."""
    return PartitionedData.from_owners(samples, np.full(len(samples), client), client + 1, known, test)


def zeros_like(known: Preprocessing) -> Samples:
    """Four samples to build a model on, where there is no data."""
    if math.prod(known.input_shape) > 10**8:
        raise InputError(f"data.shape: found {known.input_shape}, which is more than 10^8 values in one input.")
    shape = {"classification": (), "regression": (known.values,), "next-token": known.input_shape[:1]}[known.task]
    labels = np.zeros((4, *shape), np.float32 if known.task == "regression" else np.int64)
    return Samples.of(np.zeros((4, *known.input_shape), known.input_type), labels)


def shard_of(data: FederatedData, client: int) -> Samples:
    """A copy of one client's samples as they are stored, so that the pool can be freed."""
    pool, (rows,) = data.shards([client])
    return Samples(pool.inputs[rows], pool.labels[rows], pool.full_scale)


def example(data: FederatedData, count: int) -> Samples:
    """`count` training samples to try a model on, repeated if there are few, with any non-finite value zeroed."""
    pool, shards = data.shards(np.flatnonzero(data.sizes)[:count].tolist())
    inputs, labels = pool.take(np.resize(np.concatenate(shards), count))
    return Samples(inputs.nan_to_num(0.0, 0.0, 0.0), labels)


def label_counts(data: FederatedData, clients: Sequence[int]) -> list[list[int]]:
    pool, shards = data.shards(clients)
    labels, classes = pool.labels.cpu().numpy(), len(data.class_names)
    own = (labels[rows].ravel() for rows in shards)
    return [np.bincount(found[found >= 0], minlength=classes).tolist() if classes else [] for found in own]
