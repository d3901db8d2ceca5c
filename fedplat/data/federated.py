"""Data as the engines see it: rows of a pool, and which rows each client owns."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


@dataclass(frozen=True)
class Samples:
    """Inputs and class numbers. With `full_scale`, inputs are stored as bytes and divided by it when taken."""

    inputs: Tensor
    labels: Tensor
    full_scale: float | None = None

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """A copy of some rows, as the model gets them."""
        rows = rows.to(self.labels.device)
        inputs = self.inputs.index_select(0, rows)
        if self.full_scale is not None:
            inputs = inputs.float().div_(self.full_scale)
        return inputs, self.labels.index_select(0, rows)

    def to(self, device: torch.device) -> Samples:
        return replace(self, inputs=self.inputs.to(device), labels=self.labels.to(device))


class FederatedData(Protocol):
    @property
    def sizes(self) -> NDArray[np.int64]:
        """Each client's number of training samples."""

    @property
    def class_names(self) -> Sequence[str]: ...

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
    class_names: Sequence[str]
    test: Samples | None

    @classmethod
    def from_owners(
        cls, pool: Samples, owners: NDArray[np.int64], clients: int, class_names: Sequence[str], test: Samples | None
    ) -> PartitionedData:
        sizes = np.bincount(owners, minlength=clients)
        return cls(pool, np.argsort(owners, kind="stable"), np.cumsum(sizes) - sizes, sizes, class_names, test)

    def shards(self, clients: Sequence[int]) -> tuple[Samples, list[NDArray[np.int64]]]:
        spans = zip(self.starts[clients].tolist(), self.sizes[clients].tolist(), strict=True)
        return self.pool, [self.order[start : start + size] for start, size in spans]

    def fingerprint(self) -> str:
        digest = hashlib.sha256(self.order.tobytes() + self.sizes.tobytes())
        for samples in (self.pool, self.test):
            if samples is not None:
                digest.update(samples.inputs.cpu().contiguous().numpy().data)
                digest.update(samples.labels.cpu().contiguous().numpy().data)
        return digest.hexdigest()

    def to(self, device: torch.device) -> PartitionedData:
        return replace(self, pool=self.pool.to(device), test=self.test and self.test.to(device))


def held_by(samples: Samples, client: int, classes: int, test: Samples | None = None) -> PartitionedData:
    """Data of which one client has all. Its number decides the order of its samples."""
    owners = np.full(len(samples), client)
    return PartitionedData.from_owners(samples, owners, client + 1, [str(label) for label in range(classes)], test)


def shard_of(data: FederatedData, client: int) -> Samples:
    """A copy of one client's samples as they are stored, so that the pool can be freed."""
    pool, (rows,) = data.shards([client])
    return replace(pool, inputs=pool.inputs[torch.from_numpy(rows)], labels=pool.labels[torch.from_numpy(rows)])


def example(data: FederatedData, count: int) -> Samples:
    """`count` training samples to try a model on, repeated if there are few, with any non-finite value zeroed."""
    pool, shards = data.shards(np.flatnonzero(data.sizes)[:count].tolist())
    inputs, labels = pool.take(torch.from_numpy(np.resize(np.concatenate(shards), count)))
    return Samples(inputs.nan_to_num(0.0, 0.0, 0.0), labels)


def label_counts(data: FederatedData, clients: Sequence[int]) -> list[list[int]]:
    pool, shards = data.shards(clients)
    labels = pool.labels.cpu().numpy()
    return [np.bincount(labels[rows], minlength=len(data.class_names)).tolist() for rows in shards]
